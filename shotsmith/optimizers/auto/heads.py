"""Fitting heads to a prompt's replies, and cross-validating them by the user's metric. No model is called."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from shotsmith.models.encoder import DEFAULT_ENCODER, Embedder
from shotsmith.optimizers.auto.classifier import fit_classifier
from shotsmith.optimizers.auto.regression import Prior, regress
from shotsmith.programs.classifier import Array, log_softmax
from shotsmith.programs.head import Head, Weights, best_labels, reply_features

HeadKind = Literal["none", "calibrated", "stacked", "classifier"]

_MOST_ITEMS = 2500
_MOST_MATRIX_LABELS = 12  # with more, a few dozen replies say nothing about single labels
_PAYOFF_CELLS, _PAYOFF_ROWS = 5000, 50  # metric values read in all, and at most so many rows a label
_OBSERVED_SHARE = 0.3


class _Belief(NamedTuple):
    """One account of how a reply bears on the label: a mean and a deviation for each weight, in logits.

    The first three are in units of log(labels), since it takes more evidence to single out one label among many.
    """

    centred: tuple[float, float]
    """The reply, less its mean over the rows, which is the prompt's bias."""
    raw: tuple[float, float]
    chosen: tuple[float, float]
    classifier: tuple[float, float]
    bias: float
    matrix: float


_BELIEFS = {
    "adds nothing": _Belief((0, 0), (0, 0), (0, 0), (1, 0), 0, 0),
    "biased": _Belief((0.9, 0.8), (0, 0), (0, 0), (0.9, 0.2), 0.1, 0),
    "confuses labels": _Belief((0.9, 0.8), (0, 0), (0, 0), (0.9, 0.2), 0.1, 0.8),
    "right as it is": _Belief((0, 0.2), (0.6, 0.6), (0.5, 0.5), (0.7, 0.3), 0, 0),
}


class Reply(NamedTuple):
    score: float
    """The metric's value for the reply as it stands."""
    label: int | None = None
    """None if the check gave none of the labels."""
    logprobs: np.ndarray | None = None
    off_label: bool = False
    """Whether it gave none because of what the model wrote. Only then can a stacked head still answer."""


class Judgement(NamedTuple):
    scores: np.ndarray
    """The metric's cross-validated value on each row."""
    merits: np.ndarray
    """Each row's gain over the classifier, with less noise than the scores have. It serves to choose, not to report."""


