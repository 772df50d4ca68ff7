"""One predictor's static prompt as a provider's request, for use with neither DSPy nor shotsmith."""

import dataclasses
import itertools
import json
from functools import cached_property
from typing import Any, Literal, get_args

import dspy
from dspy.lm15 import Request

from shotsmith import _dspy
from shotsmith.errors import InputError
from shotsmith.programs.adapter_wrapper import Call
from shotsmith.programs.marking_predict import marker_for
from shotsmith.programs.plain_adapter import PlainAdapter
from shotsmith.programs.plan import Votes
from shotsmith.programs.prompt_cache import PromptCache
from shotsmith.programs.reply_shape import placeholder
from shotsmith.programs.sampling import Sampling

Format = Literal["openai", "anthropic", "text"]

# Anthropic requires a limit, and its client refuses the highest, which DSPy would send, unless the reply is streamed.
_USUAL_LIMIT, _THINKING_LIMIT = 4096, 16_000
# A client takes whatever else a body holds as `extra_body`. Anthropic's has no argument for the temperature.
_SHARED = {"model", "messages", "max_tokens"}
_SETTINGS = ("temperature", "top_p", "max_tokens", "max_completion_tokens", "reasoning_effort", "stop")
_ARGUMENTS = {
    "openai": _SHARED | {*_SETTINGS, "response_format"},
    "anthropic": _SHARED | {"system", "stop_sequences"},
}


