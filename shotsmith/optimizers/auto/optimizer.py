"""Auto as a DSPy optimizer."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import islice
from statistics import fmean
from typing import Any, Literal

import dspy
import numpy as np

from shotsmith.data.rows import Row
from shotsmith.errors import InputError, require_whole
from shotsmith.optimizers.auto import pairwise, proposer, rewriting, votes
from shotsmith.optimizers.auto.classifier import encoder_for
from shotsmith.optimizers.auto.findings import Findings
from shotsmith.optimizers.auto.headed_plans import HeadedPlans
from shotsmith.optimizers.auto.heads import Reply
from shotsmith.optimizers.auto.prompts import MANY, Candidate, candidates
from shotsmith.optimizers.auto.search import Prompt, Standing, search
from shotsmith.optimizers.confirmation import REUSED_ROWS, is_gain
from shotsmith.optimizers.exemplar_pool import ExemplarPool
from shotsmith.optimizers.forecast import Workload
from shotsmith.optimizers.problem import Problem
from shotsmith.optimizers.race.optimizer import Race
from shotsmith.optimizers.race.priors import PRIORS, UNEVEN
from shotsmith.optimizers.scorer import Scorer
from shotsmith.optimizers.subsets import MANY_LABELS
from shotsmith.optimizers.trials import Demos
from shotsmith.oracles.estimate import Estimate
from shotsmith.oracles.unanswerable import UNPARSABLE
from shotsmith.programs.plan import Plan
from shotsmith.programs.self_consistency import SelfConsistency
from shotsmith.programs.structure import modules_of

_WORTH_A_RACE = 60  # checks
_CHOOSING = (200, 400)  # checks: a head still gains from each of the first, and little past the second
_CHOOSING_SHARE = 0.4  # of the checks, where a race may follow
_PLAYOFF_ROWS = 40
_RACE_ROUNDS = 2  # at the least, with its playoff
# Unasked, the task's own model rewrites instructions only with so many checks for the search, and rows to check on.
_WORTH_REWRITING, _WORTH_REWRITING_BESIDE_A_HEAD, _FEWEST_ROWS_TO_REWRITE = 300, 600, 30
_SETS_UNDER_TEXTS = 3
_FEWEST_ROWS_FOR_UNEVEN, _USUAL_UNEVEN = 48, 12  # rows that may be demos, and the demos of a usual set


@dataclass(eq=False, repr=False, kw_only=True)
class Auto(Race):
    """Finds the best plan of any kind for the budget: a prompt, and for a closed set of labels a head on its replies.

    It chooses among no demos, static sets, many demos, retrieval and a mix, each with its best head, and races static
    sets with the checks that are left where that still pays. See `Optimizer` for the shared settings.

    Args:
        k: The exact number of demos. By default it is chosen too.
        static: Keep to what plain DSPy loads: no retrieval and no head.
        proposer: The model that writes new instructions from the program's mistakes. By default the task's own does,
            where the budget is large enough. With False, the instructions are left alone.
        votes: The most samples that one prediction may cost. Above 1, a majority of them is tried, and kept if ahead.
        use_probabilities: Whether to ask for label probabilities, and read them, where the model has them.
    """

    k: int | None = None
    static: bool = False
    proposer: dspy.BaseLM | Literal[False] | None = None
    votes: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_whole(1, votes=self.votes)
        if self.static and (self.retriever or self.votes > 1):
            beyond = "retrieve" if self.retriever else "vote"
            raise InputError(
                f"static=True keeps to what plain DSPy loads, which cannot {beyond}. Leave one of them out."
            )
        if isinstance(self.proposer, dspy.BaseLM):
            if not find_spec("gepa"):
                raise InputError("A proposer needs the package gepa, which DSPy installs only before Python 3.15.")
        elif self.proposer is not None and self.proposer is not False:
            raise InputError(
                f"proposer is {self.proposer!r}. Give a model object, such as dspy.LM('openai/gpt-6-luna'), or False "
                "to leave the instructions alone."
            )

    def workload(self, problem: Problem) -> Workload:
        racing = super().workload(problem)
        if self.static:
            return racing._replace(usual_demos=self.k or _USUAL_UNEVEN) if self._is_uneven(problem) else racing
        expected = min(racing.expected, _CHOOSING[1]) if problem.labels else racing.expected
        return racing._replace(expected=expected, most_demos=max(racing.most_demos, self.k or MANY * problem.k))

    def _default_embedder(self, rows: list[Row]) -> str:
        return encoder_for(rows)

    def _read(self, student: dspy.Module, trainset: Any, valset: Any, teacher: dspy.Module | None) -> Problem:
        problem = super()._read(student, trainset, valset, teacher)
        if self.votes > 1 and any(isinstance(module, SelfConsistency) for module in modules_of(student)):
            raise InputError("The program already votes. Leave out votes=, or give it without SelfConsistency.")
        return problem

    def search(self, problem: Problem, evaluate: Scorer, rng: np.random.Generator) -> Iterator[list[Plan]]:
        kept = self._checks_for_votes(problem)
        with evaluate.holding_back(kept):
            for ranking in self._search_prompts(problem, evaluate, rng):
                yield ranking
        if self.votes > 1 and not evaluate.exhausted:
            checks = kept and min(kept, int(evaluate.checks_left()))
            yield [votes.with_votes_if_ahead(ranking[0], self.votes, checks, problem, evaluate), *ranking[1:]]

    def _checks_for_votes(self, problem: Problem) -> int:
        return votes.checks_to_try(self.votes, problem.search_checks, len(problem.validation)) * (self.votes > 1)

    def _search_prompts(self, problem: Problem, evaluate: Scorer, rng: np.random.Generator) -> Iterator[list[Plan]]:
        rows, pool = problem.train + problem.validation, ExemplarPool(problem, evaluate)
        if not self.static:
            problem.embed(rows[:1])  # first, so that a missing encoder costs no calls
        headed = HeadedPlans.of(problem, rows, self.metric, self.access)
        findings = Findings(problem, self.access, headed.heads if headed else None)
        if lm := self._proposer(problem):
            evaluate.expect(lm)
        self._fill(pool, problem, evaluate)
        if headed and self._is_uneven(problem) and pool.has_room(typical := headed.typical(pool.exemplars), problem.k):
            pool.exemplars = typical
        first = pool.covering(pool.random_set(np.random.default_rng(self.seed)))
        ranking, starts, race_pays = [pool.plan(first)], list[Demos](), False
        yield ranking
        if evaluate.exhausted:
            return
        if headed and self.use_probabilities and evaluate.checks_left() > 1:  # finding out takes a call
            evaluate.ask_for_logprobs(headed.name, headed.lm, ranking[0], problem.validation[0], self.metric)

        own_instructions = problem.blank.instructions
        if lm:
            rounds = evaluate.rounds_left  # rewriting was asked for, and its waits for batches come on top
            for plan in self._rewrite(lm, pool, problem, evaluate):
                ranking = [plan] if plan.instructions != own_instructions else ranking
                yield ranking
            evaluate.rounds_left = rounds
        if not self.static:
            prompts = list(candidates(problem, evaluate, pool, rng, exact_size=self.k is not None, heads=bool(headed)))
            for standing in self._choose(prompts, rows, problem, evaluate, findings, headed, rng):
                ranking, starts = self._plans(standing, prompts, evaluate, headed)
                findings.chose(standing, [each.plan for each in prompts])
                race_pays = standing.race_pays and not self.retriever
                yield ranking
            if race_pays and evaluate.rounds_left < _RACE_ROUNDS:
                return
            if not (race_pays and evaluate.checks_left() >= _WORTH_A_RACE):
                spent = evaluate.checks_left() < _WORTH_A_RACE
                problem.stop_reason = "settled" if not spent else "budget" if evaluate.follows_budget else "complete"
                return
        if self.static or not headed:
            is_rewritten = problem.blank.instructions != own_instructions
            for ranking in self._race_static(pool, problem, evaluate, rng, starts, is_rewritten):
                findings.raced(ranking[0], evaluate.scores(ranking[0], rows), won=True)
                yield ranking
            return

        playoff = min(_PLAYOFF_ROWS, int(evaluate.checks_left()) // 4)
        *_, raced = pool.ranked_plans(self._race(pool, problem, evaluate, rng, starts, playoff))
        won = _wins_playoff(raced[0], ranking[0], rows, evaluate, playoff)
        findings.raced(raced[0], evaluate.scores(raced[0], rows), won=won)
        yield raced if won else [ranking[0], *raced]

    def _proposer(self, problem: Problem) -> dspy.BaseLM | None:
        """The model that rewrites this problem's instructions, if any does."""
        if self.proposer is not None or self.batch:
            return self.proposer or None
        least = _WORTH_REWRITING_BESIDE_A_HEAD if problem.labels and not self.static else _WORTH_REWRITING
        if problem.search_checks < least or len(problem.validation) < _FEWEST_ROWS_TO_REWRITE or not find_spec("gepa"):
            return None
        return proposer.as_proposer(self.access.models_of(problem.student)[-1])

    def _rewrite(self, lm: dspy.BaseLM, pool: ExemplarPool, problem: Problem, evaluate: Scorer) -> Iterator[Plan]:
        """Give the problem the best instructions that can be found. Yields a plan that has the best so far."""
        rng = np.random.default_rng(self.seed)
        if not self.static:
            listed = islice(candidates(problem, evaluate, pool, rng, exact_size=True, heads=False), 2)
            prompts = [each.plan for each in listed]
        elif problem.current.size and problem.keep != "never":
            prompts = [problem.current.static()]
        else:
            prompts = [pool.plan(pool.covering(pool.random_set(rng))) for _ in range(_SETS_UNDER_TEXTS)]
        search = rewriting.Rewriting(problem, evaluate, prompts, lm, self.metric).search
        for instructions in search(patience=2 if self.proposer else 1):
            problem.reword(instructions)
            yield prompts[0].replace(instructions=instructions)

    def _is_uneven(self, problem: Problem) -> bool:
        """Whether sets may show labels in any proportions. It takes a few labels, no working, and rows to spare."""
        answers_at_once = all(len(signature.output_fields) == 1 for signature in problem.signatures.values())
        has_rows = len(problem.train) >= _FEWEST_ROWS_FOR_UNEVEN
        return self.static and 2 <= len(problem.labels) <= MANY_LABELS and answers_at_once and has_rows

    def _race_static(
        self,
        pool: ExemplarPool,
        problem: Problem,
        evaluate: Scorer,
        rng: np.random.Generator,
        starts: list[Demos],
        is_rewritten: bool,
    ) -> Iterator[list[Plan]]:
        """Under new instructions, what the user had is a new plan too, so the race's winner must meet it."""
        count = min(_PLAYOFF_ROWS, int(evaluate.checks_left()) // 8) * (is_rewritten and problem.keep != "never")
        priors = UNEVEN if self._is_uneven(problem) else PRIORS
        for raced in pool.ranked_plans(self._race(pool, problem, evaluate, rng, starts, 2 * count, priors)):
            yield raced
        if count:
            had, rows = problem.current.static(), problem.validation[-count:]
            leads = evaluate([(had, row) for row in rows]).scores - evaluate([(raced[0], row) for row in rows]).scores
            if leads.sum() >= 0 if had.size else is_gain(leads):
                yield [had, *raced]

    def _notes(self, problem: Problem) -> tuple[str, ...]:
        return () if problem.labels and not self.static else super()._notes(problem)  # a head needs few checks

    def _estimate(self, problem: Problem, workload: Workload) -> Estimate:
        if self._checks_for_votes(problem):  # in the confirmation, each of the winner's checks may be a vote
            more = (self.votes - 1) * (len(problem.set_aside) or REUSED_ROWS)
            workload = workload.plus(Workload(more // 2, more))
        if not (lm := self._proposer(problem)):
            return super()._estimate(problem, workload)
        spare = max(0, int(problem.search_checks) - workload.expected)
        workload = workload._replace(expected=workload.expected + min(spare, rewriting.USUAL_CHECKS))

        def with_longer_instructions(tokens: int) -> Estimate:
            longer = copy.copy(problem)
            longer.reword({name: text + " word" * tokens for name, text in problem.blank.instructions.items()})
            return self._cost(longer, workload).within(self.budget)

        usual, most = map(with_longer_instructions, (proposer.USUAL_TOKENS // 2, proposer.MOST_TOKENS))
        checks = Estimate(usual.expected, most.upper, most.priced, most.notes)
        return (checks + rewriting.cost_of_proposals(problem, lm, self.access.budgets.prices)).within(self.budget)

    def _choose(
        self,
        prompts: list[Candidate],
        rows: list[Row],
        problem: Problem,
        evaluate: Scorer,
        findings: Findings,
        headed: HeadedPlans | None,
        rng: np.random.Generator,
    ) -> Iterator[Standing]:
        """The pure search among kinds of prompt, whose items number `rows`."""

        # Among several predictors, the reply that did not parse may not be the head's.
        mended = (None, UNPARSABLE) if len(problem.student.predictors()) == 1 else (None,)

        def reply(check: tuple[Plan, Row], score: float) -> Reply:
            result = evaluate.result(*check)
            assert result
            if result.answer < 0:
                return Reply(score, off_label=result.unanswerable in mended)
            return Reply(score, result.answer, result.logprobs if self.use_probabilities else None)

        def check(trials: list[tuple[int, int]]) -> list[Reply]:
            checks = [(prompts[prompt].plan, rows[row]) for prompt, row in trials]
            return list(map(reply, checks, evaluate(checks).scores.tolist()))

        places = {row.key: place for place, row in enumerate(rows)}
        listed = [
            Prompt(each.kind, findings.cost(each.plan).tokens, [places[row.key] for row in each.rows])
            for each in prompts
        ]
        items = range(len(problem.train) if problem.valset_given else 0, len(rows))
        left, rounds = int(evaluate.checks_left()), max(1, evaluate.rounds_left)
        if not headed:
            at_once = int(left * (_CHOOSING_SHARE if rounds > _RACE_ROUNDS else 1)) if self.batch else None
            return pairwise.search(listed, items, check, left, rng, at_once)
        least, most = _CHOOSING
        checks = int(min(left, most, max(most if self.batch else least, _CHOOSING_SHARE * left)))  # batches: no race
        return search(listed, items, check, checks, headed.heads, rng, rounds)

    @staticmethod
    def _plans(
        standing: Standing, prompts: list[Candidate], evaluate: Scorer, headed: HeadedPlans | None
    ) -> tuple[list[Plan], list[Demos]]:
        """The first choice with its head, then the static sets by their own scores, and those sets' ids."""
        plain = sorted((c for c in standing.ranked if c.head == "none"), key=lambda c: (-c.rows, -c.score))
        static = [prompts[c.prompt] for c in plain if c.prompt is not None and prompts[c.prompt].kind == "static"]
        best = standing.ranked[0]
        kind, plan = prompts[best.prompt][:2] if best.prompt is not None else ("retrieved", prompts[0].plan.static())
        if kind == "retrieved" and static:  # plain DSPy would fall back on these
            plan = plan.replace(demos=static[0].plan.demos)
        if headed:
            replies = standing.replies[best.prompt] if best.prompt is not None else headed.without_replies()
            plan, scores = headed.fitted(plan, best.head, replies)
            evaluate.assume(plan, scores)
        return [plan, *(each.plan for each in static)], [each.ids for each in static if each.ids]


def _wins_playoff(raced: Plan, chosen: Plan, rows: list[Row], evaluate: Scorer, checks: int) -> bool:
    """On rows that the earlier choice has had. A tie goes to the race's set, which is static."""
    theirs = evaluate.scores(chosen, rows)
    shared = [row for row in rows if row.key in theirs][:checks]
    return fmean(evaluate([(raced, row) for row in shared]).scores) >= fmean(theirs[row.key] for row in shared)
