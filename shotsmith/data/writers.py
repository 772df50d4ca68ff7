"""Writing a table in the format that a file's name calls for. Text stays text: no cell is ever a formula."""

import csv
import datetime
import io
import itertools
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shotsmith.data.cells import safe_cell
from shotsmith.data.readers.values import as_text
from shotsmith.errors import InputError
from shotsmith.storage import write_bytes

Rows = Sequence[Sequence[Any]]

SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx")
_EXCEL_CHARACTERS, _EXCEL_COLUMNS, _EXCEL_DIGITS = 32_767, 16_384, 15
_EXCEL_TIMES = {
    datetime.datetime: "yyyy-mm-dd hh:mm:ss",
    datetime.date: "yyyy-mm-dd",
    datetime.time: "hh:mm:ss",
    datetime.timedelta: "[h]:mm:ss",
}


def require_fit(path: Path, headers: Sequence[str], rows: Rows) -> None:
    """Refuse a format that is unknown, or that would lose part of this table."""
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"The name of {path} ends in no format that is written. Choose from {', '.join(SUFFIXES)}.")
    if path.suffix.lower() == ".xlsx" and (
        len(headers) > _EXCEL_COLUMNS or any(len(_text(cell)) > _EXCEL_CHARACTERS for row in rows for cell in row)
    ):
        raise InputError(
            f"A workbook holds {_EXCEL_COLUMNS:,} columns and {_EXCEL_CHARACTERS:,} characters in a cell, and these "
            f"rows need more. Write {path.with_suffix('.csv')} instead."
        )


def write_table(path: Path, headers: Sequence[str], rows: Rows, *, separator: str = ",", bom: bool = True) -> None:
    """`separator` is for a CSV file. Excel needs the byte order mark to read one as UTF-8."""
    require_fit(path, headers, rows)
    keys = [header or f"column {place}" for place, header in enumerate(headers, start=1)]
    match suffix := path.suffix.lower():
        case ".xlsx":
            content = _workbook(headers, rows)
        case ".parquet":
            content = _parquet(keys, rows)
        case ".json" | ".jsonl":
            lines = [_json(dict(zip(keys, row, strict=True))) for row in rows]
            text = "[\n{}\n]\n".format(",\n".join(lines)) if suffix == ".json" else "\n".join([*lines, ""])
            content = text.encode(errors="backslashreplace")
        case _:
            text = _delimited(headers, rows, "\t" if suffix == ".tsv" else separator)
            content = text.encode("utf-8-sig" if bom else "utf-8", errors="backslashreplace")
    write_bytes(path, content)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=as_text)


def _text(cell: Any) -> str:
    return cell if isinstance(cell, str) else _json(cell) if isinstance(cell, list | dict) else as_text(cell)


def _delimited(headers: Sequence[str], rows: Rows, separator: str) -> str:
    file = io.StringIO()
    lines = ([safe_cell(_text(cell)) for cell in row] for row in itertools.chain([headers], rows))
    csv.writer(file, delimiter=separator).writerows(lines)
    return file.getvalue()


def _workbook(headers: Sequence[str], rows: Rows) -> bytes:
    import xlsxwriter

    with xlsxwriter.Workbook(file := io.BytesIO(), {"constant_memory": True, "remove_timezone": True}) as book:
        sheet = book.add_worksheet()
        sheet.freeze_panes(1, 0)
        times = {kind: book.add_format({"num_format": form}) for kind, form in _EXCEL_TIMES.items()}
        for line, row in enumerate(itertools.chain([headers], rows)):
            for column, cell in enumerate(row):
                if type(cell) in times:
                    sheet.write_datetime(line, column, cell, times[type(cell)])
                elif _is_excel_number(cell):
                    sheet.write(line, column, cell)
                elif (text := _text(cell)).startswith("<r>"):  # in one piece, XlsxWriter would take it for markup
                    sheet.write_rich_string(line, column, text[0], text[1], text[2:])
                elif text:
                    sheet.write_string(line, column, text)
    return file.getvalue()


def _is_excel_number(cell: Any) -> bool:
    """Excel would round the last digits of a long identifier."""
    return math.isfinite(cell) if isinstance(cell, float) else isinstance(cell, int) and abs(cell) < 10**_EXCEL_DIGITS


def _parquet(keys: list[str], rows: Rows) -> bytes:
    import pyarrow
    import pyarrow.parquet

    def column(cells: Sequence[Any]) -> Any:
        try:
            return pyarrow.array(cells)
        except (pyarrow.ArrowException, OverflowError):  # a column has one type, and a spreadsheet's may mix them
            return pyarrow.array([None if cell is None else _text(cell) for cell in cells])

    pyarrow.parquet.write_table(
        pyarrow.table([*map(column, zip(*rows, strict=True))], names=keys), file := io.BytesIO()
    )
    return file.getvalue()
