"""Moving a plan from one model to another."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import dspy
import numpy as np

from shotsmith.errors import InputError
from shotsmith.optimizers.bootstrap import Exemplar
from shotsmith.optimizers.exemplar_pool import ExemplarPool
from shotsmith.optimizers.problem import NO_DEMOS, Problem
from shotsmith.optimizers.race.optimizer import Race
from shotsmith.optimizers.report import Report, attach
from shotsmith.optimizers.scorer import Scorer
from shotsmith.optimizers.trials import Demos
from shotsmith.oracles.evaluator import Access
from shotsmith.oracles.requests.budget import Budget
from shotsmith.oracles.requests.cache import digest
from shotsmith.oracles.spending import logger
from shotsmith.programs.demos import stored
from shotsmith.programs.exemplars import ExemplarSet
from shotsmith.programs.plan import Plan
from shotsmith.programs.structure import all_predictors, clone

DEFAULT_CHECKS = 200
COPIED, RANDOM = "the copied demos", "random demos"


def transfer(
    compiled_or_set: dspy.Module | ExemplarSet,
    to: dspy.BaseLM,
    *,
    metric: Callable[..., Any] | None = None,
    valset: Any = None,
    trainset: Any = None,
    program: dspy.Module | None = None,
    budget: Budget | None = None,
    **settings: Any,
) -> Any:
    """Demos for the model `to`, from a compiled program or an `ExemplarSet` made on another model.

    With no rows the winner is copied, unverified. With a `valset`, the source's best sets race fresh ones on the
    target, for 200 checks or what `budget` affords. Fresh demos come from `trainset`. Given only one of the two, it is
    split. A source that retrieves keeps its pool.

    Returns a program with a `report` and no LM bound to it. Given a set and no `program`, it returns a set.
    `settings` are `Race`'s.
    """
    if not isinstance(to, dspy.BaseLM):
        raise InputError(f"to is {to!r}. Give a model object, such as dspy.LM('openai/gpt-6-luna').")
    if isinstance(compiled_or_set, ExemplarSet):
        source = compiled_or_set
    else:
        source, program = ExemplarSet.from_program(compiled_or_set), program or compiled_or_set
    if "lm" in settings:
        raise InputError("transfer calls only the model given as to=. Leave lm= out.")
    if valset is None and trainset is None:
        return _copy(source, program, to, settings)
    if metric is None or program is None:
        raise InputError("Checking a transfer on rows needs metric=, and program= if the source is a set.")
    verifier = Transfer.of(metric, source, program, lm=to, budget=budget, **settings)
    if trainset is None:
        trainset, valset = valset, None
    return verifier.compile(program, trainset, valset=valset)


def _copy(source: ExemplarSet, program: dspy.Module | None, to: dspy.BaseLM, settings: dict[str, Any]) -> Any:
    verdict = f"Copied unverified: these demos were never tried on {to.model}. Give a valset to check them."
    logger.warning(verdict)
    moved = source.replace(origin={**source.origin, "copied_unverified_to": to.model})
    if program is None:
        return moved
    applied = moved.apply(_unbound(program), embedder=settings.get("embedder"), cache_dir=settings.get("cache_dir"))
    return attach(Report(optimizer="Transfer", model=to.model, demos=source.size, verdict=verdict), applied)


def _unbound(program: dspy.Module) -> dspy.Module:
    """A copy that calls whichever model is configured, and not the source's."""
    copy = clone(program)
    for predictor in all_predictors(copy):
        predictor.lm = None
    return copy


