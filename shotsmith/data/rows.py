"""Users' rows, read and checked against the program before any call."""

import inspect
import math
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import islice
from typing import Any

import dspy
import numpy as np

from shotsmith._dspy import INPUT_KEYS
from shotsmith.data.answer_types import answer_type
from shotsmith.data.repeats import find_repeats
from shotsmith.data.wording import listed
from shotsmith.errors import InputError
from shotsmith.programs.content import content_key
from shotsmith.programs.demos import saved_values
from shotsmith.programs.labels import allows_none, closed_set
from shotsmith.programs.self_consistency import SelfConsistency
from shotsmith.programs.structure import answer_fields, field_types, modules_of

MOST_ROWS = 1_000_000


@dataclass(frozen=True, slots=True)
class Row:
    """A user's row. `name` is how messages point to it, and `key` is its question's content."""

    example: dspy.Example
    inputs: dict[str, Any]
    name: str
    key: str
    place: int
    """In the data that it was read from."""


def read_rows(data: Any, title: str, program: dspy.Module, notes: list[str], names: Sequence[str] = ()) -> list[Row]:
    """From a list of `dspy.Example` or of dicts, a pandas frame or a Hugging Face data set. Messages use `names`."""
    signature = getattr(_core_predictor(program), "signature", None)
    required, accepted = _parameters(program, signature)
    # A module of the user's own may turn its predictors' outputs into something else, so their types do not bind it.
    declared_by = program.signature if type(program) is dspy.ReAct else signature
    types = _answer_types([declared_by] if declared_by else [])
    signatures = _signatures(program)
    answers = _answer_types(signatures)
    optional = {name for name, annotation in answers.items() if allows_none(annotation)}
    whole = {name for each in signatures for name, f in each.fields.items() if f.annotation in (int, int | None)}
    rows, blank = [], []
    for index, record in enumerate(_records(data, title, program)):
        name = names[index] if names else f"{title}[{index}]"
        if not isinstance(record, dspy.Example | Mapping):
            raise InputError(f"{name} is a {type(record).__name__}. Give each row as a dspy.Example or a dict.")
        values = {key: _plain(value, whole=key in whole) for key, value in saved_values(record, signatures).items()}
        declared = getattr(record, INPUT_KEYS, None)
        inputs = {key: value for key, value in values.items() if key in (declared or accepted)}
        _check_fit(name, values, inputs, required, signature)
        if _all_missing(inputs, inputs) or (_all_missing(values, answers) and optional.isdisjoint(values)):
            blank.append(name)
            continue
        for field, annotation in types.items():
            if values.get(field) is not None:
                values[field] = _checked(name, field, values[field], annotation)
        rows.append(Row(dspy.Example(values).with_inputs(*inputs), inputs, name, content_key(inputs, inputs), index))
    if not rows:
        problem = "has no row with an input and an answer" if blank else "is empty"
        raise InputError(f"The {title} {problem}. Give some labelled rows; 15 are enough to start.")
    if blank:
        notes.append(f"Left out for having no input or no answer: {listed(blank)}.")
    return rows


def distinct(rows: Sequence[Row], program: dspy.Module, notes: list[str]) -> list[Row]:
    """One row for each question, by the rule of `find_repeats`."""
    outputs = _answer_types(_signatures(program))
    answers = [{name: row.example[name] for name in outputs if name in row.example} for row in rows]
    kept, repeats, conflicts = find_repeats([row.key for row in rows], answers)
    if repeats:
        names = [f"{rows[place].name} (as {rows[first].name})" for place, first in repeats.items()]
        notes.append(f"Left out as repeats: {listed(names)}.")
    if conflicts:
        groups = listed([f"({listed([rows[place].name for place in places])})" for places in conflicts])
        if not kept:
            raise InputError(f"Every row asks the same question, with conflicting answers: {groups}. Check the inputs.")
        notes.append(f"Left out for giving the same question conflicting answers: {groups}.")
    return [rows[place] for place in kept]


def _core_predictor(program: dspy.Module) -> dspy.Predict | None:
    """The one predictor whose signature is the whole program's, though it may retrieve or be voted on."""
    if isinstance(program, SelfConsistency):
        program = program.program
    if type(program) is dspy.ChainOfThought:
        program = program.predict
    return program if getattr(program, "plain_class", type(program)) is dspy.Predict else None


