"""The working that a file gives with its answers: in a column of its own, or before `####`, as GSM8K has it."""

import dataclasses
import re
from collections.abc import Collection, Sequence
from typing import Any

from shotsmith.data.readers.names import field_name
from shotsmith.data.readers.table import Table
from shotsmith.data.readers.values import as_text

REASONING = "reasoning"
"""The field of `dspy.ChainOfThought`."""

_HEADER = re.compile(r"(.*_)?(explanation|rationale|reasoning|justification|cot|chain_of_thought|worked_solution)(_1)?")
_FINAL_ANSWER = re.compile(r"[^\n#]{1,40}")
_CALCULATION = re.compile(r"<<[^<>\n]*>>")


def rationale_column(table: Table, taken: Collection[str]) -> str | None:
    """The column that is named as one, and is not `taken` for an input or an output."""
    others = {field_name(name) for name in taken}
    has_answer = any(column.endswith("answer") for column in table.columns)
    named = (c for c in table.columns if _HEADER.fullmatch(c) or (c == "solution" and has_answer))
    return next((column for column in named if column not in others), None) if len(table.columns) > 2 else None


def without_column(table: Table, column: str) -> Table:
    """The rows still hold its cells."""
    kept = [(name, header) for name, header in zip(table.columns, table.headers, strict=True) if name != column]
    return dataclasses.replace(table, columns=[name for name, _ in kept], headers=[header for _, header in kept])


def split_working(answer: str) -> tuple[str, str]:
    """The working, less the calculator's notes, and the final answer. With no `####`, there is no working."""
    working, mark, final = answer.rpartition("####")
    if not (mark and _FINAL_ANSWER.fullmatch(final.strip())):
        return "", answer
    return _CALCULATION.sub("", working).strip(), final.strip()


def holds_working(cells: Sequence[Any]) -> bool:
    texts = [*filter(None, map(as_text, cells))]
    return sum(split_working(text)[1] != text for text in texts) > 0.9 * len(texts)


def separate_working(row: dict[str, Any], worked: Sequence[str], rationale: Any, *, keep: bool) -> None:
    """Leave only the final answer in the `worked` outputs. With `keep`, the rationale or the working is `reasoning`."""
    reasoning = "\n".join(map(as_text, rationale)) if isinstance(rationale, list) else as_text(rationale)
    for name in worked:
        working, row[name] = split_working(as_text(row[name]))
        reasoning = reasoning or working
    if keep and reasoning:
        row[REASONING] = reasoning
