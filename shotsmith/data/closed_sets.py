"""The one rule that tells a closed set of labels from free text and from computed numbers."""

import re
from collections import Counter

MAX_LABELS = 500
_MAX_LABEL_CHARACTERS = 80
_MAX_SCALE_POINTS = 11  # a rating from 0 to 10
_NUMBER = re.compile(r"[-+\u2212]?[$€£]?[.,]?\d[\d.,/]*(e[-+]?\d+)?%?", re.IGNORECASE)
_CLASS_COLUMN = re.compile(r"label|class|category|intent|code")
_PADDED_CODE = re.compile(r"0\d+")


def is_closed_set(counts: Counter[str], column: str) -> bool:
    """Whether the next answer in `column` is likely to be one of these."""
    if len(counts) > MAX_LABELS or any(len(label) > _MAX_LABEL_CHARACTERS for label in counts):
        return False
    # The share of rows whose answer occurs only once estimates the chance of a new one (Good-Turing).
    if 3 * sum(count == 1 for count in counts.values()) > counts.total():
        return False
    if 2 * sum(map(is_number, counts)) <= len(counts):
        return True
    # Sums and counts repeat too, so numbers need a further sign that they name classes.
    is_scale = len(counts) <= _MAX_SCALE_POINTS and 2 * len(counts) <= counts.total()
    return is_scale or bool(_CLASS_COLUMN.search(column)) or any(map(_PADDED_CODE.fullmatch, counts))


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None
