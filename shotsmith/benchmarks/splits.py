"""Training and test rows that share nothing."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import dspy

TEST_SHARE = 0.2


class Splits(NamedTuple):
    train: list[dspy.Example]
    test: list[dspy.Example]


def is_held_out(key: str) -> bool:
    """The fixed split of a set that has no official one. A hash gives it on any machine, in any order of rows."""
    return int.from_bytes(hashlib.sha256(f"0:{key}".encode()).digest()[:4]) < TEST_SHARE * 2**32


def split_by(rows: Iterable[dspy.Example], key: Callable[[dspy.Example], str]) -> Splits:
    splits = Splits([], [])
    for row in rows:
        (splits.test if is_held_out(key(row)) else splits.train).append(row)
    return splits


def without_leaks(splits: Splits, answer_field: str) -> Splits:
    """Keep each training question once, and none that is a test question or has conflicting answers."""
    copies = defaultdict(list)
    for row in splits.train:
        copies[_question(row)].append(row)
    tested = set(map(_question, splits.test))
    train = [
        rows[0]
        for question, rows in copies.items()
        if question not in tested and len({row[answer_field] for row in rows}) == 1
    ]
    return Splits(train, splits.test)


def _question(row: dspy.Example) -> tuple[str, ...]:
    return tuple(" ".join(text.casefold().split()) for text in row.inputs().values())
