"""The test on held-out rows that ends `compile` and `transfer`, and its share of the budget."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import dspy

from shotsmith.benchmarks.baselines.optimizers import RandomSet
from shotsmith.cli.outputs import STATIC_PART, OutFolder, page_files, require_checks, save_program
from shotsmith.cli.result_view import ResultView
from shotsmith.cli.splits import HoldOut
from shotsmith.cli.task import FileTask
from shotsmith.optimizers.allowance import checks_within
from shotsmith.optimizers.problem import NO_DEMOS
from shotsmith.optimizers.report import Report
from shotsmith.optimizers.transfer import RANDOM
from shotsmith.oracles.compare import Comparison, estimate_comparison, run_comparison
from shotsmith.oracles.estimate import Estimate
from shotsmith.oracles.evaluator import Access
from shotsmith.oracles.requests.budget import Cost
from shotsmith.programs.as_tested import ModelSettings
from shotsmith.programs.plan import Plan, Votes
from shotsmith.programs.structure import with_demos

_RANDOM_SETS = 5
_RANDOM_POOL = 500
_SHARE = 0.4  # of a tight budget; the search plans for the rest


class _RandomSets(RandomSet):
    """Several sets, so that one lucky one does not stand for all. Each row gets one of them."""

    def _traces(self, k: int) -> int:
        return _RANDOM_SETS * k


class HeldOutTest:
    """Scores `contenders` programs beside no demos and random demos, on as many rows as the caps allow."""

    def __init__(
        self,
        task: FileTask,
        split: HoldOut,
        access: Access,
        teacher: dspy.Module | None,
        *,
        contenders: int,
        votes: int = 1,
        **demos: Any,
    ) -> None:
        """`demos` are the `k`, `seed` and `max_demo_tokens` of the random sets."""
        self._task, self._pool, self._access = task, split.train[:_RANDOM_POOL], access
        self._teacher = teacher  # the random demos have it too, or the gain would be the teacher's
        self._blank = Plan.of(task.program).without_demos()
        self._votes = Votes(n=votes) if votes > 1 else None
        self.rows = split.test
        self._spec = task.spec.model_copy(update={"split": split.spec, "lm": ModelSettings.of(access.lm)})
        quiet: dict[str, Any] = access.as_keywords() | {"progress": False}
        self._random = _RandomSets(task.metric, retriever="random", **demos, **quiet)
        self._checks_a_row = (2 + contenders) * votes
        self._sample = self._pool[: self._random.k]
        self._traces = self._random.estimate(task.program, self._pool, teacher=teacher)
        each = self._cost_of(self._pool[:5]).for_planning
        self._per_check = {name: getattr(each, name) / len(self._pool[:5]) for name in Cost.__slots__}
        affordable = checks_within(access.budget_in_force().limits, self._traces.expected, self._per_check)
        left = affordable - min(len(self.rows) * self._checks_a_row, affordable * _SHARE)
        self.checks_left: int | None = max(1, int(left)) if access.is_capped and affordable < math.inf else None
        """What the caps leave for the search, if they bind."""

    @property
    def waits(self) -> int:
        """By batch: one for the test, and one if the random demos need traces."""
        return 1 + bool(self._traces.calls)

    def estimate(self) -> Estimate:
        checks = self._checks_a_row
        return self._traces + self._cost_of(self.rows).times(checks, checks) if self.rows else Estimate()

    def run_and_save(self, contenders: Mapping[str, dspy.Module], search: Report, folder: OutFolder) -> None:
        """The last contender is the result. It is paid for, so it is saved even if the test fails."""
        require_checks(search)
        folder.output.say(f"{search}\n")
        *others, (name, result) = contenders.items()
        if (plan := Plan.of(result)) != plan.static():
            contenders = {**dict(others), STATIC_PART: plan.static().apply(result), name: result}
            folder.output.say(
                "Plain DSPy and `export` take only this plan's static part. shotsmith.load runs all of it."
            )
        comparison, checked, outcome = None, False, "The held-out test did not finish, so no gain is claimed."
        try:
            comparison = self._run(contenders, search)
            folder.output.say(outcome := _describe(comparison, name, len(self.rows)))
            checked = bool(comparison and comparison.rows) if self.rows else not search.cut_short
        finally:
            untested = [] if comparison and comparison.rows else [outcome]
            view = ResultView(self._voting(result), self._task, self._access, comparison, search, untested)

            def save(draft: Path) -> None:
                save_program(result, self._votes, self._spec, draft, checked=checked)
                view.write(draft, page_files(folder.path))

            folder.output.say(view)
            folder.finish(save, self._access.budget_in_force(), checked=checked, search=search, test=comparison)

    def _run(self, contenders: Mapping[str, dspy.Module], search: Report) -> Comparison | None:
        """The test gets all that the search left. A cap on calls sets its size, and any other ends it when it binds."""
        calls = self._access.budget_in_force().limits.get("calls", math.inf)
        # The search's requests count even if they were cached, so that the same command tests the same rows.
        room = (calls - search.needed - self._traces.calls) / (self._checks_a_row * max(1, self._per_check["calls"]))
        if not (rows := self.rows[: int(max(0, min(len(self.rows), room)))]):
            return None
        blank = self._blank.apply(self._task.program)
        drawn = Plan.of(self._random.compile(blank, self._pool, teacher=self._teacher))
        shared = {name: spec.replace(sets=_RANDOM_SETS) for name, spec in drawn.retrieval.items()}
        programs = {NO_DEMOS: blank, RANDOM: drawn.replace(retrieval=shared).apply(blank), **contenders}
        programs = {name: self._voting(program) for name, program in programs.items()}
        return run_comparison(programs, rows, self._task.metric, self._access)

    def _voting(self, program: dspy.Module) -> dspy.Module:
        return Plan(demos={}, votes=self._votes).voting(program)

    def _cost_of(self, rows: list[dspy.Example]) -> Estimate:
        """One program, with some demos, on these rows."""
        program = with_demos(self._task.program, dict.fromkeys(self._blank.demos, self._sample))
        return estimate_comparison({"": program}, rows, self._task.metric, self._access)


def _describe(test: Comparison | None, best: str, held_out: int) -> str:
    if not held_out:
        return "No rows were held out, so no gain is claimed. Hold some out with --test-size."
    if not (test and test.rows):
        return f"The cap left no room to test the {held_out:,} held-out rows, so no gain is claimed. Raise it."
    lines = [f"Held-out test. {test.table()}"]
    gain = test.gain(best, over=RANDOM)
    mean, low, high = (test.figure(value, "+") for value in gain)
    noise = ", which is within the noise" if gain.low <= 0 <= gain.high else ""
    lines.append(f"Gain of {best} over {RANDOM}: {mean}{' points' * test.in_percent} ({low} to {high}){noise}.")
    lost = {name: sum(bool(answer.unanswerable) for answer in test[name].answers) for name in test}
    if counts := ", ".join(f"{count:,} for {name}" for name, count in lost.items() if count):
        lines.append(f"Rows with no usable answer count as wrong: {counts}.")
    if test.rows < held_out:
        remedy = "Run the same command again to resume." if test.cut_short else "Raise it to test them all."
        lines.append(f"The cap left room for only {test.rows:,} of the {held_out:,} held-out rows. {remedy}")
    return "\n".join(lines)
