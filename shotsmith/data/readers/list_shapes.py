"""What the items of a column of lists are: labels, free text, or entities with several parts."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal, Self

import pydantic
from typing_extensions import TypedDict

from shotsmith.data.closed_sets import is_closed_set
from shotsmith.data.readers.lists import PLURAL_LABELS, is_grouped
from shotsmith.data.readers.values import as_text, commonest_spellings

_START = re.compile(r"(start|begin)(_?(offset|char|index|pos))?|(offset|char)_start")
_END = re.compile(r"(end|stop)(_?(offset|char|index|pos))?|(offset|char)_end")
_KIND = re.compile(r"(.*_)?(type|label|category|tag|class|group|kind|slot|relation|sentiment|polarity)")
_WORDS = re.compile(r"text|word|value|name|mention|span")
_MOSTLY = 0.8


class ListShape(pydantic.BaseModel):
    """A saved result keeps this, to build the output's type again."""

    kind: Literal["text", "tuples", "objects", "groups", "other"] = "text"
    labels: list[str] = []
    """The items of text, if they are a closed set."""
    keys: dict[str, list[str]] = {}
    """Each key of the objects or groups, with the closed set that its values come from, if there is one."""
    separator: str | None = None

    def annotation(self) -> Any:
        def text(labels: list[str]) -> Any:
            return Literal[tuple(labels)] if labels else str

        parts: dict[str, Any] = {key: text(labels) for key, labels in self.keys.items()}
        if self.kind == "groups":
            return TypedDict("Groups", dict.fromkeys(parts, list[str]))  # type: ignore[operator]
        if self.kind == "objects":
            return list[TypedDict("Item", parts)]  # type: ignore[operator, misc]
        item = {"text": text(self.labels), "tuples": list[str], "other": Any}[self.kind]
        return list[item]  # type: ignore[valid-type]

    def __str__(self) -> str:
        if self.keys:
            return f"{'lists of' if self.kind == 'groups' else 'a list of items with'} {', '.join(self.keys)}"
        return f"any of {len(self.labels)} labels" if self.labels else "a list"

    def over(self, found: Self) -> Self:
        """This saved shape, with any further labels that another file has."""
        keys = {key: labels and sorted({*labels, *found.keys.get(key, ())}) for key, labels in self.keys.items()}
        return self.model_copy(update={"keys": keys, "labels": self.labels and sorted({*self.labels, *found.labels})})


def shaped(
    lists: Sequence[Any], column: str, texts: Sequence[str], known: ListShape | None = None
) -> tuple[ListShape, list[Any]]:
    """The shape, and the lists in one spelling. `texts` are the rows' inputs as written, which offsets count in."""
    if any(lists) and all(is_grouped(each) or not each for each in lists):
        keys = list(dict.fromkeys([*(known.keys if known else ()), *(key for each in lists for key in each)]))
        grouped = [{key: [*map(as_text, dict(each).get(key, ()))] for key in keys} for each in lists]
        return ListShape(kind="groups", keys=dict.fromkeys(keys, [])), grouped  # noqa: RUF024
    lists = [
        [_with_words(item, text) for item in ([each] if isinstance(each, dict) else each) if item not in (None, "")]
        for each, text in zip(lists, texts, strict=True)
    ]
    items = [item for each in lists for item in each]
    if all(map(_is_scalar, items)):
        lists = [[*map(as_text, each)] for each in lists]
        quoted = sum(item in text for each, text in zip(lists, texts, strict=True) for item in each)
        may_be_labels = quoted < _MOSTLY * len(items) or PLURAL_LABELS.fullmatch(column)
        words = [item for each in lists for item in each]
        spelling = _labels(words, column, known.labels if known else None) if may_be_labels or known else {}
        shape = ListShape(labels=sorted({*spelling.values()}))
        return shape, [[*dict.fromkeys(spelling.get(item, item) for item in each)] for each in lists]
    if all(isinstance(item, list) and all(map(_is_scalar, item)) for item in items):
        return ListShape(kind="tuples"), [[[*map(as_text, item)] for item in each] for each in lists]
    if not all(isinstance(item, dict) and all(map(_is_scalar, item.values())) for item in items):
        return ListShape(kind="other"), lists
    spellings = {
        key: _labels([as_text(item.get(key)) for item in items], key, known.keys.get(key) if known else None)
        if _KIND.fullmatch(key.lower())
        else {}
        for key in dict.fromkeys(key for item in items for key in item)
    }
    shape = ListShape(kind="objects", keys={key: sorted({*each.values()}) for key, each in spellings.items()})
    return shape, [
        [
            {key: each.get(as_text(item.get(key)), as_text(item.get(key))) for key, each in spellings.items()}
            for item in row
        ]
        for row in lists
    ]


def _labels(words: list[str], column: str, known: list[str] | None) -> dict[str, str]:
    """Each word's label, if they are a closed set. Where a result says whether they are, its spellings stay."""
    spelling = commonest_spellings(words)
    if known is None:
        return spelling if words and is_closed_set(Counter(spelling[word] for word in words), column) else {}
    saved = commonest_spellings(dict.fromkeys([*known, *spelling.values()]).keys())
    return {word: saved[label] for word, label in spelling.items()} if known else {}


def _with_words(item: Any, text: str) -> Any:
    """An entity by its words, since a model cannot count characters. Anything else is left as it is."""
    match item:
        case [int(start), int(end), str(label)]:  # as spaCy and doccano write it
            return {"text": text[start:end], "label": label} if 0 <= start < end <= len(text) else item
        case dict():
            first, last = ([key for key in item if side.fullmatch(key.lower())] for side in (_START, _END))
            if first and last and isinstance(start := item[first[0]], int) and isinstance(end := item[last[0]], int):
                rest = {key: part for key, part in item.items() if key not in (*first, *last, "id")}
                if any(_WORDS.fullmatch(key.lower()) for key in rest):
                    return rest
                return {"text": text[start:end], **rest} if 0 <= start < end <= len(text) else item
    return item


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, list | dict)
