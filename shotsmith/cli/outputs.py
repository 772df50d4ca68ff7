"""What commands write into `--out`. Its files change together, and never from a checked result to an unchecked one."""

import contextlib
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dspy

from shotsmith.cli.result import EXEMPLARS_FILE
from shotsmith.cli.spec import TaskSpec
from shotsmith.cli.terminal import Output
from shotsmith.errors import InputError, StorageError, storing
from shotsmith.oracles.progress import dollars
from shotsmith.oracles.requests.budget import Budget
from shotsmith.oracles.spending import Spending
from shotsmith.pages import PAGE_FILE, page_prefix
from shotsmith.programs.exemplars import ExemplarSet
from shotsmith.programs.plan import Votes
from shotsmith.programs.structure import with_lm
from shotsmith.storage import read_json, replacing, write_document

PROGRAM_FILE, REPORT_FILE = "program.json", "report.json"
PREDICTIONS_FILE = "held-out-predictions.csv"
UNCHECKED_FOLDER = "unchecked"
STATIC_PART = "static part"


@dataclass
class OutFolder:
    path: Path
    names: tuple[str, ...]
    """Every file that the command may write. The first is the result itself, and a report comes last."""
    output: Output

    def protect(self, *inputs: Path | None) -> None:
        """Refuse if the command would replace one of its inputs."""
        targets = [folder / name for folder in (self.path, self.path / UNCHECKED_FOLDER) for name in self.names]
        for given in filter(None, inputs):
            if given.exists() and any(target.exists() and target.samefile(given) for target in targets):
                raise InputError(f"--out {self.path} would replace {given}, which this command reads. Choose another.")

    def require_writable(self) -> None:
        """Called before anything is paid for."""
        with storing(f"Cannot write in {self.path}", "Choose another --out."):
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
        if folders := [name for name in self.names if (self.path / name).is_dir()]:
            raise StorageError(f"{self.path / folders[0]} is a folder, and a file must go there. Choose another --out.")

    def write(self, fill: Callable[[Path], None], *, checked: bool) -> list[str]:
        """Replace the result by the files that `fill` writes in the folder that it is given. Returns their paths."""
        folder = self.path
        if not checked and self._holds_a_checked_result():
            folder /= UNCHECKED_FOLDER
            self.output.say(f"This result is not fully checked, so the one in {self.path} stays as it was.")
        with replacing(folder, stale=self.names if (folder / self.names[0]).exists() else ()) as draft:
            fill(draft)
            names = [name for name in self.names if (draft / name).exists()]
        self.output.say(f"Wrote {', '.join(names)} in {folder}.")
        return [str(folder / name) for name in names]

    def finish(self, fill: Callable[[Path], None], budget: Budget, *, checked: bool, **parts: Spending | None) -> None:
        """Write a result with the whole command's cost and each part's report, and print that."""
        reports = {name: part for name, part in parts.items() if part is not None}
        usd = None if any(report.usd is None for report in reports.values()) else budget.spent.usd
        cached = sum(report.cached for report in reports.values())
        content = {
            "calls": budget.spent.calls,
            "cached": cached,
            "usd": usd,
            "cut_short": any(report.cut_short for report in reports.values()),
            "checked": checked,
            **{name: report.to_dict() for name, report in reports.items()},
        }

        def with_report(draft: Path) -> None:
            fill(draft)
            write_document(draft / self.names[-1], "report", 1, content)

        self.output.say(f"\nIn all: {budget.spent.calls:,} calls, {cached:,} cache hits, {dollars(usd)}.")
        self.output.result({**content, "files": self.write(with_report, checked=checked)})

    def _holds_a_checked_result(self) -> bool:
        """In doubt it does, since that loses nothing."""
        result = self.path / self.names[0]
        with contextlib.suppress(InputError, AttributeError):
            document = read_json(result)
            origin = document.get("origin", {})
            return bool(origin.get("checked", not (document.get("cut_short") or "copied_unverified_to" in origin)))
        return result.exists()


def page_files(folder: Path, kind: str = "result") -> tuple[str, ...]:
    return tuple(page_prefix(folder, kind) + name for name in (PAGE_FILE, PREDICTIONS_FILE))


def compiled_files(folder: Path) -> tuple[str, ...]:
    return (EXEMPLARS_FILE, PROGRAM_FILE, *page_files(folder), REPORT_FILE)


def require_checks(spending: Spending) -> None:
    """A run in which the cap let nothing be checked has no result."""
    if not spending.checks and spending.stop_reason == "budget":
        notes = [note for note in spending.notes if note.startswith("Nothing was sent")]
        raise InputError(" ".join(["The cap is too small to check one row, so nothing was written. Raise it.", *notes]))


def origin_with(origin: dict[str, Any], spec: TaskSpec, *, checked: bool) -> dict[str, Any]:
    return {**origin, "checked": checked, "task": spec.model_dump(exclude_none=True)}


def save_program(compiled: dspy.Module, votes: Votes | None, spec: TaskSpec, folder: Path, *, checked: bool) -> None:
    """The set holds the votes that the program was tested under. Plain DSPy has no way to."""
    exemplars = ExemplarSet.from_program(compiled)
    origin = origin_with(exemplars.origin, spec, checked=checked)
    exemplars.replace(origin=origin, votes=exemplars.votes or votes).save(folder / EXEMPLARS_FILE)
    with_lm(compiled, None).save(folder / PROGRAM_FILE)  # an LM's settings can hold a key
