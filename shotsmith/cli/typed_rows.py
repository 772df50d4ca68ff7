"""A file's rows for a program of the user's own, with the types that its signatures declare."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_origin

import dspy

from shotsmith.data.readers import Dataset, Reading, Table, field_name, read_table
from shotsmith.data.readers.dataset import field_value, find_rationale
from shotsmith.data.readers.formats import naming
from shotsmith.data.readers.list_shapes import ListShape
from shotsmith.data.readers.lists import is_unordered, items_of, separator_of
from shotsmith.data.readers.rationales import REASONING, holds_working, separate_working
from shotsmith.data.rows import distinct, read_rows
from shotsmith.data.typed_cells import typed_value
from shotsmith.data.wording import rows_named
from shotsmith.errors import InputError
from shotsmith.programs.labels import allows_none, alternatives
from shotsmith.programs.structure import answers_of, field_types


def read_for(
    program: dspy.Module,
    path: Path,
    inputs: Sequence[str],
    outputs: Sequence[str],
    encoding: str | None,
    reading: Reading,
) -> Dataset:
    """Columns are matched to fields in any letter case. The others stay in the rows as they are, for the metric."""
    table, types = read_table(path, encoding=encoding), field_types(program)
    fields = {field_name(name): name for name in types}
    columns = [fields.get(column, column) for column in table.columns]
    inputs, outputs, named = (
        [fields.get(field_name(name), field_name(name)) for name in side] for side in (inputs, outputs, reading.lists)
    )
    outputs = outputs or [name for name in answers_of(program) if name in columns] or columns[-1:]
    if unknown := [name for name in (*inputs, *outputs, *named) if name not in columns]:
        raise InputError(f"{path} has no column {unknown[0]!r}. Its columns are {', '.join(columns)}.")
    if single := [name for name in named if name not in outputs or types.get(name) is str]:
        raise InputError(f"--list names {single[0]}, which is no list among the program's outputs. Declare it as one.")
    notes = list(table.notes)
    with naming(path):
        rationale = find_rationale(table, reading, [*inputs, *outputs, *types.keys() - {REASONING}])
        rows = _answered(table, columns, outputs, types, notes)
        worked = [
            name for name in outputs if reading.splits_working and holds_working([r[name] for r in rows.values()])
        ]
        for row in rows.values():
            given = row.pop(REASONING, "") if rationale == REASONING else row.get(rationale or "")
            separate_working(row, worked, given, keep=reading.keeps_reasoning)
        collections = [name for name in outputs if name in named or _collections(types.get(name))]
        unordered = [name for name in collections if _read_lists(rows, name, types.get(name))]
    lists = {name: ListShape(kind="other") for name in [*named, *unordered * reading.finds_lists]}
    typed = [
        dspy.Example({name: typed_value(value, types.get(name), name, number) for name, value in row.items()})
        for number, row in rows.items()
    ]
    typed = [row.with_inputs(*inputs) for row in typed] if inputs else typed
    kept = distinct(read_rows(typed, "file", program, notes, [f"row {number}" for number in rows]), program, notes)
    values = [dict(row.example.items()) for row in kept]
    return Dataset(values, list(kept[0].inputs), outputs, {}, notes, lists=lists, worked=worked, rationale=rationale)


def _answered(
    table: Table, columns: list[str], outputs: list[str], types: dict[str, Any], notes: list[str]
) -> dict[int, dict[str, Any]]:
    """The rows that have an answer, by their numbers. The program's own fields are cleaned as any file's are."""
    rows, blank = {}, []
    may_be_none = any(allows_none(types.get(name)) for name in outputs)
    for number, cells in zip(table.numbers, table.rows, strict=True):
        row = dict(zip(columns, (cells[column] for column in table.columns), strict=True))
        row |= {name: field_value(row[name], number, name) for name in row if types.get(name, Any) is not Any}
        empty = [name for name in outputs if row[name] in (None, "")]
        if (may_be_none or empty != outputs) and all(_may_be_empty(types.get(name)) for name in empty):
            rows[number] = row
        else:
            blank.append(number)
    if blank:
        notes.append(f"Left out for having no answer: {rows_named(blank)}.")
    return rows


def _may_be_empty(annotation: Any) -> bool:
    return annotation in (None, str, Any) or allows_none(annotation) or bool(_collections(annotation))


def _read_lists(rows: dict[int, dict[str, Any]], name: str, annotation: Any) -> bool:
    """Give each row its list, and return whether their order is of no account."""
    separator = separator_of([row[name] for row in rows.values()])
    for number, row in rows.items():
        if row[name] != "" or not allows_none(annotation):
            row[name] = items_of(row[name], separator, number, name)
    return list not in _collections(annotation) or is_unordered([row[name] for row in rows.values()], name)


def _collections(annotation: Any) -> set[Any]:
    """The kinds of collection that a type is, if it can be nothing else but None."""
    kinds = {get_origin(each) or each for each in alternatives(annotation)} - {type(None)}
    return kinds if kinds <= {list, set, frozenset} else set()
