"""How large a data file may be."""

from shotsmith.errors import InputError

MAX_ROWS = 1_000_000
MAX_BYTES = 500_000_000
MAX_FIELD_CHARACTERS = 1_000_000
MAX_CELLS = 50_000_000
MAX_COLUMNS = 20_000
MAX_FIELDS = 100
MAX_DEPTH = 32

_REMEDY = "Use a sample of the rows: a few thousand are plenty."


def check_rows(count: int) -> None:
    if count > MAX_ROWS:
        raise InputError(f"it has more than the limit of {MAX_ROWS:,} rows. {_REMEDY}")


def check_bytes(size: int, *, unpacked: bool = False) -> None:
    if size > MAX_BYTES:
        verb = "unpacks to" if unpacked else "holds"
        raise InputError(f"it {verb} more than the limit of {MAX_BYTES // 10**6} MB. {_REMEDY}")


def check_cells(rows: int, columns: int) -> None:
    """Empty cells take memory too, so a small, sparse file can make a huge table."""
    if columns > MAX_COLUMNS:
        raise InputError(f"it has more than the limit of {MAX_COLUMNS:,} columns. Keep only those that you need.")
    if rows * columns > MAX_CELLS:
        raise InputError(
            f"it spans {rows:,} rows by {columns:,} columns, more than the limit of {MAX_CELLS:,} cells. "
            "Copy only the rows and columns that you need to a new file."
        )


def check_fields(count: int) -> None:
    if count > MAX_FIELDS:
        raise InputError(f"a prompt would have {count:,} fields, more than the limit of {MAX_FIELDS}. Give --input.")


def too_deep(where: str) -> InputError:
    return InputError(f"{where} nests lists and objects more than the limit of {MAX_DEPTH} deep. Flatten it.")
