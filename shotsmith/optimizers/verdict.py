"""The best set beside the baselines, on the same rows."""

import math
from collections.abc import Mapping

import numpy as np

from shotsmith.optimizers.report import Report, logger


def judge(report: Report, best: Mapping[int, float], baselines: Mapping[str, Mapping[int, float]]) -> str | None:
    """Fill in the report from scores by item. Returns the name of the baseline that beat the best set, if one did."""
    unbeaten = []
    for name, scores in baselines.items():
        if shared := sorted(best.keys() & scores.keys()):
            leads = np.array([best[item] - scores[item] for item in shared])
            report.baselines[name] = float(np.mean([scores[item] for item in shared]))
            report.gains[name] = float(leads.mean())
            if leads.mean() <= leads.std() / math.sqrt(len(leads)) + 1e-12:
                unbeaten.append(name)
    if unbeaten:
        report.improved = False
        report.verdict = f"Nothing helped: the best set found is no better than {' or '.join(unbeaten)}, beyond noise."
        logger.warning(report.verdict)
    elif len(report.gains) == len(baselines):
        report.improved = True
    else:
        report.verdict = "The result is unverified: it was not checked beside its baselines."
    ahead = min(report.gains, key=report.gains.__getitem__, default=None)
    return ahead if ahead and report.gains[ahead] < -1e-12 else None
