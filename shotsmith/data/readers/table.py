"""The table that every format is read into."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from shotsmith.data.readers import limits
from shotsmith.data.readers.names import field_names
from shotsmith.data.readers.values import as_text
from shotsmith.data.wording import shown
from shotsmith.errors import InputError
from shotsmith.storage import nests_deeper

NumberedRow = tuple[int, Sequence[Any]]
"""A row's number, as its owner sees it, and its cells."""

# No header at all, or one that pandas makes up.
_UNNAMED = re.compile(r"|Unnamed: \d+|__index_level_\d+__")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Cells(NamedTuple):
    """What a format's reader finds. A grid has no `headers`: one of its rows holds them."""

    rows: list[NumberedRow]
    headers: list[str] | None = None
    separator: str | None = None


@dataclass(frozen=True)
class Table:
    """Every named column of a file. `headers` are the `columns` as written, and `numbers` go with `rows`."""

    columns: list[str]
    rows: list[dict[str, Any]]
    numbers: list[int]
    headers: list[str]
    notes: list[str]


def is_named(header: str) -> bool:
    return not _UNNAMED.fullmatch(header)


def build_table(headers: Sequence[str], body: Sequence[NumberedRow], notes: list[str]) -> Table:
    """Name the cells of `body`, whose rows are all as wide as `headers`."""
    _check_count(body)
    named = [i for i, header in enumerate(headers) if is_named(header)]
    for i, header in enumerate(headers):
        if not is_named(header):
            _check_droppable(header, i, body, before_the_data=not named or i < named[0])
    if len(named) < 2 and not (named and isinstance(body[0][1][named[0]], list)):  # a conversation holds both
        raise InputError(
            f"it has only one column, {shown(headers[named[0]] if named else '')}, and needs an input and an answer. "
            "Add the other column. In a text file, separate columns with commas, semicolons or tabs."
        )
    kept = [headers[i] for i in named]
    return _table(kept, field_names(kept), named, body, notes)


def verbatim_table(headers: Sequence[str], body: Sequence[NumberedRow], notes: list[str]) -> Table:
    """`build_table`, with every column, named or not."""
    _check_count(body)
    return _table(headers, names_of(headers), range(len(headers)), body, notes)


def names_of(headers: Sequence[str]) -> list[str]:
    """The names that `build_table` gives, and for a column that it drops, one that no header can have."""
    named = iter(field_names([header.strip() for header in headers if is_named(header.strip())]))
    return [next(named) if is_named(header.strip()) else f"column {i + 1}" for i, header in enumerate(headers)]


def _check_count(body: Sequence[NumberedRow]) -> None:
    if not body:
        raise InputError("it has no rows of data. Put one example on each row, under the column names.")
    limits.check_rows(len(body))


def _table(
    headers: Sequence[str], columns: list[str], indexes: Sequence[int], body: Sequence[NumberedRow], notes: list[str]
) -> Table:
    kept = [_checked(header, 1, "a header") for header in headers]
    places = list(zip(columns, indexes, strict=True))
    rows = [{column: _checked(cells[i], number, column) for column, i in places} for number, cells in body]
    return Table(columns, rows, [number for number, _ in body], kept, notes)


def _check_droppable(header: str, index: int, body: Sequence[NumberedRow], *, before_the_data: bool) -> None:
    """A column with no name may be empty, or be the row index that pandas and R write."""
    filled = [(number, text) for number, cells in body if (text := as_text(cells[index]))]
    is_index = header.startswith("__index") or (before_the_data and all(text.isdigit() for _, text in filled))
    if filled and not is_index:
        number, text = filled[0]
        raise InputError(
            f"column {index + 1} has no header, but row {number} has {shown(text)} in it. "
            "Name the column or delete it. If that text belongs to the cell before, put the whole cell in quotes."
        )


def _checked(value: Any, number: int, column: str) -> Any:
    if not isinstance(value, str) and nests_deeper(value, limits.MAX_DEPTH):
        raise limits.too_deep(f"row {number}, in {column},")
    text = value if isinstance(value, str) else str(value)
    if len(text) > limits.MAX_FIELD_CHARACTERS:
        raise InputError(
            f"row {number} has more than the limit of {limits.MAX_FIELD_CHARACTERS:,} characters in {column}. "
            "Shorten it or delete the row."
        )
    if not text.isascii() and _SURROGATE.search(text):
        raise InputError(f"row {number} has half a character in {column}, as a cut-off emoji leaves. Delete it.")
    return value
