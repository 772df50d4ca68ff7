"""Users' text, made fit to show."""

import re

_UNSHOWABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """With control characters, changes of direction and lone surrogates spelled out."""
    return _UNSHOWABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def shortened(text: str, most: int) -> str:
    """A long text's start and end, with a count of what lies between."""
    if len(text) <= most + 40:
        return text
    end = most // 4
    return f"{text[: most - end]} [... {len(text) - most:,} more characters ...] {text[-end:]}"


def one_line(text: str, most: int) -> str:
    line = " ".join(text.split(maxsplit=most))
    return line if len(line) <= most else f"{line[: most - 3]}..."
