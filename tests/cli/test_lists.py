"""Columns of lists, however they were saved, and their score."""

import csv
import json
import random

import dspy
import numpy as np
import pytest
from sklearn.metrics import f1_score

from shotsmith.cli.metric import f1
from shotsmith.cli.options import TaskOptions
from shotsmith.cli.task import load_task
from shotsmith.errors import InputError

TAGS = [["red"], ["red", "blue"], ["green", "red"], ["blue"], ["blue", "green"], ["green"]] * 4
NAMES = [[f"Ada{n}", f"Oslo{n}"][: 1 + n % 2] for n in range(24)]


@pytest.fixture
def read(tmp_path):
    def read(answers, column="answer", texts=None, saved=None, suffix=".csv", **options):
        rows = list(zip(texts or [f"This is item {n}" for n in range(len(answers))], answers, strict=True))
        with (path := tmp_path / f"rows{suffix}").open("w", newline="") as file:
            if suffix == ".csv":
                csv.writer(file).writerows([("text", column), *rows])
            else:
                json.dump([{"text": text, column: answer} for text, answer in rows], file)
        return load_task(path, TaskOptions(**options), saved)

    return read


def answers(task):
    return [row[task.spec.outputs[0]] for row in task.rows]


@pytest.mark.parametrize(
    "written",
    [json.dumps, repr, lambda tags: str(np.array(tags)), "; ".join, "|".join, ", ".join, "\n".join, ";".join],
)
def test_labels_are_the_same_however_they_are_written(read, written):
    task, clean = read([*map(written, TAGS)]), read(TAGS, suffix=".json")
    assert answers(task) == answers(clean) == TAGS
    assert task.program.signature.fields["answer"].annotation == clean.program.signature.fields["answer"].annotation
    assert task.spec.lists["answer"].labels == ["blue", "green", "red"]


@pytest.mark.parametrize(
    "cells",
    [
        ["Paris, France", "Lyon, France", "Rome, Italy", "Turin, Italy"],
        ["Yes", "Yes, later", "No", "No, never"],
        ["good, high", "good, low", "bad, high", "bad, low"],
        ["1,000", "2,000", "1", "2"],
        ["[3, 1, 2]", "[5, 4]", "[1, 2]"],
        ['["O", "O", "B-PER"]', '["B-LOC", "O", "O"]'],
        ["[spam]", "[ham]"],
    ],
)
def test_single_answers_and_sequences_are_not_taken_for_lists(read, cells):
    task = read(cells * 6)
    assert not task.spec.lists and answers(task) == cells * 6


def test_a_label_with_a_comma_is_whole_under_a_plural_header(read):
    assert not read(["Food, drink", "Travel"] * 6, column="labels").spec.lists
    assert read(["Food, Travel", "Travel"] * 6, column="labels").spec.lists


def test_a_list_can_be_named_and_a_metric_gets_whole_cells_unless_it_is(read):
    cells = [*map(" / ".join, NAMES)]
    assert not read([*map("; ".join, NAMES)]).spec.lists
    assert answers(read([*map("; ".join, NAMES)], lists=["Answer"])) == NAMES
    assert answers(read([*map("; ".join, NAMES)], column="Entities")) == NAMES
    assert answers(read(cells, lists=["answer"])) == [[cell] for cell in cells]
    assert answers(read([*map(";".join, TAGS)], metric="exact")) == [*map(";".join, TAGS)]


def test_spellings_merge_and_order_makes_no_conflict(read):
    texts = [*(f"item {n}" for n in range(25)), "item 1", "item 30", "item 31"]
    task = read([*map(";".join, TAGS), "Red; BLUE;red", "blue;red", "[]", ""], texts=texts)
    assert answers(task) == [*TAGS, ["red", "blue"], []]
    assert "write [] for an empty list" in " ".join(task.description)


def test_a_list_that_is_cut_short_is_refused_with_its_row(read):
    with pytest.raises(InputError, match=r"row 26 .* not a whole list"):
        read([*map(json.dumps, TAGS), '["red", "bl'])


@pytest.mark.parametrize(
    "entity",
    [
        lambda name, start: {"text": name, "label": "PER"},
        lambda name, start: {"start": start, "end": start + len(name), "label": "PER"},
        lambda name, start: {"id": 7, "text": name, "start_offset": start, "end_offset": start + 4, "label": "PER"},
        lambda name, start: [start, start + len(name), "PER"],
    ],
)
def test_an_entity_is_its_words_and_its_label(read, entity):
    texts = [f"  We met Ada{n} today" for n in range(10)]
    task = read([[entity(f"Ada{n}", 9)] for n in range(10)], "entities", texts, suffix=".json")
    assert answers(task) == [[{"text": f"Ada{n}", "label": "PER"}] for n in range(10)]
    assert task.spec.lists["entities"].keys == {"text": [], "label": ["PER"]}


def test_names_that_recur_in_the_text_are_not_a_closed_set(read):
    cities = [[["Oslo", "Rome", "Lima"][n % 3]] for n in range(24)]
    assert (
        not read(cities, texts=[f"Fly to {c} on day {n}" for n, (c,) in enumerate(cities)]).spec.lists["answer"].labels
    )


def test_another_file_is_read_as_the_result_was(read):
    saved = read([*map(";".join, [*TAGS, *[["hot, dry"]] * 3])]).spec
    task = read(["RED", "hot, dry", "pink"], saved=saved)
    assert answers(task) == [["red"], ["hot, dry"], ["pink"]]
    assert task.spec.lists["answer"].labels == ["blue", "green", "hot, dry", "pink", "red"]
    # A result that took each cell for one label still does.
    whole = read([*map(";".join, TAGS)], metric="exact").spec.model_copy(update={"metric": None})
    assert answers(read([*map(";".join, TAGS)], saved=whole)) == [*map(";".join, TAGS)]


def test_f1_is_that_of_scikit_learn_in_any_order_and_letter_case():
    rng, labels = random.Random(0), ["red", "green", "blue", "pink", "grey"]
    for _ in range(50):
        wanted, given = (rng.sample(labels, rng.randint(0, 4)) for _ in range(2))
        expected = f1_score(*([label in side for label in labels] for side in (wanted, given)), zero_division=1.0)
        assert f1(dspy.Example(tags=wanted), "tags", [*map(str.upper, given * 2)]) == pytest.approx(expected)


def test_an_item_counts_only_in_its_own_group_and_a_demo_must_be_wholly_right(read):
    task = read([{"people": names[:1], "places": names[1:]} for names in NAMES], suffix=".json")
    half = dspy.Prediction(answer={"people": ["Oslo1", "Ada1"], "places": []})
    assert task.metric(task.rows[1], half) == 0.5
    assert not task.metric(task.rows[1], half, trace=[])
