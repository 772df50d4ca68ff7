"""A head picks the label from a model's reply, from a light classifier of the input, or from both."""

import warnings
from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

import numpy as np
import pydantic

from shotsmith.errors import InputError, ModelError
from shotsmith.models.encoder import Embedder
from shotsmith.programs.classifier import Array, Classifier, log_softmax

Evidence = Literal["logprobs", "label", "input"]
"""The most that a head reads: every label's log-probability, the chosen label, or no reply at all."""

_FLOOR = -12.0  # below this, a log-probability says more about the provider's rounding than about the label


def reply_features(logprobs: np.ndarray) -> np.ndarray:
    """Label log-probabilities as a head reads them."""
    return log_softmax(np.maximum(logprobs, -1e4)).clip(min=_FLOOR)


def best_labels(probabilities: np.ndarray, payoff: np.ndarray | None) -> np.ndarray:
    """The labels with the highest expected score. The likelier label wins a tie."""
    return (probabilities if payoff is None else probabilities @ payoff + 1e-9 * probabilities).argmax(axis=-1)


class Weights(pydantic.BaseModel, frozen=True):
    """Logits are `reply * x + x @ matrix + chosen * [label was chosen] + classifier * its logits + bias`.

    `x` is the reply's features, or, with the label alone, 1 for that label and 0 for the rest.
    """

    reply: pydantic.FiniteFloat
    chosen: pydantic.FiniteFloat
    classifier: pydantic.FiniteFloat
    bias: Array
    matrix: Array | None = None

    def logits(self, features: np.ndarray, chosen: np.ndarray, classified: np.ndarray) -> np.ndarray:
        logits = self.reply * features + self.chosen * chosen + self.classifier * classified + self.bias.values
        return logits if self.matrix is None else logits + features @ self.matrix.values


class Decision(NamedTuple):
    label: str
    probabilities: dict[str, float]
    evidence: Evidence
    """What this decision rested on."""


class Head(pydantic.BaseModel, frozen=True):
    """A fitted rule from a reply and an input to a label, with calibrated probabilities."""

    labels: tuple[str, ...] = pydantic.Field(min_length=2)
    inputs: tuple[str, ...] = ()
    """The fields whose text the classifier reads."""
    model: str | None = None
    """The model whose replies it was fitted on."""
    classifier: Classifier | None = None
    from_logprobs: Weights | None = None
    from_label: Weights | None = None
    payoff: Array | None = None
    """`[true label, answer]`: the metric's mean value. None where it is accuracy."""

    @pydantic.model_validator(mode="after")
    def _fits_its_labels(self) -> Self:
        parts = [part for part in (self.classifier, self.from_logprobs, self.from_label) if part]
        if not parts or any(part.bias.shape != (len(self.labels),) for part in parts):
            raise ValueError("a head needs a classifier or weights, with one bias for each label")
        return self

    @property
    def evidence(self) -> Evidence:
        """What it was fitted on. With "input", the model need not be called."""
        return "logprobs" if self.from_logprobs else "label" if self.from_label else "input"

    def with_embedder(self, embedder: Embedder | None) -> Self:
        """A loaded head, given back the function that could not be stored."""
        if self.classifier is None or self.classifier.embedder is not None:
            return self
        return self.model_copy(update={"classifier": self.classifier.model_copy(update={"embedder": embedder})})

    def require_model(self, model: str | None) -> None:
        """Raise unless replies from `model` are what this head was fitted on. Call it before paying for one."""
        if self.evidence != "input" and model != self.model:
            raise InputError(
                f"This head was fitted on the replies of {self.model}, and would misread those of {model}. "
                "Use that model, or refit the head with `transfer`."
            )

    def decide(
        self,
        text: str,
        *,
        model: str | None = None,
        label: str | None = None,
        logprobs: Sequence[float] | None = None,
        vector: np.ndarray | None = None,
    ) -> Decision:
        """The best answer to `text`, given that `model` answered `label` with `logprobs`, in the order of `labels`.

        Where the reply holds less than the head was fitted on, it warns and uses weights fitted for that lesser
        evidence. If it has none, it raises.
        """
        self.require_model(model)
        logits = self.classifier.logits(text, vector) if self.classifier else np.zeros(len(self.labels))
        chosen = np.array([label == each for each in self.labels], dtype=float)
        features = None if logprobs is None else reply_features(np.array(logprobs, dtype=float))
        evidence: Evidence = "input"
        if self.from_logprobs and chosen.any() and features is not None and np.isfinite(features).all():
            evidence, logits = "logprobs", self.from_logprobs.logits(features, chosen, logits)
        elif self.from_label and chosen.any():
            evidence, logits = "label", self.from_label.logits(chosen, chosen, logits)
        elif self.classifier is None:
            raise ModelError(f"The reply {label!r} lacks the {self.evidence} that this head reads. Compile it again.")
        if evidence == "input" != self.evidence:
            warnings.warn(
                "A reply gave none of the labels, so the head's light classifier answered alone.", stacklevel=2
            )
        elif evidence != self.evidence:
            warnings.warn(
                f"A reply lacked the {self.evidence} that the head was fitted on, so it answered from the {evidence} "
                "alone, which may score less than was measured. Check the model's settings.",
                stacklevel=2,
            )
        probabilities = np.exp(log_softmax(logits.astype(float)))
        best = best_labels(probabilities, self.payoff.values if self.payoff else None)
        return Decision(self.labels[best], dict(zip(self.labels, probabilities.tolist(), strict=True)), evidence)
