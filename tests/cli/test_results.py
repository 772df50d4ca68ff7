"""What `--out` holds after each kind of end, and which rows a saved result may be scored on."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
from command import served_by, write_rows
from scripted import Server, gold, in_format, items_in

from shotsmith import ExemplarSet
from shotsmith.errors import InputError, StorageError
from shotsmith.oracles.requests.cache import digest
from shotsmith.storage import read_json, replacing


@pytest.fixture
def server():
    with Server() as running:
        yield running


@pytest.fixture
def compiled(shotsmith, server, tmp_path):
    """Compiles rows.csv into shotsmith-out, and gives the numbers of the rows that were held out."""
    report = shotsmith(
        "compile", write_rows(tmp_path / "rows.csv", 60), *served_by(server), "--k", 3, "--checks", 60, "--json"
    ).json
    return asked(server.bodies[report["search"]["calls"] :])


def asked(bodies):
    return {items_in(json.dumps(body["messages"]))[1] for body in bodies}


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def write_new(folder):
    with replacing(folder, stale=["stale"]) as draft:
        for name in "abc":
            (draft / name).write_text("2")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "out").mkdir()
    for name in ("a", "c", "stale", "mine"):
        (tmp_path / "out" / name).write_text("1")
    return tmp_path / "out"


@pytest.mark.parametrize("name", "abc")
@pytest.mark.parametrize(("error", "raised"), [(KeyboardInterrupt, KeyboardInterrupt), (OSError, StorageError)])
def test_a_failure_between_files_leaves_the_old_ones(folder, monkeypatch, name, error, raised):
    before, replace = contents(folder), Path.replace

    def failing(source, target):
        if target.name == name:
            raise error
        return replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(raised):
        patch.setattr(Path, "replace", failing)
        write_new(folder)
    assert contents(folder) == before
    write_new(folder)
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"a": "2", "b": "2", "c": "2", "mine": "1"}


def test_a_kill_between_files_is_undone_when_the_folder_is_next_read(folder):
    before = contents(folder)
    script = (
        "import os, sys; from pathlib import Path; from shotsmith.storage import replacing\n"
        "Path.replace = lambda source, target: os._exit(9) if target.name == 'c' else os.replace(source, target)\n"
        "with replacing(Path(sys.argv[1])) as draft: [(draft / name).write_text('2') for name in 'abc']"
    )
    assert subprocess.run([sys.executable, "-c", script, folder]).returncode == 9
    assert read_json(folder / "a") == 1
    assert contents(folder) == before


@pytest.mark.parametrize("depth", [101, 900, 100_000])
def test_a_stored_file_nested_too_deep_is_refused(tmp_path, depth):
    (tmp_path / "set.json").write_text("[" * depth + "]" * depth)
    with pytest.raises(InputError, match="limit of 100 deep"):
        ExemplarSet.load(tmp_path / "set.json")


@pytest.mark.parametrize("cap", [("--max-calls", 0), ("--max-usd", 1e-6)])
def test_a_run_that_can_send_nothing_fails_and_writes_nothing(shotsmith, server, compiled, cap):
    Path("source.json").write_bytes(Path("shotsmith-out/exemplars.json").read_bytes())
    before = contents("shotsmith-out")
    for command in (["compile"], ["mine"], ["eval"], ["transfer", "source.json"]):
        ran = shotsmith(*command, "rows.csv", *served_by(server), *cap, "--cache-dir", "new", "--out", "shotsmith-out")
        assert (ran.status, "too small" in ran.err) == (2, True), command
    assert contents("shotsmith-out") == before


def test_an_unchecked_result_goes_beside_a_checked_one(shotsmith, server, compiled):
    before = contents("shotsmith-out")
    ran = shotsmith("compile", "rows.csv", *served_by(server), "--max-calls", 2, "--cache-dir", "new", "--json")
    assert ran.json["files"][0] == str(Path("shotsmith-out/unchecked/exemplars.json"))
    assert shotsmith("transfer", "shotsmith-out/unchecked", *served_by(server), "--out", "shotsmith-out").status == 2
    Path("source.json").write_bytes(before["exemplars.json"])
    assert shotsmith("transfer", "source.json", *served_by(server), "--out", "shotsmith-out").status == 0
    assert list(contents("shotsmith-out/unchecked")) == ["exemplars.json"]
    assert contents("shotsmith-out") == before


def test_a_search_is_saved_though_its_test_fails(shotsmith, compiled):
    def fault(_, reply):
        return asked(server.bodies[-1:]) <= compiled and reply.fail(401, "Bad key", "invalid_api_key")

    with Server(fault=fault) as server:
        ran = shotsmith("compile", "rows.csv", *served_by(server), "--k", 3, "--checks", 60, "--out", "o")
    assert ran.status == 3
    assert ExemplarSet.load("o/exemplars.json").demos == ExemplarSet.load("shotsmith-out/exemplars.json").demos
    assert not read_json("o/report.json")["checked"]


def test_a_pool_leaves_a_compiled_result_in_its_folder_whole(shotsmith, server, compiled):
    before = contents("shotsmith-out")
    assert shotsmith("mine", "rows.csv", *served_by(server)).status == 0
    assert before.items() < contents("shotsmith-out").items()


def test_no_command_replaces_its_input(shotsmith, server, compiled):
    shotsmith("mine", "rows.csv", *served_by(server), "--out", "pool")
    Path("link.jsonl").symlink_to("pool/pool.jsonl")
    Path("pool/scores.json").write_bytes(Path("pool/pool.jsonl").read_bytes())
    before = contents("pool")
    for command in (("mine", "link.jsonl"), ("compile", "pool/report.json"), ("eval", "pool/scores.json")):
        assert "would replace" in shotsmith(*command, *served_by(server), "--out", "pool").err
    write_rows(Path("rows.csv"), 80)
    update = ("mine", "rows.csv", *served_by(server), "--update", "pool", "--out", "pool")
    assert shotsmith(*update, "--max-calls", 1).status == 0
    assert contents("pool") == before
    assert shotsmith(*update).status == 0
    assert contents("pool")["pool-before-update.json"] == before["pool.json"] != contents("pool")["pool.json"]


def test_rows_that_a_result_was_made_from_are_never_scored(shotsmith, compiled):
    numbers = random.Random(0).sample(range(65), 60)
    records = [{"ANSWER": gold(number + number % 2), "question": f" Item  {number}"} for number in numbers]
    Path("edited.json").write_text(json.dumps(records))
    fresh = {number for number in numbers if number >= 60 or number in compiled}
    with Server(lambda prompt: in_format(prompt, "red")) as target:
        assert shotsmith("eval", "edited.json", *served_by(target), "--json").json["rows"] == len(fresh)

    write_rows(Path("rows.csv"), 70)
    with Server() as target:
        report = shotsmith("transfer", "shotsmith-out", "rows.csv", *served_by(target), "--checks", 40, "--json").json
        tested = asked(target.bodies[report["search"]["calls"] :])
        assert len(tested) == 23 and tested <= compiled | set(range(60, 70))
        again = shotsmith("eval", "rows.csv", "--exemplars", "shotsmith-transfer", *served_by(target), "--json").json
        assert again["rows"] == 23


def test_transfer_keeps_the_split_and_tests_all_that_a_cap_allows(shotsmith, compiled):
    with Server() as target:
        options = ("--seed", 5, "--test-size", 9, "--checks", 30, "--max-usd", 0.15, "--price", "5,1", "--json")
        ran = shotsmith(
            "transfer", "shotsmith-out", "rows.csv", *served_by(target, "mine"), "--max-tokens", 20, *options
        )
    assert "its split is kept" in ran.err and "--test-size 9" in ran.err
    assert asked(target.bodies[ran.json["search"]["calls"] :]) == compiled
    assert ExemplarSet.load("shotsmith-transfer/exemplars.json").origin["settings"]["seed"] == 5
    with Server() as target:
        ran = shotsmith("transfer", "shotsmith-out", "rows.csv", *served_by(target), "--max-calls", 80)
    assert "of the 20 held-out rows" in ran.out


def test_a_result_of_the_first_release_leaves_out_what_it_can(shotsmith, server, compiled):
    document = read_json("shotsmith-out/exemplars.json")
    whole = digest([[f"item {number}", gold(number)] for number in range(60)])[:16]
    document["origin"]["task"] = {
        "inputs": ["question"],
        "output": "answer",
        "labels": sorted(set(map(gold, range(60)))),
        "split": {"rows": whole, "test_size": 20, "seed": 0},
    }
    Path("shotsmith-out/exemplars.json").write_text(json.dumps(document))

    assert shotsmith("eval", write_rows(Path("more.csv"), 64), *served_by(server), "--json").json["rows"] == 24
    edited = shotsmith("eval", write_rows(Path("fewer.csv"), 59, start=1), *served_by(server), "--json").json
    assert edited["rows"] <= 57
    assert "not a held-out score" in " ".join(edited["notes"])


def test_a_file_never_chooses_a_model_that_needs_a_key(shotsmith, server, compiled):
    sent = server.count
    ran = shotsmith("eval", "rows.csv", "--api-base", server.url)
    assert (ran.status, server.count) == (2, sent)
    assert f"--model {served_by(server)[1]}" in ran.err

    document = read_json("shotsmith-out/exemplars.json")
    document["origin"]["model"] = "local/of-the-result"
    Path("shotsmith-out/exemplars.json").write_text(json.dumps(document))
    assert "Model: local/of-the-result" in shotsmith("eval", "rows.csv", "--dry-run").out


def test_long_answers_need_a_metric_and_several_outputs_are_all_asked_for(shotsmith, server):
    lines = [f"item {n},{gold(n)},{'word ' * 12}{n}" for n in range(30)]
    Path("rows.csv").write_text("\n".join(["question,answer,reply", *lines]))
    command = ("compile", "rows.csv", *served_by(server), "--output", "answer", "--output", "reply", "--checks", 20)
    refused = shotsmith(*command)
    assert (refused.status, server.count, "--metric" in refused.err) == (2, 0, True)

    ran = shotsmith(*command, "--metric", "exact", "--dry-run")
    assert "Input: question. Output: answer, reply (one of 3 labels; free text)" in ran.out
