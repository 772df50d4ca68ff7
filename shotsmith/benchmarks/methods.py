"""The methods that a benchmark can run, each from the same rows, model and demo count."""

import dataclasses
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import dspy

from shotsmith.benchmarks import peers
from shotsmith.benchmarks.baselines.no_model import NoModel
from shotsmith.benchmarks.baselines.optimizers import EmbeddingSubset, PlainSearch, RandomSet
from shotsmith.benchmarks.tasks import Task
from shotsmith.errors import InputError, require_extra
from shotsmith.optimizers.auto.optimizer import Auto
from shotsmith.optimizers.base import Optimizer
from shotsmith.optimizers.explora.optimizer import Explora
from shotsmith.optimizers.feeder.optimizer import Feeder
from shotsmith.optimizers.problem import NO_DEMOS
from shotsmith.optimizers.race.optimizer import Race
from shotsmith.oracles.compare import estimate_comparison
from shotsmith.oracles.estimate import Estimate
from shotsmith.oracles.evaluator import Access
from shotsmith.oracles.spending import Spending
from shotsmith.programs.exemplars import ExemplarSet
from shotsmith.programs.retrieval import Method as RetrievalMethod

_RATIONALE_TOKENS = 256
_PEER_OVERHEAD = 40  # calls for traces and proposed instructions, which a small plan does not shrink
_PEER_NOTE = "DSPy's optimizers bootstrap until the model is right, so one that seldom is can pass the upper figure."
_PLAN_AND_SOLVE = (
    "First work out what the problem gives and what it asks, with each quantity's value, and make a plan. "
    "Then follow the plan a step at a time, checking each calculation, and give the answer."
)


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


def _ours(build: Callable[[Setup], Optimizer], plans_calls: bool = False) -> Method:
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


def _fixed(build: Callable[[Setup], dspy.Module]) -> Method:
    return Method(lambda s: Selection(build(s), Spending()), lambda s: Estimate(), fixed=True)


def _theirs(peer: peers.Peer) -> Method:
    def split(s: Setup) -> tuple[list[dspy.Example], list[dspy.Example]]:
        return peers.split(s.rows, k=s.k, calls=s.calls, seed=s.seed, max_demo_tokens=s.max_demo_tokens)

    def select(s: Setup) -> Selection:
        program, metric = s.task.program(), s.task.metric
        return Selection(*peers.run_peer(peer, program, *split(s), metric, s.access, k=s.k, calls=s.calls, seed=s.seed))

    def estimate(setup: Setup) -> Estimate:
        split(setup)  # refuses too few rows
        check = METHODS["halving"].estimate(dataclasses.replace(setup, calls=1))
        # MIPROv2 is given more trials than calls, in the hope of repeats.
        return dataclasses.replace(check.times(setup.calls, 2 * setup.calls + _PEER_OVERHEAD), notes=(_PEER_NOTE,))

    return Method(select, estimate, plans_calls=True)


def _auto(**own: bool) -> Method:
    def build(s: Setup) -> Optimizer:
        retriever = None if "static" in own else s.retriever
        return s.optimizer(Auto, k=s.k if s.exact_k else None, checks=s.calls, retriever=retriever, **own)

    return _ours(build, True)._replace(chooses_k=True, tied_to_model="static" not in own)


def _knn_fewshot(s: Setup) -> Selection:
    rows = peers.demo_rows(s.rows, s.k, s.max_demo_tokens)
    program = peers.knn_fewshot(s.task.program(), rows, s.task.metric, s.access, s.k)
    return Selection(program, Spending(), f"{s.k} demos retrieved from {len(rows):,} rows, bootstrapped for each query")


def _knn_fewshot_estimate(setup: Setup) -> Estimate:
    peers.demo_rows(setup.rows, setup.k, setup.max_demo_tokens)  # refuses too few rows
    return Estimate()


def _reanchor_program(setup: Setup) -> dspy.Module:
    return peers.ready_for_reanchor(setup.task.program(), setup.rows[: setup.k], setup.access.lm)


def _reanchor_estimate(s: Setup) -> Estimate:
    peers.split(s.rows, k=s.k, calls=s.calls, seed=s.seed, max_demo_tokens=s.max_demo_tokens)  # refuses too few rows
    calls = min(s.calls, 2 * len(s.rows))
    check = estimate_comparison({"": _reanchor_program(s)}, s.rows[-1:], s.task.metric, s.access)
    return check.times(calls, 2 * calls)  # half of its prompts also hold a schema


