"""`eval` as a gate in CI."""

import json
from pathlib import Path

import pytest
from command import served_by, write_rows
from saved_results import MODEL, write_result
from scripted import Server, gold, in_format, items_in


def reply(prompt):
    """With item 900 as a demo it is right on items below 29. Without, it never is."""
    demos, query = items_in(prompt)
    return in_format(prompt, gold(query + (900 not in demos or query >= 29)))


@pytest.fixture
def run(shotsmith):
    write_rows(Path("rows.csv"), 12, start=20)  # 75% right
    write_result()
    with Server(reply) as server:

        def evaluate(*options, file="rows.csv"):
            return shotsmith("eval", file, *served_by(server), "--json", *options)

        evaluate.server = server
        yield evaluate


def test_the_status_follows_the_score_and_the_scores_are_written_either_way(run):
    passed, failed = run("--fail-under", 75), run("--fail-under", 75.1, "--out", "scores")
    assert (passed.status, passed.json["passed"], failed.status, failed.json["passed"]) == (0, True, 1, False)
    assert "scores 75%" in failed.err
    assert json.loads(Path("scores/scores.json").read_text())["passed"] is False


@pytest.mark.parametrize("least", ["0.8", "1", "101", "-3", "nan"])
def test_a_threshold_that_is_no_percentage_is_refused_before_any_call(run, least):
    assert (run(f"--fail-under={least}").status, run.server.count) == (2, 0)


def test_no_rows_or_only_some_never_pass(run):
    assert run("--fail-under", 0, file=write_rows(Path("demos.csv"), 2, start=900)).status == 2
    assert run("--fail-under", 0, "--max-calls", 0).status == 2
    cut = run("--fail-under", 0, "--max-calls", 6)
    assert (cut.status, cut.json["passed"], 0 < cut.json["rows"] < 12) == (2, False, True)
    assert run("--max-calls", 2).status == 0


def test_two_results_run_each_as_tested_on_rows_that_made_neither(run):
    settings = {"model": MODEL, "temperature": 0.4}
    write_result("old", demos=[31], adapter="XMLAdapter", task={"instructions": "Old words.", "lm": settings})

    better = run("--against", "old", "--fail-if-worse")
    assert (better.status, better.json["rows"], list(better.json["programs"])) == (0, 11, ["baseline", "compiled"])
    assert better.json["programs"]["compiled"]["gain"] == pytest.approx(9 / 11)
    kinds = {("Old words." in str(body), "<answer>" in str(body), body["temperature"]) for body in run.server.bodies}
    assert kinds == {(True, True, 0.4), (False, False, 0)}

    worse = run("--exemplars", "old", "--against", "shotsmith-out", "--fail-if-worse")
    assert (worse.status, worse.json["calls"]) == (1, 0)
    assert run("--against", "shotsmith-out", "--fail-if-worse").status == 0
    assert "different columns" in run("--against", write_result("other", task={"inputs": ["question", "id"]})).err


def test_a_label_that_the_result_lacks_counts_as_wrong_and_stays_out_of_the_prompt(run):
    Path("more.csv").write_text("Question,Answer\nitem 1,purple\nitem 3,red\n")
    ran = run(file="more.csv")
    assert (ran.json["programs"]["compiled"]["score"], ran.json["rows"]) == (0.5, 2)
    assert "cannot answer 'purple'" in ran.err
    assert "purple" not in str(run.server.bodies)
