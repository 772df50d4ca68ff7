"""A benchmark's results: one run for each method and seed, and their summary."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
import pydantic

from shotsmith.benchmarks.intervals import gain_interval, score_interval
from shotsmith.errors import InputError
from shotsmith.oracles.intervals import Interval
from shotsmith.oracles.progress import dollars
from shotsmith.programs.demos import Demo
from shotsmith.storage import PathLike, read_document, write_document

_KIND, _VERSION = "benchmark", 1
SLICES = 5


class BenchmarkSettings(pydantic.BaseModel, frozen=True):
    """What every run in one results file shares."""

    task: str
    model: str
    select_model: str | None = None
    adapter: str
    k: int
    train_size: int
    test_size: int
    retriever: str | None = None
    votes: int = 1
    max_demo_tokens: int | None = None
    temperature: float | None = None
    max_tokens: int | None = None
    reasoning_effort: str | None = None
    chat_template: bool | None = None
    rounds: int | None = None
    fingerprint: str | None = None
    """Of the user's own rows, program and metric. These six are written only where the user set them."""


class SeedResult(pydantic.BaseModel):
    """One method on one seed."""

    method: str
    planned_calls: int | None
    seed: int
    calls: int
    """The distinct requests of its selection, counted whether or not the cache had them."""
    usd: float | None
    """Paid for its selection and its test, which is less where the cache had the replies."""
    seconds: float
    unanswerable: int
    pool_size: int | None = None
    """How many demos it retrieves from."""
    chosen: str | None = None
    """The plan in words, where the method chooses among kinds of plan."""
    chose_k: bool = False
    """Whether the method was free to choose its number of demos."""
    test_calls: int | None = None
    """The distinct requests of its test, cached or not. Older files lack it."""
    proposer: str | None = None
    """The model that the user named to write instructions, or "none"."""
    instructions: str
    demos: list[Demo]
    scores: list[float]
    """One for each test row."""

    @property
    def name(self) -> str:
        return self.method if self.planned_calls is None else f"{self.method}@{self.planned_calls}"

    @property
    def score(self) -> float:
        return float(np.mean(self.scores))

    @pydantic.field_serializer("scores")
    def _compact(self, scores: list[float]) -> str:
        return " ".join(f"{score:g}" for score in scores)

    @pydantic.field_validator("scores", mode="before")
    @classmethod
    def _expand(cls, scores: Any) -> Any:
        return scores.split() if isinstance(scores, str) else scores


class Summary(pydantic.BaseModel):
    """One method over its seeds."""

    name: str
    method: str
    seeds: list[int]
    calls: float
    calls_per_answer: float | None
    """For each test row."""
    score: float
    low: float
    high: float
    """A 95% interval over the seeds and the test rows together."""
    slice_deviation: float
    """The standard deviation of the score across five slices of the test rows."""
    usd: float | None
    seconds: float


class Results(pydantic.BaseModel):
    settings: BenchmarkSettings
    credit: str
    complete: bool = False
    """False while runs that were asked for are missing, as after a cap, an error or Ctrl-C."""
    missing: list[str] = []
    calls_sent: int = 0
    usd: float | None = 0.0
    """The two totals are over every time that the benchmark was run or resumed."""
    runs: list[SeedResult] = []

    @pydantic.field_validator("runs")
    @classmethod
    def _on_the_same_rows(cls, runs: list[SeedResult]) -> list[SeedResult]:
        if len(sizes := {len(run.scores) for run in runs}) > 1 or 0 in sizes:
            raise ValueError("every run must have one score for each test row")
        return runs

    def by_name(self) -> dict[str, list[SeedResult]]:
        groups: dict[str, list[SeedResult]] = defaultdict(list)
        for run in self.runs:
            groups[run.name].append(run)
        return dict(groups)

    def summary(self) -> list[Summary]:
        return [_summarise(name, runs) for name, runs in self.by_name().items()]

    def gain(self, name: str, over: str) -> Interval:
        """One method's lead over another, paired by seed and by test row."""
        ours, theirs = ({run.seed: run.scores for run in self.by_name()[each]} for each in (name, over))
        if not (seeds := sorted(ours.keys() & theirs.keys())):
            raise InputError(f"{name} and {over} have no seed in common. Run them on the same seeds.")
        return gain_interval(*(np.array([side[seed] for seed in seeds]) for side in (ours, theirs)))

    def table(self) -> str:
        header = f"{'method':<22}{'seeds':>6}{'calls':>8}{'per answer':>12}{'accuracy':>10}  {'95% interval':<18}"
        lines = ["", f"{header}spread over slices"] if self.runs else []
        for row in self.summary():
            interval = f"{row.low:.1%} to {row.high:.1%}"
            each = "" if row.calls_per_answer is None else f"{row.calls_per_answer:.1f}"
            figures = f"{len(row.seeds):>6}{row.calls:>8,.0f}{each:>12}{row.score:>10.1%}  {interval:<18}"
            lines.append(f"{row.name:<22}{figures}{row.slice_deviation:.1%}")
        if unanswerable := sum(run.unanswerable for run in self.runs):
            lines.append(f"{unanswerable:,} test replies had no usable answer, and count as wrong.")
        lines.append(f"Cost: {self.calls_sent:,} calls, {dollars(self.usd)}.")
        if not self.complete:
            lines.append(f"The cap cut this short; runs missing: {len(self.missing)}. The same command resumes it.")
        return "\n".join(lines)

    def to_dict(self) -> dict[str, Any]:
        optional = ("temperature", "max_tokens", "reasoning_effort", "chat_template", "rounds", "fingerprint")
        unset = {name for name in optional if getattr(self.settings, name) is None}
        content = self.model_dump(mode="json", exclude={"settings": unset})
        runs = content.pop("runs")
        return {**content, "summary": [each.model_dump() for each in self.summary()], "runs": runs}

    def save(self, path: PathLike) -> None:
        write_document(path, _KIND, _VERSION, self.to_dict())

    @classmethod
    def load(cls, path: PathLike) -> "Results":
        try:
            return cls(**read_document(path, _KIND, _VERSION))
        except pydantic.ValidationError as error:
            raise InputError(f"{path} is damaged, so restore it or choose another folder: {error}") from None


def _summarise(name: str, runs: list[SeedResult]) -> Summary:
    score, low, high = score_interval(np.array([run.scores for run in runs]))
    slices = [[part.mean() for part in np.array_split(run.scores, min(SLICES, len(run.scores)))] for run in runs]
    priced = [run.usd for run in runs if run.usd is not None]
    answering = [run.test_calls / len(run.scores) for run in runs if run.test_calls is not None]
    return Summary(
        name=name,
        method=runs[0].method,
        seeds=sorted(run.seed for run in runs),
        calls=float(np.mean([run.calls for run in runs])),
        calls_per_answer=float(np.mean(answering)) if answering else None,
        score=score,
        low=low,
        high=high,
        slice_deviation=float(np.std(slices, axis=1).mean()),
        usd=math.fsum(priced) if len(priced) == len(runs) else None,
        seconds=math.fsum(run.seconds for run in runs),
    )
