"""A pool mined by FEEDER."""

from collections.abc import Iterable
from typing import Any

import dspy

from shotsmith.errors import InputError
from shotsmith.optimizers.report import Report
from shotsmith.oracles.requests.cache import digest
from shotsmith.programs.demos import loaded_row, stored, typed_fields
from shotsmith.storage import PathLike, read_document, write_document

_KIND, _VERSION = "pool", 1


def row_id(example: dspy.Example) -> str:
    """Changes with any of a row's values, so that an edited row counts as new."""
    return digest(stored(example))[:20]


class Pool(list[dspy.Example]):
    """The rows that were kept: a trainset for any DSPy optimizer.

    `covered_by` maps each removed row's id to the ids of the rows that it was answered right with.
    """

    def __init__(
        self,
        rows: Iterable[dspy.Example] = (),
        covered_by: dict[str, list[str]] | None = None,
        origin: dict[str, Any] | None = None,
        report: Report | None = None,
    ) -> None:
        super().__init__(rows)
        self.covered_by, self.origin, self.report = covered_by or {}, origin or {}, report

    def save(self, path: PathLike) -> None:
        content = {
            "origin": self.origin,
            "inputs": sorted({name for row in self for name in row.inputs()}),
            "rows": [stored(row) for row in self],
            "typed": typed_fields(self),
            "covered_by": self.covered_by,
        }
        write_document(path, _KIND, _VERSION, content)

    @classmethod
    def load(cls, path: PathLike) -> "Pool":
        content = read_document(path, _KIND, _VERSION)
        try:
            rows = [loaded_row(row, content["inputs"], content.get("typed", ())) for row in content["rows"]]
            return cls(rows, dict(content["covered_by"]), content["origin"])
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged ({error!r}). Restore it, or mine again.") from None