class ExportedPrompt:
    """What `shotsmith.export` returns. `score` is None where none was measured, and `notes` say what it rests on."""

    def __init__(
        self, predictor: dspy.Predict, adapter: dspy.Adapter, lm: dspy.BaseLM, format: Format, votes: Votes | None
    ) -> None:
        if format not in get_args(Format):
            raise InputError(f"format is {format!r}. Choose one of {', '.join(get_args(Format))}.")
        self.format = format
        self.samples = votes.n if votes else 1
        """How many times to send the request. The most frequent answer wins."""
        self.score: dict[str, Any] | None = None
        self.notes: list[str] = []
        self._signature, self._demos, self._adapter, self._lm = predictor.signature, predictor.demos, adapter, lm
        call = Call(lm, dict(predictor.config), self._signature, [], {})
        self._config = (Sampling(0, votes.temperature).rewrite(call) if votes else call).lm_kwargs
        if any(_is_not_text(field.annotation) for field in self._signature.input_fields.values()):
            raise InputError("An image, a history or a tool cannot fill a slot in a text. Use shotsmith.load instead.")
        self._asked = _dspy.asked_signature(adapter, lm, self._config, self._signature, {})
        self.labels: dict[str, list[str]] = {}
        """For each output, or part of one, that is a label or a list of labels, those that it may hold."""
        self._outputs = {
            name: placeholder(name, field.annotation, self.labels) for name, field in self._asked.output_fields.items()
        }
        cache, self._marker = PromptCache.of(lm), None
        if cache and format == ("openai" if cache.writes_unasked else "anthropic"):  # each API has its own marks
            with dspy.context(adapter=adapter):
                self._marker = marker_for(predictor, cache, reused=True)

    def request(self, **inputs: Any) -> Any:
        """The keyword arguments of the client's `create` for these inputs, or in the format "text" a string."""
        if isinstance(body := self.body(**inputs), str):
            return body
        extra = {name: body.pop(name) for name in [*body] if name not in _ARGUMENTS[self.format]}
        return body | {"extra_body": extra} if extra else body

    def body(self, **inputs: Any) -> Any:
        """The same as it goes over HTTP."""
        if inputs.keys() != self._signature.input_fields.keys():
            raise InputError(f"The prompt takes {[*self._signature.input_fields]}, and was given {[*inputs]}.")
        prompt = self._adapter.format(self._asked, self._demos, inputs)
        if self.format == "text":
            first, *rest = messages = _dspy.prompt_to_openai_messages(prompt)
            return "\n\n".join(f"{m['role']}:\n{m['content']}" for m in messages) if rest else first["content"]
        request = _dspy.build_request(self._lm, prompt, self._config)
        request = self._marker.mark(request, reused=True) if self._marker else request
        return self._write(self._limited(request) if self.format == "anthropic" else request)

    def parse(self, reply: str) -> dict[str, Any]:
        """The outputs in a reply's text, read as they were when scored. Raises `dspy.AdapterParseError`."""
        values = self._adapter.parse(self._asked, reply)
        renamed = {name: field.json_schema_extra.get(_dspy.RENAMED_FROM) for name, field in self._asked.fields.items()}
        return {renamed.get(name) or name: value for name, value in values.items()}

    @cached_property
    def slots(self) -> dict[str, str]:
        """The text that stands for each input in `template`: `{{name}}`, or with more braces if the prompt has that."""
        names = self._signature.input_fields
        taken = json.dumps(self.body(**dict.fromkeys(names, "")), ensure_ascii=False)
        choices = ({name: f"{'{' * depth}{name}{'}' * depth}" for name in names} for depth in itertools.count(2))
        return next(slots for slots in choices if not any(slot in taken for slot in slots.values()))

    @property
    def template(self) -> Any:
        """`body`, with a slot for each input."""
        return self.body(**self.slots)

    @property
    def reply_format(self) -> str:
        """A reply as the prompt asks for it, with `{name}` for each output's value."""
        if isinstance(self._adapter, PlainAdapter):
            return self._adapter.training_pair(self._asked, self._outputs)[1].strip()
        return self._adapter.format_assistant_message_content(self._asked, self._outputs).strip()

    def to_dict(self) -> dict[str, Any]:
        reply = {"format": self.reply_format, "labels": self.labels, "samples": self.samples}
        about = {"slots": self.slots, "reply": reply, "score": self.score, "notes": self.notes}
        return {"format": self.format, "request": self.template, **about}

    def __str__(self) -> str:
        """How to fill the template and read the reply, and the notes."""
        slots = " and ".join(self.slots.values())
        lines = [f"Put the input in place of {slots}, as trimmed text, or a list or an object as JSON."]
        lines += ["The reply has this form:", *(f"  {line}" for line in self.reply_format.splitlines())]
        lines += [f"The labels of {name} are: {', '.join(labels)}." for name, labels in self.labels.items()]
        if isinstance(self._adapter, PlainAdapter):
            lines.append(
                "The reply may begin by repeating its field's name. Read a label from its first line, and ignore "
                "letter case, quotes, asterisks and a full stop."
            )
        elif getattr(self._adapter, "use_json_adapter_fallback", False) and type(self._adapter) is not dspy.JSONAdapter:
            lines.append("When a reply had another form, DSPy asked once more for JSON, and that answer was scored.")
        if self.format == "text":
            options = _dspy.generation_options(self._lm, self._config)
            if settings := {name: options[name] for name in _SETTINGS if options.get(name) is not None}:
                lines.append(f"Send it with these settings: {json.dumps(settings, ensure_ascii=False)}")
        elif extra := self.request(**self.slots).get("extra_body"):
            lines.append(f"With the provider's Python client, move {' and '.join(extra)} into extra_body.")
        if self.samples > 1:
            lines.append(f"Send the request {self.samples} times, and take the most frequent answer.")
        return "\n".join([*lines, *self.notes])

    @cached_property
    def _write(self) -> Any:
        return _dspy.body_writer(self._lm, anthropic=self.format == "anthropic")

    def _limited(self, request: Request) -> Request:
        limit = request.config.max_tokens or (_THINKING_LIMIT if self._lm.supports_reasoning else _USUAL_LIMIT)
        return dataclasses.replace(request, config=dataclasses.replace(request.config, max_tokens=limit))


def _is_not_text(annotation: Any) -> bool:
    if (
        isinstance(annotation, type)
        and annotation is not dspy.Code
        and issubclass(annotation, dspy.Type | dspy.History)
    ):
        return annotation is not dspy.Reasoning
    return any(map(_is_not_text, get_args(annotation)))
