"""The one rule for rows that ask the same question."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from shotsmith.programs.content import normalised


class Repeats(NamedTuple):
    """Rows by their places."""

    kept: list[int]
    repeats: dict[int, int]
    """Each row that is left out, and the earlier one that is kept in its stead."""
    conflicts: list[list[int]]
    """The rows of each question that is left out altogether."""


def find_repeats(questions: Sequence[str], answers: Sequence[Any]) -> Repeats:
    """Keep each question's first row, or none of its rows if their answers conflict. Questions are `content_key`s.

    Where most questions have several answers, as with reference summaries, those are alternatives and do not conflict.
    """
    groups: dict[str, list[int]] = {}
    for place, question in enumerate(questions):
        groups.setdefault(question, []).append(place)
    disputed = {
        question: places
        for question, places in groups.items()
        if len(places) > 1 and len({normalised(answers[place]) for place in places}) > 1
    }
    if 2 * len(disputed) > len(groups) > 1:
        disputed = {}
    agreed = [places for question, places in groups.items() if question not in disputed]
    repeats = sorted((place, first) for first, *rest in agreed for place in rest)
    return Repeats([places[0] for places in agreed], dict(repeats), list(disputed.values()))
