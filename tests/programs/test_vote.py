import datetime
import enum
import itertools
from typing import Literal

import dspy
import pydantic
import pytest

from shotsmith.programs.vote import ballot, lookalike_labels, next_wave, standings


class Colour(enum.Enum):
    LOWER = "red"
    UPPER = "RED"


class Place(pydantic.BaseModel):
    city: str
    codes: list[Literal["01", "1"]] = []
    within: "Place | None" = None


@pytest.mark.parametrize(
    "same",
    [
        ["1,000", "1000.0", 1000, 1000.0, "$1,000", "1000.", "The answer is \\boxed{1000}", "1 thousand", "1e3"],
        ["1/2", "0.5", ".50", 0.5],
        ["-5", "\N{MINUS SIGN}5", -5],
        ["E", "(e)", "E)10", "e", "E.", "[E]", "Answer: E", "Option E", "**E**"],
        ["Paris", " paris.", "PARIS"],
        [["a b", "1.0"], ("A  B", 1)],
        [{"x": 1, "y": 2}, {"y": 2.0, "x": 1}],
        [Place(city="Oslo"), Place(city="oslo")],
        [float("nan"), float("nan")],
        [dspy.Prediction(reasoning="a", answer="1"), dspy.Prediction(reasoning="b", answer="1", logprobs=[0])],
    ],
)
def test_spellings_of_one_answer_are_one_vote(same):
    assert len(set(map(ballot, same))) == 1


@pytest.mark.parametrize(
    "different",
    [
        ["5", "-5", "5%", "0.05", "5 km", "5 miles", "5 or 6", "5:30", "1.2.5", "2+3"],
        ["A", "B", "A cat", "A) 1, B) 2", "a) 1, b) 3", "E. coli", "E. faecalis"],
        ["C++", "C#", "C", "*", ".", ""],
        [True, 1, False, 0, None, float("inf")],
        [[1, 2], [2, 1], {1, 2}],
        [Colour.LOWER, Colour.UPPER],
        [datetime.date(2020, 1, 2), datetime.date(2020, 2, 1)],
        [10**400, 10**400 + 1, "9" * 5000],
        [dspy.Prediction(reasoning="a"), dspy.Prediction(reasoning="b")],
    ],
)
def test_different_answers_are_different_votes(different):
    assert len(set(map(ballot, different))) == len(different)


def test_lookalike_labels_are_found_at_any_depth():
    class Locate(dspy.Signature):
        agent: Literal["007", "7", "8"] | None = dspy.OutputField()
        place: Place = dspy.OutputField()

    assert lookalike_labels([Locate]) == {"007", "7", "01", "1"}


def test_a_tie_goes_to_the_earliest_answer():
    assert standings([None, "b", "a", "a", "b", "c"]) == [[1, 4], [2, 3], [5]]


@pytest.mark.parametrize("n", range(1, 6))
def test_a_wave_is_the_fewest_samples_that_could_settle_the_vote(n):
    def continuations(start, length):
        return [start + rest for rest in itertools.product(["a", "b", "new", None], repeat=length)]

    def winner(ballots):
        return next((ballots[group[0]] for group in standings(ballots)), None)

    def is_settled(start):
        return len({winner(full) for full in continuations(start, n - len(start))}) == 1

    for drawn in range(n + 1):
        for start in itertools.product(["a", "b", None], repeat=drawn):
            fewest = next(more for more in range(n + 1) if any(map(is_settled, continuations(start, more))))
            assert next_wave(start, n) == fewest, start
