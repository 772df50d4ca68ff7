"""What commands write into `--out`."""

import tempfile
from pathlib import Path
from typing import Any

import dspy

from shotsmith.cli.terminal import Output
from shotsmith.errors import StorageError
from shotsmith.oracles.progress import dollars
from shotsmith.oracles.requests.budget import Budget
from shotsmith.oracles.spending import Spending
from shotsmith.programs.exemplars import ExemplarSet
from shotsmith.programs.structure import clone
from shotsmith.storage import write_document, write_text

EXEMPLARS_FILE, PROGRAM_FILE, REPORT_FILE = "exemplars.json", "program.json", "report.json"


def require_writable(out: Path) -> None:
    """Called before anything is paid for."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise StorageError(f"Cannot write in the folder {out}: {error.strerror}. Choose another --out.") from None


def exemplars_path(path: Path) -> Path:
    return path / EXEMPLARS_FILE if path.is_dir() else path


def load_exemplars(path: Path) -> ExemplarSet:
    return ExemplarSet.load(exemplars_path(path))


def save_program(compiled: dspy.Module, recipe: dict[str, Any], out: Path) -> list[str]:
    exemplars = ExemplarSet.from_program(compiled)
    exemplars.model_copy(update={"origin": {**exemplars.origin, "task": recipe}}).save(out / EXEMPLARS_FILE)
    portable = clone(compiled)
    portable.set_lm(None)  # an LM's settings can hold a key
    with tempfile.TemporaryDirectory() as folder:  # DSPy's own save is not atomic
        portable.save(draft := Path(folder, PROGRAM_FILE))
        write_text(out / PROGRAM_FILE, draft.read_text(encoding="utf-8"))
    return [EXEMPLARS_FILE, PROGRAM_FILE]


def finish(output: Output, out: Path, files: list[str], budget: Budget, **parts: Spending | None) -> None:
    """Write and print the whole command's cost, with each part's report."""
    reports = {name: part for name, part in parts.items() if part is not None}
    usd = None if any(report.usd is None for report in reports.values()) else budget.spent.usd
    cached = sum(report.cached for report in reports.values())
    content = {
        "calls": budget.spent.calls,
        "cached": cached,
        "usd": usd,
        "cut_short": any(report.cut_short for report in reports.values()),
        **{name: report.to_dict() for name, report in reports.items()},
    }
    write_document(out / REPORT_FILE, "report", 1, content)
    files = [*files, REPORT_FILE]
    output.say(f"\nIn all: {budget.spent.calls:,} calls, {cached:,} cache hits, {dollars(usd)}.")
    output.say(f"Wrote {', '.join(files)} in {out}.")
    output.result({**content, "files": [str(out / name) for name in files]})
