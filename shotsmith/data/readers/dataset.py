"""From a table to examples, leaving out the rows that would mislead a search."""

import json
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from shotsmith.data.closed_sets import is_closed_set
from shotsmith.data.readers.chat import chat_columns, read_conversations
from shotsmith.data.readers.columns import choose_columns, find_column, has_answer_column
from shotsmith.data.readers.formats import naming, read_table
from shotsmith.data.readers.list_shapes import ListShape, shaped
from shotsmith.data.readers.lists import holds_lists, items_of, separator_of
from shotsmith.data.readers.names import field_name
from shotsmith.data.readers.rationales import holds_working, rationale_column, separate_working, without_column
from shotsmith.data.readers.table import Table
from shotsmith.data.readers.values import as_text, commonest_spellings
from shotsmith.data.repeats import find_repeats
from shotsmith.data.wording import listed, rows_named, shown
from shotsmith.errors import InputError
from shotsmith.programs.content import content_key, normalised

_SAMPLE = 5000  # rows that tell whether a column holds lists


@dataclass(frozen=True)
class Dataset:
    """Clean examples. `labels` has the outputs that are closed sets, and `notes` tell what was changed."""

    rows: list[dict[str, Any]]
    inputs: list[str]
    outputs: list[str]
    labels: dict[str, list[str]]
    notes: list[str]
    instructions: str | None = None
    lists: dict[str, ListShape] = field(default_factory=dict)
    worked: list[str] = field(default_factory=list)
    """The outputs whose cells held their working too."""
    rationale: str | None = None
    """The column that gave the rows their `reasoning`."""


@dataclass(frozen=True)
class Reading:
    """What may be made of a file's cells, besides single values."""

    lists: Mapping[str, ListShape | None] = field(default_factory=dict)
    """Outputs that are known to hold lists, each with its shape if a result has saved one."""
    finds_lists: bool = True
    splits_working: bool = True
    reasons: bool = False
    """Whether the program does, so that a column of rationales is no input."""
    keeps_reasoning: bool = False
    """Whether the rows get the file's rationales as their `reasoning`."""
    rationale: str | None = None
    saved_rationale: str | None = None
    """The column that the user named, which must be there, and the one that a result had, which need not."""


class _Example(NamedTuple):
    number: int
    question: str  # the inputs, in a form that can be compared
    row: dict[str, Any]
    cells: dict[str, Any]  # as written


def read_dataset(
    path: Path,
    *,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    encoding: str | None = None,
    reading: Reading | None = None,
) -> Dataset:
    """Read a file's examples. Columns that are not named are chosen by `choose_columns`."""
    table = read_table(path, encoding=encoding)
    notes, reading = list(table.notes), reading or Reading()
    with naming(path):
        chat = chat_columns(table)
        # A conversation with an answer beside it is itself the input.
        names_own_columns = any(field_name(name) in table.columns for name in (*inputs, *outputs) if name != "system")
        if chat and not names_own_columns and (len(chat) > 1 or not has_answer_column(table)):
            table, outputs = read_conversations(table, chat), outputs or ["assistant"]
        rationale = find_rationale(table, reading, [*inputs, *outputs])
        table = without_column(table, rationale) if rationale else table
        columns = choose_columns(table, inputs, outputs, notes)
        inputs, outputs = columns.inputs, columns.outputs
        lists = _list_columns(table, outputs, reading)
        examples = _complete_examples(table, inputs, outputs, lists, notes)
        shapes = {name: _read_lists(examples, name, inputs, known) for name, known in lists.items()}
        single = [name for name in outputs if name not in lists]
        worked = [name for name in single if reading.splits_working and holds_working([e.row[name] for e in examples])]
        for each in examples:
            separate_working(each.row, worked, each.cells[rationale] if rationale else "", keep=reading.keeps_reasoning)
        closed = [name for name in single if name not in worked and _merge_labels(examples, name, notes)]
        rows = _distinct_rows(examples, outputs, shapes, notes)
        if not rows:
            raise InputError(
                f"no row is usable with {listed(inputs)} as input and {listed(outputs)} as output. {' '.join(notes)} "
                "Mend those rows, or choose other columns with --input and --output."
            )
    labels = {output: sorted({row[output] for row in rows}) for output in closed}
    for output, (label, *others) in labels.items():
        if not others:
            notes.append(f"Every row has the answer {shown(label)}. If {output} is not the answer, give --output.")
    return Dataset(rows, inputs, outputs, labels, notes, columns.instructions, shapes, worked, rationale)


