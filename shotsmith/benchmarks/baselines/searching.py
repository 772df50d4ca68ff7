"""The baselines that search, as optimizers. Each gives a pure search its rows and `checks` checks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import dspy
import numpy as np

from shotsmith.benchmarks.baselines import case, lens, promptpg
from shotsmith.benchmarks.baselines.halving import halving
from shotsmith.benchmarks.baselines.mutation import mutation
from shotsmith.benchmarks.baselines.optimizers import RandomSet
from shotsmith.models.encoder import encode
from shotsmith.optimizers.exemplar_pool import ExemplarPool
from shotsmith.optimizers.explora.search import draw_candidates
from shotsmith.optimizers.forecast import Workload
from shotsmith.optimizers.problem import Problem
from shotsmith.optimizers.scorer import Scorer
from shotsmith.optimizers.trials import Demos, Trial
from shotsmith.programs.content import text_of
from shotsmith.programs.plan import Plan
from shotsmith.programs.retrieval import Retrieval, Retriever, set_retriever


@dataclass(eq=False, repr=False, kw_only=True)
class Search(RandomSet):
    checks: int = 600

    validation_size = 1000

    def workload(self, problem: Problem) -> Workload:
        return Workload(self.checks, self.checks, problem.k, problem.k)

    def _traces(self, k: int) -> int:
        return self.checks // 12

    def _choose(
        self, pool: ExemplarPool, problem: Problem, evaluate: Scorer, rng: np.random.Generator
    ) -> Iterator[list[Demos]]:
        # These searches know nothing of lengths, so they get only demos of which any k fit.
        pool.exemplars = [each for each in pool.exemplars if each.tokens * problem.k <= problem.max_length]
        pool.require_room(pool.exemplars, problem.k)
        yield from self._rankings(pool, problem, evaluate, max(1, self.checks - evaluate.checks), rng)

    def _rankings(
        self, pool: ExemplarPool, problem: Problem, evaluate: Scorer, checks: int, rng: np.random.Generator
    ) -> Iterator[list[Demos]]:
        raise NotImplementedError


@dataclass(eq=False, repr=False, kw_only=True)
class PlainSearch(Search):
    """Plain successive halving over random sets, or plain mutation of the best set."""

    rule: Literal["halving", "mutation"]

    def _rankings(
        self, pool: ExemplarPool, problem: Problem, evaluate: Scorer, checks: int, rng: np.random.Generator
    ) -> Iterator[list[Demos]]:
        search = {"halving": halving, "mutation": mutation}[self.rule]
        return search(pool, pool=len(pool), items=len(problem.validation), k=problem.k, checks=checks, rng=rng)


class Case(Search):
    def _rankings(
        self, pool: ExemplarPool, problem: Problem, evaluate: Scorer, checks: int, rng: np.random.Generator
    ) -> Iterator[list[Demos]]:
        vectors = problem.embed([each.row for each in pool.exemplars])
        candidates = draw_candidates(vectors, k=problem.k, count=case.CANDIDATES, rng=rng)
        return case.case(pool, candidates, vectors @ problem.embed(problem.validation).T, checks=checks, rng=rng)


class Lens(Search):
    def _rankings(
        self, pool: ExemplarPool, problem: Problem, evaluate: Scorer, checks: int, rng: np.random.Generator
    ) -> Iterator[list[Demos]]:
        def losses(trials: Sequence[Trial]) -> np.ndarray:
            made = pool.checks(trials, problem.validation)
            found = 1 - evaluate(made).scores
            for place, (plan, row) in enumerate(made):
                gold = problem.labels.id_of(row.example)
                if gold >= 0 and (logprobs := evaluate.logprobs(plan, row)) is not None:
                    found[place] = lens.relative_loss(logprobs, gold)
            return found

        labels = np.zeros(len(pool), dtype=int) if pool.labels is None else pool.labels
        items = len(problem.validation)
        return lens.lens(pool, losses, labels=labels, items=items, k=problem.k, checks=checks, rng=rng)


class PromptPG(Search):
    """Its result picks demos for each query, by a policy that no plan stores."""

    def search(self, problem: Problem, evaluate: Scorer, rng: np.random.Generator) -> Iterator[list[Plan]]:
        *_, (plan,) = super().search(problem, evaluate, rng)
        yield [plan.without_demos()]

    def _rankings(
        self, pool: ExemplarPool, problem: Problem, evaluate: Scorer, checks: int, rng: np.random.Generator
    ) -> Iterator[list[Demos]]:
        pool.exemplars = pool.exemplars[: max(promptpg.CANDIDATES, 2 * problem.k)]  # they come shuffled
        vectors, items = problem.embed([each.row for each in pool.exemplars]), problem.embed(problem.validation)
        *_, policy = promptpg.promptpg(pool, vectors, items, k=problem.k, checks=checks, rng=rng)

        def finish(compiled: dspy.Module) -> None:
            predictors = dict(compiled.named_predictors())
            for name, spec in pool.retrieval(range(len(pool)), "similar", problem.k).items():
                set_retriever(predictors[name], _PolicyRetriever(spec, policy))

        problem.finish = finish
        yield [policy.best(items[0], problem.k)]


class _PolicyRetriever(Retriever):
    def __init__(self, spec: Retrieval, policy: promptpg.Policy) -> None:
        super().__init__(spec)
        self._policy = policy

    def __call__(self, inputs: Mapping[str, Any], static: Sequence[Any] = ()) -> list[Any]:
        (query,) = encode([text_of(inputs, self.spec.inputs)], self.spec.usable_embedder())
        return [self.spec.pool[index] for index in self._policy.best(query, self.spec.k)]
