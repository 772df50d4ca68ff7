"""What the confirmation showed, and which result is therefore returned."""

from collections.abc import Mapping

import numpy as np

from shotsmith.optimizers.confirmation import is_gain
from shotsmith.optimizers.report import Report
from shotsmith.oracles.spending import logger

NO_DEMOS, CURRENT = "no demos", "the current demos"
_ROUNDING = 1e-12

Scores = Mapping[int, float]


def judge(report: Report, winner: Scores, baselines: Mapping[str, Scores], chosen_among: int | None) -> str | None:
    """Fill in the report from scores by row. Returns the baseline to hand back in the winner's place, if any.

    The first baseline is what the user had. `chosen_among` is None if the rows were set aside, and otherwise the number
    of candidates that they chose the winner from.
    """
    leads = {name: _leads(winner, scores) for name, scores in baselines.items()}
    for name, scores in baselines.items():
        if len(leads[name]):
            report.baselines[name] = float(np.mean([scores[row] for row in scores.keys() & winner.keys()]))
            report.gains[name] = round(float(leads[name].mean()), 8)
    had, lead = next(iter(leads.items()))
    beaten = is_gain(lead, chosen_among or 1)
    if not len(lead):
        report.verdict = f"The result is unverified: the budget ended before it met {had}."
    elif chosen_among is None:
        report.improved, report.confirmation_rows = beaten, len(lead)
        rows = f"{len(lead)} rows that did not choose it"
        if report.gains[had] > 0:
            report.verdict = f"On {rows}, the winner's lead over {had} is {'beyond' if beaten else 'within'} the noise."
        else:
            report.verdict = f"Nothing helped: on {rows}, the winner is not ahead of {had}."
    else:
        report.improved = None if report.gains[had] > 0 else False
        helped = "" if report.improved is None else f"Nothing helped: the winner is not ahead of {had}. "
        report.verdict = (
            f"{helped}There are not enough rows to tell whether the winner is better on new ones: "
            "that takes 50 rows and 90 checks."
        )

    # Demos are likelier to help than to harm, so against none it is enough not to be behind.
    kept = had if (not beaten if had == CURRENT else lead.sum() < -_ROUNDING) else None
    if had != NO_DEMOS and is_gain(_leads(baselines.get(NO_DEMOS, {}), baselines[had] if kept else winner), 4):
        kept = NO_DEMOS
    if kept:
        report.verdict += f" The program keeps {kept}."
    if report.improved is False:
        logger.warning(report.verdict)
    return kept


def _leads(ours: Scores, theirs: Scores) -> np.ndarray:
    return np.array([ours[row] - theirs[row] for row in sorted(ours.keys() & theirs.keys())])
