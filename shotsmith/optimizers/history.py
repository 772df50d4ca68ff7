"""What a search tried and how its leader moved, for the report. It only reads the scorer."""

from typing import Any

from shotsmith.optimizers.plan_words import in_words, rewritten, static_demos
from shotsmith.optimizers.problem import Problem
from shotsmith.optimizers.scorer import Scorer
from shotsmith.oracles.intervals import mean_interval
from shotsmith.programs.content import text_of
from shotsmith.programs.plan import Plan
from shotsmith.text import one_line

_DEMO_CHARACTERS = 60


class History:
    def __init__(self, problem: Problem, evaluate: Scorer) -> None:
        self._problem, self._evaluate = problem, evaluate
        self._original = Plan.of(problem.student)
        self._points: dict[int, dict[str, Any]] = {}

    def note(self, leader: Plan, calls: int) -> None:
        if len(scores := self._evaluate.all_scores(self._as_checked(leader))):
            score, low, high = (round(each, 8) for each in mean_interval(scores))
            self._points[calls] = {"calls": calls, "score": score, "low": low, "high": high, "rows": len(scores)}

    def progress(self) -> list[dict[str, Any]]:
        return list(self._points.values())

    def plans(self, chosen: Plan) -> list[dict[str, Any]]:
        """The one returned comes first, and the rest by how many rows they had and by score."""

        def entry(plan: Plan) -> dict[str, Any]:
            scores = self._evaluate.all_scores(plan)
            name, demos = max(static_demos(plan).items(), key=lambda each: len(each[1]), default=("", []))
            texts = [text_of(demo, self._problem.signatures[name].input_fields) for demo in demos]
            return {
                "plan": in_words(plan, self._original),
                "instructions": rewritten(plan, self._original),
                "demos": [one_line(text, _DEMO_CHARACTERS) for text in texts],
                "score": round(float(scores.mean()), 8) if len(scores) else None,
                "rows": len(scores),
                "chosen": plan is chosen,
            }

        # A head is fitted anew in each round, and only its last fit counts.
        others = {_identity(plan): plan for plan in self._evaluate.plans()}
        others.pop(_identity(chosen), None)
        return [entry(chosen), *sorted(map(entry, others.values()), key=lambda each: (-each["rows"], -each["score"]))]

    def _as_checked(self, plan: Plan) -> Plan:
        """A search may add a retriever to a set that it checked, or demos to fall back on to a retriever."""
        if not plan.retrieval or len(self._evaluate.all_scores(plan)):
            return plan
        return next((each for each in self._evaluate.plans() if each.retrieval == plan.retrieval), plan.static())


def _identity(plan: Plan) -> tuple[Plan, str]:
    return plan.replace(heads={}), in_words(plan, plan)
