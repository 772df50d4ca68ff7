"""What a comparison and a report give in Python: frames, confusions, the plans tried, and HTML for a notebook."""

import copy
import pickle
import sys
from typing import Literal

import dspy
import numpy as np
import pandas
import pytest
from browser import MARKUP, table
from bs4 import BeautifulSoup
from contract import always_right, model
from scripted import Colour, embed, exact, gold, in_format, items_in, learner, make_rows
from sklearn.metrics import precision_recall_fscore_support

from shotsmith import Auto, Budget, Race, ShotsmithError, compare
from shotsmith.data.rows import read_rows
from shotsmith.oracles.answers import Answer
from shotsmith.oracles.compare import Comparison, Score
from shotsmith.oracles.confusion import Confusion


def in_notebook(result):
    return BeautifulSoup(result._repr_html_(), "html.parser")


def patchy(prompt):
    number = items_in(prompt)[1]
    return "Who knows?" if number == 4 else in_format(prompt, "red" if number == 1 else gold(number))


def test_a_frame_has_each_rows_place_answer_and_reply_and_is_the_same_from_the_cache():
    rows = pandas.DataFrame([dict(row) for row in make_rows(6)])
    rows.loc[2, "answer"] = None
    first, again = (compare({"p": dspy.Predict(Colour)}, rows, exact, lm=model(patchy), progress=False) for _ in "12")
    frame = first.to_frame()
    assert list(frame.index) == [0, 1, 3, 4, 5] and list(frame["p.score"]) == [1, 0, 1, 0, 1]
    assert list(frame.loc[1])[:5] == ["item 1", "green", "red", 0, "<answer>\nred\n</answer>"]
    assert frame.loc[4, "p.unanswerable"] == "unparsable" and "Who knows?" in frame.loc[4, "p.reply"]
    assert again.calls == 0 and again.to_frame().equals(frame)
    assert first.confusions("p")[0].mistakes() == [("green", "red", 1), ("green", "(no answer)", 1)]
    assert pickle.loads(pickle.dumps(first)).to_frame().equals(frame)


def test_without_pandas_the_predictions_are_dicts(monkeypatch):
    result = compare({"p": dspy.Predict(Colour)}, make_rows(2), exact, lm=model(always_right), progress=False)
    monkeypatch.setitem(sys.modules, "pandas", None)
    assert [row["p.predicted_answer"] for row in result.predictions()] == ["red", "green"]
    with pytest.raises(ShotsmithError, match="needs pandas"):
        result.to_frame()


def confusion_of(expected, given, many=False):
    examples = [{"question": str(place), "answer": each} for place, each in enumerate(expected)]
    rows = read_rows(examples, "rows", dspy.Predict("question -> answer: list" if many else "question -> answer"), [])
    return Confusion("answer", many, rows, [Answer({"answer": each}, "", None) for each in given])


@pytest.mark.parametrize("seed", range(3))
def test_each_labels_scores_agree_with_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    expected = rng.integers(150, size=400)
    given = np.where(rng.random(400) < 0.6, expected, rng.integers(160, size=400))
    confusion = confusion_of([f"l{each}" for each in expected], [f"L{each}" for each in given])
    scores = confusion.scores()
    theirs = precision_recall_fscore_support(
        expected, given, labels=[int(s.label[1:]) for s in scores], zero_division=0
    )
    assert np.allclose([(s.precision or 0, s.recall, s.f1, s.rows) for s in scores], np.transpose(theirs))
    labels, lines = confusion.matrix(20)
    assert len(labels) == 20 and [sum(line) for line in lines] == [confusion.rows[label] for label in labels]
    assert confusion.mistakes()[0][0] in labels


def test_any_accepted_answer_is_no_confusion():
    assert confusion_of([["a", "b"], ["a", "b"]], ["b", "c"]).mistakes() == [("a", "c", 1)]


