"""Single values, spelled the same whichever format they came from."""

import datetime
import math
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Any


def unix_lines(text: str) -> str:
    # Python's csv module doubles the carriage return on Windows when a file is opened carelessly.
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def folded(text: str) -> str:
    """What the spellings of a header or label share, whatever their letter case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).replace("\u200b", "").casefold().split())


def commonest_spellings(answers: Iterable[str]) -> dict[str, str]:
    """Each spelling, mapped to the commonest that differs from it only in letter case, spacing or a full stop."""
    commonest: dict[str, str] = {}
    ranked = Counter(answers).most_common()
    return {text: commonest.setdefault(folded(text).removesuffix("."), text) for text, _ in ranked}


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


def plain_value(value: Any) -> Any:
    """Dates and decimals, which JSON lacks, become text."""
    if value is None or isinstance(value, str | int | float | bytes):
        return value
    if isinstance(value, list | tuple):
        return [plain_value(item) for item in value]
    if isinstance(value, dict):
        return {key: plain_value(item) for key, item in value.items()}
    return as_text(value)
