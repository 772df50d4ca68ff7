"""Moving a plan from one model to another."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import dspy
import numpy as np

from shotsmith.errors import InputError
from shotsmith.optimizers.auto.optimizer import Auto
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
from shotsmith.programs.structure import with_lm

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
    split. A source that retrieves keeps its pool. One that `Auto` made is searched by `Auto`, which refits its head.

    Returns a program with a `report` and no LM bound to it. Given a set and no `program`, it returns a set.
    `settings` are `Race`'s or `Auto`'s.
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
    optimizer = verifier(metric, source, program, lm=to, budget=budget, **settings)
    if trainset is None:
        trainset, valset = valset, None
    return optimizer.compile(program, trainset, valset=valset)


def _copy(source: ExemplarSet, program: dspy.Module | None, to: dspy.BaseLM, settings: dict[str, Any]) -> Any:
    verdict = f"Copied unverified: these demos were never tried on {to.model}. Give a valset to check them."
    if source.for_model(to.model).heads != source.heads:
        verdict += " The head was fitted on another model's replies, so it is left out until then."
    logger.warning(verdict)
    moved = source.for_model(to.model).replace(origin={**source.origin, "copied_unverified_to": to.model})
    if program is None:
        return moved
    applied = moved.apply(
        with_lm(program, None), embedder=settings.get("embedder"), cache_dir=settings.get("cache_dir")
    )
    return attach(Report(optimizer="Transfer", model=to.model, demos=source.size, verdict=verdict), applied)


def verifier(metric: Callable[..., Any], source: ExemplarSet, program: dspy.Module, **settings: Any) -> Race:
    """The optimizer that checks `source` on the model `lm`. Its settings are the source's, where none are given."""
    by_auto = bool(source.heads) or str(source.origin.get("optimizer")).startswith("Auto")
    source = source.fitted_to(source.voting(program), settings.get("embedder")).for_model(settings["lm"].model)
    if not Access(budget=settings.get("budget")).is_capped:
        settings["checks"] = settings.get("checks") or DEFAULT_CHECKS
    for spec in source.retrieval.values():
        settings["embedder"] = spec.usable_embedder()
    if by_auto:
        chosen = source.origin.get("settings", {})
        own = {
            name: chosen[name] for name in ("k", "static", "retriever", "max_demo_tokens", "embedder") if name in chosen
        }
        return AutoTransfer(metric, source=source, **own | settings)
    if not (sets := _sets_of(source)):
        raise InputError("The source has no demos to transfer. Compile it first.")
    own = {"k": max(map(len, sets[0].values())), "predictors": [name for name, demos in sets[0].items() if demos]}
    own["retriever"] = next((spec.method for spec in source.retrieval.values()), None)
    return Transfer(metric, source=source, **own | settings)


@dataclass(eq=False, repr=False, kw_only=True)
class _FromSource(Race):
    """Starts from the plain copy of another model's plan, which is returned if it is ahead."""

    source: ExemplarSet

    def _read(self, student: dspy.Module, trainset: Any, valset: Any, teacher: dspy.Module | None) -> Problem:
        copied = self.source.apply_unchecked(self.source.voting(with_lm(student, None)), self.cache_dir)
        # Traces are bootstrapped from the program as it is without the source's demos.
        teacher = Plan.of(copied).without_demos().apply(copied) if teacher is None else teacher
        problem = super()._read(copied, trainset, valset, teacher)
        problem.keep = "never" if problem.keep == "never" else "if ahead"
        problem.baselines = {COPIED: problem.current, NO_DEMOS: problem.blank}
        problem.details["source"] = self.source.origin.get("model", "unknown")
        return problem


@dataclass(eq=False, repr=False, kw_only=True)
class AutoTransfer(Auto, _FromSource):
    """The source's prompt is the first candidate, and every head is fitted afresh on the target's replies."""

    proposer: dspy.BaseLM | Literal[False] | None = False


class Transfer(_FromSource):
    """A race that starts from another model's best sets, and that also measures random demos."""

    @property
    def _fewest_demos(self) -> int:
        return 0  # the source's demos make up the pool

    def _read(self, student: dspy.Module, trainset: Any, valset: Any, teacher: dspy.Module | None) -> Problem:
        problem = super()._read(student, trainset, valset, teacher)
        method = next((spec.method for spec in problem.current.retrieval.values()), None)
        if method != self.retriever or self.k not in (None, problem.current.size):
            problem.keep = "never"  # the copy is not what was asked for
        problem.baselines[RANDOM] = problem.blank  # until there is a pool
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
        self._fill(pool, problem, evaluate)
        for best, *others in pool.ranked_plans(self._race(pool, problem, evaluate, rng, starts)):
            # Each row gets a random set of its own, so that their mean is that of random demos in general.
            fresh = range(len(given) if len(pool) - len(given) > problem.k else 0, len(pool))
            problem.baselines[RANDOM] = problem.blank.replace(retrieval=pool.retrieval(fresh, "random", problem.k))
            name, demos = max(best.demos.items(), key=lambda entry: len(entry[1]))
            kept = sum(any(demo is each.demos.get(name) for each in given) for demo in demos)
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
