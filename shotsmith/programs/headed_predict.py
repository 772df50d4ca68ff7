"""A predictor whose label is picked by a head."""

import asyncio
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import dspy

from shotsmith.programs.content import normalised, text_of
from shotsmith.programs.head import Head
from shotsmith.programs.labels import NULL, allows_none, closed_set, label_text
from shotsmith.programs.plan_parts import PlanPart, set_part
from shotsmith.programs.probabilities import label_logprobs, logprob_settings
from shotsmith.programs.structure import answer_fields
from shotsmith.programs.vote import attach_extras

STATE_KEY = "shotsmith_head"


class HeadedPredict(PlanPart):
    """Its prediction gains `probabilities`, by label. It makes one model call, or none if the head needs no reply."""

    head: Head

    def forward(self, **kwargs: Any) -> dspy.Prediction:
        reply = None
        if self.head.evidence != "input":
            with self._surviving_bad_replies():
                reply = super().forward(**self._asking(kwargs))
        return self._decide(reply, kwargs)

    async def aforward(self, **kwargs: Any) -> dspy.Prediction:
        reply = None
        if self.head.evidence != "input":
            with self._surviving_bad_replies():
                reply = await super().aforward(**self._asking(kwargs))
        return await asyncio.to_thread(self._decide, reply, kwargs)

    def _surviving_bad_replies(self) -> AbstractContextManager[None]:
        """A classifier can still answer when the reply does not parse."""
        return suppress(dspy.AdapterParseError) if self.head.classifier else nullcontext()

    def _model(self, kwargs: dict[str, Any]) -> Any:
        return kwargs.get("lm", self.lm) or dspy.settings.lm

    def _asking(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """The call's arguments, with the settings that the head needs. Another model is refused before it is paid."""
        if not isinstance(lm := self._model(kwargs), dspy.BaseLM):
            return kwargs  # DSPy explains this
        self.head.require_model(lm.model)
        settings = logprob_settings(lm) if self.head.evidence == "logprobs" else {}
        return kwargs | {"config": settings | kwargs.get("config", {})}

    def _decide(self, reply: dspy.Prediction | None, kwargs: dict[str, Any]) -> dspy.Prediction:
        head, (field,) = self.head, answer_fields(self.signature)
        labels = {normalised(label): label for label in head.labels}
        label = found = None
        if reply is not None:
            label = labels.get(normalised(label_text(reply[field])))
            if label is None and head.classifier is None:  # an answer outside the labels gives it nothing to read
                attach_extras(reply, probabilities=None)
                return reply
            found = label_logprobs(reply, field, labels)
        model = getattr(self._model(kwargs), "model", None)
        logprobs = list(found.values()) if found else None
        decision = head.decide(text_of(kwargs, head.inputs), model=model, label=label, logprobs=logprobs)
        prediction = answering(self.signature, decision.label, reply)
        attach_extras(prediction, probabilities=decision.probabilities)
        return prediction

    def dump_state(self, json_mode: bool = True) -> dict[str, Any]:
        return {**super().dump_state(json_mode), STATE_KEY: self.head.model_dump(mode="json")}

    def load_state(self, state: dict[str, Any], **options: Any) -> "HeadedPredict":
        embedder = self.head.classifier.embedder if self.head.classifier else None
        super().load_state({key: value for key, value in state.items() if key != STATE_KEY}, **options)
        set_head(self, Head(**state[STATE_KEY]).with_embedder(embedder) if STATE_KEY in state else None)
        return self


def answering(signature: type[dspy.Signature], label: str, reply: dspy.Prediction | None = None) -> dspy.Prediction:
    """`reply`, or an empty prediction, with this label as its answer, in the answer's own type."""
    (field,) = answer_fields(signature)
    annotation = signature.fields[field].annotation
    values = {label_text(value): value for value in closed_set(annotation) or ()}
    prediction = dspy.Prediction(dict.fromkeys(signature.output_fields, "")) if reply is None else reply
    prediction[field] = values.get(label, None if label == NULL and allows_none(annotation) else label)
    return prediction


def head_of(predictor: dspy.Predict) -> Head | None:
    """A plain predictor that loaded the state of one with a head keeps it as an attribute."""
    if isinstance(predictor, HeadedPredict):
        return predictor.head
    state = vars(predictor).get(STATE_KEY)
    return Head(**state) if state else None


def set_head(predictor: dspy.Predict, head: Head | None) -> None:
    """Give a predictor a head or take it away, in place."""
    vars(predictor).pop(STATE_KEY, None)
    if isinstance(predictor, HeadedPredict):
        del predictor.head
    set_part(predictor, HeadedPredict, head is not None)
    if head is not None:
        predictor.head = head
