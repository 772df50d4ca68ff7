"""Where the search among versions of the instructions meets plans, a proposer and the budget."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import cycle, islice
from typing import Any

import dspy
import numpy as np

from shotsmith.optimizers.auto import proposer, versions
from shotsmith.optimizers.auto.mistakes import LONGEST_VALUE, Mistakes, Run, described
from shotsmith.optimizers.problem import Problem
from shotsmith.optimizers.scorer import Scorer
from shotsmith.oracles.estimate import Estimate
from shotsmith.oracles.requests.budget import Cost
from shotsmith.oracles.requests.pricing import Prices
from shotsmith.programs.content import rough_tokens, text_of
from shotsmith.programs.plan import Plan
from shotsmith.programs.structure import answers_of

USUAL_CHECKS = 150

_TEXTS = 3  # in a generation, or one for each predictor if they are more
_EXAMPLES = 4  # mistakes that each text is written from
_MISTAKES = (4, 9)  # the fewest and the most that a generation looks for
_LOOKING_SHARE = 0.1  # of the checks left, for finding them
_USUAL_GENERATIONS = 2
_TEMPLATE_TOKENS = 400
_THINKING_TOKENS = 2000


class Rewriting:
    """Versions are compared under the demos of `prompts`, which take turns, so that a text must help with them all."""

    def __init__(
        self, problem: Problem, evaluate: Scorer, prompts: Sequence[Plan], lm: dspy.BaseLM, metric: Callable[..., Any]
    ) -> None:
        self._problem, self._evaluate, self._prompts, self._lm, self._metric = problem, evaluate, prompts, lm, metric
        self._versions = [problem.blank.instructions]
        self._mistakes = Mistakes(problem.train, evaluate)
        self._turns, self._asked = cycle(problem.signatures), 0
        self._obstacle = "the budget is too small to compare new ones"

    def search(self, patience: int) -> Iterator[dict[str, str]]:
        """Yield the best instructions so far, by predictor, and tell the report of them."""
        problem, evaluate, standing = self._problem, self._evaluate, None
        if evaluate.follows_budget:
            self._score([versions.OWN], min(2, len(problem.validation)))  # to learn what a check costs
        items = len(problem.validation)
        for standing in versions.search(self._score, self._propose, items, evaluate.checks_left, patience):
            best, own = self._versions[standing.best], self._versions[versions.OWN]
            problem.details["instructions"] = {
                "proposer": self._lm.model,
                "tried": standing.tried,
                "rewritten": {name: text for name, text in best.items() if text != own[name]},
                "lead": round(standing.lead, 8),
                "rows": standing.items,
            }
            yield best
        if standing is None:
            problem.notes.append(f"The instructions were not rewritten: {self._obstacle}.")

    def _score(self, numbers: Sequence[int], items: int) -> np.ndarray:
        plans = [[each.replace(instructions=self._versions[number]) for each in self._prompts] for number in numbers]
        checks = [check for own in plans for check in zip(cycle(own), self._problem.validation[:items])]
        return self._evaluate(checks).scores.reshape(len(numbers), -1)

    def _propose(self, parent: int) -> list[int]:
        """A version for each new text and, where several predictors got one, a version that has them all."""
        current, own = self._versions[parent], self._versions[versions.OWN]
        requests = self._requests(current)

        def ask(request: tuple[str, str]) -> str:
            name, prompt = request
            return proposer.propose(self._lm, prompt, rough_tokens(own[name]) + proposer.MOST_TOKENS)

        texts = self._evaluate.beside_checks(ask, requests)
        changes = [{name: text} for (name, _), text in zip(requests, texts, strict=True) if text]
        together = {name: text for change in reversed(changes) for name, text in change.items()}
        known = len(self._versions)
        for change in [together, *changes]:
            if current | change not in self._versions:
                self._versions.append(current | change)
        if requests:
            self._obstacle = f"{self._lm.model} proposed no new text"
        return list(range(known, len(self._versions)))

    def _requests(self, current: dict[str, str]) -> list[tuple[str, str]]:
        """A predictor's name and the proposer's prompt, for as many texts as the budget affords."""
        problem, evaluate = self._problem, self._evaluate
        looking = max(_MISTAKES[0], int(_LOOKING_SHARE * evaluate.checks_left()))
        plan = self._prompts[0].replace(instructions=current)
        mistakes = self._mistakes.of(plan, min(looking, _MISTAKES[1]), looking) or self._mistakes.of(plan, 1, looking)
        if not mistakes:
            self._obstacle = "the program made no mistake to learn from"
            return []
        names = list(islice(self._turns, _texts(problem)))
        shown = [(name, run) for name in names for run in self._sample(mistakes[: _MISTAKES[1]])]
        outputs, each = answers_of(problem.student), len(shown) // len(names)
        examples = evaluate.beside_checks(lambda pair: described(pair[1], pair[0], outputs, self._metric), shown)
        requests = [
            (name, proposer.prompt_for(problem.signatures[name], current[name], own))
            for place, name in enumerate(names)
            if (own := [*filter(None, examples[place * each :][:each])])
        ]
        longest = max((prompt for _, prompt in requests), key=len, default="")
        # Half of what is left, at worst, so that the texts can still be checked.
        room = evaluate.room_for(proposer.worst_cost(self._lm, longest, evaluate.access.budgets.prices)) / 2
        return list(dict.fromkeys(requests))[: int(min(room, len(requests)))]

    def _sample(self, mistakes: list[Run]) -> list[Run]:
        """Each text gets other mistakes, or another order, so that texts differ even at temperature 0."""
        self._asked += 1
        order = np.random.default_rng([self._problem.seed, self._asked]).permutation(len(mistakes))
        return [mistakes[index] for index in order[:_EXAMPLES]]


def cost_of_proposals(problem: Problem, lm: dspy.BaseLM, stated: Mapping[str, tuple[float, float]]) -> Estimate:
    """In tokens and dollars. Their calls take the place of checks."""
    prices, rows = Prices(lm, stated), problem.train[:1000]
    sizes = [min(rough_tokens(text_of(row.example, row.example)), LONGEST_VALUE * len(row.example)) for row in rows]
    fixed = _TEMPLATE_TOKENS + max(map(rough_tokens, problem.blank.instructions.values())) + 5 * len(problem.labels)
    usual = prices.plain(
        int(fixed + _EXAMPLES * 2 * np.mean(sizes)), proposer.USUAL_TOKENS + _THINKING_TOKENS * lm.supports_reasoning
    )
    most = prices.plain(
        fixed + proposer.MOST_TOKENS + _EXAMPLES * (2 * max(sizes) + LONGEST_VALUE),
        lm.kwargs.get("max_tokens") or prices.max_tokens,
    )
    each = Estimate(Cost(0, usual.tokens, usual.usd), Cost(0, most.tokens, most.usd), prices.known)
    return each.times(_USUAL_GENERATIONS * _texts(problem), versions.MOST_GENERATIONS * _texts(problem))


def _texts(problem: Problem) -> int:
    return max(_TEXTS, len(problem.signatures))
