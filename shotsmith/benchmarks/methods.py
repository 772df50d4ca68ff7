"""The methods that a benchmark can run, each from the same rows, model and demo count."""

import dataclasses
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import dspy

from shotsmith.benchmarks import peers
from shotsmith.benchmarks.tasks import Task
from shotsmith.errors import InputError
from shotsmith.optimizers.base import Optimizer
from shotsmith.optimizers.baselines import EmbeddingSubset, PlainSearch, RandomSet
from shotsmith.optimizers.explora import Explora
from shotsmith.optimizers.feeder import Feeder
from shotsmith.optimizers.race import Race
from shotsmith.optimizers.report import Spending
from shotsmith.oracles.budget import Cost
from shotsmith.oracles.estimate import Estimate
from shotsmith.oracles.oracle import Access
from shotsmith.programs.exemplars import ExemplarSet
from shotsmith.programs.retrieval import Method as RetrievalMethod

_RATIONALE_TOKENS = 256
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

    def optimizer(self, kind: Callable[..., Optimizer], **own: Any) -> Optimizer:
        access = {field.name: getattr(self.access, field.name) for field in dataclasses.fields(self.access)}
        shared = {"k": self.k, "seed": self.seed, "retriever": self.retriever, "max_demo_tokens": self.max_demo_tokens}
        return kind(self.task.metric, **(access | shared | own))


class Selection(NamedTuple):
    program: dspy.Module | None
    """None if the budget cut the method short."""
    spending: Spending


class Method(NamedTuple):
    select: Callable[[Setup], Selection]
    estimate: Callable[[Setup], Estimate]
    plans_calls: bool = False
    """Whether it is set up for a number of calls."""


def _ours(build: Callable[[Setup], Optimizer], plans_calls: bool = False) -> Method:
    def select(setup: Setup) -> Selection:
        compiled = build(setup).compile(setup.task.program(), setup.rows)
        return Selection(None if compiled.report.cut_short else compiled, compiled.report)

    def estimate(setup: Setup) -> Estimate:
        return build(setup).estimate(setup.task.program(), setup.rows)

    return Method(select, estimate, plans_calls)


def _fixed(build: Callable[[Setup], dspy.Module]) -> Method:
    return Method(lambda setup: Selection(build(setup), Spending()), lambda setup: Estimate(Cost(), Cost()))


def _theirs(peer: peers.Peer) -> Method:
    def select(s: Setup) -> Selection:
        run = peers.run_peer(peer, s.task.program(), s.rows, s.task.metric, s.access, k=s.k, calls=s.calls, seed=s.seed)
        return Selection(*run)

    def estimate(setup: Setup) -> Estimate:
        # MIPROv2 is given more trials than calls, in the hope of repeats.
        like = METHODS["halving"].estimate(setup)
        return dataclasses.replace(like, upper=like.upper * 2)

    return Method(select, estimate, plans_calls=True)


def _explora(setup: Setup) -> Optimizer:
    """The paper's 20 validation rows suit about 500 calls. More calls buy more rows, and then more rounds."""
    return setup.optimizer(Explora, validation_size=max(2, setup.calls // 25), rounds=50, checks=setup.calls)


def _random_pool(setup: Setup) -> Selection:
    """A random pool as large as the one that FEEDER mines."""
    retriever = setup.retriever or "similar"
    mined, spending = METHODS["feeder"].select(dataclasses.replace(setup, retriever=retriever))
    if mined is None:
        return Selection(None, spending)
    rows = random.Random(setup.seed).sample(setup.rows, mined.report.details["pool"]["kept"])
    chosen = METHODS["random"].select(dataclasses.replace(setup, rows=rows, retriever=retriever))
    return Selection(chosen.program, dataclasses.replace(spending, needed=chosen.spending.needed))


def _manual(setup: Setup) -> dspy.Module:
    return ExemplarSet(demos={"self": list(setup.manual)}).apply(setup.task.program())


def _plan_and_solve(setup: Setup) -> dspy.Module:
    (predictor,) = setup.task.program().predictors()
    signature = predictor.signature.with_instructions(f"{predictor.signature.instructions} {_PLAN_AND_SOLVE}")
    if "reasoning" in signature.output_fields:
        return dspy.Predict(signature)
    return dspy.ChainOfThought(signature, rationale_field_type=str, max_tokens=_RATIONALE_TOKENS)


def _subset(rule: str) -> Method:
    return _ours(lambda setup: setup.optimizer(EmbeddingSubset, rule=rule, retriever=None))


def _search(rule: str) -> Method:
    return _ours(lambda setup: setup.optimizer(PlainSearch, rule=rule, checks=setup.calls, retriever=None), True)


METHODS: dict[str, Method] = {
    "zero-shot": _fixed(lambda setup: setup.task.program()),
    "random": _ours(lambda setup: setup.optimizer(RandomSet)),
    "race": _ours(lambda setup: setup.optimizer(Race, checks=setup.calls), True),
    "race-no-probs": _ours(lambda setup: setup.optimizer(Race, checks=setup.calls, use_probabilities=False), True),
    "explora": _ours(_explora, True),
    "feeder": _ours(lambda setup: setup.optimizer(Feeder)),
    "random-pool": Method(_random_pool, lambda setup: Estimate(Cost(), METHODS["feeder"].estimate(setup).upper)),
    "halving": _search("halving"),
    "mutation": _search("mutation"),
    "bootstrap-rs": _theirs(peers.random_search),
    "mipro": _theirs(peers.mipro),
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
    "miprov2": "mipro",
    "successive-halving": "halving",
    "zeroshot": "zero-shot",
}


def _without_rationales(setup: Setup) -> Setup:
    """Auto-CoT's rationales are the model's own."""
    return dataclasses.replace(setup, rows=[row.without(*{"reasoning"} & set(row.keys())) for row in setup.rows])


class Entry(NamedTuple):
    """A method, and the calls that it plans for if it plans for any."""

    method: str
    calls: int | None

    def __str__(self) -> str:
        return self.method if self.calls is None else f"{self.method}@{self.calls}"


def parse_entries(names: Sequence[str], default_calls: int) -> list[Entry]:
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
            peers.require_optuna()
        entries.append(Entry(method, int(calls or default_calls) if METHODS[method].plans_calls else None))
    if not entries:
        raise InputError(f"No method was named. Choose from: {', '.join(METHODS)}.")
    return list(dict.fromkeys(entries))
