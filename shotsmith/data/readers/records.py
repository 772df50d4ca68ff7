"""JSON and JSON Lines."""

import json
import re
from collections import Counter
from typing import Any

from shotsmith.data.readers import limits
from shotsmith.data.readers.table import Cells, NumberedRow
from shotsmith.data.readers.values import folded
from shotsmith.data.wording import listed, shown
from shotsmith.errors import InputError
from shotsmith.storage import nests_deeper

_NOT_SPACE = re.compile(r"\S")
_SHAPE = 'Give one object for each example, such as {"question": "...", "answer": "..."}, in an array or one to a line.'


def read_json(text: str, verbatim: bool) -> Cells:
    """The content decides between JSON and JSON Lines, because either is often saved under the other's name."""
    records = _documents(text)
    if not records:
        raise InputError(f"it is empty. {_SHAPE}")
    if len(records) == 1 and (array := _array_in(records[0][1])) is not None:
        records = list(enumerate(array, start=1))
    limits.check_rows(len(records))
    if all(isinstance(record, list) and record and isinstance(record[0], dict) for _, record in records):
        records = [(number, {"messages": turns}) for number, turns in records]
    for number, record in records:
        if not isinstance(record, dict):
            if nests_deeper(record, limits.MAX_DEPTH):
                raise limits.too_deep(f"row {number}")
            raise InputError(f"row {number} is {shown(json.dumps(record))}, not an object. {_SHAPE}")
    return _align([(number, record) for number, record in records if record or verbatim])


def _documents(text: str) -> list[tuple[int, Any]]:
    """Each top-level value, with the line on which it starts."""
    decoder = json.JSONDecoder(object_pairs_hook=_object, strict=False)
    documents = []
    line, start, end = 1, 0, 0
    while found := _NOT_SPACE.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            document, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            within = f", in the value that starts on line {line}" if line != error.lineno else ""
            raise InputError(
                f"line {error.lineno}, column {error.colno} is not valid JSON{within} ({error.msg}). "
                "Look there for a missing or extra comma, quote or bracket. JSON has no comments or single quotes."
            ) from None
        except RecursionError:
            raise limits.too_deep(f"the JSON that starts on line {line}") from None
        except ValueError as error:
            raise InputError(f"the JSON that starts on line {line} cannot be read: {error}. Mend it there.") from None
        documents.append((line, document))
        limits.check_rows(len(documents))
    return documents


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"an object has the key {shown(key)} twice")
    return record


def _array_in(document: Any) -> list[Any] | None:
    """The array of examples that a file's only value is or holds. None when the value is itself one example."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else None
    arrays = [key for key, value in document.items() if isinstance(value, list) and value and type(value[0]) is dict]
    if len(arrays) > 1:
        raise InputError(f"it holds several arrays: {listed([shown(key) for key in arrays])}. Keep only one of them.")
    if not arrays and any(isinstance(value, list | dict) for value in document.values()):
        raise InputError(f'it holds no array of objects. {_SHAPE} From pandas, use to_json(orient="records").')
    return document[arrays[0]] if arrays else None


def _align(records: list[tuple[int, dict[str, Any]]]) -> Cells:
    """Headers and rows, from objects whose keys may be missing, in any order, or in another letter case."""
    layouts = Counter(tuple(record) for _, record in records)
    headers: list[str] = []
    position: dict[str, int] = {}
    places = {}
    # Keys that differ only in case are one column, unless an object has both, as with "ID" and "id".
    both = {form for layout in layouts for form, count in Counter(map(folded, layout)).items() if count > 1}
    forms = {key: key if folded(key) in both else folded(key) for layout in layouts for key in layout}
    # The fullest, commonest layout sets the order of the columns, and so which of them is last.
    for layout in sorted(layouts, key=lambda keys: (-len(keys), -layouts[keys])):
        for key in layout:
            if position.setdefault(forms[key], len(headers)) == len(headers):
                headers.append(key.strip())
        places[layout] = [position[forms[key]] for key in layout]
    limits.check_cells(len(records), len(headers))
    rows: list[NumberedRow] = []
    for number, record in records:
        values = dict(zip(places[tuple(record)], record.values(), strict=True))
        rows.append((number, tuple(map(values.get, range(len(headers))))))
    return Cells(rows, headers)
