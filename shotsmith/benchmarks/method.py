"""What a benchmark gives a method, and what it gets back."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import dspy

from shotsmith.benchmarks.tasks import Task
from shotsmith.errors import InputError
from shotsmith.optimizers.base import Optimizer
from shotsmith.optimizers.forecast import UNSEEN_FIELD
from shotsmith.optimizers.problem import NO_DEMOS
from shotsmith.oracles.estimate import Estimate
from shotsmith.oracles.evaluator import Access
from shotsmith.oracles.spending import Spending
from shotsmith.programs.content import demo_tokens
from shotsmith.programs.exemplars import ExemplarSet
from shotsmith.programs.retrieval import Method as RetrievalMethod
from shotsmith.programs.structure import clone, field_types, sole_predictor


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
    proposer: dspy.BaseLM | Literal[False] | None = None

    def optimizer(self, kind: Callable[..., Optimizer], **own: Any) -> Optimizer:
        shared = {"k": self.k, "seed": self.seed, "retriever": self.retriever, "max_demo_tokens": self.max_demo_tokens}
        return kind(self.task.metric, **(self.access.as_keywords() | shared | own))

    @property
    def rows_are_demos(self) -> bool:
        """Whether the rows hold every field of the program, so that no demo needs a traced run."""
        return all(name in self.rows[0] for name in field_types(self.task.program()))

    def simple_program(self, method: str) -> tuple[dspy.Module, dspy.Predict]:
        """A copy of the program and its predictor, for a method that can change no other kind."""
        if (predictor := sole_predictor(program := self.task.program())) is None:
            raise InputError(f"The method {method!r} needs a plain Predict or ChainOfThought. Leave it out.")
        return program, predictor

    def sample_programs(self, k: int, most: int) -> list[dspy.Module]:
        """For estimates: the program with `k` demos of the usual length, and with the `most` longest."""
        bound, programs = self.max_demo_tokens or math.inf, [self.task.program(), self.task.program()]
        for usual, longest in zip(*(program.predictors() for program in programs), strict=True):
            filled = ({name: row.get(name, UNSEEN_FIELD) for name in usual.signature.fields} for row in self.rows)
            demos = sorted(filled, key=demo_tokens)
            if self.rows_are_demos and sum(map(demo_tokens, demos[:k])) > bound:
                raise InputError(f"No {k} of these rows fit in --max-demo-tokens {bound}. Raise it, or lower --k.")
            short = [demo for demo in demos if demo_tokens(demo) * k <= bound]
            usual.demos = demos[max(0, (len(short) - k) // 2) :][:k]
            longest.demos = [demo for demo in reversed(demos) if demo_tokens(demo) <= bound][:most]
        return programs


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
    rewrites: bool = False
    """Whether the proposer may write its instructions."""
    calls_to_answer: Callable[[int], int] = lambda k: 1
    """The most that its program makes for one row."""
    dearest: Callable[[Setup], dspy.Module] | None = None
    """A program as dear as any that it returns, if that is more than k demos."""


def with_longer_instructions(program: dspy.Module, tokens: int) -> dspy.Module:
    """For estimates: a copy that costs as much as one whose instructions were rewritten."""
    program = clone(program)
    for predictor in program.predictors():
        predictor.signature = predictor.signature.with_instructions(predictor.signature.instructions + " word" * tokens)
    return program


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