def find_rationale(table: Table, reading: Reading, taken: Sequence[str]) -> str | None:
    if not reading.rationale:
        if reading.saved_rationale in table.columns:
            return reading.saved_rationale
        return rationale_column(table, taken) if reading.reasons else None
    column = find_column(table, reading.rationale)
    if column in map(field_name, taken):
        raise InputError(f"the column {column} cannot be the rationale and an input or output too. Name it once.")
    return column


def _list_columns(table: Table, outputs: list[str], reading: Reading) -> dict[str, ListShape | None]:
    named = {find_column(table, name): shape for name, shape in reading.lists.items()}

    def is_found(name: str) -> bool:
        cells = (row[name] if isinstance(row[name], list | dict) else as_text(row[name]) for row in table.rows)
        return reading.finds_lists and holds_lists([*islice((cell for cell in cells if cell != ""), _SAMPLE)], name)

    return {name: named.get(name) for name in outputs if name in named or is_found(name)}


def _read_lists(examples: list[_Example], output: str, inputs: list[str], known: ListShape | None) -> ListShape:
    """Give each row its list."""
    separator = (known and known.separator) or separator_of([each.row[output] for each in examples])
    lists = [items_of(each.row[output], separator, each.number, output) for each in examples]
    texts = [max((str(each.cells[name]) for name in inputs), key=len) for each in examples]
    shape, lists = shaped(lists, output, texts, known)
    for example, items in zip(examples, lists, strict=True):
        example.row[output] = items
    return known.over(shape) if known else shape.model_copy(update={"separator": separator})


def _complete_examples(
    table: Table, inputs: list[str], outputs: list[str], lists: Collection[str], notes: list[str]
) -> list[_Example]:
    examples, no_answer, no_input = [], [], []
    columns = [*inputs, *outputs]
    for number, cells in zip(table.numbers, table.rows, strict=True):
        row = {column: field_value(cells[column], number, column) for column in columns}
        blank = [output for output in outputs if row[output] == ""]
        # Beside another answer, a blank cell is an empty list.
        if len(blank) == len(outputs) or any(output not in lists for output in blank):
            no_answer.append(number)
        elif all(row[column] == "" for column in inputs):
            no_input.append(number)
        else:
            examples.append(_Example(number, content_key(row, inputs), row, cells))
    _note_rows(notes, "Left out for having no answer" + " (write [] for an empty list)" * bool(lists), no_answer)
    _note_rows(notes, "Left out for having no input", no_input)
    return examples


def field_value(value: Any, number: int, column: str) -> Any:
    if isinstance(value, str):
        return as_text(value)
    try:
        json.dumps(value)
    except TypeError:
        raise InputError(
            f"row {number} has binary data in {column}. Choose columns of text with --input and --output."
        ) from None
    return value if isinstance(value, list | dict) else as_text(value)


def _merge_labels(examples: list[_Example], output: str, notes: list[str]) -> bool:
    """If the answers are a closed set, give each label one spelling and return True."""
    answers = [example.row[output] for example in examples]
    if not all(isinstance(answer, str) for answer in answers):
        return False
    spelling = commonest_spellings(answers)
    # A repeated row must not make its answer look like a label.
    distinct = {(example.question, spelling[example.row[output]]) for example in examples}
    if not is_closed_set(Counter(label for _, label in distinct), output):
        return False
    changes = [f"{shown(typed)} as {shown(label)}" for typed, label in spelling.items() if typed != label]
    changed = [example.number for example, answer in zip(examples, answers, strict=True) if spelling[answer] != answer]
    _note_rows(notes, f"Merged spellings of one label, reading {listed(changes)}", changed)
    for example, answer in zip(examples, answers, strict=True):
        example.row[output] = spelling[answer]
    return True


def _distinct_rows(
    examples: list[_Example], outputs: list[str], lists: Collection[str], notes: list[str]
) -> list[dict[str, Any]]:
    answers = [
        [_in_order(each.row[name]) if name in lists else each.row[name] for name in outputs] for each in examples
    ]
    found = find_repeats([each.question for each in examples], answers)
    _note_rows(notes, "Left out for repeating an earlier row", [examples[place].number for place in found.repeats])
    if found.conflicts:
        groups = [f"({rows_named([examples[place].number for place in places])})" for places in found.conflicts]
        notes.append(f"Left out for giving the same input conflicting answers: {listed(groups)}.")
    return [examples[place].row for place in found.kept]


def _in_order(items: Any) -> Any:
    return {key: _in_order(items[key]) for key in items} if isinstance(items, dict) else sorted(map(normalised, items))


def _note_rows(notes: list[str], what: str, numbers: list[int]) -> None:
    if numbers:
        notes.append(f"{what}: {rows_named(numbers)}.")
