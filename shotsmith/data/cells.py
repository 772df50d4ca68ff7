"""Text for a CSV file that someone will open in a spreadsheet."""

import re

_FORMULA = re.compile(r"[\t\r]|[\s\x00\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # and their full-width forms
_NUMBER = re.compile(r"[+-]?(\d[\d,]*(\.\d*)?|\.\d+)([eE][+-]?\d+)?%?", re.ASCII)


def safe_cell(text: str) -> str:
    """The text, after an apostrophe if a spreadsheet would run it as a formula. A signed number stays as it is."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
