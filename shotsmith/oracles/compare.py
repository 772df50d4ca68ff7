"""Programs scored side by side on the same rows."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import dspy
import numpy as np

from shotsmith.data.rows import Row, read_rows
from shotsmith.errors import InputError
from shotsmith.oracles.answers import Answer, columns
from shotsmith.oracles.checks import Check, Outcome
from shotsmith.oracles.confusion import Confusion, label_outputs
from shotsmith.oracles.estimate import Estimate, cost_of_a_check, dry_runs
from shotsmith.oracles.evaluator import Access, Evaluator
from shotsmith.oracles.intervals import Interval, mean_interval, paired_interval
from shotsmith.oracles.metric import filled
from shotsmith.oracles.refusals import check_metric_can_read, refuse_if_uncapped
from shotsmith.oracles.requests.batches.sender import MOST_LINES
from shotsmith.oracles.requests.budget import Budget
from shotsmith.oracles.spending import Spending
from shotsmith.oracles.tracking import traced_only_with
from shotsmith.pages import render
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
    answers: list[Answer] = field(default_factory=list, repr=False)
    """These two have one entry for each row."""
    label_outputs: dict[str, bool] = field(default_factory=dict, repr=False)
    predictor_inputs: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False, compare=False)
    """What each predictor was given on one of the rows. It is empty if the program never had to run."""


@dataclass(kw_only=True)
class Comparison(Spending):
    """Index it by a program's name."""

    rows: int = 0
    programs: dict[str, Score] = field(default_factory=dict)
    scored: list[Row] = field(default_factory=list, repr=False)
    """The rows, in the test set's order."""

    def __getitem__(self, name: str) -> Score:
        return self.programs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.programs)

    def gain(self, name: str, over: str) -> Interval:
        """The paired gain of any program over any other."""
        return paired_interval(self[name].scores, self[over].scores)

    def predictions(self, *names: str) -> Iterator[dict[str, Any]]:
        """A dict for each row: its own fields, then the outputs, score and reply of the named programs, or of all."""
        own = dict.fromkeys(field for row in self.scored for field in row.example)
        cells = [columns(name, self[name].answers, self[name].scores) for name in names or self]
        for row, *each in zip(self.scored, *cells, strict=True):
            yield {name: row.example.get(name) for name in own} | {k: v for part in each for k, v in part.items()}

    def to_frame(self) -> Any:
        """`predictions()` as a pandas frame, indexed by each row's place in the test set."""
        try:
            import pandas
        except ImportError:
            raise InputError("to_frame needs pandas. Install it, or use predictions(), which gives dicts.") from None
        return pandas.DataFrame(self.predictions(), index=[row.place for row in self.scored])

    def confusions(self, name: str) -> list[Confusion]:
        """One for each of a program's outputs that is a label or a list of labels."""
        answers, outputs = self[name].answers, self[name].label_outputs
        given = {output for answer in answers for output in answer.values}
        return [Confusion(output, many, self.scored, answers) for output, many in outputs.items() if output in given]

    def wrong(self, name: str) -> list[int]:
        """The places in `scored` of the rows where a program fell short of full marks, the worst first."""
        scores, answers = self[name].scores, self[name].answers
        full = 1 if self.in_percent else max(max(each.scores) for each in self.programs.values())
        short = (index for index, score in enumerate(scores) if score < full or answers[index].unanswerable)
        return sorted(short, key=scores.__getitem__)

    @cached_property
    def in_percent(self) -> bool:
        return all(0 <= value <= 1 for each in self.programs.values() for value in each.scores)

    def figure(self, value: float, sign: str = "") -> str:
        """A score, or with the sign "+" a gain. It is in percent if the metric runs from 0 to 1."""
        return f"{100 * value:{sign}.1f}" if self.in_percent else f"{value:{sign}.3f}"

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
        spending = {each.name: getattr(self, each.name) for each in dataclasses.fields(Spending)}
        return {**Spending(**spending).to_dict(), "rows": self.rows, "programs": programs}

    def _repr_html_(self) -> str:
        return render("notebook.html", test=self, search=None)

    def __str__(self) -> str:
        return "\n".join([self.table(), *self.closing_lines()])

    def table(self) -> str:
        if not self.programs:
            return "No row was scored by every program."
        first, width = next(iter(self.programs)), max(map(len, self.programs))
        lines = [f"Scores on {self.rows:,} rows, with 95% intervals:"]
        for name, s in self.programs.items():
            mean, low, high = map(self.figure, (s.score, s.low, s.high))
            line = f"  {name:<{width}}  {mean:>5}{'%' * self.in_percent} ({low} to {high})"
            if s.gain:
                mean, low, high = (self.figure(value, "+") for value in s.gain)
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
    batch: bool = False,
) -> Comparison:
    """Score each program on `testset`, with 95% intervals, and each one's paired gain over the first.

    A row is never among its own demos. If the budget runs out, the scores are for the rows that all programs answered.
    """
    access = Access(lm, budget, cache_dir, num_threads, patience, progress, batch)
    return run_comparison(programs, testset, metric, access)


