"""`compile` with its default optimizer, and the commands that read a result with a head."""

from pathlib import Path

import dspy
import pytest
from command import served_by, write_rows
from scripted import Colour, Server, gold, in_format, items_in

from shotsmith import ExemplarSet

COMPILE = ("compile", "rows.csv", "--k", 3, "--checks", 120, "--adapter", "plain", "--json")


def shifted(by):
    """Knows every answer, and always names another label for it."""
    return lambda prompt: in_format(prompt, gold(items_in(prompt)[1] + by))


def scores(comparison):
    return {name: program["score"] for name, program in comparison["programs"].items()}


@pytest.fixture
def server(tmp_path):
    write_rows(tmp_path / "rows.csv", 105)
    with Server(shifted(1)) as running:
        yield running


@pytest.fixture
def headed(shotsmith, server):
    return shotsmith(*COMPILE, *served_by(server))


@pytest.mark.filterwarnings("ignore:These demos were chosen under")
def test_compile_finds_a_head_and_shows_what_plain_dspy_would_get(headed, server):
    assert scores(headed.json["test"]) == {"no demos": 0, "random demos": 0, "static part": 0, "compiled": 1}
    assert (headed.json["search"]["optimizer"], headed.json["search"]["improved"]) == ("Auto", True)
    assert headed.json["calls"] == server.count
    assert "take only this plan" in headed.err

    whole, plain = ExemplarSet.load("shotsmith-out/exemplars.json").apply(dspy.Predict(Colour)), dspy.Predict(Colour)
    plain.load("shotsmith-out/program.json")
    answers = [program(question="item 500", lm=server.lm()).answer for program in (whole, plain)]
    assert answers == [gold(500), gold(501)]


def test_a_dry_run_covers_the_real_run_and_a_rerun_is_free(shotsmith, server):
    upper = shotsmith(*COMPILE, *served_by(server), "--dry-run").json["estimate"]["upper"]
    assert server.count == 0
    first, again = (shotsmith(*COMPILE, *served_by(server)).json for _ in range(2))
    assert again["calls"] == 0 < first["calls"] <= upper["calls"]
    assert first["usd"] <= upper["usd"]
    assert again["test"]["programs"] == first["test"]["programs"]


def test_static_gives_a_result_that_plain_dspy_loads_whole(shotsmith, server):
    assert shotsmith(*COMPILE, *served_by(server), "--static", "--retriever", "similar").status == 2
    assert server.count == 0

    report = shotsmith(*COMPILE, *served_by(server), "--static").json
    saved, plain = ExemplarSet.load("shotsmith-out/exemplars.json"), dspy.Predict(Colour)
    plain.load("shotsmith-out/program.json")
    assert list(report["test"]["programs"]) == ["no demos", "random demos", "compiled"]
    assert (saved.heads, saved.retrieval, len(plain.demos)) == ({}, {}, 3)
    assert plain.demos == saved.demos["self"]


def test_eval_scores_the_head_and_refuses_another_model(shotsmith, server, headed):
    same = shotsmith("eval", "rows.csv", *served_by(server), "--json").json
    assert (scores(same), same["rows"], same["calls"]) == ({"no demos": 0, "compiled": 1}, 35, 0)
    new = shotsmith("eval", write_rows(Path("new.csv"), 6, start=500), *served_by(server), "--json").json
    assert (scores(new)["compiled"], new["rows"]) == (1, 6)

    sent = server.count
    other = shotsmith("eval", "rows.csv", *served_by(server, "other"))
    assert (other.status, "transfer" in other.err, server.count) == (2, True, sent)


def test_transfer_refits_the_head_and_a_copy_leaves_it_out(shotsmith, headed):
    with Server(shifted(2)) as target:
        to = served_by(target, "other")
        copied = shotsmith("transfer", "shotsmith-out", *to, "--out", "copy")
        assert (ExemplarSet.load("copy/exemplars.json").heads, target.count) == ({}, 0)
        assert "head" in copied.out + copied.err

        moved = shotsmith("transfer", "shotsmith-out", "rows.csv", *to, "--checks", 100, "--adapter", "plain", "--json")
        assert moved.json["calls"] == target.count
        assert scores(moved.json["test"]) == {
            "no demos": 0,
            "random demos": 0,
            "copied": 0,
            "static part": 0,
            "verified": 1,
        }
        again = shotsmith("eval", "rows.csv", "--exemplars", "shotsmith-transfer", *to, "--json").json
    assert (scores(again)["compiled"], again["calls"]) == (1, 0)


def test_a_proposer_on_its_own_server_rewrites_the_instructions_under_the_same_cap(shotsmith, server):
    server.reply = lambda prompt: shifted("Look twice." not in prompt)(prompt)
    with Server(lambda prompt: "```\nLook twice.\n```") as writer:
        command = (*COMPILE, *served_by(server), "--static", "--proposer", "big", "--proposer-api-base", writer.url)
        for wrong, remedy in ((("--max-usd", 1), "--proposer-price"), (("--optimizer", "race"), "Only Auto")):
            refused = shotsmith(*command, *wrong)
            assert (refused.status, remedy in refused.err, server.count + writer.count) == (2, True, 0)
        report = shotsmith(*command, "--max-usd", 1, "--proposer-price", "1,1").json
    assert report["calls"] == server.count + writer.count > server.count
    assert scores(report["test"]) == {"no demos": 0, "random demos": 0, "compiled": 1}
    assert scores(shotsmith("eval", "rows.csv", *served_by(server), "--json").json)["compiled"] == 1
