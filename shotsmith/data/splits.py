"""Dividing the user's rows between making demos, choosing among them and confirming the choice."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shotsmith.data.rows import Row
from shotsmith.errors import InputError

_FEW = 20


class Split(NamedTuple):
    """Three shuffled lists that share no question."""

    train: list[Row]
    """The rows that may become demos."""
    validation: list[Row]
    """The rows that a search checks its candidates on."""
    set_aside: list[Row]
    """The rows that confirm the winner. No search sees them."""


def disjoint(
    train: list[Row], valset: list[Row] | None, k: int, notes: list[str]
) -> tuple[list[Row], list[Row] | None]:
    """The two with no question in both. `valset=trainset` is common, and is as good as no valset."""
    held_out = {row.key for row in valset or ()}
    rest = [row for row in train if row.key not in held_out]
    if not valset or len(rest) == len(train):
        return train, valset
    merged = len(rest) < max(k, 1)
    use = "All the rows were split afresh." if merged else "They are not used as demos."
    notes.append(f"{len(train) - len(rest):,} rows are in both the trainset and the valset. {use}")
    return (rest + valset, None) if merged else (rest, valset)


def split(
    train: list[Row], valset: list[Row] | None, *, k: int, size: int | None, spare: Callable[[int], int], seed: int
) -> Split:
    """Without a valset, a third or more of the rows that are not set aside stay for training.

    Args:
        k: The fewest training rows that will do.
        size: The most validation rows. None asks for a few, unless they would only stand in for rows set aside.
        spare: How many of so many rows are set aside. They come from the list that can spare more.
    """
    rng = np.random.default_rng(seed)
    train, validation = ([rows[index] for index in rng.permutation(len(rows))] for rows in (train, valset or []))
    source = max(validation, train, key=lambda rows: spare(len(rows)))
    set_aside = [source.pop() for _ in range(spare(len(source)))]
    if size is None:
        size = _FEW if valset else 0 if set_aside else min(_FEW, max(1, len(train) // 5))
    if valset is None:
        count = max(min(size, len(train) - max(k, len(train) // 3, min(2 * k, len(train) // 2))), min(1, size))
        validation, train = train[:count], train[count:]
    if len(train) < k:
        raise InputError(
            f"k={k} is larger than the pool: {len(train)} distinct rows are left to be demos, beside "
            f"{len(validation[:size])} to check them on. Lower k, or add rows."
        )
    return Split(train, validation[:size], set_aside)
