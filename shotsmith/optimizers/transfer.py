"""Moving exemplars from one model to another."""

from collections.abc import Callable
from typing import Any

import dspy

from shotsmith.data.rows import Row
from shotsmith.errors import InputError
from shotsmith.optimizers.bootstrap import Candidate, assemble
from shotsmith.optimizers.exemplar_pool import RANDOM, Arena
from shotsmith.optimizers.problem import Job, chosen_predictors
from shotsmith.optimizers.race.optimizer import Race, RaceRun
from shotsmith.optimizers.report import Report, attach
from shotsmith.optimizers.run import Run
from shotsmith.optimizers.trials import Demos
from shotsmith.oracles.evaluator import Access
from shotsmith.oracles.requests.budget import Budget
from shotsmith.oracles.requests.cache import digest
from shotsmith.oracles.spending import logger
from shotsmith.programs.demos import stored
from shotsmith.programs.exemplars import ExemplarSet
from shotsmith.programs.retrieval import Retrieval
from shotsmith.programs.structure import all_predictors, with_demos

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
    verifier = Transfer(metric, source.renamed_for(program), lm=to, budget=budget, **settings)
    if trainset is None:
        trainset, valset = valset, None
    return verifier.compile(verifier.blank(program), trainset, valset=valset)


def _copy(source: ExemplarSet, program: dspy.Module | None, to: dspy.BaseLM, settings: dict[str, Any]) -> Any:
    verdict = f"Copied unverified: these demos were never tried on {to.model}. Give a valset to check them."
    logger.warning(verdict)
    moved = source.model_copy(update={"origin": {**source.origin, "copied_unverified_to": to.model}})
    if program is None:
        return moved
    size = max(map(len, source.demos.values()), default=0)
    applied = moved.apply(_unbound(program), embedder=settings.get("embedder"), cache_dir=settings.get("cache_dir"))
    return attach(Report(optimizer="Transfer", model=to.model, demos=size, verdict=verdict), applied)


def _unbound(program: dspy.Module) -> dspy.Module:
    """A copy that calls whichever model is configured, and not the source's."""
    copy = with_demos(program, {})
    for predictor in all_predictors(copy):
        predictor.lm = None
    return copy


class Transfer(Race):
    """A race that starts from another model's best sets, and that also measures random demos."""

    def __init__(self, metric: Callable[..., Any], source: ExemplarSet, **settings: Any) -> None:
        sets = _sets_of(source)
        if not sets:
            raise InputError("The source has no demos to transfer. Compile it first.")
        settings.setdefault("k", max(map(len, sets[0].values())))
        settings.setdefault("predictors", [name for name, demos in sets[0].items() if demos])
        for spec in source.retrieval.values():
            settings.setdefault("retriever", spec.method)
            settings["embedder"] = settings.get("embedder") or spec.usable_embedder()
        if not Access(budget=settings.get("budget")).is_capped:
            settings["checks"] = settings.get("checks") or DEFAULT_CHECKS
        super().__init__(metric, **settings)
        self._source = source

    def blank(self, program: dspy.Module) -> dspy.Module:
        """The program with no LM, and without the demos that enter the race as candidates."""
        raced = chosen_predictors(program, self.settings.predictors)
        kept = {name: list(map(dspy.Example, demos)) for name, demos in self._source.demos.items()}
        return with_demos(_unbound(program), kept | {name: [] for name in raced})

    def _split(self, job: Job, train: list[Row], validation: list[Row] | None, checks: float) -> None:
        # The source's demos make up the pool.
        job.split(train, validation, k=0, most_items=self.validation_size, checks=checks)

    def _baseline_count(self, job: Job) -> int:
        return super()._baseline_count(job) + 2

    def _retrieval_rows(self, job: Job) -> int:
        return 0 if _inherited(self._source, job) else super()._retrieval_rows(job)

    def _start(self, arena: Arena) -> Run:
        return _TransferRun(self._source, arena, self.k, self.use_probabilities, self._retrieval_checks(arena.job))


def _sets_of(source: ExemplarSet) -> list[dict[str, list[dict[str, Any]]]]:
    return [each for each in (source.demos, *source.runners_up) if any(each.values())]


def _inherited(source: ExemplarSet, job: Job) -> dict[str, Retrieval]:
    """The source's pools, in the source's order, unless another retriever was asked for."""
    settings = job.settings
    return {
        name: spec.model_copy(
            update={"embedder": settings.embedder, "max_demo_tokens": settings.max_demo_tokens or spec.max_demo_tokens}
        )
        for name, spec in source.retrieval.items()
        if name in job.signatures and spec.method == settings.retriever
    }


class _TransferRun(RaceRun):
    def __init__(self, source: ExemplarSet, *race: Any) -> None:
        super().__init__(*race)
        self._source, self._inherited = source, _inherited(source, self.job)
        self._copied: Demos = ()

    def entrants(self) -> tuple[list[Candidate], list[Demos]]:
        """A candidate is the demos at one place in a set."""
        ids: dict[str, int] = {}
        given: list[Candidate] = []

        def id_of(demos: dict[str, dict[str, Any]]) -> int:
            index = ids.setdefault(digest({name: stored(demo) for name, demo in demos.items()}), len(ids))
            if index == len(given):
                given.append(Candidate(demos))
            return index

        starts = []
        for each in _sets_of(self._source):
            own = {name: each.get(name, []) for name in self.job.signatures}
            places = range(max(map(len, own.values())))
            members = [{name: demos[i] for name, demos in own.items() if i < len(demos)} for i in places]
            starts.append(tuple(dict.fromkeys(map(id_of, members))))
        self._copied = starts[0]
        sized = [ids for ids in dict.fromkeys(starts) if ids and self.settings.k in (None, len(ids))]
        return given, [ids for ids in sized if sum(given[i].tokens for i in ids) <= self.settings.max_length]

    def baselines(self) -> dict[str, Demos]:
        copied = {} if self.settings.retriever or self.winner == self._copied else {"the copied demos": self._copied}
        return copied | super().baselines() | {_RANDOM: RANDOM}

    def confirm(self) -> None:
        """Each row gets a random set of its own, so that their mean is that of random demos in general."""
        fresh = [candidate for candidate in self.arena.candidates if candidate.row]
        pools = assemble(fresh if len(fresh) > self.k else self.arena.candidates, self.job)
        shared: dict[str, Any] = {"k": self.k, "embedder": None, "max_demo_tokens": self.settings.max_demo_tokens}
        retrieval = {
            name: Retrieval(method="random", inputs=list(self.job.signatures[name].input_fields), pool=pool, **shared)
            for name, pool in pools.items()
            if pool
        }
        exemplars = ExemplarSet(demos={name: [] for name in pools}, retrieval=retrieval)
        self.arena.variants[RANDOM] = self.arena.evaluator.admit(exemplars.apply(self.job.student))
        super().confirm()

    def rank_pool(self) -> None:
        if not self._inherited:
            super().rank_pool()

    def retrieval(self) -> dict[str, Retrieval]:
        return self._inherited or super().retrieval()

    def conclude(self, report: Report) -> None:
        super().conclude(report)
        kept = sum(self.arena.candidates[index].row is None for index in self.ranking[0])
        report.details["source"] = self._source.origin.get("model", "unknown")
        report.details["demos_from_the_source"] = f"{kept} of {len(self.ranking[0])}"