def _records(data: Any, title: str, program: dspy.Module) -> Iterable[Any]:
    if isinstance(data, str | bytes | Mapping | dspy.Example) or not isinstance(data, Iterable):
        problem = "missing" if data is None else f"a {type(data).__name__}"
        raise InputError(
            f"The {title} is {problem}. "
            "Give a list of dspy.Example or of dicts, a pandas frame, or one split of a Hugging Face data set."
        )
    features = getattr(data, "features", None)
    records: Any = data if isinstance(data, Sized) else list(islice(data, MOST_ROWS + 1))
    if len(records) > MOST_ROWS:
        raise InputError(f"The {title} has more than {MOST_ROWS:,} rows. Give a sample of it.")
    if hasattr(records, "itertuples"):
        return records.to_dict("records")
    # Hugging Face stores a class as its number. Prompts want its name, unless the signature asks for the number.
    fields = field_types(program)
    numeric = {name for name, kind in fields.items() if kind is int or isinstance((closed_set(kind) or [""])[0], int)}
    classes = {
        column: feature.names
        for column, feature in (features or {}).items()
        if hasattr(feature, "int2str") and column not in numeric
    }
    if not classes:
        return records
    return ({**row, **{c: _class_name(names, row[c]) for c, names in classes.items()}} for row in records)


def _class_name(names: list[str], number: int | None) -> str | None:
    return None if number is None or number < 0 else names[number]  # test splits hide their labels as -1


def inputs_of(program: dspy.Module) -> tuple[set[str], set[str]]:
    """The inputs that the program needs, and those that it takes."""
    return _parameters(program, getattr(_core_predictor(program), "signature", None))


def _parameters(program: dspy.Module, signature: Any) -> tuple[set[str], set[str]]:
    if signature:
        fields = signature.input_fields
        return {name for name, field in fields.items() if field.is_required()}, set(fields)
    method = getattr(type(program), "forward", None) or getattr(type(program), "aforward", None)
    if method is None:
        raise InputError(f"{type(program).__name__} has no forward or aforward method. Write one.")
    parameters = list(inspect.signature(method).parameters.values())[1:]
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    accepted = {p.name for p in named}
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        accepted |= {name for predictor in program.predictors() for name in predictor.signature.input_fields}
    return {p.name for p in named if p.default is p.empty}, accepted


def _check_fit(name: str, values: dict[str, Any], inputs: dict[str, Any], required: set[str], signature: Any) -> None:
    if not inputs or not required <= inputs.keys():
        raise InputError(
            f"{name} has the fields {list(values)}, with {list(inputs)} as inputs, and the program needs the inputs "
            f"{sorted(required)}. Rename the fields, or mend with_inputs(...)."
        )
    if signature is None:
        return
    if given_away := inputs.keys() & signature.output_fields:
        raise InputError(f"{name} has the output {given_away.pop()!r} among its inputs. Mend with_inputs(...).")
    if len(values) > len(inputs) and not values.keys() & signature.output_fields:
        raise InputError(
            f"{name} has {[key for key in values if key not in inputs]} where the signature's outputs are "
            f"{answer_fields(signature)}. Rename the rows' field or the signature's, so that they match."
        )


def _signatures(program: dspy.Module) -> list[type[dspy.Signature]]:
    return [each.signature for each in modules_of(program) if isinstance(each, dspy.Predict | dspy.ReAct)]


def _answer_types(signatures: Iterable[type[dspy.Signature]]) -> dict[str, Any]:
    return {name: each.fields[name].annotation for each in signatures for name in answer_fields(each)}


def _checked(name: str, field: str, value: Any, annotation: Any) -> Any:
    try:
        return answer_type(annotation).checked(value)
    except ValueError as error:
        raise InputError(f"{name} has {field}={value!r:.200}, and {error}. Mend one or the other.") from None


def _plain(value: Any, *, whole: bool) -> Any:
    """A cell as Python's own type, with None for any kind of missing value."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, float):
        # One gap turns a pandas column of whole numbers into floats.
        return None if math.isnan(value) else int(value) if whole and value.is_integer() else value
    return None if type(value).__name__ in ("NAType", "NaTType") else value


def _all_missing(values: Mapping[str, Any], fields: Iterable[str]) -> bool:
    """Whether the row has some of these fields, and all that it has are empty."""
    present = [values[name] for name in fields if name in values]
    return bool(present) and all(value is None for value in present)
