"""What a benchmark gives a method, and what it gets back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import dspy

from shotsmith.benchmarks.tasks import Task
from shotsmith.optimizers.base import Optimizer
from shotsmith.optimizers.problem import NO_DEMOS
from shotsmith.oracles.estimate import Estimate
from shotsmith.oracles.evaluator import Access
from shotsmith.oracles.spending import Spending
from shotsmith.programs.exemplars import ExemplarSet
from shotsmith.programs.retrieval import Method as RetrievalMethod


@dataclass(frozen=True)
class Setup:
    """What one method gets for one seed."""

    task: Task
    rows: list[dspy.Example]
    access: Access
    k: int
    seed: int
    calls: int
    retriever: RetrievalMethod | None = None
    max_demo_tokens: int | None = None
    manual: Sequence[dict[str, Any]] = ()
    rounds: int = 1
    exact_k: bool = False
    """Whether k also binds a method that would choose its own."""

    def optimizer(self, kind: Callable[..., Optimizer], **own: Any) -> Optimizer:
        shared = {"k": self.k, "seed": self.seed, "retriever": self.retriever, "max_demo_tokens": self.max_demo_tokens}
        return kind(self.task.metric, **(self.access.as_keywords() | shared | own))


class Selection(NamedTuple):
    program: dspy.Module | None
    """None if the budget cut the method short."""
    spending: Spending
    chosen: str | None = None
    """The plan in words, where the method chooses among kinds of plan."""


class Method(NamedTuple):
    select: Callable[[Setup], Selection]
    estimate: Callable[[Setup], Estimate]
    plans_calls: bool = False
    """Whether it is set up for a number of calls."""
    fixed: bool = False
    """Whether its program is free, and the same for every seed."""
    mines: bool = False
    """Whether it runs FEEDER's search, which the methods that do pay for once."""
    chooses_k: bool = False
    tied_to_model: bool = False
    """Whether it fits something to one model's replies, so that another cannot be tested with it."""
    calls_to_answer: Callable[[int], int] = lambda k: 1
    """The most that its program makes for one row."""
    dearest: Callable[[Setup], dspy.Module] | None = None
    """A program as dear as any that it returns, if that is more than k demos."""


def of_optimizer(build: Callable[[Setup], Optimizer], plans_calls: bool = False) -> Method:
    def select(setup: Setup) -> Selection:
        compiled = build(setup).compile(setup.task.program(), setup.rows)
        report, plan = compiled.report, ExemplarSet.from_program(compiled)
        chosen = report.details.get("chosen")
        if chosen and plan == plan.without_demos():  # the confirmation may overrule the search
            chosen = NO_DEMOS
        return Selection(None if report.cut_short else compiled, report, chosen)

    def estimate(setup: Setup) -> Estimate:
        return build(setup).estimate(setup.task.program(), setup.rows)

    return Method(select, estimate, plans_calls)
