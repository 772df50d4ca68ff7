"""The papers' prompt: instructions, then `Question: ... / Answer: ...` blocks, for any model."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import dspy
import pydantic
from dspy import AdapterParseError
from pydantic.fields import FieldInfo

from shotsmith import _dspy
from shotsmith.models.form import FORM_KEY, Blank, Form
from shotsmith.models.local import LocalLM
from shotsmith.programs.labels import NULL, allows_none, closed_set, label_text

_TEXT_TYPES = (str, dspy.Reasoning)
_NUMBER_TYPES = (int, float)
_DECORATION = " \t*_`\"'"
_MOST_STOPS = 4  # OpenAI's limit


class PlainAdapter(_dspy.Adapter):
    """Writes one plain-text prompt that ends on the first output's name, and reads the model's continuation.

    Demos keep their order, and a field that a demo lacks is left out of its block. A reply that does not parse raises
    `AdapterParseError`; no second request is made.
    """

    def format(self, signature: type[dspy.Signature], demos: list[Any], inputs: dict[str, Any]) -> _dspy.Prompt:
        return _dspy.Prompt(messages=(_dspy.user_message(self.prompt_text(signature, demos, inputs)),))

    def prompt_text(self, signature: type[dspy.Signature], demos: Sequence[Any], inputs: Mapping[str, Any]) -> str:
        """The whole prompt, as the model reads it."""
        cue = _prefix(next(iter(signature.output_fields.values())))
        return self.start(signature, demos) + "\n".join([*_lines(signature.input_fields, inputs), cue])

    def start(self, signature: type[dspy.Signature], demos: Sequence[Any]) -> str:
        """The prompt up to its query."""
        blocks = [_header(signature), *("\n".join(_lines(signature.fields, demo)) for demo in demos)]
        return "".join(f"{block}\n\n" for block in blocks if block)

    def training_pair(self, signature: type[dspy.Signature], row: Any, demos: Sequence[Any] = ()) -> tuple[str, str]:
        """The prompt that inference sends for `row`, and the completion that should follow, with no end marker.

        An output that the row lacks, such as a rationale, is written empty.
        """
        outputs = signature.output_fields
        lines = [(_lines({name: field}, row) or [_prefix(field)])[0] for name, field in outputs.items()]
        completion = "\n".join(lines).removeprefix(_prefix(next(iter(outputs.values()))))
        return self.prompt_text(signature, demos, row), completion

    def parse(self, signature: type[dspy.Signature], completion: str) -> dict[str, Any]:
        outputs = signature.output_fields
        values: dict[str, Any] = {}
        for name, text in _split(signature, completion).items():
            try:
                values[name] = _read(text, outputs[name].annotation)
            except ValueError as error:
                raise self._failure(signature, completion, f"`{name}` cannot be read: {error}") from error
        values = _dspy.apply_output_field_defaults(signature, values)
        if missing := [name for name in outputs if name not in values]:
            raise self._failure(signature, completion, f"The reply has no `{missing[0]}`.")
        return values

    def _failure(self, signature: type[dspy.Signature], completion: str, message: str) -> AdapterParseError:
        return AdapterParseError(type(self).__name__, signature, completion, message)

    def prepare(self, lm: dspy.BaseLM, lm_kwargs: dict[str, Any], signature: type[dspy.Signature]) -> None:
        """Say where the answer ends. Every field stays in the text, so that demos keep their rationales."""
        if isinstance(lm, LocalLM):
            lm_kwargs[FORM_KEY] = _form(signature)
        # Reasoning models refuse `stop`, or would meet it in their thinking.
        elif "stop" in lm.supported_params and not lm.supports_reasoning:
            own = _dspy.generation_options(lm, lm_kwargs).get("stop", [])
            stops = [own] if isinstance(own, str) else list(own)
            next_block = [f"\n\n{_prefix(field)}" for field in signature.input_fields.values()][:1]
            if next_block and len(stops) < _MOST_STOPS:
                lm_kwargs["stop"] = list(dict.fromkeys(stops + next_block))


def _prefix(field: FieldInfo) -> str:
    return _extra(field)["prefix"].strip()


def _extra(field: FieldInfo) -> dict[str, Any]:
    return field.json_schema_extra  # type: ignore[return-value]


def _title(field: FieldInfo) -> str:
    return _prefix(field).removesuffix(":")


def _options(field: FieldInfo) -> list[str]:
    return [label_text(value) for value in closed_set(field.annotation) or ()]


def _lines(fields: Mapping[str, FieldInfo], row: Any) -> list[str]:
    shown = [name for name in fields if name in row and (row[name] is not None or _may_answer_none(fields[name]))]
    texts = {name: NULL if row[name] is None else _dspy.format_field_value(fields[name], row[name]) for name in shown}
    return [f"{_prefix(fields[name])} {str(text).strip()}".rstrip() for name, text in texts.items()]


def _may_answer_none(field: FieldInfo) -> bool:
    return _extra(field)[_dspy.FIELD_SIDE] == "output" and allows_none(field.annotation)


def _header(signature: type[dspy.Signature]) -> str:
    lines = [signature.instructions.strip()]
    for name, field in signature.fields.items():
        description = _extra(field)["desc"]
        # DSPy's own description of a rationale asks for a short plan, and the papers' demos show full workings.
        if description and description != f"${{{name}}}" and _dspy.OWN_RATIONALE not in _extra(field):
            lines.append(f"{_title(field)} means: {description}")
    outputs = signature.output_fields.values()
    for field in outputs:
        if options := _options(field):
            lines.append(f"{_title(field)} is one of: {', '.join(options)}.")
        elif field.annotation in _NUMBER_TYPES:
            lines.append(f"{_title(field)} is a number.")
        elif field.annotation == str | None:
            lines.append(f"{_title(field)} is {NULL} if there is none.")
        elif field.annotation not in _TEXT_TYPES:
            schema = json.dumps(pydantic.TypeAdapter(field.annotation).json_schema(), ensure_ascii=False)
            lines.append(f"{_title(field)} follows this JSON schema: {schema}")
    if len(outputs) > 1:
        order = ", then ".join(f'"{_prefix(field)}"' for field in outputs)
        lines.append(f"Write {order}, each on a new line.")
    return "\n".join(line for line in lines if line)


def _form(signature: type[dspy.Signature]) -> Form:
    blanks = [
        Blank(prefix=_prefix(field), options=_options(field), one_line=field.annotation in _NUMBER_TYPES)
        for field in signature.output_fields.values()
    ]
    return Form(blanks=blanks, ends=[f"\n{_prefix(field)}" for field in signature.fields.values()])


def _loose_prefix(field: FieldInfo) -> str:
    """A pattern for a field's name as chat models write it: any case, in bold, or as a heading."""
    return rf"(?i:[ \t#]*(?P<bold>\*\*|__)?{re.escape(_title(field))}(?(bold)(?:(?P=bold):|:(?P=bold)?)|:))"


