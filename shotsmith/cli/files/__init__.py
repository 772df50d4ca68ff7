"""Users' data files. Each gives its rows, or an error that names the cause, the row and the remedy."""

from shotsmith.cli.files.dataset import Dataset, read_dataset
from shotsmith.cli.files.formats import read_table
from shotsmith.cli.files.names import field_name
from shotsmith.cli.files.table import Table

__all__ = ["Dataset", "Table", "field_name", "read_dataset", "read_table"]