@traced_only_with("log_traces_from_eval")
def run_comparison(
    programs: Mapping[str, dspy.Module], testset: Any, metric: Callable[..., Any], access: Access
) -> Comparison:
    comparison = Comparison()
    rows = _read(programs, testset, metric, access, comparison.notes)
    total = len(rows) * len(programs)
    refuse_if_uncapped(access, programs.values(), total, lambda: cost_on_rows(programs, rows, metric, access))
    scores: dict[str, dict[int, float]] = {name: {} for name in programs}
    answers: dict[tuple[str, int], Answer] = {}
    inputs: dict[str, dict[str, dict[str, Any]]] = {}
    with Evaluator.open(metric, access, "Scoring", total) as evaluator:
        variants = {name: evaluator.admit(program) for name, program in programs.items()}
        for wave in _schedule(list(programs), len(rows), MOST_LINES if access.batch else _WAVE):

            def record(index: int, outcome: Outcome, wave: list[tuple[str, int]] = wave) -> None:
                name, row = wave[index]
                scores[name][row], answers[name, row] = outcome.score_or_nan, Answer.of(outcome)
                if not inputs.get(name):
                    inputs[name] = {predictor: given for predictor, (_, given, _) in outcome.steps}

            evaluator.run([Check(variants[name], rows[row]) for name, row in wave], record)
    comparison.account_for(evaluator)
    shared = sorted(set.intersection(*map(set, scores.values())))
    comparison.rows, comparison.scored = len(shared), [rows[row] for row in shared]
    if 0 < len(shared) < len(rows):
        comparison.notes.append(f"The scores are for a random {len(shared):,} of the {len(rows):,} rows.")
    table = filled(np.array([[scores[name][row] for row in shared] for name in programs]))
    for name, own in zip(programs, table.tolist(), strict=True) if shared else ():
        first = next(iter(comparison.programs.values()), None)
        gain = paired_interval(own, first.scores) if first else None
        given, outputs = [answers[name, row] for row in shared], label_outputs(programs[name], rows)
        comparison.programs[name] = Score(*mean_interval(own), gain, own, given, outputs, inputs[name])
    return comparison


def _schedule(names: list[str], rows: int, width: int) -> Iterator[list[tuple[str, int]]]:
    """Waves of (program, row), such that a run cut anywhere has scored a random sample of rows with every program."""
    order = np.random.default_rng(0).permutation(rows).tolist()
    done = 0
    while done < rows:
        wave, end = [], min(rows, done + width)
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
    return cost_on_rows(programs, _read(programs, testset, metric, access, []), metric, access)


def _read(programs: Any, testset: Any, metric: Callable[..., Any], access: Access, notes: list[str]) -> list[Row]:
    if not isinstance(programs, Mapping) or not programs:
        raise InputError('Give compare its programs by name, as in {"before": program, "after": compiled}.')
    for program in programs.values():
        access.require_fitting_heads(program)
    if isinstance(testset, list) and testset and isinstance(testset[0], Row):
        return testset
    first = next(iter(programs.values()))
    rows = read_rows(testset, "testset", first, notes)
    for program in list(programs.values())[1:]:
        read_rows([rows[0].example], "testset", program, [])
    check_metric_can_read(rows, first, metric, access)
    return rows


def cost_on_rows(
    programs: Mapping[str, dspy.Module], rows: list[Row], metric: Callable[..., Any], access: Access
) -> Estimate:
    longest = max(rows, key=lambda row: demo_tokens(row.inputs))
    costs = (
        cost_of_a_check([(p, row) for row in rows[:5]], (p, longest), metric, access, len(rows))
        for p in programs.values()
    )
    return sum(costs, Estimate()).times(len(rows), len(rows))
