"""What Race believes of every set, checked or not. docs/race.md explains the model."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax

from shotsmith.optimizers.race.regression import Regression
from shotsmith.optimizers.trials import Demos, Scores, Trial

SPREADS = np.array([0, 0.18, 0.35, 1, 3])
"""How much sets may differ, in deviations of one check's noise. Recorded models are near the second."""

SPREAD_PRIOR = np.array([0.5, 0.37, 0.1, 0.02, 0.01])

BIAS_SPREAD = 0.35
"""How much sets differ in the labels that they make the model choose, in the same units."""

PULL = (0.5, 0.3)
"""The prior mean and deviation of how strongly a demo draws answers to its own label. In some models it repels."""

MARGIN_WIDTH = 0.25
"""A win or a loss by less than about this many deviations of the margins counts as partly luck."""

DEMO_COST = 0.002
"""What a demo of average length must add, as a share of the scores' range, when the size is searched."""

LEVEL = 0.2
"""The prior variance of what all sets have in common."""


class Belief(NamedTuple):
    """Scores here are shares of the range of those seen."""

    values: np.ndarray
    """Each set's expected score, up to a constant."""

    doubts: np.ndarray
    """The deviation of each set's gap to the best checked set."""

    prize: float
    """The chance that sets differ at all, times the average set's distance from a perfect score."""


@dataclass(frozen=True)
class Model:
    """What is known before any check. A task with no closed set of labels has label 0 on every row."""

    pool_labels: np.ndarray
    item_labels: np.ndarray
    costs: np.ndarray
    starts: Collection[Demos]

    def believe(self, sets: Sequence[Demos], trials: Sequence[Trial], results: Scores) -> Belief:
        """Judge `sets`, which lists those that have trials first."""
        number = {demos: index for index, demos in enumerate(sets)}
        rows, items = np.array([(number[demos], item) for demos, item in trials]).T
        span = np.ptp(results.scores)
        scores = (results.scores - results.scores.min()) / span if span else 1.0 * (results.scores > 0)
        fit = Regression(rows, items, _smoothed(scores, results.margins)[:, None])

        members = np.zeros((len(sets), len(self.pool_labels)))
        for index, demos in enumerate(sets):
            members[index, demos] = 1
        sizes = members.sum(axis=1)
        labels = np.union1d(self.pool_labels, self.item_labels)
        gold = 1.0 * (self.item_labels[:, None] == labels)
        mix = np.sqrt(members @ (self.pool_labels[:, None] == labels) / sizes[:, None])
        likeness = _likeness(members, mix)

        evidence = [fit.log_evidence(LEVEL + spread**2 * likeness) for spread in SPREADS]
        odds = np.log(SPREAD_PRIOR) + evidence
        differ, spread = softmax(odds)[1:].sum(), softmax(odds[1:]) @ SPREADS[1:]

        # Each trait, with the prior mean and deviation of its effect on the score, in deviations of the noise.
        traits = [
            (_coverage(mix > 0, sizes, gold.mean(axis=0)), 0.4, 0.3),
            (np.array([demos in self.starts for demos in sets]), 0.1, 0.1),
            (np.log(sizes), 0.05, 0.1),
            (np.log(sizes / 4) ** 2, 0.0, 0.05),
        ]
        if len(labels) > 1:
            chosen = 1.0 * (results.answers[:, None] == labels)
            excess = Regression(rows, items, chosen - gold[items] * chosen.sum(axis=1, keepdims=True))
            bias, biases_differ = _label_bias(excess, likeness, mix, gold.mean(axis=0))
            trust = _agreement(scores, results.answers == self.item_labels[items])
            traits.append((bias, -2.2 * trust, 0.45))
            differ = max(differ, trust * biases_differ)
        features, effects, deviations = (np.array(column) for column in zip(*traits, strict=True))
        features = features.T - features[:, : fit.checked].mean(axis=1)

        kernel = LEVEL + spread**2 * likeness + (features * deviations**2) @ features.T
        means = fit.means(kernel, np.sqrt(fit.noise(kernel)) * features @ effects[:, None])[:, 0]
        values = differ * means - DEMO_COST * members @ self.costs
        leader = np.arange(fit.checked) == values[: fit.checked].argmax()
        return Belief(values, differ * np.sqrt(fit.variances(kernel, 1.0 * leader)), differ * (1 - scores.mean()))


def _likeness(members: np.ndarray, mix: np.ndarray) -> np.ndarray:
    """Sets score alike when they share demos, pairs of demos, or a mix of labels. Order is each set's own."""
    unit = members / np.linalg.norm(members, axis=1, keepdims=True)
    overlap = unit @ unit.T
    distance = 1 - mix @ mix.T
    same_mix = np.exp(-distance / (2 * distance.mean() + 1e-6))
    return 0.35 * overlap + 0.4 * overlap**2 + 0.3 * same_mix + 0.2 * np.eye(len(members))


def _coverage(shown: np.ndarray, sizes: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """How much of the labels each set shows, out of the most that its size allows. Common labels count for more."""
    weights = frequencies + frequencies.mean()
    most = np.sort(weights)[::-1].cumsum()
    return shown @ weights / most[np.minimum(sizes, len(most)).astype(int) - 1]


def _label_bias(
    excess: Regression, likeness: np.ndarray, mix: np.ndarray, frequencies: np.ndarray
) -> tuple[np.ndarray, float]:
    """How far each set's shares of answers should lie from the gold labels', and the chance that sets differ in it."""
    kernel = LEVEL + BIAS_SPREAD**2 * likeness
    shares = np.clip(frequencies + excess.centre / 2, 0, 1)
    pull = 2 * (mix - mix[: excess.checked].mean(axis=0)) * np.sqrt(shares * (1 - shares))
    pull -= pull.mean(axis=1, keepdims=True)
    means = excess.means(kernel, pull * excess.slope(kernel, pull, *PULL))
    variances = excess.variances(kernel, np.full(excess.checked, 1 / excess.checked))
    odds = excess.log_evidence(kernel) - excess.log_evidence(np.full_like(kernel, LEVEL))
    return np.sqrt((means**2).sum(axis=1) + variances), expit(odds)


def _smoothed(scores: np.ndarray, margins: np.ndarray) -> np.ndarray:
    """The scores, with narrow wins and losses drawn towards a tie, as far as the metric follows the gold label."""
    known = np.isfinite(margins)
    if not known.any():
        return scores
    margins, smoothed = margins[known], scores.copy()
    softened = expit(margins / (MARGIN_WIDTH * margins.std() + 1e-12))
    smoothed[known] += _agreement(scores[known], margins > 0) * (softened - (margins > 0))
    return smoothed


def _agreement(scores: np.ndarray, right: np.ndarray) -> float:
    """The share of the scores' variance that choosing the gold label explains, or 0 if it lowers them."""
    if not (np.ptp(scores) and right.any() and not right.all()):
        return 0.0
    return max(0.0, float(np.corrcoef(scores, right)[0, 1])) ** 2