@dataclass(eq=False, repr=False, kw_only=True)
class Transfer(Race):
    """A race that starts from another model's best sets. Its baselines are the plain copy and random demos."""

    source: ExemplarSet

    @classmethod
    def of(cls, metric: Callable[..., Any], source: ExemplarSet, program: dspy.Module, **settings: Any) -> "Transfer":
        """With the source's size, predictors and retriever, where `settings` give none."""
        source = source.fitted_to(source.voting(program), settings.get("embedder"))
        if not (sets := _sets_of(source)):
            raise InputError("The source has no demos to transfer. Compile it first.")
        own: dict[str, Any] = {"k": max(map(len, sets[0].values())), "predictors": [n for n in sets[0] if sets[0][n]]}
        for spec in source.retrieval.values():
            own["retriever"], settings["embedder"] = spec.method, spec.usable_embedder()
        if not Access(budget=settings.get("budget")).is_capped:
            settings["checks"] = settings.get("checks") or DEFAULT_CHECKS
        return cls(metric, source=source, **own | settings)

    @property
    def _fewest_demos(self) -> int:
        return 0  # the source's demos make up the pool

    def _read(self, student: dspy.Module, trainset: Any, valset: Any, teacher: dspy.Module | None) -> Problem:
        copied = self.source.apply_unchecked(self.source.voting(_unbound(student)), self.cache_dir)
        # Traces are bootstrapped from the program as it is without the source's demos.
        teacher = Plan.of(copied).without_demos().apply(copied) if teacher is None else teacher
        problem = super()._read(copied, trainset, valset, teacher)
        method = next((spec.method for spec in problem.current.retrieval.values()), None)
        may_stay = problem.keep != "never" and method == self.retriever and self.k in (None, problem.current.size)
        problem.keep = "if ahead" if may_stay else "never"
        problem.baselines = {COPIED: problem.current, NO_DEMOS: problem.blank, RANDOM: problem.blank}
        return problem

    def search(self, problem: Problem, evaluate: Scorer, rng: np.random.Generator) -> Iterator[list[Plan]]:
        # The source's pools stay, in the source's order, unless another retriever was asked for.
        inherited = {
            name: spec.replace(max_demo_tokens=self.max_demo_tokens or spec.max_demo_tokens)
            for name, spec in problem.current.retrieval.items()
            if spec.method == self.retriever
        }
        problem.retriever = None if inherited else problem.retriever
        given, starts = self._exemplars(problem)
        pool = ExemplarPool(problem, evaluate, given)
        for best, *others in pool.ranked_plans(self._race(pool, problem, evaluate, rng, starts)):
            # Each row gets a random set of its own, so that their mean is that of random demos in general.
            fresh = range(len(given) if len(pool) - len(given) > problem.k else 0, len(pool))
            problem.baselines[RANDOM] = problem.blank.replace(retrieval=pool.retrieval(fresh, "random", problem.k))
            name, demos = max(best.demos.items(), key=lambda entry: len(entry[1]))
            kept = sum(any(demo is each.demos.get(name) for each in given) for demo in demos)
            problem.details["source"] = self.source.origin.get("model", "unknown")
            problem.details["demos_from_the_source"] = f"{kept} of {len(demos)}"
            yield [best.replace(retrieval=inherited or best.retrieval), *others]

    def _exemplars(self, problem: Problem) -> tuple[list[Exemplar], list[Demos]]:
        """The source's exemplars, each the demos at one place in a set, and those of its sets that keep the rules."""
        ids: dict[str, int] = {}
        given: list[Exemplar] = []

        def id_of(demos: dict[str, dict[str, Any]]) -> int:
            index = ids.setdefault(digest({name: stored(demo) for name, demo in demos.items()}), len(ids))
            if index == len(given):
                given.append(Exemplar(demos))
            return index

        starts = []
        for each in _sets_of(self.source):
            own = {name: each.get(name, []) for name in problem.signatures}
            places = range(max(map(len, own.values())))
            members = [{name: demos[i] for name, demos in own.items() if i < len(demos)} for i in places]
            starts.append(tuple(dict.fromkeys(map(id_of, members))))
        sized = [ids for ids in dict.fromkeys(starts) if ids and self.k in (None, len(ids))]
        return given, [ids for ids in sized if sum(given[i].tokens for i in ids) <= problem.max_length]


def _sets_of(source: ExemplarSet) -> list[dict[str, list[dict[str, Any]]]]:
    return [each for each in (source.demos, *source.runners_up) if any(each.values())]
