"""Prompts as chat messages, and rows as the conversations that inference would have."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import dspy

from shotsmith._dspy import RENAMED_FROM, asked_signature, prompt_to_openai_messages
from shotsmith.errors import InputError
from shotsmith.programs.adapter_wrapper import current_adapter
from shotsmith.programs.labels import allows_none
from shotsmith.programs.plain_adapter import PlainAdapter
from shotsmith.programs.structure import answer_fields
from shotsmith.storage import PathLike, write_text

Call = tuple[type[dspy.Signature], dict[str, Any]]
"""A predictor's signature, and a row's values for its fields."""

_NO_RATIONALE = "None."  # DSPy's default adapter cannot parse an empty one
# The adapter renames a rationale for a model that does not reason natively, and a tuned model is one.
_TUNED = dspy.BaseLM("tuned")


def write_chat_jsonl(path: PathLike, program: dspy.Module, rows: Iterable[Any]) -> None:
    """Write one conversation a line, in the common chat format and the configured adapter's words."""
    lines = (json.dumps({"messages": conversation(*call)}) for call in calls_of(program, rows))
    write_text(path, "".join(f"{line}\n" for line in lines))


def calls_of(program: dspy.Module, rows: Iterable[Any]) -> Iterator[Call]:
    """For each row, every predictor whose inputs and answers it holds. It need not hold a rationale."""
    signatures = [predictor.signature for predictor in program.predictors()]
    for row in rows:
        calls = [(signature, values) for signature in signatures if (values := _values(signature, row))]
        if not calls:
            wanted = " or ".join(str([*each.input_fields, *answer_fields(each)]) for each in signatures)
            raise InputError(
                f"A row has the fields {list(row.keys())}, and fine-tuning needs all of one predictor's: {wanted}. "
                "Add the fields, or give the predictor that the rows fit as the program."
            )
        yield from calls


def prompt_messages(
    signature: type[dspy.Signature], demos: list[Any], values: Mapping[str, Any], lm: dspy.BaseLM | None
) -> list[dict[str, Any]]:
    """What the configured adapter sends to `lm`, or to the configured model."""
    adapter, inputs = current_adapter(), {name: values[name] for name in signature.input_fields}
    asked = asked_signature(adapter, lm or dspy.settings.lm or _TUNED, {}, signature, inputs)
    return prompt_to_openai_messages(adapter.format(asked, demos, inputs))


def conversation(signature: type[dspy.Signature], values: dict[str, Any]) -> list[dict[str, Any]]:
    """The messages that the adapter sends with no demos, then the reply that it should get."""
    adapter = current_adapter()
    if isinstance(adapter, PlainAdapter):
        reply = adapter.training_pair(signature, values)[1].strip()
    else:
        asked = asked_signature(adapter, _TUNED, {}, signature, dict(values))
        outputs = {
            name: values.get(field.json_schema_extra.get(RENAMED_FROM, name), _NO_RATIONALE)
            for name, field in asked.output_fields.items()
        }
        reply = adapter.format_assistant_message_content(asked, outputs)
    return [*prompt_messages(signature, [], values, _TUNED), {"role": "assistant", "content": reply}]


def _values(signature: type[dspy.Signature], row: Any) -> dict[str, Any] | None:
    fields = signature.fields
    defaults = {name: f.get_default(call_default_factory=True) for name, f in fields.items() if not f.is_required()}
    values = defaults | {name: value for name, value in row.items() if name in fields}
    answers = answer_fields(signature)
    answered = any(row[name] is not None or allows_none(fields[name].annotation) for name in answers if name in row)
    return values if answered and values.keys() >= {*signature.input_fields, *answers} else None
