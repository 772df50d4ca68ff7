"""Programs scored side by side on the same rows."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import dspy
import numpy as np

from shotsmith.data.rows import Row, read_rows
from shotsmith.errors import InputError
from shotsmith.oracles.checks import Check, Outcome
from shotsmith.oracles.estimate import Estimate, cost_of_a_check, dry_runs
from shotsmith.oracles.evaluator import Access, Evaluator
from shotsmith.oracles.intervals import Interval, mean_interval, paired_interval
from shotsmith.oracles.metric import filled
from shotsmith.oracles.refusals import check_metric_can_read, refuse_if_uncapped
from shotsmith.oracles.requests.budget import Budget
from shotsmith.oracles.spending import Spending
from shotsmith.programs.content import demo_tokens
from shotsmith.storage import PathLike

_BLOCK = 64  # the most rows that one program answers in turn: they share a prompt's prefix
_WAVE = 1024  # rows handed to the evaluator at a time, to bound memory


@dataclass(frozen=True)
class Score:
    """One program's mean score with its 95% interval, and its paired gain over the first program."""

    score: float
    low: float
    high: float
    gain: Interval | None
    scores: list[float] = field(repr=False)
    """One for each row."""


@dataclass(kw_only=True)
class Comparison(Spending):
    """Index it by a program's name."""

    rows: int = 0
    programs: dict[str, Score] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Score:
        return self.programs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.programs)

    def gain(self, name: str, over: str) -> Interval:
        """The paired gain of any program over any other."""
        return paired_interval(self[name].scores, self[over].scores)

    def to_dict(self) -> dict[str, Any]:
        programs = {
            name: {
                "score": s.score,
                "interval": _bounds(s),
                "gain": s.gain and s.gain.mean,
                "gain_interval": _bounds(s.gain),
            }
            for name, s in self.programs.items()
        }
        return {**super().to_dict(), "programs": programs}

    def __str__(self) -> str:
        return "\n".join([self.table(), *self._closing_lines()])

    def table(self) -> str:
        if not self.programs:
            return "No row was scored by every program."
        first, width = next(iter(self.programs)), max(map(len, self.programs))
        in_percent = all(0 <= value <= 1 for each in self.programs.values() for value in each.scores)
        scale, digits, unit = (100, 1, "%") if in_percent else (1, 3, "")
        lines = [f"Scores on {self.rows:,} rows, with 95% intervals:"]
        for name, s in self.programs.items():
            mean, low, high = (f"{scale * value:.{digits}f}" for value in (s.score, s.low, s.high))
            line = f"  {name:<{width}}  {mean:>5}{unit} ({low} to {high})"
            if s.gain:
                mean, low, high = (f"{scale * value:+.{digits}f}" for value in s.gain)
                noise = ", within the noise" if s.gain.low <= 0 <= s.gain.high else ""
                line += f"  {mean:>5} ({low} to {high}) over {first}{noise}"
            lines.append(line)
        return "\n".join(lines)


def _bounds(interval: Any) -> list[float] | None:
    return [interval.low, interval.high] if interval and math.isfinite(interval.low) else None


def compare(
    programs: Mapping[str, dspy.Module],
    testset: Any,
    metric: Callable[..., Any],
    *,
    lm: dspy.BaseLM | None = None,
    budget: Budget | None = None,
    cache_dir: PathLike | None = None,
    num_threads: int = 32,
    patience: float = 60.0,
    progress: bool = True,
) -> Comparison:
    """Score each program on `testset`, with 95% intervals, and each one's paired gain over the first.

    A row is never among its own demos. If the budget runs out, the scores are for the rows that all programs answered.
    """
    return run_comparison(programs, testset, metric, Access(lm, budget, cache_dir, num_threads, patience, progress))


def run_comparison(
    programs: Mapping[str, dspy.Module], testset: Any, metric: Callable[..., Any], access: Access
) -> Comparison:
    comparison = Comparison()
    rows = _read(programs, testset, metric, access, comparison.notes)
    total = len(rows) * len(programs)
    refuse_if_uncapped(access, programs.values(), total, lambda: _cost(programs, rows, metric, access))
    scores: dict[str, dict[int, float]] = {name: {} for name in programs}
    with Evaluator.open(metric, access, "Scoring", total) as evaluator:
        variants = {name: evaluator.admit(program) for name, program in programs.items()}
        for wave in _schedule(list(programs), len(rows)):

            def record(index: int, outcome: Outcome, wave: list[tuple[str, int]] = wave) -> None:
                name, row = wave[index]
                scores[name][row] = outcome.score_or_nan

            evaluator.run([Check(variants[name], rows[row]) for name, row in wave], record)
    comparison.account_for(evaluator)
    shared = sorted(set.intersection(*map(set, scores.values())))
    comparison.rows = len(shared)
    if 0 < len(shared) < len(rows):
        comparison.notes.append(f"The scores are for a random {len(shared):,} of the {len(rows):,} rows.")
    table = filled(np.array([[scores[name][row] for row in shared] for name in programs]))
    for name, own in zip(programs, table.tolist(), strict=True) if shared else ():
        first = next(iter(comparison.programs.values()), None)
        gain = paired_interval(own, first.scores) if first else None
        comparison.programs[name] = Score(*mean_interval(own), gain, own)
    return comparison


def _schedule(names: list[str], rows: int) -> Iterator[list[tuple[str, int]]]:
    """Waves of (program, row), such that a run cut anywhere has scored a random sample of rows with every program."""
    order = np.random.default_rng(0).permutation(rows).tolist()
    done = 0
    while done < rows:
        wave, end = [], min(rows, done + _WAVE)
        while done < end:
            block = order[done : done + min(_BLOCK, 1 + done // 4)]  # a cut wastes at most a block
            wave += [(name, row) for name in names for row in block]
            done += len(block)
        yield wave


@dry_runs()
def estimate_comparison(
    programs: Mapping[str, dspy.Module], testset: Any, metric: Callable[..., Any], access: Access
) -> Estimate:
    """What `compare` would cost with an empty cache and no cap. It sends nothing."""
    return _cost(programs, _read(programs, testset, metric, access, []), metric, access)


def _read(programs: Any, testset: Any, metric: Callable[..., Any], access: Access, notes: list[str]) -> list[Row]:
    if not isinstance(programs, Mapping) or not programs:
        raise InputError('Give compare its programs by name, as in {"before": program, "after": compiled}.')
    for program in programs.values():
        access.models_of(program)
    first = next(iter(programs.values()))
    rows = read_rows(testset, "testset", first, notes)
    for program in list(programs.values())[1:]:
        read_rows([rows[0].example], "testset", program, [])
    check_metric_can_read(rows, first, metric, access)
    return rows


def _cost(programs: Mapping[str, dspy.Module], rows: list[Row], metric: Callable[..., Any], access: Access) -> Estimate:
    longest = max(rows, key=lambda row: demo_tokens(row.inputs))
    costs = (cost_of_a_check([(p, row) for row in rows[:5]], (p, longest), metric, access) for p in programs.values())
    return sum(costs, Estimate()).times(len(rows), len(rows))
