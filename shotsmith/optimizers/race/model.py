"""Race's posterior for the score of every set, checked or not. docs/race.md explains the model."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax

from shotsmith.optimizers.race.priors import Priors
from shotsmith.optimizers.race.regression import Regression, on_one_thread
from shotsmith.optimizers.trials import Demos, Scores, Trial

_LEAST_LENGTH_SD = 0.2  # lengths that differ by less say nothing


class Posterior(NamedTuple):
    """Scores here are shares of the range of those seen."""

    means: np.ndarray  # each set's expected score, up to a constant
    sds: np.ndarray  # the standard deviation of each set's gap to the best checked set
    expected_gain: float  # at most: the chance that sets differ, times the average set's distance from a perfect score


@dataclass(frozen=True)
class Model:
    """What is known before any check. A task with no closed set of labels has label 0 on every row."""

    pool_labels: np.ndarray
    item_labels: np.ndarray
    lengths: np.ndarray
    costs: np.ndarray
    starts: Collection[Demos]
    priors: Priors

    @on_one_thread()
    def fit(self, sets: Sequence[Demos], trials: Sequence[Trial], results: Scores) -> Posterior:
        """Judge `sets`, which lists those that have trials first."""
        priors, number = self.priors, {demos: index for index, demos in enumerate(sets)}
        rows, items = np.array([(number[demos], item) for demos, item in trials]).T
        span = np.ptp(results.scores)
        scores = (results.scores - results.scores.min()) / span if span else 1.0 * (results.scores > 0)
        smoothed = _smoothed(scores, results.margins, priors.margin_width)
        fit = Regression(rows, items, smoothed[:, None], priors.most_item_shrinkage)

        members = np.zeros((len(sets), len(self.pool_labels)))
        for index, demos in enumerate(sets):
            members[index, demos] = 1
        sizes = members.sum(axis=1)
        labels = np.union1d(self.pool_labels, self.item_labels)
        gold = 1.0 * (self.item_labels[:, None] == labels)
        label_mix = np.sqrt(members @ (self.pool_labels[:, None] == labels) / sizes[:, None])
        similarity = _similarity(members, label_mix, priors)

        evidence = [fit.log_evidence(priors.intercept_variance + sd**2 * similarity) for sd in priors.set_sds]
        log_odds = np.log(priors.set_sd_chances) + evidence
        sets_differ, set_sd = softmax(log_odds)[1:].sum(), softmax(log_odds[1:]) @ priors.set_sds[1:]

        terms = [
            (_coverage(label_mix > 0, sizes, gold.mean(axis=0)), *priors.coverage_effect),
            (np.array([demos in self.starts for demos in sets]), *priors.start_effect),
            (np.log(sizes), *priors.size_effect),
            (np.log(sizes / priors.usual_size) ** 2, *priors.size_curvature),
        ]
        if len(labels) > 1:
            chosen = 1.0 * (results.answers[:, None] == labels)
            errors = chosen - gold[items] * chosen.sum(axis=1, keepdims=True)
            error_fit = Regression(rows, items, errors, priors.most_item_shrinkage)
            bias, biases_differ = _label_bias(error_fit, similarity, label_mix, gold.mean(axis=0), priors)
            agreement = _agreement(scores, results.answers == self.item_labels[items])
            terms.append((bias, priors.bias_effect[0] * agreement, priors.bias_effect[1]))
            sets_differ = max(sets_differ, agreement * biases_differ)
        else:
            terms.append((members @ _standard_lengths(self.lengths) / sizes, *priors.length_effect))
        features, effects, effect_sds = (np.array(column) for column in zip(*terms, strict=True))
        features = features.T - features[:, : fit.checked].mean(axis=1)

        kernel = priors.intercept_variance + set_sd**2 * similarity + (features * effect_sds**2) @ features.T
        means = fit.means(kernel, np.sqrt(fit.noise(kernel)) * features @ effects[:, None])[:, 0]
        means = sets_differ * means - priors.demo_cost * members @ self.costs
        leader = np.arange(fit.checked) == means[: fit.checked].argmax()
        sds = sets_differ * np.sqrt(fit.variances(kernel, 1.0 * leader))
        return Posterior(means, sds, sets_differ * (1 - scores.mean()))


def _similarity(members: np.ndarray, label_mix: np.ndarray, priors: Priors) -> np.ndarray:
    """Sets score alike when they share demos, pairs of demos, or a mix of labels. Order is each set's own."""
    unit = members / np.linalg.norm(members, axis=1, keepdims=True)
    overlap = unit @ unit.T
    distance = 1 - label_mix @ label_mix.T
    same_mix = np.exp(-distance / (priors.label_mix_scale * distance.mean() + 1e-6))
    same_demos = priors.demo_variance * overlap + priors.pair_variance * overlap**2
    return same_demos + priors.label_mix_variance * same_mix + priors.own_variance * np.eye(len(members))


def _standard_lengths(lengths: np.ndarray) -> np.ndarray:
    """Each demo's, in SDs of their logarithms. A short rationale does harm, but a very long one no more good."""
    logs = np.log1p(lengths)
    return np.minimum((logs - logs.mean()) / max(logs.std(), _LEAST_LENGTH_SD), 1)


def _coverage(shown: np.ndarray, sizes: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """How much of the labels each set shows, out of the most that its size allows. Common labels count for more."""
    weights = frequencies + frequencies.mean()
    most = np.sort(weights)[::-1].cumsum()
    return shown @ weights / most[np.minimum(sizes, len(most)).astype(int) - 1]


def _label_bias(
    errors: Regression, similarity: np.ndarray, label_mix: np.ndarray, frequencies: np.ndarray, priors: Priors
) -> tuple[np.ndarray, float]:
    """How far each set's shares of answers should lie from the gold labels', and the chance that sets differ in it."""
    kernel = priors.intercept_variance + priors.bias_sd**2 * similarity
    shares = np.clip(frequencies + errors.mean / 2, 0, 1)  # halfway from the gold labels' to the answers'
    own_label = 2 * (label_mix - label_mix[: errors.checked].mean(axis=0)) * np.sqrt(shares * (1 - shares))
    own_label -= own_label.mean(axis=1, keepdims=True)
    means = errors.means(kernel, own_label * errors.slope(kernel, own_label, *priors.own_label_effect))
    variances = errors.variances(kernel, np.full(errors.checked, 1 / errors.checked))
    log_odds = errors.log_evidence(kernel) - errors.log_evidence(np.full_like(kernel, priors.intercept_variance))
    return np.sqrt((means**2).sum(axis=1) + variances), expit(log_odds)


def _smoothed(scores: np.ndarray, margins: np.ndarray, width: float) -> np.ndarray:
    """The scores, with narrow wins and losses drawn towards a tie, as far as the metric follows the gold label."""
    known = np.isfinite(margins)
    if not known.any():
        return scores
    margins, smoothed = margins[known], scores.copy()
    softened = expit(margins / (width * margins.std() + 1e-12))
    smoothed[known] += _agreement(scores[known], margins > 0) * (softened - (margins > 0))
    return smoothed


def _agreement(scores: np.ndarray, right: np.ndarray) -> float:
    """The share of the scores' variance that choosing the gold label explains, or 0 if it lowers them."""
    if not (np.ptp(scores) and right.any() and not right.all()):
        return 0.0
    return max(0.0, float(np.corrcoef(scores, right)[0, 1])) ** 2
