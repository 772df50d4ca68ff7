"""The winner beside its baselines: which of them is returned, and what may be claimed of it."""

from collections.abc import Mapping, Sequence

import numpy as np

from shotsmith.data.rows import Row
from shotsmith.optimizers.confirmation import FEWEST_ROWS, REUSED_ROWS, confirm, is_gain
from shotsmith.optimizers.problem import NO_DEMOS, Problem
from shotsmith.optimizers.report import STATIC, Report
from shotsmith.optimizers.scorer import Scorer
from shotsmith.oracles.spending import logger
from shotsmith.programs.plan import Plan

_ROUNDING = 1e-12
_SECOND_CHANCE = 4  # no demos must win as if chosen among this many, so that they add little to the false gains


class Verdict:
    def __init__(self, problem: Problem, evaluate: Scorer, winner: Plan) -> None:
        self._problem, self._evaluate, self._winner = problem, evaluate, winner
        self._baselines = problem.baselines | ({STATIC: winner.static()} if winner != winner.static() else {})
        self._rows, self._chosen_among = problem.set_aside, 1
        if not problem.set_aside:
            everything = problem.validation + problem.train
            seen = evaluate.scores(winner, everything)
            # A head has learned the rows, so only its cross-validated scores count.
            rows = [row for row in everything if row.key in seen] if winner.heads else problem.validation
            self._rows = sorted(rows, key=lambda row: row.key not in seen)[:REUSED_ROWS]
            self._chosen_among = max(1, evaluate.plans_tried_on(problem.validation))

    def confirm(self, checks: float) -> None:
        def score(plans: Sequence[Plan], rows: Sequence[Row]) -> np.ndarray:
            return self._evaluate([(plan, row) for plan in plans for row in rows]).scores.reshape(len(plans), -1)

        baselines = list(self._baselines.values())
        # What the user had cannot beat itself, so a few rows for the report are enough.
        rows = self._rows[:FEWEST_ROWS] if self._winner == baselines[0] else self._rows
        if self._evaluate.by_batch:  # each look is a wait: its own, and one more if the search left any
            most_looks = 2 if self._evaluate.rounds_left > 0 else 1
            confirm(score, self._winner, baselines, rows, checks, most_looks, at_once=self._evaluate)
        else:
            confirm(score, self._winner, baselines, rows, checks)

    def conclude(self, report: Report) -> Plan:
        """Fill in the report from the checks that were made, and return the plan that the user gets."""
        ours = self._evaluate.scores(self._winner, self._rows)
        theirs = {name: self._evaluate.scores(plan, self._rows) for name, plan in self._baselines.items()}
        for name, scores in theirs.items():
            if shared := [scores[row] for row in ours if row in scores]:
                report.baselines[name] = round(float(np.mean(shared)), 8)
                report.baseline_rows[name] = len(shared)
                report.gains[name] = round(float(_leads(ours, scores).mean()), 8)
        had = next(iter(theirs))
        leads = _leads(ours, theirs[had])
        beaten = is_gain(leads, self._chosen_among)
        self._describe(report, had, len(leads), beaten)

        trails = leads.sum() < -_ROUNDING
        if trails and self._problem.keep == "if ahead" and self._is_unlucky(had, leads):
            trails = False
            report.verdict = (
                f"The winner trails {had} within the noise, on {len(leads)} rows that did not choose it. "
                "It is kept, because it is ahead over all the rows that were checked."
            )
        stays = {"unless beaten": not beaten, "if ahead": trails, "never": False}
        kept = had if stays[self._problem.keep] else None
        if is_gain(_leads(theirs[NO_DEMOS], theirs[kept] if kept else ours), _SECOND_CHANCE):
            kept = NO_DEMOS
        report.verdict += f" The program keeps {kept}." if kept else ""
        if report.improved is False:
            logger.warning(report.verdict)
        return self._baselines[kept] if kept else self._winner

    def _is_unlucky(self, had: str, leads: np.ndarray) -> bool:
        """A head's earlier scores are cross-validated, and on more rows, so a few unlucky ones do not overrule them."""
        if not (self._winner.heads and self._problem.set_aside) or is_gain(-leads):
            return False
        ours, theirs = (self._evaluate.all_scores(plan).mean() for plan in (self._winner, self._baselines[had]))
        return bool(ours > theirs)

    def _describe(self, report: Report, had: str, rows: int, beaten: bool) -> None:
        if not rows:
            report.verdict = f"The result is unverified: the budget ended before it met {had}."
            return
        ahead, behind = report.gains[had] > 0, f"Nothing helped: the winner is not ahead of {had}"
        if self._problem.set_aside:
            report.improved, report.confirmation_rows = beaten, rows
            found = f"The winner's lead over {had} is {'beyond' if beaten else 'within'} the noise" if ahead else behind
            report.verdict = f"{found}, on {rows} rows that did not choose it."
        else:
            report.improved = None if ahead else False
            report.verdict = "" if ahead else f"{behind}. "
            report.verdict += "There are not enough rows to tell if it gains on new ones: that takes 50, and 90 checks."


def _leads(ours: Mapping[str, float], theirs: Mapping[str, float]) -> np.ndarray:
    return np.array([ours[row] - theirs[row] for row in ours if row in theirs])
