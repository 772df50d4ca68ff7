"""What `predict` writes: the user's own rows and columns, then the answers."""

import codecs
import tempfile
from pathlib import Path
from typing import Any

from shotsmith.cli.outputs import compiled_files
from shotsmith.data.readers import field_name
from shotsmith.data.readers.unlabelled import Unlabelled
from shotsmith.data.writers import SUFFIXES, require_fit, write_table
from shotsmith.errors import InputError, StorageError, storing
from shotsmith.oracles.predict import Predictions


class PredictionsFile:
    def __init__(self, path: Path | None, source: Path, data: Unlabelled, *, protected: Path) -> None:
        """It replaces neither `source` nor the result in the folder `protected`."""
        suffix = source.suffix if source.suffix.lower() in SUFFIXES else ".csv"
        self.path = path or Path(f"{source.stem}-predictions{suffix}")
        self._headers, self._rows = data.table.headers, [list(row.values()) for row in data.table.rows]
        # Whatever reads the source should read this, so it keeps the separator, and UTF-8 that had no mark gets none.
        self._separator = data.separator if data.separator in (";", "|") else ","
        self._bom = not (source.suffix.lower() in (".csv", ".tsv") and _is_unmarked_utf8(source))
        for read in (source, *(protected / name for name in compiled_files(protected))):
            if self.path.exists() and read.exists() and self.path.samefile(read):
                raise InputError(f"--out would replace {read}, which must be kept. Choose another.")
        require_fit(self.path, self._headers, self._rows)

    def require_writable(self) -> None:
        with storing(f"Cannot write {self.path}", "Choose another --out."):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path.parent).close()
        if self.path.is_dir():
            raise StorageError(f"{self.path} is a folder. Give --out a file's name.")

    def write(self, predictions: Predictions) -> list[str]:
        """Returns the headers that it added."""
        found = list(predictions)
        outputs = dict.fromkeys(name for each in found for name in each.values)
        columns: list[tuple[str, list[Any]]] = [(name, [each.values.get(name) for each in found]) for name in outputs]
        if any(each.confidence is not None for each in found):
            columns.append(("confidence", [each.confidence and round(each.confidence, 4) for each in found]))
        columns.append(("unanswered", [each.unanswered for each in found]))
        taken, added = set(map(field_name, self._headers)), []
        for name, _ in columns:
            while field_name(name) in taken:
                name = f"predicted_{name}"
            taken.add(field_name(name))
            added.append(name)
        rows = [[*own, *new] for own, *new in zip(self._rows, *(cells for _, cells in columns), strict=True)]
        write_table(self.path, [*self._headers, *added], rows, separator=self._separator, bom=self._bom)
        return added


def _is_unmarked_utf8(path: Path) -> bool:
    content = path.read_bytes()
    return not content.startswith(codecs.BOM_UTF8) and content.decode(errors="replace").encode() == content
