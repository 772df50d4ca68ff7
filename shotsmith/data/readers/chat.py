"""Conversations, as OpenAI, Anthropic, Gemini, ShareGPT and TRL keep them for fine-tuning."""

from typing import Any

from shotsmith.data.readers.table import Table
from shotsmith.data.readers.values import folded
from shotsmith.data.wording import shown
from shotsmith.errors import InputError

_ROLES = {"developer": "system", "human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_SYSTEM_COLUMNS = ("system", "system_prompt", "systeminstruction", "system_instruction")


def chat_columns(table: Table) -> list[str]:
    """The column that holds each row's turns, or the two that hold its prompt's and its completion's."""
    found = [column for column in table.columns if any(_is_conversation(row[column]) for row in table.rows[:10])]
    return found if len(found) == 1 or found == ["prompt", "completion"] else []


def read_conversations(table: Table, columns: list[str]) -> Table:
    """The last assistant turn is the answer to the user turn before it. Earlier turns are its history."""
    rows = []
    for number, row in zip(table.numbers, table.rows, strict=True):
        if not all(_is_conversation(row[column]) or not row[column] for column in columns):
            raise InputError(
                f"row {number} has no list of user and assistant turns in {columns[0]}. Mend or delete it."
            )
        turns = [(_role(turn), _text(turn, number)) for column in columns for turn in row[column] or ()]
        system = [_text(row.get(name), number) for name in _SYSTEM_COLUMNS] + [t for r, t in turns if r == "system"]
        turns = [(role, text) for role, text in turns if role != "system"]
        answer, question = (turns.pop()[1] if turns and turns[-1][0] == r else "" for r in ("assistant", "user"))
        history = "\n".join(f"{role}: {text}" for role, text in turns if text)
        rows.append(
            {"system": "\n".join(filter(None, system)), "history": history, "user": question, "assistant": answer}
        )
    names = list(rows[0])
    return Table(names, rows, table.numbers, names, table.notes)


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(turn, dict) and _role(turn) for turn in value)


def _role(turn: dict[str, Any]) -> str:
    role = folded(str(turn.get("role") or turn.get("from") or ""))
    return _ROLES.get(role, role) if role in (*_ROLES, "system", "user", "assistant", "tool", "function") else ""


def _text(part: Any, number: int) -> str:
    """The text of a turn, of its content, or of one part of that."""
    if isinstance(part, list):
        return "\n".join(_text(each, number) for each in part)
    if not isinstance(part, dict):
        return "" if part is None else str(part)
    content = next((part[key] for key in ("content", "value", "text", "parts") if part.get(key) is not None), None)
    if part.get("tool_calls") or part.get("function_call") or (content is None and not _role(part)):
        raise InputError(f"row {number} has {shown(part)}, and only turns of text are read. Delete such rows.")
    return _text(content, number)