def test_a_list_of_labels_is_scored_label_by_label():
    class Tags(dspy.Signature):
        question: str = dspy.InputField()
        answer: list[Literal["a", "b", "c"]] = dspy.OutputField()

    rows = [{"question": "item 0", "answer": ["b", "a"]}, {"question": "item 1", "answer": ["c"]}]
    lm = model(lambda prompt: in_format(prompt, '["a", "c"]'))
    result = compare({"p": dspy.Predict(Tags)}, rows, lambda row, answer: 0.5, lm=lm, progress=False)
    assert table(in_notebook(result), ".label-scores") == [
        ["b", "1", "0%", "", "0%", ""],
        ["a", "1", "100%", "50%", "67%", ""],
        ["c", "1", "100%", "50%", "67%", ""],
    ]
    assert ("(not expected)", "a", 1) in result.confusions("p")[0].mistakes()


def test_a_notebook_shows_scores_on_any_scale_and_names_as_text():
    programs = {"before": dspy.Predict("question -> answer"), MARKUP: dspy.Predict("question -> answer")}
    result = compare(programs, make_rows(3), lambda row, answer: -len(row.answer), lm=model(learner), progress=False)
    page = in_notebook(result)
    assert [line[:2] for line in table(page, ".scores")] == [["before", "-4.000"], [MARKUP, "-4.000"]]
    assert [line[0] for line in table(page, ".wrong-rows")] == ["item 1", "item 2"] and not page.select("script")
    nothing = compare(programs, make_rows(3, 50), exact, lm=model(learner), budget=Budget(calls=0), progress=False)
    assert "No row was scored" in in_notebook(nothing).text and nothing.to_frame().empty


def test_the_report_lists_every_plan_that_the_model_saw_and_a_rerun_lists_the_same():
    lm = model(learner)
    compiled, again = (
        Race(exact, k=2, checks=80, lm=lm, progress=False).compile(dspy.Predict(Colour), make_rows(40)) for _ in "12"
    )
    report = compiled.report
    listed = [tuple(int(text.split()[1]) for text in entry["demos"]) for entry in report.plans]
    assert sorted(listed) == sorted({tuple(items_in(prompt)[0]) for prompt in lm.engine.prompts})
    assert sum(entry["rows"] for entry in report.plans) == report.checks
    assert report.plans[0]["demos"] == [demo.question for demo in compiled.demos]
    assert [entry["chosen"] for entry in report.plans] == [True] + [False] * (len(listed) - 1)
    assert report.plans[0]["score"] == pytest.approx(report.score)
    calls = [point["calls"] for point in report.progress]
    assert calls == sorted(set(calls)) and 0 < calls[-1] <= report.needed
    assert all(point["low"] <= point["score"] <= point["high"] > point["low"] for point in report.progress)
    assert (again.report.plans, again.report.progress) == (report.plans, report.progress)
    assert len(table(in_notebook(report), ".plans")) == len(listed)
    assert copy.deepcopy(compiled).report is report


def test_autos_report_shows_its_heads_and_their_costs():
    optimizer = Auto(exact, checks=100, lm=model(learner), embedder=embed, progress=False)
    report = optimizer.compile(dspy.Predict(Colour), make_rows(60)).report
    assert report.details["chosen"].startswith(report.plans[0]["plan"]) and report.progress
    assert any("retrieved" in entry["plan"] for entry in report.plans)
    assert all(entry["plan"] in in_notebook(report).text for entry in report.details["plans"])


def test_the_matrix_has_a_column_for_an_answer_that_no_row_expects():
    assert confusion_of(["a", "a", "c"], ["b", "b", "c"]).matrix(2) == (["a", "b"], [[0, 2, 0], [0, 0, 0]])


def test_a_page_does_not_grow_with_the_rows():
    def size(count):
        rows = read_rows(make_rows(count), "rows", dspy.Predict(Colour), [])
        answers = [Answer({"answer": "red"}, "red", None)] * count
        score = Score(1 / 3, 0.3, 0.4, None, [float(n % 3 == 0) for n in range(count)], answers, {"answer": False})
        return len(Comparison(rows=count, programs={"p": score}, scored=rows)._repr_html_())

    assert size(3000) < 1.02 * size(300)
