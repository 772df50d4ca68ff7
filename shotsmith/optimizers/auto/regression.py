"""Softmax regression under several Gaussian priors, averaged by how well each explains the rows.

scikit-learn's has neither a prior mean nor a weight that all the labels share, and on a few dozen rows both matter.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shotsmith.programs.classifier import log_softmax

_MOST_STEPS, _TOLERANCE = 50, 1e-4


class Prior(NamedTuple):
    mean: np.ndarray
    deviation: np.ndarray
    """Zero holds a weight at its mean."""


class Fit(NamedTuple):
    weights: np.ndarray
    left_out: np.ndarray
    """`[row, label]`: the logits from a fit without that row."""


def regress(design: np.ndarray, gold: np.ndarray, priors: Sequence[Prior]) -> Fit:
    """Fit logits `design[row, label] @ weights`."""
    weights, left_out, evidence = map(np.array, zip(*(_laplace(design, gold, prior) for prior in priors), strict=True))
    # A left-out row must not have a say in which prior is believed, either.
    without = evidence[:, None] - log_softmax(left_out)[:, np.arange(len(gold)), gold]
    return Fit(
        np.exp(log_softmax(evidence)) @ weights, np.einsum("rp,prl->rl", np.exp(log_softmax(without.T)), left_out)
    )


def _laplace(design: np.ndarray, gold: np.ndarray, prior: Prior) -> tuple[np.ndarray, np.ndarray, float]:
    """The likeliest weights, the logits after one Newton step away from each row, and the log marginal likelihood."""
    free, rows = prior.deviation > 0, np.arange(len(gold))
    offset, design = design @ prior.mean, design[:, :, free] * prior.deviation[free]
    identity = np.eye(free.sum())

    def loss(point: np.ndarray) -> float:
        return point @ point / 2 - log_softmax(offset + design @ point)[rows, gold].sum()

    point = np.zeros(len(identity))
    for _ in range(_MOST_STEPS):
        logits = offset + design @ point
        probabilities = np.exp(log_softmax(logits))
        centred = design - probabilities[:, None] @ design
        slopes, roots = centred[rows, gold], centred * np.sqrt(probabilities)[:, :, None]
        hessian = identity + np.tensordot(roots, roots, axes=([0, 1], [0, 1]))
        gradient = slopes.sum(axis=0) - point
        step = np.linalg.solve(hessian, gradient)
        if step @ gradient < _TOLERANCE:
            break
        current = loss(point)
        while loss(point + step) > current:
            step /= 2
        point = point + step
    moves = np.linalg.solve(hessian - roots.transpose(0, 2, 1) @ roots, slopes[:, :, None])
    weights = prior.mean.copy()
    weights[free] += prior.deviation[free] * point
    return weights, logits - (design @ moves)[:, :, 0], -loss(point) - np.linalg.slogdet(hessian)[1] / 2
