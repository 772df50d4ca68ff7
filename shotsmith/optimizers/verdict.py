"""The best set beside the baselines, on the same rows."""

import math
from collections.abc import Mapping

import numpy as np

from shotsmith.optimizers.report import Report
from shotsmith.oracles.spending import logger

_ROUNDING = 1e-12


def judge(report: Report, best: Mapping[int, float], baselines: Mapping[str, Mapping[int, float]]) -> str | None:
    """Fill in the report from scores by item. Returns the name of the baseline that beat the best set, if one did."""
    unbeaten = []
    for name, scores in baselines.items():
        if shared := sorted(best.keys() & scores.keys()):
            leads = np.array([best[item] - scores[item] for item in shared])
            report.baselines[name] = float(np.mean([scores[item] for item in shared]))
            report.gains[name] = float(leads.mean())
            if not _beyond_noise(leads):
                unbeaten.append(name)
    if unbeaten:
        report.improved = False
        report.verdict = f"Nothing helped beyond the noise: the best set is no better than {' or '.join(unbeaten)}."
        logger.warning(report.verdict)
    elif len(report.gains) < len(baselines):
        report.verdict = "The result is unverified: it was not checked beside its baselines."
    elif baselines:
        report.improved = True
    ahead = min(report.gains, key=report.gains.__getitem__, default=None)
    return ahead if ahead and report.gains[ahead] < -_ROUNDING else None


def _beyond_noise(leads: np.ndarray) -> bool:
    """Whether the mean lead passes its standard error. An added tie keeps a single win from counting."""
    leads = np.append(leads, 0)
    return bool(leads.mean() > leads.std(ddof=1) / math.sqrt(len(leads)) + _ROUNDING)
