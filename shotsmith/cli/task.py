"""From a data file and a command's options to a program, a metric and rows."""

import importlib
import inspect
import random
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import dspy
from dspy.adapters.utils import parse_value

from shotsmith.cli.options import TaskOptions
from shotsmith.data.readers import field_name, read_dataset, read_table
from shotsmith.data.rows import distinct, read_rows
from shotsmith.errors import InputError
from shotsmith.oracles.requests.cache import digest
from shotsmith.programs import vote
from shotsmith.programs.content import normalised
from shotsmith.programs.labels import closed_set
from shotsmith.programs.structure import answer_fields

_MOST_TEST_ROWS = 300


@dataclass
class FileTask:
    program: dspy.Module
    metric: Callable[..., Any]
    rows: list[dspy.Example]
    description: list[str]
    """What was chosen and what was left out, for the user."""
    recipe: dict[str, Any] = field(default_factory=dict)
    """What it takes to build this program again. It is saved with the exemplars."""

    def hold_out(self, test_size: int | None, seed: int) -> tuple[list[dspy.Example], list[dspy.Example]]:
        """Training rows and test rows."""
        size = min(_MOST_TEST_ROWS, len(self.rows) // 3) if test_size is None else test_size
        if size >= len(self.rows):
            raise InputError(f"--test-size {size} leaves none of the {len(self.rows)} rows to train on. Lower it.")
        rows = random.Random(seed).sample(self.rows, len(self.rows))
        self.recipe["split"] = {"rows": self._fingerprint(), "test_size": size, "seed": seed}
        return rows[size:], rows[:size]

    def held_out_by(self, recipe: dict[str, Any]) -> list[dspy.Example] | None:
        """If an earlier compile split these very rows, the ones that it never saw."""
        split = recipe.get("split") or {}
        if split.get("rows") != self._fingerprint():
            return None
        return self.hold_out(split["test_size"], split["seed"])[1]

    def _fingerprint(self) -> str:
        return digest([list(row.values()) for row in self.rows])[:16]


def load_task(path: Path, options: TaskOptions, recipe: dict[str, Any] | None = None) -> FileTask:
    """`recipe` is that of an earlier compile. It gives the program's shape, unless an option says otherwise."""
    if recipe and recipe.get("program") and not options.program:
        # A file must never decide what code is imported.
        raise InputError(f"These demos are for your own program. Name it again: --program {recipe['program']}.")
    task = _own_program(path, options) if options.program else _from_columns(path, options, recipe or {})
    if options.metric:
        task.metric = _imported(options.metric, "--metric")
    return task


def _from_columns(path: Path, options: TaskOptions, recipe: dict[str, Any]) -> FileTask:
    inputs, output = options.inputs or recipe.get("inputs", ()), options.output or recipe.get("output")
    data = read_dataset(path, inputs=inputs, output=output, encoding=options.encoding)
    labels = data.labels
    if recipe:  # the prompt must stay as it was compiled, though this file may lack some labels or add some
        known = {normalised(label): label for label in recipe.get("labels") or ()}
        seen = {normalised(row[data.output]): row[data.output] for row in data.rows}
        labels = sorted((seen | known).values()) if known else None
    given = " and ".join(name.replace("_", " ").strip() for name in data.inputs)
    instructions = options.instructions or recipe.get("instructions")
    instructions = instructions or f"Given the {given}, give the {data.output.replace('_', ' ').strip()}."
    kinds = {name: str if all(isinstance(row[name], str) for row in data.rows) else Any for name in data.rows[0]}
    fields: dict[str, Any] = {name: (kinds[name], dspy.InputField()) for name in data.inputs}
    fields[data.output] = (Literal[tuple(labels)] if labels else kinds[data.output], dspy.OutputField())
    signature = dspy.make_signature(fields, instructions)
    reasons = options.chain_of_thought or recipe.get("chain_of_thought", False)
    if reasons and "reasoning" in fields:
        raise InputError("--chain-of-thought adds a field named reasoning, and so is a column. Rename the column.")
    shape = f"one of {len(labels)} labels" if labels else "free text"
    return FileTask(
        dspy.ChainOfThought(signature, rationale_field_type=str) if reasons else dspy.Predict(signature),
        _same_answer([data.output], verbatim=bool(labels)),
        [dspy.Example(row).with_inputs(*data.inputs) for row in data.rows],
        [
            f"{len(data.rows):,} rows. Input: {', '.join(data.inputs)}. Output: {data.output} ({shape}).",
            f"Instructions: {instructions}",
            *data.notes,
        ],
        {
            "inputs": data.inputs,
            "output": data.output,
            "labels": labels,
            "instructions": instructions,
            "chain_of_thought": reasons,
        },
    )


def _own_program(path: Path, options: TaskOptions) -> FileTask:
    if options.instructions or options.chain_of_thought:
        raise InputError("--instructions and --chain-of-thought do not apply to --program. Set them in your program.")
    program = _program(str(options.program))
    table = read_table(path, encoding=options.encoding)
    types = {name: f.annotation for p in program.predictors() for name, f in p.signature.fields.items()}
    names = {field_name(name): name for name in types}
    columns = [names.get(column, column) for column in table.columns]
    inputs = [names.get(field_name(name), field_name(name)) for name in options.inputs or ()]
    answers = dict.fromkeys(name for p in program.predictors() for name in answer_fields(p.signature))
    outputs = [name for name in answers if name in columns] or columns[-1:]
    outputs = [names.get(field_name(options.output), field_name(options.output))] if options.output else outputs
    if unknown := [name for name in (*inputs, *outputs) if name not in columns]:
        raise InputError(f"{path} has no column {unknown[0]!r}. Its columns are {', '.join(columns)}.")
    rows: list[dspy.Example] = []
    blank, numbers = [], []
    for number, cells in zip(table.numbers, table.rows, strict=True):
        values = dict(zip(columns, (cells[column] for column in table.columns), strict=True))
        if all(values[name] in (None, "") for name in outputs):
            blank.append(str(number))
            continue
        row = dspy.Example({name: _typed(value, types.get(name), name, number) for name, value in values.items()})
        rows.append(row.with_inputs(*inputs) if inputs else row)
        numbers.append(number)
    description = [f"{len(rows):,} rows for {options.program}. Output: {', '.join(outputs)}.", *table.notes]
    if blank:
        description.append(f"Left out for having no answer: rows {', '.join(blank[:10])} ({len(blank)} in all).")
    rows = _checked(rows, numbers, program, description)
    verbatim = any(closed_set(types.get(name)) for name in outputs)
    return FileTask(program, _same_answer(outputs, verbatim), rows, description, {"program": options.program})


def _checked(rows: list[dspy.Example], numbers: list[int], program: dspy.Module, notes: list[str]) -> list[Any]:
    """The distinct rows, checked against the program. Messages point to rows by their numbers in the file."""

    def renumbered(message: object) -> str:
        return re.sub(r"file\[(\d+)\]", lambda found: f"row {numbers[int(found[1])]}", str(message))

    found: list[str] = []
    try:
        checked = distinct(read_rows(rows, "file", program, found), program, found)
    except InputError as error:
        raise InputError(renumbered(error)) from None
    notes += map(renumbered, found)
    return [row.example for row in checked]


def _typed(value: Any, annotation: Any, name: str, number: int) -> Any:
    """A cell's text as the type that the program declares. The optimizer matches a closed set's labels itself."""
    if not isinstance(value, str) or annotation in (None, str, dspy.Reasoning) or closed_set(annotation):
        return value
    try:
        return parse_value(value, annotation)
    except ValueError:
        raise InputError(f"Row {number} has {name}={value!r}, which is no {annotation}. Mend the row.") from None


def _program(name: str) -> dspy.Module:
    """A module, or a class, function or signature that makes one."""
    found = _imported(name, "--program")
    if inspect.isclass(found) and issubclass(found, dspy.Signature):
        return dspy.Predict(found)
    if callable(found) and not isinstance(found, dspy.Module):
        try:
            found = found()
        except Exception as error:
            raise InputError(f"Calling {name} raised {type(error).__name__}: {error}. Name a program object.") from None
    if not isinstance(found, dspy.Module):
        raise InputError(f"{name} is a {type(found).__name__}. Name a DSPy module, or what makes one.")
    return found


def _imported(name: str, option: str) -> Any:
    module, colon, attribute = name.rpartition(":")
    if not (colon and module and attribute):
        raise InputError(f"{option} is {name!r}. Give module:name, such as my_app:program.")
    folder = Path.cwd()
    if module.endswith(".py"):
        folder, module = Path(module).resolve().parent, Path(module).stem
    sys.path.insert(0, str(folder))
    try:
        return getattr(importlib.import_module(module), attribute)
    except Exception as error:
        raise InputError(f"Cannot load {option} {name}: {type(error).__name__}: {error}. Check the name.") from None


def _same_answer(outputs: list[str], verbatim: bool) -> Callable[..., bool]:
    """Labels must be equal. Free answers are compared as votes are, so 1,000 is 1000.0 and -5 is not 5."""
    key = normalised if verbatim else vote.ballot

    def same_answer(example: dspy.Example, prediction: dspy.Prediction) -> bool:
        return all(key(example[name]) == key(prediction[name]) for name in outputs)

    return same_answer