def _split(signature: type[dspy.Signature], completion: str) -> dict[str, str]:
    """Each output's text. The first starts the reply, since the prompt ends on its name, unless the reply names it."""
    outputs = signature.output_fields
    first = next(iter(outputs))
    marks = {first: (0, 0)}
    for name, field in outputs.items():
        exact = re.search(rf"^{re.escape(_prefix(field))}", completion, re.MULTILINE)
        found = exact or re.search(f"^{_loose_prefix(field)}", completion, re.MULTILINE)
        if found and (name != first or _is_echo(signature, completion[: found.start()])):
            marks[name] = found.span()
    starts = sorted(start for start, _ in marks.values())
    next_block = "|".join(rf"\n(?:\*\*)?{re.escape(_prefix(field))}" for field in signature.fields.values())
    texts = {}
    for name, (start, end) in sorted(marks.items(), key=lambda mark: mark[1]):
        shares_start = name == first and starts.count(start) > 1
        stop = start if shares_start else next((later for later in starts if later > start), None)
        text, *invented = re.split(next_block, completion[end:stop], maxsplit=1)
        texts[name] = text.strip()
        if invented and any(_prefix(field) in completion[end:stop] for field in signature.input_fields.values()):
            break  # What follows answers a question that the model made up.
    return texts


def _is_echo(signature: type[dspy.Signature], before: str) -> bool:
    """Whether an output's name after `before` is this answer's, and not a block's that the model made up."""
    inputs = [_prefix(field) for field in signature.input_fields.values()]
    if before.lstrip(_DECORATION + "\n").startswith(tuple(inputs)):
        return True
    return not any(f"\n{prefix}" in before.replace("**", "") for prefix in inputs)


def _read(text: str, annotation: Any) -> Any:
    if annotation is dspy.Reasoning:
        return dspy.Reasoning(content=text)
    values = closed_set(annotation)
    if allows_none(annotation) and _bare(text.partition("\n")[0]).casefold() == NULL and text not in (values or ()):
        return None
    if values:
        return _match_label(text, values)
    if annotation in _NUMBER_TYPES:
        number = _bare(text.partition("\n")[0])
        if re.fullmatch(r"[-+]?\d{1,3}(,\d{3})+(\.\d+)?", number):
            number = number.replace(",", "")
        return pydantic.TypeAdapter(annotation).validate_python(number)
    return _dspy.parse_value(text, annotation)


def _bare(text: str) -> str:
    return text.strip().strip(_DECORATION).removesuffix(".").strip(_DECORATION)


def _match_label(text: str, values: list[Any]) -> Any:
    """The label that the reply's first line is, exactly or but for case and decoration. Never one that it contains."""
    line = text.partition("\n")[0]
    for reply, tidy in ((text, str.strip), (line, str.strip), (line, _bare), (line, lambda s: _bare(s).casefold())):
        matches = [value for value in values if tidy(label_text(value)) == tidy(reply)]
        if len(matches) == 1:
            return matches[0]
    raise ValueError(f"{line!r} is not one of {[label_text(value) for value in values]}")
