"""Opening a file with the reader that its name calls for."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from shotsmith.data.readers import limits
from shotsmith.data.readers.delimited import read_delimited
from shotsmith.data.readers.grid import table_from_grid
from shotsmith.data.readers.parquet import read_parquet
from shotsmith.data.readers.records import read_json
from shotsmith.data.readers.table import Cells, Table, build_table
from shotsmith.data.readers.text import read_text
from shotsmith.data.readers.workbook import read_workbook
from shotsmith.errors import InputError

_FORMATS = ".csv, .tsv, .json, .jsonl, .parquet or .xlsx"


def read_table(path: Path, *, encoding: str | None = None) -> Table:
    """Every row and named column of a file. Values are text, but for the typed values of JSON and Parquet."""
    notes: list[str] = []
    with naming(path):
        rows, headers, _ = read_cells(path, encoding, notes)
        return table_from_grid(rows, notes) if headers is None else build_table(headers, rows, notes)


def read_cells(
    path: Path, encoding: str | None, notes: list[str], is_header: Callable[[str], bool] | None = None
) -> Cells:
    """With `is_header`, which knows the header of a lone column, nothing is trimmed, converted or left out."""
    try:
        return _read(path, encoding, notes, is_header)
    except FileNotFoundError:
        raise InputError("there is no such file. Check its name and folder.") from None
    except OSError as error:
        raise InputError(f"it cannot be read ({error.strerror}). Check its path and permissions.") from None


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Put the file's name before the message of an InputError."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _read(path: Path, encoding: str | None, notes: list[str], is_header: Callable[[str], bool] | None) -> Cells:
    size = path.stat().st_size
    if not path.is_file():
        raise InputError(f"it is a folder or a stream, not a file. Name one {_FORMATS} file.")
    if size == 0:
        raise InputError("it is empty. Check that it was saved.")
    limits.check_bytes(size)
    verbatim = is_header is not None
    match path.suffix.lower():
        case ".csv" | ".tsv" | ".tab" | ".txt":
            return read_delimited(read_text(path, encoding, notes), notes, is_header)
        case ".json" | ".jsonl" | ".ndjson":
            return read_json(read_text(path, encoding, notes), verbatim)
        case ".xlsx" | ".xlsm":
            return read_workbook(path, notes, verbatim)
        case ".parquet" | ".pq":
            return read_parquet(path, verbatim)
        case ".xls" | ".xlsb" | ".ods" | ".numbers":
            raise InputError(f"{path.suffix} spreadsheets are not read. Open it and save it as .xlsx or .csv.")
        case _:
            raise InputError(f"its name does not end in a known format. Unpack, convert or rename it to {_FORMATS}.")
