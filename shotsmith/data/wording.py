"""Users' values and row numbers in messages, kept short however many there are."""

from collections.abc import Sequence

_MAX_SHOWN_CHARACTERS = 50


def shown(value: object) -> str:
    """A value in quotes, cut short, with its control characters escaped."""
    text = str(value)
    return repr(text if len(text) <= _MAX_SHOWN_CHARACTERS else text[:_MAX_SHOWN_CHARACTERS] + "...")


def listed(items: Sequence[object], most: int = 10) -> str:
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more


def rows_named(numbers: Sequence[int]) -> str:
    return f"{'row' if len(numbers) == 1 else 'rows'} {listed(numbers)}"