def _explora(setup: Setup) -> Optimizer:
    """The paper's 20 validation rows suit about 500 calls. More calls buy more rows, and then more rounds."""
    return setup.optimizer(Explora, validation_size=max(2, setup.calls // 25), rounds=50, checks=setup.calls)


def _retrieving(setup: Setup) -> Setup:
    return dataclasses.replace(setup, retriever=setup.retriever or "similar")


def _random_pool(setup: Setup) -> Selection:
    """A random pool as large as the one that FEEDER mines. The mining is in its cost, and not in its calls."""
    mined, spending, _ = METHODS["feeder"].select(_retrieving(setup))
    if mined is None:
        return Selection(None, spending)
    rows = random.Random(setup.seed).sample(setup.rows, max(setup.k, mined.report.details["pool"]["kept"]))
    program, own, _ = METHODS["random"].select(_retrieving(dataclasses.replace(setup, rows=rows)))
    usd = None if spending.usd is None or own.usd is None else spending.usd + own.usd
    return Selection(program, dataclasses.replace(own, usd=usd, seconds=spending.seconds + own.seconds))


def _random_pool_estimate(setup: Setup) -> Estimate:
    return METHODS["feeder"].estimate(_retrieving(setup)) + METHODS["random"].estimate(_retrieving(setup))


def _manual(setup: Setup) -> dspy.Module:
    if not setup.manual:
        raise InputError("The method 'manual' needs its demos. Give them in a file, with --manual-demos.")
    program = setup.task.program()
    fields = list(program.predictors()[0].signature.fields)
    for number, demo in enumerate(setup.manual, 1):
        if lacking := [name for name in fields if demo.get(name) in (None, "")]:
            raise InputError(
                f"Manual demo {number} has no {' and no '.join(lacking)}. "
                f"For {setup.task.name}, fill the columns {', '.join(fields)}."
            )
    return ExemplarSet(demos={"self": [{name: demo[name] for name in fields} for demo in setup.manual]}).apply(program)


def _plan_and_solve(setup: Setup) -> dspy.Module:
    (predictor,) = setup.task.program().predictors()
    signature = predictor.signature.with_instructions(f"{predictor.signature.instructions} {_PLAN_AND_SOLVE}")
    if "reasoning" in signature.output_fields:
        return dspy.Predict(signature)
    # A label task's limit leaves no room for the plan. A reasoning model has no limit, and needs none.
    limit = setup.access.lm and setup.access.lm.kwargs.get("max_tokens")
    room = {"max_tokens": max(limit, _RATIONALE_TOKENS)} if limit else {}
    return dspy.ChainOfThought(signature, rationale_field_type=str, **room)


def _subset(rule: str) -> Method:
    return _ours(lambda setup: setup.optimizer(EmbeddingSubset, rule=rule, retriever=None))


def _search(rule: str) -> Method:
    return _ours(lambda setup: setup.optimizer(PlainSearch, rule=rule, checks=setup.calls, retriever=None), True)


METHODS: dict[str, Method] = {
    "zero-shot": _fixed(lambda setup: setup.task.program()),
    "random": _ours(lambda setup: setup.optimizer(RandomSet)),
    "no-model": _ours(lambda setup: setup.optimizer(NoModel, retriever=None))._replace(calls_to_answer=lambda k: 0),
    "auto": _auto(),
    "auto-no-probs": _auto(use_probabilities=False),
    "auto-static": _auto(static=True),
    "race": _ours(lambda setup: setup.optimizer(Race, checks=setup.calls), True),
    "race-no-probs": _ours(lambda setup: setup.optimizer(Race, checks=setup.calls, use_probabilities=False), True),
    "explora": _ours(_explora, True),
    "feeder": _ours(lambda setup: setup.optimizer(Feeder, rounds=setup.rounds))._replace(mines=True),
    "random-pool": Method(_random_pool, _random_pool_estimate, mines=True),
    "halving": _search("halving"),
    "mutation": _search("mutation"),
    "bootstrap-rs": _theirs(peers.random_search),
    "mipro": _theirs(peers.mipro),
    "knn-fewshot": Method(_knn_fewshot, _knn_fewshot_estimate, calls_to_answer=lambda k: k + 1),
    "reanchor": _theirs(peers.reanchor)._replace(
        estimate=_reanchor_estimate, tied_to_model=True, dearest=_reanchor_program
    ),
    "manual": _fixed(_manual),
    "plan-and-solve": _fixed(_plan_and_solve),
    "knn": _ours(lambda setup: setup.optimizer(RandomSet, retriever="similar")),
    "mmr": _ours(lambda setup: setup.optimizer(RandomSet, retriever="diverse")),
    "facility-location": _subset("facility-location"),
    "graph-cut": _subset("graph-cut"),
    "auto-cot": Method(
        lambda setup: _subset("auto-cot").select(_without_rationales(setup)),
        lambda setup: _subset("auto-cot").estimate(_without_rationales(setup)),
    ),
}
_ALIASES = {
    "bootstrapfewshotwithrandomsearch": "bootstrap-rs",
    "random-search": "bootstrap-rs",
    "knnfewshot": "knn-fewshot",
    "miprov2": "mipro",
    "successive-halving": "halving",
    "zeroshot": "zero-shot",
}


def _without_rationales(setup: Setup) -> Setup:
    """Auto-CoT's rationales are the model's own."""
    return dataclasses.replace(setup, rows=[row.without(*{"reasoning"} & set(row.keys())) for row in setup.rows])


class PlannedMethod(NamedTuple):
    """A method, and the calls that it plans for if it plans for any."""

    method: str
    calls: int | None

    def __str__(self) -> str:
        return self.method if self.calls is None else f"{self.method}@{self.calls}"

    def planned(self, calls: int) -> "PlannedMethod":
        """With these calls, if it plans for calls and its name gave none."""
        return PlannedMethod(self.method, self.calls or calls) if METHODS[self.method].plans_calls else self


def parse_methods(names: Sequence[str]) -> list[PlannedMethod]:
    """Read names such as "random", "race" and "mipro@4800"."""
    entries = []
    for name in names:
        method, at, calls = name.strip().lower().replace("_", "-").partition("@")
        method = _ALIASES.get(method, method)
        if method not in METHODS:
            raise InputError(f"There is no method named {name!r}. Choose from: {', '.join(METHODS)}.")
        if at and not (METHODS[method].plans_calls and calls.isdecimal() and int(calls) > 0):
            planners = ", ".join(key for key, each in METHODS.items() if each.plans_calls)
            raise InputError(f"Cannot read {name!r}. Only {planners} take a number of calls, as in race@600.")
        if method == "mipro":
            require_extra("MIPROv2", "bench", "optuna")
        entries.append(PlannedMethod(method, int(calls) if at else None))
    if not entries:
        raise InputError(f"No method was named. Choose from: {', '.join(METHODS)}.")
    return list(dict.fromkeys(entries))
