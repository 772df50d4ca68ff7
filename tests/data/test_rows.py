import enum
from collections import Counter
from typing import Literal

import dspy
import numpy as np
import pydantic
import pytest

from shotsmith import ShotsmithError
from shotsmith.data.labels import Labels
from shotsmith.data.repeats import find_repeats
from shotsmith.data.rows import distinct, read_rows

Tag = Literal["red", "blue"]


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


class Item(pydantic.BaseModel):
    tags: list[Tag]
    size: Size | None = None


def signature(annotation):
    return dspy.make_signature({"question": (str, dspy.InputField()), "answer": (annotation, dspy.OutputField())})


def read(annotation, answers, make=dspy.Predict):
    rows = [{"question": f"item {n}", "answer": answer} for n, answer in enumerate(answers)]
    return [row.example for row in read_rows(rows, "rows", make(signature(annotation)), [])]


@pytest.mark.parametrize("make", [dspy.Predict, dspy.ChainOfThought, lambda each: dspy.ReAct(each, tools=[])])
@pytest.mark.parametrize(
    ("annotation", "answer"),
    [
        (list[Tag], ["red", "pink"]),
        (set[Tag], {"pink"}),
        (Tag | None, "pink"),
        (list[Size], ["huge"]),
        (dict[str, Tag], {"door": "pink"}),
        (tuple[Tag, int], ("pink", 1)),
        (Item, {"tags": ["red"], "size": "huge"}),
        (list[Item], [{"tags": ["pink"]}]),
        (Item, '{"tags": ["pink"]}'),
        (int, "many"),
    ],
)
def test_an_answer_that_does_not_fit_is_refused(annotation, answer, make):
    with pytest.raises(ShotsmithError, match=r"rows\[0\] has answer=.*signature"):
        read(annotation, [answer], make)


@pytest.mark.parametrize(
    ("annotation", "answer"),
    [
        (int, "3"),
        (int, "1,000"),
        (int, 3.5),
        (int, [3, 4]),
        (str, ["Paris", "Paris, France"]),
        (str, 7),
        (list[str], "one"),
        (list[str], [1, 2]),
        (list[Tag], '["red"]'),
        (set[Tag], ["red"]),
        (list[Size], ["small"]),
        (Item, {"tags": []}),
        (Item, Item(tags=["red"])),
    ],
)
def test_an_answer_that_a_metric_can_use_stays_as_it_is(annotation, answer):
    assert read(annotation, [answer])[0].answer == answer


def test_nested_labels_take_the_signatures_spelling():
    (row,) = read(dict[str, Item], [{"door": {"tags": ["RED "], "size": "Small"}}])
    assert row.answer == {"door": {"tags": ["red"], "size": Size.SMALL}}


@pytest.mark.parametrize(
    ("annotation", "labels"),
    [
        (str | None, ["null", "red"]),
        (Tag | None, ["blue", "null", "red"]),
        (Literal["red", None], ["null", "red"]),
        (Tag, ["blue", "red"]),
    ],
)
def test_none_is_a_label_only_where_the_signature_allows_it(annotation, labels):
    rows = read(annotation, ["red", None, "red", float("nan")])
    found = Labels.of(dspy.Predict(signature(annotation)), rows)
    assert (len(rows), list(found.spellings)) == (4 if "null" in labels else 2, labels)
    assert found.id_of({"answer": None}) == (labels.index("null") if "null" in labels else -1)
    assert found.id_of({}) == -1


def test_free_answers_are_not_labels_however_often_there_is_none():
    rows = read(str | None, [None] * 30 + [f"city {n}" for n in range(10)])
    assert Labels.of(dspy.Predict(signature(str | None)), rows).field is None


def test_conflicts_are_in_the_answers_and_not_in_other_columns():
    pairs = [("a", "x"), ("A ", "X"), ("b", "x"), ("b", "y"), ("c", "x")]
    rows = [{"question": question, "answer": answer, "id": n} for n, (question, answer) in enumerate(pairs)]
    program, notes = dspy.Predict(signature(str)), []
    assert [row.example.id for row in distinct(read_rows(rows, "rows", program, []), program, notes)] == [0, 4]
    assert notes == [
        "Left out as repeats: rows[1] (as rows[0]).",
        "Left out for giving the same question conflicting answers: (rows[2], rows[3]).",
    ]


def test_several_references_for_every_question_do_not_conflict():
    assert find_repeats(list("aabbcc"), list("uvwxyz")).kept == [0, 2, 4]


@pytest.mark.parametrize("seed", range(20))
def test_every_row_is_kept_or_accounted_for(seed):
    rng = np.random.default_rng(seed)
    questions, answers = list(map(str, rng.integers(15, size=30))), rng.integers(1 + seed % 3, size=30).tolist()
    kept, repeats, conflicts = find_repeats(questions, answers)
    assert sorted([*kept, *repeats, *(place for places in conflicts for place in places)]) == list(range(30))
    assert set(Counter(questions[place] for place in kept).values()) == {1}
    assert all(questions[place] == questions[first] and first in kept for place, first in repeats.items())
