"""Answers that are lists: which columns hold them, and the items in their cells."""

import ast
import contextlib
import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from shotsmith.data.closed_sets import is_closed_set, is_number
from shotsmith.data.readers import limits
from shotsmith.data.readers.values import as_text, folded
from shotsmith.data.wording import shown
from shotsmith.errors import InputError
from shotsmith.storage import nests_deeper

_SEPARATORS = ";|\n,"  # labels hold commas more often than the others
_LONGEST_ITEM = 80
_BRACKETED = re.compile(r"\[.*\]|\{.*\}|set\(\)", re.DOTALL)
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_NUMPY_ARRAY = re.compile(rf"\[(?:(?:{_QUOTED})\s*)+\]|\[[\d\s]+\]")  # it has no commas
PLURAL_LABELS = re.compile(r"(.*_)?(tags|labels|topics|categories|classes|genres|intents|emotions|aspects|codes)_?")
_PLURAL_NAMES = re.compile(r"(.*_)?(entities|keywords|keyphrases|names|people|persons|places|locations|skills|terms)")


def separator_of(cells: Sequence[Any]) -> str | None:
    """The mark between the items of the cells that have no brackets."""
    texts = [cell for cell in cells if isinstance(cell, str) and not _BRACKETED.fullmatch(cell)]
    return next((mark for mark in _SEPARATORS if any(mark in text for text in texts)), None)


def items_of(cell: Any, separator: str | None, number: int, column: str) -> Any:
    """A list, or an object whose values are lists."""
    value = _literal(cell) if isinstance(cell, str) else cell
    if nests_deeper(value, limits.MAX_DEPTH):
        raise limits.too_deep(f"row {number}, in {column},")
    if isinstance(value, list | dict):
        return value
    text = as_text(cell)
    if text.startswith(("[", "{")) and (text[0] + text[-1] != "[]" or "{" in text):
        raise InputError(f"row {number} has {shown(text)} in {column}, which is not a whole list. Mend the row.")
    text = text[1:-1] if text.startswith("[") else text
    parts = text.split(separator or ",") if separator or text != cell else [text]
    return [item for part in parts if (item := part.strip())]


def holds_lists(cells: Sequence[Any], column: str) -> bool:
    """Whether these filled cells are lists whose order does not matter."""
    values = [_literal(cell) if isinstance(cell, str) else cell for cell in cells]
    if 2 * sum(isinstance(value, list) or is_grouped(value) for value in values) > len(values):
        return is_unordered([value for value in values if isinstance(value, list)], column)
    if any(isinstance(value, dict) for value in values) or not (mark := separator_of(cells)):
        return False
    lists = [
        value if isinstance(value, list) else [folded(item) for item in str(cell).split(mark) if item.strip()]
        for cell, value in zip(cells, values, strict=True)
    ]
    counts = Counter(as_text(item) for each in lists for item in each)
    if not counts or not is_unordered(lists, column) or max(map(len, counts)) > _LONGEST_ITEM:
        return False
    if _PLURAL_NAMES.fullmatch(column):
        return True
    # "Paris, France" and "Yes, later" are single answers. Labels combine freely, and some also stand alone.
    combinations = {frozenset(map(as_text, each)) for each in lists}
    partners = Counter(item for each in combinations for item in each)
    free = {item for item, count in partners.items() if count > 1}
    if PLURAL_LABELS.fullmatch(column):  # which may also head single labels, such as "Food, drink"
        return bool(free) or mark != ","
    stands_alone = any(frozenset([item]) in combinations for item in free)
    return stands_alone and 2 * len(free) > len(counts) and is_closed_set(counts, column)


def is_unordered(lists: Sequence[Sequence[Any]], column: str) -> bool:
    """Lists of numbers, and those that often repeat an item, as a tag for each word does, are sequences."""
    texts = [[as_text(item) for item in each] for each in lists]
    items = [item for each in texts for item in each]
    if 2 * sum(map(is_number, items)) > len(items) and not PLURAL_LABELS.fullmatch(column):
        return False
    return 3 * sum(len(set(each)) < len(each) for each in texts) <= len(texts)


def is_grouped(value: Any) -> bool:
    """Such as {"people": ["Ada"], "places": []}."""
    return isinstance(value, dict) and all(isinstance(group, list) for group in value.values())


def _literal(text: str) -> Any:
    """The data in a cell as JSON, Python or numpy wrote it, or None."""
    if not _BRACKETED.fullmatch(text):
        return None
    if _NUMPY_ARRAY.fullmatch(text):
        text = f"[{','.join(re.findall(_QUOTED + '|[0-9]+', text))}]"
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return json.loads(json.dumps(ast.literal_eval(text), default=sorted))
    return None
