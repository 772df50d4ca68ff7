"""The methods that a benchmark can run, each from the same rows, model and demo count."""

import dataclasses
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

import dspy

from shotsmith.benchmarks.baselines import written
from shotsmith.benchmarks.baselines.no_model import NoModel
from shotsmith.benchmarks.baselines.optimizers import EmbeddingSubset, RandomSet
from shotsmith.benchmarks.baselines.searching import Case, Lens, PlainSearch, PromptPG, Search
from shotsmith.benchmarks.method import Method, Selection, Setup, of_optimizer
from shotsmith.benchmarks.peers import bootstrapping, reanchor, reflecting
from shotsmith.errors import InputError, require_extra
from shotsmith.optimizers.auto.optimizer import Auto
from shotsmith.optimizers.base import Optimizer
from shotsmith.optimizers.explora.optimizer import Explora
from shotsmith.optimizers.feeder.optimizer import Feeder
from shotsmith.optimizers.race.optimizer import Race
from shotsmith.oracles.estimate import Estimate
from shotsmith.oracles.spending import Spending


def _fixed(build: Callable[[Setup], dspy.Module]) -> Method:
    return Method(lambda s: Selection(build(s), Spending()), lambda s: Estimate(), fixed=True)


def _auto(**own: bool) -> Method:
    def build(s: Setup) -> Optimizer:
        retriever = None if "static" in own else s.retriever
        k = s.k if s.exact_k else None
        return s.optimizer(Auto, k=k, checks=s.calls, retriever=retriever, proposer=s.proposer, **own)

    return of_optimizer(build, True)._replace(chooses_k=True, rewrites=True, tied_to_model="static" not in own)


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


def _subset(rule: str) -> Method:
    return of_optimizer(lambda setup: setup.optimizer(EmbeddingSubset, rule=rule, retriever=None))


def _search(kind: type[Search], **own: str) -> Method:
    return of_optimizer(lambda setup: setup.optimizer(kind, checks=setup.calls, retriever=None, **own), True)


METHODS: dict[str, Method] = {
    "zero-shot": _fixed(written.zero_shot),
    "current": _fixed(lambda setup: setup.task.program()),
    "random": of_optimizer(lambda setup: setup.optimizer(RandomSet)),
    "no-model": of_optimizer(lambda setup: setup.optimizer(NoModel, retriever=None))._replace(
        calls_to_answer=lambda k: 0
    ),
    "auto": _auto(),
    "auto-no-probs": _auto(use_probabilities=False),
    "auto-static": _auto(static=True),
    "race": of_optimizer(lambda setup: setup.optimizer(Race, checks=setup.calls), True),
    "race-no-probs": of_optimizer(
        lambda setup: setup.optimizer(Race, checks=setup.calls, use_probabilities=False), True
    ),
    "explora": of_optimizer(_explora, True),
    "feeder": of_optimizer(lambda setup: setup.optimizer(Feeder, rounds=setup.rounds))._replace(mines=True),
    "random-pool": Method(_random_pool, _random_pool_estimate, mines=True),
    "halving": _search(PlainSearch, rule="halving"),
    "mutation": _search(PlainSearch, rule="mutation"),
    "lens": _search(Lens),
    "promptpg": _search(PromptPG),
    "case": _search(Case),
    "bootstrap-rs": bootstrapping.RANDOM_SEARCH,
    "mipro": bootstrapping.MIPRO,
    "gepa": reflecting.GEPA,
    "gepa-demos": reflecting.GEPA_WITH_DEMOS,
    "simba": reflecting.SIMBA,
    "knn-fewshot": bootstrapping.KNN_FEWSHOT,
    "reanchor": reanchor.REANCHOR,
    "manual": _fixed(written.manual),
    "plan-and-solve": _fixed(written.plan_and_solve),
    "knn": of_optimizer(lambda setup: setup.optimizer(RandomSet, retriever="similar")),
    "mmr": of_optimizer(lambda setup: setup.optimizer(RandomSet, retriever="diverse")),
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
