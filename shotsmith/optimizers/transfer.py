"""Moving exemplars from one model to another."""

from collections.abc import Callable, Iterator
from typing import Any

import dspy
import numpy as np

from shotsmith.errors import InputError
from shotsmith.optimizers.arena import Arena
from shotsmith.optimizers.base import BASELINE_ITEMS, attach
from shotsmith.optimizers.candidates import Candidate
from shotsmith.optimizers.job import Job
from shotsmith.optimizers.race import Race
from shotsmith.optimizers.report import Report, logger
from shotsmith.optimizers.search.checks import Demos
from shotsmith.oracles.budget import Budget
from shotsmith.oracles.cache import digest
from shotsmith.oracles.oracle import Access
from shotsmith.programs.content import content_key
from shotsmith.programs.exemplars import ExemplarSet
from shotsmith.programs.structure import with_demos

DEFAULT_CHECKS = 200
_RANDOM = "random demos"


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

    With no `valset` the winner is copied, unverified. With one, the source's best sets race fresh ones on the target,
    for 200 checks or what `budget` affords. Fresh demos come from `trainset`, or else from a third of `valset`.

    Returns a program with a `report` and no LM bound to it. Given a set and no `program`, it returns a set.
    `settings` are `Race`'s.
    """
    if not isinstance(to, dspy.BaseLM):
        raise InputError(f"to is {to!r}. Give a model object, such as dspy.LM('openai/gpt-5-mini').")
    if isinstance(compiled_or_set, ExemplarSet):
        source = compiled_or_set
    else:
        source, program = ExemplarSet.from_program(compiled_or_set), program or compiled_or_set
    if valset is None:
        return _copy(source, program, to)
    if metric is None or program is None:
        raise InputError("Checking a transfer on a valset needs metric=, and program= if the source is a set.")
    verifier = Transfer(metric, source.renamed_for(program), lm=to, budget=budget, **settings)
    if trainset is None:
        return verifier.compile(verifier.blank(program), valset)
    return verifier.compile(verifier.blank(program), trainset, valset=valset)


def _copy(source: ExemplarSet, program: dspy.Module | None, to: dspy.BaseLM) -> Any:
    verdict = f"Copied unverified: these demos were never tried on {to.model}. Give a valset to check them."
    logger.warning(verdict)
    moved = source.model_copy(update={"origin": {**source.origin, "copied_unverified_to": to.model}})
    if program is None:
        return moved
    size = max(map(len, source.demos.values()), default=0)
    return attach(
        Report(optimizer="Transfer", model=to.model, demos=size, verdict=verdict), moved.apply(_unbound(program))
    )


def _unbound(program: dspy.Module) -> dspy.Module:
    """A copy that calls whichever model is configured, and not the source's."""
    copy = with_demos(program, {})
    copy.set_lm(None)
    return copy


class Transfer(Race):
    """A race that starts from another model's best sets, and that also measures random demos."""

    def __init__(self, metric: Callable[..., Any], source: ExemplarSet, **settings: Any) -> None:
        sets = [each for each in (source.demos, *source.runners_up) if any(each.values())]
        if not sets:
            raise InputError("The source has no demos to transfer. Compile it first.")
        settings.setdefault("k", max(map(len, sets[0].values())))
        settings.setdefault("predictors", [name for name, demos in sets[0].items() if demos])
        settings.setdefault("retriever", next((spec.method for spec in source.retrieval.values()), None))
        if not Access(budget=settings.get("budget")).is_capped:
            settings.setdefault("checks", DEFAULT_CHECKS)
        super().__init__(metric, **settings)
        self._source, self._sets = source, sets

    def blank(self, program: dspy.Module) -> dspy.Module:
        """The program without the source's demos, which enter the race as candidates."""
        return with_demos(_unbound(program), {name: [] for name, demos in self._sets[0].items() if demos})

    @property
    def _fewest_pool_rows(self) -> int:
        return 0

    def _entrants(self, job: Job) -> tuple[list[Candidate], list[Demos]]:
        """A candidate is the demos at one place in a set."""
        fields = list(job.items[0].inputs)
        candidates: dict[str, Candidate] = {}
        starts = []
        for each in self._sets:
            places = range(max(map(len, each.values())))
            members = [{name: each[name][i] for name in job.signatures if i < len(each.get(name, ()))} for i in places]
            for demos in members:
                candidates.setdefault(digest(demos), Candidate(demos))
            starts.append(tuple(dict.fromkeys(list(candidates).index(digest(demos)) for demos in members)))
        given = list(candidates.values())
        asked = {content_key(candidate.values, fields) for candidate in given}
        job.pool = [row for row in job.pool if row.key not in asked]
        room = self.max_demo_tokens or float("inf")
        fitting = [s for s in starts if len(s) == (self.k or len(s)) and sum(given[i].tokens for i in s) <= room]
        return given, list(dict.fromkeys(fitting))

    def _held_back(self, job: Job) -> int:
        return super()._held_back(job) + min(BASELINE_ITEMS, len(job.items))

    def _check_baselines(self, arena: Arena, best: Demos) -> None:
        """Each row gets a random set of its own, so that their mean is that of random demos in general."""
        rng = np.random.default_rng([self.seed, 1])
        items = sorted(arena.scores(best))[: int(min(BASELINE_ITEMS, arena.checks_left()))]
        fresh = [index for index, candidate in enumerate(arena.candidates) if candidate.row]
        trials = [(self._random_set(arena, rng, fresh if len(fresh) > len(best) else None), item) for item in items]
        arena.other_baselines[_RANDOM] = dict(zip(items, arena(trials).scores.tolist(), strict=True))
        super()._check_baselines(arena, best)

    def _search(self, arena: Arena, rng: np.random.Generator) -> Iterator[list[Demos]]:
        for ranking in super()._search(arena, rng):
            kept = sum(arena.candidates[index].row is None for index in ranking[0])
            arena.details["source"] = self._source.origin.get("model", "unknown")
            arena.details["demos_from_the_source"] = f"{kept} of {len(ranking[0])}"
            yield ranking
