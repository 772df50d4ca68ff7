"""From a table to examples: choosing the columns, and leaving out the rows that would mislead a search."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from shotsmith.data.closed_sets import is_closed_set
from shotsmith.data.readers.formats import naming, read_table
from shotsmith.data.readers.names import field_name
from shotsmith.data.readers.table import Table
from shotsmith.data.readers.values import as_text, commonest_spellings, folded
from shotsmith.data.readers.wording import listed, rows_named, shown
from shotsmith.data.repeats import find_repeats
from shotsmith.errors import InputError
from shotsmith.programs.content import content_key

_MAX_COLUMNS_LISTED = 50


@dataclass(frozen=True)
class Dataset:
    """Clean examples. `labels` is None unless the output is a closed set, and `notes` tell what was changed."""

    rows: list[dict[str, Any]]
    inputs: list[str]
    output: str
    labels: list[str] | None
    notes: list[str]


class _Example(NamedTuple):
    number: int
    question: str  # the inputs, in a form that can be compared
    row: dict[str, Any]


def read_dataset(
    path: Path, *, inputs: Sequence[str] = (), output: str | None = None, encoding: str | None = None
) -> Dataset:
    """Read a file's examples. By default the last column is the output, and the others are inputs."""
    table = read_table(path, encoding=encoding)
    notes = list(table.notes)
    with naming(path):
        guessed = output is None
        inputs, output = _choose_columns(table, inputs, output)
        examples = _complete_examples(table, inputs, output, notes)
        closed = _merge_labels(examples, output, notes)
        rows = _distinct_rows(examples, output, notes)
        if not rows:
            raise InputError(
                f"no row is usable with {listed(inputs)} as input and {output} as output. {' '.join(notes)} "
                "Mend those rows, or choose other columns with --input and --output."
            )
    labels = sorted({row[output] for row in rows}) if closed else None
    if labels and len(labels) == 1:
        notes.append(f"Every row has the answer {shown(labels[0])}. If {output} is not the answer, give --output.")
    elif guessed and not labels and (likelier := _columns_of_labels(rows, inputs)):
        notes.append(f"The output is {output}, the last column. If the answer is {listed(likelier)}, give --output.")
    return Dataset(rows, inputs, output, labels, notes)


def _choose_columns(table: Table, inputs: Sequence[str], output: str | None) -> tuple[list[str], str]:
    chosen = list(dict.fromkeys(_find_column(table, name) for name in inputs))
    answer = _last_column(table) if output is None else _find_column(table, output)
    if answer in chosen:
        raise InputError(f"the column {answer} is both an input and the output. Name another with --output.")
    return chosen or [column for column in table.columns if column != answer], answer


def _last_column(table: Table) -> str:
    """The default output, unless it looks like a column of occasional remarks."""
    last = table.columns[-1]
    filled = sum(as_text(row[last]) != "" for row in table.rows)
    if len(table.columns) > 2 and 2 * filled < len(table.rows):
        raise InputError(
            f"the last column, {last}, is filled in only {filled:,} of {len(table.rows):,} rows, so it may not be "
            f"the answer. Choose with --input and --output from {listed(table.columns, _MAX_COLUMNS_LISTED)}."
        )
    return last


def _columns_of_labels(rows: list[dict[str, Any]], columns: list[str]) -> list[str]:
    return [column for column in columns if is_closed_set(Counter(str(row[column]) for row in rows), column)]


def _find_column(table: Table, wanted: str) -> str:
    # Exact forms come first, so that "Price %" is told from "Price $".
    for form in (folded, lambda name: field_name(name).replace("_", "")):
        for names in (table.headers, table.columns):
            for name, column in zip(names, table.columns, strict=True):
                if form(name) == form(wanted):
                    return column
    valid = listed([shown(header) for header in table.headers], _MAX_COLUMNS_LISTED)
    raise InputError(f"it has no column {shown(wanted)}. Choose from {valid}.")


def _complete_examples(table: Table, inputs: list[str], output: str, notes: list[str]) -> list[_Example]:
    examples, no_answer, no_input = [], [], []
    columns = [*inputs, output]
    for number, cells in zip(table.numbers, table.rows, strict=True):
        row = {column: _field_value(cells[column], number, column) for column in columns}
        if row[output] == "":
            no_answer.append(number)
        elif all(row[column] == "" for column in inputs):
            no_input.append(number)
        else:
            examples.append(_Example(number, content_key(row, inputs), row))
    _note_rows(notes, "Left out for having no answer", no_answer)
    _note_rows(notes, "Left out for having no input", no_input)
    return examples


def _field_value(value: Any, number: int, column: str) -> Any:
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


def _distinct_rows(examples: list[_Example], output: str, notes: list[str]) -> list[dict[str, Any]]:
    found = find_repeats([each.question for each in examples], [each.row[output] for each in examples])
    _note_rows(notes, "Left out for repeating an earlier row", [examples[place].number for place in found.repeats])
    if found.conflicts:
        groups = [f"({rows_named([examples[place].number for place in places])})" for places in found.conflicts]
        notes.append(f"Left out for giving the same input conflicting answers: {listed(groups)}.")
    return [examples[place].row for place in found.kept]


def _note_rows(notes: list[str], what: str, numbers: list[int]) -> None:
    if numbers:
        notes.append(f"{what}: {rows_named(numbers)}.")
