"""Single values, spelled the same whichever format they came from."""

import datetime
import math
import re
import unicodedata
from typing import Any

_NUMBER = re.compile(r"[-+\u2212]?[$€£]?[.,]?\d[\d.,/]*(e[-+]?\d+)?%?", re.IGNORECASE)


def unix_lines(text: str) -> str:
    # Python's csv module doubles the carriage return on Windows when a file is opened carelessly.
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def folded(text: str) -> str:
    """What the spellings of a header or label share, whatever their letter case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).replace("\u200b", "").casefold().split())


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def as_text(value: Any) -> str:
    """A scalar as a person would type it. A missing value is the empty string."""
    if isinstance(value, str):
        return unix_lines(value).replace("\xa0", " ").strip()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    if isinstance(value, datetime.datetime):
        return value.isoformat().removesuffix("T00:00:00")
    return str(value)
