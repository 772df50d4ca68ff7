"""What Auto tells the report: its choice in plain words, what each part added, and what each plan would cost."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

from shotsmith.optimizers.auto.heads import Heads
from shotsmith.optimizers.auto.search import Choice, Standing
from shotsmith.optimizers.plan_words import HEADS, NO_MODEL, demos_in_words
from shotsmith.optimizers.problem import Problem
from shotsmith.oracles.estimate import Estimate, cost_from_signatures
from shotsmith.oracles.evaluator import Access
from shotsmith.programs.plan import Plan

PREDICTIONS = 1000


class Findings:
    """Keeps the problem's details up to date, so that they stand wherever the budget ends."""

    def __init__(self, problem: Problem, access: Access, heads: Heads | None) -> None:
        self._problem, self._access, self._details = problem, access, problem.details
        self._alone = _entry(NO_MODEL, heads.classifier_score, len(heads.items), None) if heads else None
        self._details |= {
            "chosen": "a random set, with no checks to go by",
            "parts": [],
            "plans": [self._alone] if self._alone else [],
        }
        if self._alone:
            self._details["no_model"] = {"score": self._alone["score"], "rows": self._alone["rows"]}

    def cost(self, plan: Plan) -> Estimate:
        """Of one prediction. The first demos of a retriever's pool stand for those that it would pick."""
        demos = plan.demos | {
            name: plan.demos[name] * spec.after_static + spec.pool[: spec.k] for name, spec in plan.retrieval.items()
        }
        program = plan.static().replace(demos=demos).apply(self._problem.student)
        return cost_from_signatures(program, self._problem.validation[0], self._access)

    def chose(self, standing: Standing, prompts: list[Plan]) -> None:
        costs = {index: self.cost(prompts[index]) for index in standing.replies}

        def entry(choice: Choice) -> dict[str, Any]:
            if choice.prompt is None:
                return _entry(NO_MODEL, choice.score, choice.rows, None)
            words = demos_in_words(prompts[choice.prompt]) + HEADS[choice.head]
            return _entry(words, choice.score, choice.rows, costs[choice.prompt])

        best_of_each = {choice.prompt: choice for choice in reversed(standing.ranked)}
        self._details["plans"] = [entry(choice) for choice in standing.ranked if choice is best_of_each[choice.prompt]]
        self._details["parts"] = [entry(choice) for choice in dict.fromkeys(standing.parts[:3]) if choice]
        self._details["chosen"] = self._details["plans"][0]["plan"]
        if standing.ranked[0].prompt is None:
            self._details["chosen"] += ". The model added nothing to it, so the program does not call the model"

    def raced(self, plan: Plan, scores: Mapping[str, float], *, won: bool) -> None:
        if not scores:
            return
        words = f"{demos_in_words(plan)}, the best of a race"
        others = [each for each in self._details["plans"] if not each["plan"].endswith("the best of a race")]
        others.insert(0 if won else 1, _entry(words, fmean(scores.values()), len(scores), self.cost(plan)))
        self._details["plans"] = others
        if won:
            self._details["chosen"] = words
            self._details["parts"] = []


def _entry(words: str, score: float, rows: int, each: Estimate | None) -> dict[str, Any]:
    cost = each and each.times(PREDICTIONS, PREDICTIONS)
    calls, tokens, usd = (cost.calls, cost.tokens, cost.usd) if cost else (0, 0, 0.0)
    per_thousand = {"calls": calls, "tokens": tokens, "usd": usd}
    return {"plan": words, "score": round(score, 8), "rows": rows, "cost_per_1000": per_thousand}