class Heads:
    """The heads that can be fitted on some training rows. Rows and labels are known by their positions.

    Args:
        scores: The metric's value for answering a label on a row, as a table `[row, label]` or a function.
        model: The name of the model whose replies will be given.
        embed: From texts to unit vectors, as `embedder` gives them. The place for a cache.
        embedder: What a head will embed its inputs with.
        held_out: So many rows at the end are a valset: they are the items, and the classifier does not learn them.
    """

    def __init__(
        self,
        labels: Sequence[str],
        texts: Sequence[str],
        gold: Sequence[int] | np.ndarray,
        scores: np.ndarray | Callable[[int, int], float],
        *,
        model: str,
        embed: Callable[[list[str]], np.ndarray],
        embedder: Embedder = DEFAULT_ENCODER,
        held_out: int = 0,
    ) -> None:
        self._labels, self._gold, self._model = tuple(labels), np.asarray(gold), model
        self._score = functools.cache(scores) if callable(scores) else scores.item
        order = np.random.default_rng(0).permutation(len(texts))
        learned = len(texts) - held_out
        items = np.sort(order[order < learned][:_MOST_ITEMS])
        # Each label's name is one more row, which counts for much where a label has few.
        pairs = [*texts[:learned], *(label.replace("_", " ") for label in labels)]
        taught = np.r_[gold[:learned], : len(labels)]
        self._classifier, logits = fit_classifier(pairs, embed(pairs), taught, len(labels), items, embedder)
        own_label = log_softmax(logits)[np.arange(len(items)), self._gold[items]]
        self.typicality: dict[int, float] = dict(zip(items.tolist(), own_label.tolist(), strict=True))
        """By training row, the log-probability that the classifier gives its label when it is fitted without it."""
        if unseen := list(texts[learned:]):
            items = np.arange(learned, len(texts))
            logits = np.array(list(map(self._classifier.logits, unseen, embed(unseen))))
        self.items: list[int] = items.tolist()
        """The rows whose replies can be used: the classifier has a prediction for each that was made without it."""
        self._logits = dict(zip(self.items, logits, strict=True))
        self._frequencies = np.log(np.bincount(self._gold, minlength=len(labels)) + 1.0)
        self._payoff = self._mean_scores(order)
        self.stake = float(np.ptp(self._payoff, axis=1)[self._gold].mean())
        """What the best answer is worth over the worst, on an average row: 1 for accuracy."""
        self.classifier_score = float(self._observed(self.items, self._answers(logits)).mean())
        """The classifier's cross-validated score over all the items, with no model."""

    def judge(self, replies: Mapping[int, Reply]) -> dict[HeadKind, Judgement]:
        """How each kind of head does on these rows, each row being left out of its own fit."""
        rows = list(replies)
        answered = np.array([reply.label is not None for reply in replies.values()])
        off_label = np.array([reply.off_label for reply in replies.values()])
        plain = np.array([reply.score for reply in replies.values()], dtype=float)
        alone, stacked = np.array([self._logits[row] for row in rows]), self._left_out(replies, stacks=True)
        answers: dict[HeadKind, np.ndarray] = {
            "classifier": self._answers(alone),
            "none": np.array([reply.label or 0 for reply in replies.values()]),
            "calibrated": self._answers(self._left_out(replies, stacks=False)),
            "stacked": self._answers(stacked),
        }
        # One lucky row moves a score by a point or two. What the stacked head expects of an answer is far steadier.
        expected = np.exp(log_softmax(stacked)) @ self._payoff
        scores, merits = {}, {}
        for kind, given in answers.items():
            decides = answered | (kind == "classifier") | (off_label & (kind == "stacked"))
            scores[kind] = plain if kind == "none" else np.where(decides, self._observed(rows, given), plain)
            hoped = np.where(decides, expected[np.arange(len(rows)), given], plain)
            merits[kind] = _OBSERVED_SHARE * scores[kind] + (1 - _OBSERVED_SHARE) * hoped
        return {kind: Judgement(scores[kind], merits[kind] - merits["classifier"]) for kind in answers}

    def fit(self, kind: HeadKind, replies: Mapping[int, Reply]) -> Head | None:
        """The head to deploy, fitted on all the replies."""
        if kind == "none":
            return None
        weights: dict[str, Any] = {}
        for name, logprobs in [("from_logprobs", True), ("from_label", False)] * (kind != "classifier"):
            if (usable := _usable(replies, logprobs)) or not logprobs:
                weights[name] = self._regress(usable, logprobs, stacks=kind == "stacked")[0]
        right, wrong = self._payoff[0, :2]
        is_accuracy = right > wrong and (self._payoff == np.where(np.eye(len(self._labels)), right, wrong)).all()
        return Head(
            labels=self._labels,
            model=None if kind == "classifier" else self._model,
            classifier=None if kind == "calibrated" else self._classifier,
            payoff=None if is_accuracy else Array.of(self._payoff),
            **weights,
        )

    def _mean_scores(self, order: np.ndarray) -> np.ndarray:
        """`[true label, answer]`. A label with no rows is taken to be scored as the others are."""
        size = len(self._labels)
        depth = min(_PAYOFF_ROWS, max(1, _PAYOFF_CELLS // size**2))
        payoff, seen = np.zeros((size, size)), np.unique(self._gold)
        for label in seen:
            rows = order[self._gold[order] == label][:depth].tolist()
            payoff[label] = np.mean([[self._score(row, answer) for answer in range(size)] for row in rows], axis=0)
        usual = np.where(np.eye(size), np.median(payoff[seen, seen]), np.median(payoff[seen].min(axis=1)))
        return np.where(np.isin(np.arange(size), seen)[:, None], payoff, usual)

    def _answers(self, logits: np.ndarray) -> np.ndarray:
        return best_labels(np.exp(log_softmax(logits)), self._payoff)

    def _observed(self, rows: Sequence[int], answers: np.ndarray) -> np.ndarray:
        return np.array([self._score(*cell) for cell in zip(rows, answers.tolist(), strict=True)], dtype=float)

    def _left_out(self, replies: Mapping[int, Reply], *, stacks: bool) -> np.ndarray:
        """Each row's logits from the weights that `Head` would use for its reply, fitted without it."""
        logits: dict[int, np.ndarray] = {}
        for logprobs in (True, False):
            usable = _usable(replies, logprobs)
            if usable.keys() - logits.keys():
                logits = dict(zip(usable, self._regress(usable, logprobs, stacks=stacks)[1], strict=True)) | logits
        return np.array([logits.get(row, self._logits[row]) for row in replies])

    def _regress(self, replies: Mapping[int, Reply], logprobs: bool, *, stacks: bool) -> tuple[Weights, np.ndarray]:
        size, rows = len(self._labels), list(replies)
        chosen = np.eye(size)[np.array([reply.label for reply in replies.values()], dtype=int)]
        features = reply_features(np.array([reply.logprobs for reply in replies.values()])) if logprobs else chosen
        usual = features.sum(axis=0) / max(len(rows), 1)
        (centred, centred_unit), (raw, raw_unit) = _standardised(features - usual), _standardised(features)
        base = np.array([self._logits[row] if stacks else self._frequencies for row in rows]).reshape(-1, size)
        design = np.stack([centred, raw, chosen, base], axis=2)
        has_matrix = size <= _MOST_MATRIX_LABELS
        if has_matrix:
            inputs = np.column_stack([np.ones(len(rows)), centred])
            design = np.concatenate([design, np.kron(inputs[:, None, :], np.eye(size))], axis=2)
        fit = regress(design, self._gold[rows], [_prior(belief, size, has_matrix) for belief in _BELIEFS.values()])

        on_centred, on_raw, on_chosen, on_base = fit.weights[:4]
        bias = -on_centred / centred_unit * usual + (0 if stacks else on_base * self._frequencies)
        matrix = None
        if has_matrix:
            own_bias, matrix = np.split(fit.weights[4:].reshape(size + 1, size), [1])
            matrix = (matrix - matrix.mean(axis=0)) / centred_unit
            bias = bias + own_bias[0] - usual @ matrix
        weights = Weights(
            reply=on_centred / centred_unit + on_raw / raw_unit,
            chosen=on_chosen,
            classifier=on_base * stacks,
            bias=Array.of(bias),
            matrix=None if matrix is None else Array.of(matrix),
        )
        return weights, fit.left_out


def _usable(replies: Mapping[int, Reply], logprobs: bool) -> dict[int, Reply]:
    answered = {row: reply for row, reply in replies.items() if reply.label is not None}
    return {row: reply for row, reply in answered.items() if reply.logprobs is not None or not logprobs}


def _standardised(features: np.ndarray) -> tuple[np.ndarray, float]:
    """Features in which a row's highest label leads its average label by 1, and the unit that makes it so."""
    levelled = features - features.mean(axis=1, keepdims=True)
    unit = max(levelled.max(axis=1).sum() / max(len(features), 1), 0.1)
    return levelled / unit, unit


def _prior(belief: _Belief, labels: int, has_matrix: bool) -> Prior:
    shared = [*np.log(labels) * np.array([belief.centred, belief.raw, belief.chosen]), belief.classifier]
    single = [(0, belief.bias)] * labels + [(0, belief.matrix)] * labels**2 if has_matrix else []
    return Prior(*np.array([*shared, *single]).T)
