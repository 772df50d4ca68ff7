"""Parquet."""

from pathlib import Path
from typing import Any

from shotsmith.data.readers import limits
from shotsmith.data.readers.table import Cells
from shotsmith.data.readers.values import plain_value
from shotsmith.errors import InputError

_BATCH_ROWS = 256


def read_parquet(path: Path, verbatim: bool) -> Cells:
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
                columns = (column.to_pylist() for column in batch.columns)
                rows += zip(*(each if verbatim else map(plain_value, each) for each in columns), strict=True)
    except RecursionError:
        raise limits.too_deep("a column") from None
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"it is damaged, or is not a Parquet file ({error}). Export it again.") from None
    return Cells(list(enumerate(rows, start=1)), headers)
