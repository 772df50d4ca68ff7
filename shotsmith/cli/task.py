"""From a data file and a command's options to a program, a metric and rows."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dspy

from shotsmith._dspy import parse_value
from shotsmith.cli.options import TaskOptions
from shotsmith.cli.spec import TaskSpec
from shotsmith.cli.user_code import import_program, imported
from shotsmith.data.readers import field_name, limits, read_dataset, read_table
from shotsmith.data.rows import distinct, read_rows
from shotsmith.data.wording import shown
from shotsmith.errors import InputError
from shotsmith.programs import vote
from shotsmith.programs.content import normalised
from shotsmith.programs.labels import allows_none, closed_set
from shotsmith.programs.structure import answers_of, field_types
from shotsmith.storage import nests_deeper

EXACT = "exact"
_LONG_WORDS, _LONG_CHARACTERS = 10, 80


@dataclass
class FileTask:
    program: dspy.Module
    metric: Callable[..., Any]
    rows: list[dspy.Example]
    description: list[str]
    """What was chosen and what was left out, for the user."""
    spec: TaskSpec


def load_task(path: Path, options: TaskOptions, saved: TaskSpec | None = None) -> FileTask:
    """`saved` is an earlier result's task. It gives the program's shape, unless an option says otherwise."""
    saved = saved or TaskSpec()
    if saved.program and not options.program:
        # A file must never decide what code is imported.
        raise InputError(f"These demos are for your own program. Name it again: --program {saved.program}.")
    task = _own_program(path, options) if options.program else _from_columns(path, options, saved)
    task.spec.metric = options.metric
    if options.metric not in (None, EXACT):
        task.metric = imported(str(options.metric), "--metric")
    elif not options.metric and saved.metric != EXACT:
        _refuse_long_answers(task)
        if saved.metric:
            task.description.append(f"Scoring by equal answers. The result was made with --metric {saved.metric}.")
    return task


def _refuse_long_answers(task: FileTask) -> None:
    types = field_types(task.program)
    for name in (name for name in task.spec.outputs if not closed_set(types.get(name))):
        texts = [row.get(name) for row in task.rows[:1000] if isinstance(row.get(name), str)]
        long = sum(len(text.split()) >= _LONG_WORDS or len(text) > _LONG_CHARACTERS for text in texts)
        if 2 * long > len(task.rows[:1000]):
            raise InputError(
                f"The answers in {name} are long free text. By default only an equal answer is right, so a model "
                f"would score 0 with any demos. Give your own --metric MODULE:NAME, or --metric {EXACT} if they must "
                "match word for word. If that column is not the answer, give --output."
            )


def _from_columns(path: Path, options: TaskOptions, saved: TaskSpec) -> FileTask:
    inputs, outputs = options.inputs or saved.inputs, options.outputs or saved.outputs
    data = read_dataset(path, inputs=inputs, outputs=outputs, encoding=options.encoding)
    labels = {name: found for name, found in data.labels.items() if name not in saved.outputs}
    for name in saved.label_sets.keys() & data.outputs:  # the saved labels stay, though this file may lack some
        spellings = [*(str(row[name]) for row in data.rows), *saved.label_sets[name]]
        labels[name] = sorted({normalised(label): label for label in spellings}.values())
    given, wanted = (
        " and ".join(name.replace("_", " ").strip() for name in side) for side in (data.inputs, data.outputs)
    )
    instructions = (
        options.instructions or saved.instructions or data.instructions or f"Given the {given}, give the {wanted}."
    )
    reasons = options.chain_of_thought or saved.chain_of_thought
    if reasons and "reasoning" in data.rows[0]:
        raise InputError("--chain-of-thought adds a field named reasoning, and so is a column. Rename the column.")
    spec = TaskSpec(
        inputs=data.inputs,
        outputs=data.outputs,
        label_sets=labels,
        structured=[name for name in data.rows[0] if not all(isinstance(row[name], str) for row in data.rows)],
        instructions=instructions,
        chain_of_thought=reasons,
    )
    shapes = "; ".join(f"one of {len(labels[name])} labels" if name in labels else "free text" for name in data.outputs)
    return FileTask(
        spec.build(),
        _same_answer({name: name in labels for name in data.outputs}),
        [dspy.Example(row).with_inputs(*data.inputs) for row in data.rows],
        [
            f"{len(data.rows):,} rows. Input: {', '.join(data.inputs)}. Output: {', '.join(data.outputs)} ({shapes}).",
            f"Instructions: {instructions}",
            *data.notes,
        ],
        spec,
    )


def _own_program(path: Path, options: TaskOptions) -> FileTask:
    if options.instructions or options.chain_of_thought:
        raise InputError("--instructions and --chain-of-thought do not apply to --program. Set them in your program.")
    program = import_program(str(options.program))
    table = read_table(path, encoding=options.encoding)
    types = field_types(program)
    fields = {field_name(name): name for name in types}
    columns = [fields.get(column, column) for column in table.columns]
    inputs, outputs = (
        [fields.get(field_name(n), field_name(n)) for n in side or ()] for side in (options.inputs, options.outputs)
    )
    outputs = outputs or [name for name in answers_of(program) if name in columns] or columns[-1:]
    if unknown := [name for name in (*inputs, *outputs) if name not in columns]:
        raise InputError(f"{path} has no column {unknown[0]!r}. Its columns are {', '.join(columns)}.")
    rows: list[dspy.Example] = []
    blank, names = [], []
    for number, cells in zip(table.numbers, table.rows, strict=True):
        values = dict(zip(columns, (cells[column] for column in table.columns), strict=True))
        optional = [name for name in outputs if allows_none(types.get(name))]
        values |= {name: None for name in optional if values[name] == ""}
        if not optional and all(values[name] in (None, "") for name in outputs):
            blank.append(str(number))
            continue
        row = dspy.Example({name: typed_value(value, types.get(name), name, number) for name, value in values.items()})
        rows.append(row.with_inputs(*inputs) if inputs else row)
        names.append(f"row {number}")
    description = [f"{len(rows):,} rows for {options.program}. Output: {', '.join(outputs)}.", *table.notes]
    if blank:
        description.append(f"Left out for having no answer: rows {', '.join(blank[:10])} ({len(blank)} in all).")
    rows = [row.example for row in distinct(read_rows(rows, "file", program, description, names), program, description)]
    metric = _same_answer({name: bool(closed_set(types.get(name))) for name in outputs})
    spec = TaskSpec(inputs=list(rows[0].inputs().keys()), outputs=outputs, program=options.program)
    return FileTask(program, metric, rows, description, spec)


def typed_value(value: Any, annotation: Any, name: str, number: int) -> Any:
    """A cell's text as the type that the program declares. The optimizer matches a closed set's labels itself."""
    if not isinstance(value, str) or annotation in (None, str, dspy.Reasoning) or closed_set(annotation):
        return value
    try:
        parsed = parse_value(value, annotation)
    except (ValueError, RecursionError):
        raise InputError(f"Row {number} has {name}={shown(value)}, which is no {annotation}. Mend the row.") from None
    if nests_deeper(parsed, limits.MAX_DEPTH):
        raise limits.too_deep(f"Row {number}, in {name},")
    return parsed


def _same_answer(is_label: dict[str, bool]) -> Callable[..., bool]:
    """Labels must be equal. Free answers are compared as votes are, so 1,000 is 1000.0 and -5 is not 5."""

    def key(values: dspy.Example, name: str) -> Any:
        return normalised(values[name]) if is_label[name] else vote.ballot({name: values[name]})

    def same_answer(example: dspy.Example, prediction: dspy.Prediction) -> bool:
        return all(key(example, name) == key(prediction, name) for name in is_label)

    return same_answer
