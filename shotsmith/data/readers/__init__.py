"""Users' data files. Each gives its rows, or an error that names the cause, the row and the remedy."""

from shotsmith.data.readers.dataset import Dataset, Reading, read_dataset
from shotsmith.data.readers.formats import read_table
from shotsmith.data.readers.names import field_name
from shotsmith.data.readers.table import Table

__all__ = ["Dataset", "Reading", "Table", "field_name", "read_dataset", "read_table"]
