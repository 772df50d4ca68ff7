"""What a search tried and how its leader moved, for the report. It only reads the scorer."""

from typing import Any

from shotsmith.optimizers.plan_words import in_words, static_demos
from shotsmith.optimizers.problem import Problem
from shotsmith.optimizers.scorer import Scorer
from shotsmith.programs.content import text_of
from shotsmith.programs.plan import Plan
from shotsmith.text import one_line

_DEMO_CHARACTERS = 60


class History:
    def __init__(self, problem: Problem, evaluate: Scorer) -> None:
        self._problem, self._evaluate = problem, evaluate
        self._points: dict[int, dict[str, Any]] = {}

    def note(self, leader: Plan, calls: int) -> None:
        score, rows = self._evaluate.mean(self._as_checked(leader))
        if rows:
            self._points[calls] = {"calls": calls, "score": score, "rows": rows}

    def progress(self) -> list[dict[str, Any]]:
        return list(self._points.values())

    def plans(self, chosen: Plan) -> list[dict[str, Any]]:
        """The one returned comes first, and the rest by how many rows they had and by score."""

        def entry(plan: Plan) -> dict[str, Any]:
            score, rows = self._evaluate.mean(plan)
            name, demos = max(static_demos(plan).items(), key=lambda each: len(each[1]), default=("", []))
            texts = [text_of(demo, self._problem.signatures[name].input_fields) for demo in demos]
            starts = [one_line(text, _DEMO_CHARACTERS) for text in texts]
            return {"plan": in_words(plan), "demos": starts, "score": score, "rows": rows, "chosen": plan is chosen}

        # A head is fitted anew in each round, and only its last fit counts.
        others = {_identity(plan): plan for plan in self._evaluate.plans()}
        others.pop(_identity(chosen), None)
        return [entry(chosen), *sorted(map(entry, others.values()), key=lambda each: (-each["rows"], -each["score"]))]

    def _as_checked(self, plan: Plan) -> Plan:
        """A search may add a retriever to a set that it checked, or demos to fall back on to a retriever."""
        if not plan.retrieval or self._evaluate.mean(plan)[1]:
            return plan
        return next((each for each in self._evaluate.plans() if each.retrieval == plan.retrieval), plan.static())


def _identity(plan: Plan) -> tuple[Plan, str]:
    return plan.replace(heads={}), in_words(plan)
