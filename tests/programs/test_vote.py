import datetime
import enum
import itertools
import random
import re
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
    codes: list[Literal["1.0", "1"]] = []
    within: "Place | None" = None


@pytest.mark.parametrize(
    "same",
    [
        ["1,000", "1000.0", 1000, 1000.0, "$1,000", "1000.", "The answer is \\boxed{1000}", "1 thousand", "1e3"],
        ["1/2", "0.5", ".50", 0.5],
        ["2.5", "2.50", "$2.50", "'2.5'", "2 1/2"],
        ["$3.10", "3.1"],
        ["5 km", "5km", "5.0 KM."],
        ["yes", "Yes!", '"Yes."', "*yes*"],
        ["-5", "\N{MINUS SIGN}5", -5],
        ["E", "(e)", "E)", "e", "E.", "[E]", "Answer: E", "Option E", "**E**"],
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
        ["C++", "C#", "C", "*", ".", "..", "...", ""],
        ["H.264", "H.265", "H", "B.1.1.7", "B.1.617.2", "a) buy", "a) sell", "A", "A: 1", "A: 2"],
        ["02134", "2134", "002134", "0", "00", "0e12", "0e34", "12E3", "12000"],
        ["1.1", "1.10", "v1.1", "v1.10", "1.1.0", "3.2", "3.20"],
        [{"version": "2.50"}, {"version": "2.5"}],
        ["+15551234567", "15551234567", "555-1234", "555-1235", "555 1234"],
        ["1/2", "10/20", "2/4", "01/2", "5/1", "5", "1/2/2020", "2020-01-02", "2020-02-01"],
        ["$5", "€5", "£5", "5 mW", "5 MW", "5 Mb", "5 MB", "5'", '5"', "5!", "5 m", "5 m²", "5 m/s"],
        ["A*", "A", "n!", "n", "f'", "f", "*args", "**args", "args", "a**b + c**d", "ab + cd"],
        [True, 1, False, 0, None, float("inf")],
        [[1, 2], [2, 1], {1, 2}],
        [Colour.LOWER, Colour.UPPER],
        [datetime.date(2020, 1, 2), datetime.date(2020, 2, 1)],
        [10**400, 10**400 + 1, "9" * 5000, 10**5000, "9007199254740993", "9007199254740992"],
        [dspy.Prediction(reasoning="a"), dspy.Prediction(reasoning="b")],
    ],
)
def test_different_answers_are_different_votes(different):
    assert len(set(map(ballot, different))) == len(different)


@pytest.mark.parametrize("seed", range(5))
def test_codes_are_equal_only_as_the_same_text(seed):
    rng = random.Random(seed)
    shapes = ["{L}.{n}", "{L}) {n}", "({L}) {n} {L}", "{n}.{n}.{n}", "0{n}", "{L}{n}", "{n}-{n}", "{n}:{n}", "{n}/{n}"]

    def code():
        parts = {"{L}": lambda: rng.choice("ABCH"), "{n}": lambda: str(rng.randrange(30))}
        return re.sub("{.}", lambda found: parts[found[0]](), rng.choice(shapes))

    codes = {code() for _ in range(1000)}
    assert len(set(map(ballot, codes))) == len(codes)
    assert all(ballot(f" {each.lower()}.") == ballot(each) for each in codes)


@pytest.mark.parametrize("seed", range(5))
def test_numbers_are_equal_only_as_the_same_number(seed):
    rng = random.Random(seed)
    for _ in range(200):
        number = rng.randrange(-(10 ** rng.randrange(1, 40)), 10 ** rng.randrange(1, 40))
        spellings = [number, str(number), f"{number:,}", f"{number}.00", f"The answer is {number}."]
        assert len(set(map(ballot, spellings))) == 1
        assert ballot(str(number + 1)) != ballot(str(number)) != ballot(f"{number}.000000000000000001")


def test_lookalike_labels_are_found_at_any_depth():
    class Locate(dspy.Signature):
        agent: Literal["007", "7", "7.0"] | None = dspy.OutputField()
        place: Place = dspy.OutputField()

    assert lookalike_labels([Locate]) == {"7", "7.0", "1.0", "1"}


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
