"""Parquet."""

from pathlib import Path
from typing import Any

from shotsmith.data.readers import limits
from shotsmith.data.readers.table import Table, build_table
from shotsmith.data.readers.values import as_text
from shotsmith.errors import InputError

_BATCH_ROWS = 256


def read_parquet(path: Path, notes: list[str]) -> Table:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            about = file.metadata
            limits.check_rows(about.num_rows)
            limits.check_cells(about.num_rows, about.num_columns)
            stated = sum(about.row_group(i).total_byte_size for i in range(about.num_row_groups))
            limits.check_bytes(stated, unpacked=True)
            headers = [name.strip() for name in file.schema_arrow.names]
            rows: list[tuple[Any, ...]] = []
            size = 0
            for batch in file.iter_batches(_BATCH_ROWS):
                # The stated size counts a repeated value once.
                size += batch.nbytes
                limits.check_bytes(size, unpacked=True)
                rows += zip(*(map(_plain, column.to_pylist()) for column in batch.columns), strict=True)
    except RecursionError:
        raise limits.too_deep("a column") from None
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"it is damaged, or is not a Parquet file ({error}). Export it again.") from None
    return build_table(headers, list(enumerate(rows, start=1)), notes)


def _plain(value: Any) -> Any:
    """Dates and decimals, which JSON lacks, become text."""
    if value is None or isinstance(value, str | int | float | bytes):
        return value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return as_text(value)
