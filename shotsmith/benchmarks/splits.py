"""Training and test rows that share nothing."""

import hashlib
from collections.abc import Callable, Iterable
from typing import NamedTuple

import dspy

from shotsmith.data.repeats import find_repeats
from shotsmith.programs.content import content_key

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
    questions, tested = list(map(_question, splits.train)), set(map(_question, splits.test))
    kept = find_repeats(questions, [row[answer_field] for row in splits.train]).kept
    return Splits([splits.train[place] for place in kept if questions[place] not in tested], splits.test)


def _question(row: dspy.Example) -> str:
    return content_key(row, row.inputs())
