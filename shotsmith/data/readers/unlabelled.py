"""A file of rows to be answered. It is given back whole, so every row, column and cell is kept as written."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shotsmith.data.readers import limits
from shotsmith.data.readers.chat import chat_columns, read_conversations
from shotsmith.data.readers.dataset import field_value
from shotsmith.data.readers.formats import naming, read_cells
from shotsmith.data.readers.grid import MAX_TITLE_ROWS, squared
from shotsmith.data.readers.names import place_of
from shotsmith.data.readers.table import NumberedRow, Table, names_of, verbatim_table
from shotsmith.data.readers.values import as_text, plain_value
from shotsmith.data.wording import listed, rows_named, shown
from shotsmith.errors import InputError


@dataclass(frozen=True)
class Unlabelled:
    table: Table
    inputs: list[dict[str, Any]]
    """Each row's, cleaned as a labelled row's are."""
    separator: str | None


def read_unlabelled(
    path: Path, inputs: Mapping[str, str], *, optional: Collection[str] = (), encoding: str | None = None
) -> Unlabelled:
    """`inputs` gives the column of each of a program's inputs. The file may lack the `optional` ones."""
    notes: list[str] = []
    wanted = [column for name, column in inputs.items() if name not in optional] or list(inputs.values())[:1]
    with naming(path):
        rows, headers, separator = read_cells(path, encoding, notes, lambda line: _has_all([line], wanted))
        if headers is None:
            headers, rows = _under_header(rows, wanted, notes)
        table = source = verbatim_table(headers, rows, notes)
        if not _has_all(table.headers, wanted) and (chat := chat_columns(table)):
            source = read_conversations(table, chat)
        if not _has_all(source.headers, wanted):
            raise _missing(table.headers, wanted)
        places = {name: place_of(column, source.headers, source.columns) for name, column in inputs.items()}
        columns = {name: source.columns[place] for name, place in places.items() if place is not None}
        values = [
            {name: field_value(plain_value(row[column]), number, column) for name, column in columns.items()}
            for number, row in zip(source.numbers, source.rows, strict=True)
        ]
    return Unlabelled(table, values, separator)


def _under_header(rows: list[NumberedRow], wanted: list[str], notes: list[str]) -> tuple[list[str], list[NumberedRow]]:
    """The header is the first row that names the inputs."""
    top = [(place, cells) for place, (_, cells) in enumerate(rows[: MAX_TITLE_ROWS + 1]) if any(map(as_text, cells))]
    if not top:
        raise InputError("it is empty. It needs a header row, and one example on each row below.")
    for place, cells in top:
        headers = [cell if isinstance(cell, str) else as_text(cell) for cell in cells]
        if _has_all(headers, wanted):
            if titles := [rows[above][0] for above, _ in top if above < place]:
                notes.append(f"Skipped a title above the header: {rows_named(titles)}.")
            limits.check_cells(len(rows), len(headers))
            return headers, squared((rows[place][0], headers), rows[place + 1 :])
    raise _missing([as_text(cell) for cell in max((cells for _, cells in top), key=_filled)], wanted)


def _filled(cells: Sequence[Any]) -> int:
    return sum(map(bool, map(as_text, cells)))


def _has_all(headers: Sequence[str], wanted: list[str]) -> bool:
    distinct = list(dict.fromkeys(header.strip() for header in headers))  # a row of data may repeat a value
    return all(place_of(name, distinct, names_of(distinct)) is not None for name in wanted)


def _missing(headers: Sequence[str], wanted: list[str]) -> InputError:
    lacking = [shown(name) for name in wanted if not _has_all(headers, [name])]
    return InputError(
        f"it has no column {listed(lacking)}. Its header seems to be {listed([shown(each) for each in headers], 50)}. "
        "Add or mend the header, or give --input for each of the result's inputs, in their order."
    )
