"""From a table to examples, leaving out the rows that would mislead a search."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from shotsmith.data.closed_sets import is_closed_set
from shotsmith.data.readers.chat import chat_columns, read_conversations
from shotsmith.data.readers.columns import choose_columns, has_answer_column
from shotsmith.data.readers.formats import naming, read_table
from shotsmith.data.readers.names import field_name
from shotsmith.data.readers.table import Table
from shotsmith.data.readers.values import as_text, commonest_spellings
from shotsmith.data.repeats import find_repeats
from shotsmith.data.wording import listed, rows_named, shown
from shotsmith.errors import InputError
from shotsmith.programs.content import content_key


@dataclass(frozen=True)
class Dataset:
    """Clean examples. `labels` has the outputs that are closed sets, and `notes` tell what was changed."""

    rows: list[dict[str, Any]]
    inputs: list[str]
    outputs: list[str]
    labels: dict[str, list[str]]
    notes: list[str]
    instructions: str | None = None


class _Example(NamedTuple):
    number: int
    question: str  # the inputs, in a form that can be compared
    row: dict[str, Any]


def read_dataset(
    path: Path, *, inputs: Sequence[str] = (), outputs: Sequence[str] = (), encoding: str | None = None
) -> Dataset:
    """Read a file's examples. Columns that are not named are chosen by `choose_columns`."""
    table = read_table(path, encoding=encoding)
    notes = list(table.notes)
    with naming(path):
        chat = chat_columns(table)
        # A conversation with an answer beside it is itself the input.
        names_own_columns = any(field_name(name) in table.columns for name in (*inputs, *outputs) if name != "system")
        if chat and not names_own_columns and (len(chat) > 1 or not has_answer_column(table)):
            table, outputs = read_conversations(table, chat), outputs or ["assistant"]
        columns = choose_columns(table, inputs, outputs, notes)
        inputs, outputs = columns.inputs, columns.outputs
        examples = _complete_examples(table, inputs, outputs, notes)
        closed = [output for output in outputs if _merge_labels(examples, output, notes)]
        rows = _distinct_rows(examples, outputs, notes)
        if not rows:
            raise InputError(
                f"no row is usable with {listed(inputs)} as input and {listed(outputs)} as output. {' '.join(notes)} "
                "Mend those rows, or choose other columns with --input and --output."
            )
    labels = {output: sorted({row[output] for row in rows}) for output in closed}
    for output, (label, *others) in labels.items():
        if not others:
            notes.append(f"Every row has the answer {shown(label)}. If {output} is not the answer, give --output.")
    return Dataset(rows, inputs, outputs, labels, notes, columns.instructions)


def _complete_examples(table: Table, inputs: list[str], outputs: list[str], notes: list[str]) -> list[_Example]:
    examples, no_answer, no_input = [], [], []
    columns = [*inputs, *outputs]
    for number, cells in zip(table.numbers, table.rows, strict=True):
        row = {column: field_value(cells[column], number, column) for column in columns}
        if any(row[output] == "" for output in outputs):
            no_answer.append(number)
        elif all(row[column] == "" for column in inputs):
            no_input.append(number)
        else:
            examples.append(_Example(number, content_key(row, inputs), row))
    _note_rows(notes, "Left out for having no answer", no_answer)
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


def _distinct_rows(examples: list[_Example], outputs: list[str], notes: list[str]) -> list[dict[str, Any]]:
    answers = [[each.row[output] for output in outputs] for each in examples]
    found = find_repeats([each.question for each in examples], answers)
    _note_rows(notes, "Left out for repeating an earlier row", [examples[place].number for place in found.repeats])
    if found.conflicts:
        groups = [f"({rows_named([examples[place].number for place in places])})" for places in found.conflicts]
        notes.append(f"Left out for giving the same input conflicting answers: {listed(groups)}.")
    return [examples[place].row for place in found.kept]


def _note_rows(notes: list[str], what: str, numbers: list[int]) -> None:
    if numbers:
        notes.append(f"{what}: {rows_named(numbers)}.")
