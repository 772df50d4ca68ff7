import json
import os
import shutil
import sys
from pathlib import Path
from typing import Literal

import dspy
import pytest
import torch
import transformers
from filelock import FileLock
from scripted import Colour, exact, make_rows
from tiny_model import write_tiny_model

from shotsmith import Budget, LocalLM, PlainAdapter, Pool, compare, finetune
from shotsmith.errors import InputError, StorageError
from shotsmith.models import finetune as training
from shotsmith.tuning.bilevel import training_pairs

ROWS = make_rows(12)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(autouse=True)
def plain_adapter():
    with dspy.context(adapter=PlainAdapter()):
        yield


def tune(model, out, rows=ROWS, **settings):
    settings = {"lm": LocalLM(model), "epochs": 1, "lora": False, "progress": False, "learning_rate": 0.01} | settings
    return finetune(dspy.Predict(Colour), rows, exact, out=out, **settings)


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


@torch.no_grad()
def answer_loss(source, pairs):
    """By plain transformers, from the files."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    return sum(
        model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss.item()
        for prompt, answer in pairs
    )


def test_a_real_model_learns(tmp_path):
    class Route(dspy.Signature):
        """Name the desk."""

        question: str = dspy.InputField()
        answer: Literal["north", "south"] = dspy.OutputField()

    things = {
        "north": "dog cat horse cow sheep goat lion tiger wolf bear fox deer mouse rabbit monkey zebra camel otter",
        "south": "car bus train truck van tram ship boat plane jet taxi scooter ferry tractor bicycle yacht jeep lorry",
    }
    rows = {desk: [{"question": word, "answer": desk} for word in words.split()] for desk, words in things.items()}
    trainset, testset = (rows["north"][part] + rows["south"][part] for part in (slice(12), slice(12, None)))
    lm = LocalLM("HuggingFaceTB/SmolLM2-135M-Instruct")
    tuned = finetune(dspy.Predict(Route), trainset, exact, lm=lm, out=tmp_path / "out", epochs=8, progress=False)
    assert tuned.steps[1].last_loss < tuned.steps[1].first_loss / 4
    held_out = training_pairs(dspy.Predict(Route), testset[::3], lm)
    assert answer_loss(tuned.lm.source, held_out) < answer_loss(lm.source, held_out) / 2


def test_a_loop_equals_its_iterations_one_by_one_and_a_capped_loop_resumed(tiny, tmp_path):
    out, original = tmp_path / "out", contents(tiny)
    tuned = tune(tiny, out, iterations=2)
    assert [(step.iteration, step.kind) for step in tuned.steps] == [(1, "mine"), (1, "tune"), (2, "mine"), (2, "tune")]
    assert all(step.rows == 12 and step.calls and not step.cached for step in tuned.steps[::2])
    assert [step.rows for step in tuned.steps[1::2]] == [len(pool) for pool in tuned.pools]
    assert Pool.load(out / "shotsmith-tuning/pool-2.json") == tuned.pools[1]
    assert json.loads((out / "shotsmith-tuning/report.json").read_text())["calls"] == tuned.calls
    assert not list(out.glob(".*"))
    assert contents(tiny) == original

    tune(tiny, tmp_path / "first")
    tune(tmp_path / "first", tmp_path / "second", seed=1)
    assert weights(out) == weights(tmp_path / "second")

    cut = tune(tiny, tmp_path / "cut", iterations=2, budget=Budget(calls=3), cache_dir=tmp_path / "cache")
    assert (cut.stop_reason, cut.calls, len(cut.pools)) == ("budget", 3, 1)
    cut.lm.load()
    with pytest.raises(InputError, match="unfinished job"):
        tune(tiny, tmp_path / "cut", rows=ROWS[1:], iterations=2)
    resumed = tune(tiny, tmp_path / "cut", iterations=2, cache_dir=tmp_path / "cache")
    assert (resumed.stop_reason, resumed.steps[0].cached) == ("complete", 3)
    assert weights(out) == weights(tmp_path / "cut")


def test_a_model_tuned_in_place_is_new_to_the_cache(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")

    def calls():
        return compare({"": dspy.Predict(Colour)}, ROWS, exact, lm=LocalLM(folder), progress=False).calls

    assert (calls(), calls()) == (12, 0)
    tune(folder, folder, overwrite=True)
    assert (calls(), calls()) == (12, 0)


@pytest.mark.parametrize(("in_place", "iterations"), [(False, 2), (True, 1)])
def test_a_job_stopped_anywhere_resumes_to_the_same_model(tiny, tmp_path, monkeypatch, in_place, iterations):
    """A copy of the folder, taken between two file operations, is what `kill -9` would leave there."""
    out, snapshots = shutil.copytree(tiny, tmp_path / "out"), []
    (out / "notes.txt").write_text("mine")

    def watched(operation):
        def run(path, *args, **kwargs):
            if Path(path).is_relative_to(out) and Path(path).exists():
                snapshots.append(shutil.copytree(out, tmp_path / f"stopped-{len(snapshots)}"))
            return operation(path, *args, **kwargs)

        return run

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(os, name, watched(getattr(os, name)))
        tune(out if in_place else tiny, out, ROWS[:4], iterations=iterations, overwrite=True)

    def model(folder):
        return {name: content for name, content in contents(folder).items() if "/" not in name}

    trainings, train, resumed = [], training.train, set()
    monkeypatch.setattr(training, "train", lambda *args, **kwargs: trainings.append(1) or train(*args, **kwargs))
    for stopped in snapshots:
        assert not (stopped / "config.json").exists() or model(stopped) in (
            model(tiny) | {"notes.txt": b"mine"},
            model(out),
        )
        begun = (stopped / ".shotsmith-unfinished/state.json").exists()
        if begun or model(stopped) != model(out):
            trainings.clear()
            tuned = tune(stopped if in_place else tiny, stopped, ROWS[:4], iterations=iterations, overwrite=not begun)
            assert weights(stopped) == weights(out)
            assert model(stopped).keys() == model(out).keys()
            assert len(trainings) == iterations - tuned.resumed // 2
            resumed.add(tuned.resumed)
    assert resumed == set(range(2 * iterations + 1))


def test_a_test_that_was_cut_resumes_without_training(tiny, tmp_path):
    settings = {"rows": make_rows(32), "testset": make_rows(20, start=12)}
    cut = tune(tiny, tmp_path / "out", budget=Budget(calls=25), **settings)
    assert cut.cut_short
    assert cut.steps[0].rows == 12
    resumed = tune(tiny, tmp_path / "out", **settings)
    assert (resumed.resumed, resumed.calls, resumed.test.rows) == (2, 40 - cut.test.calls, 20)


def test_only_a_model_is_overwritten_and_only_when_asked(tiny, tmp_path):
    out = tmp_path / "out"
    tune(tiny, out, iterations=2)
    own = {"README.md": b"a", "results.json": b"b", "checkpoint-1/model.safetensors": b"c"}
    (out / "checkpoint-1").mkdir()
    for name, content in {**own, "model-00001-of-00002.safetensors": b"old"}.items():
        (out / name).write_bytes(content)
    before = contents(out)
    with pytest.raises(InputError, match="--overwrite"):
        tune(tiny, out, iterations=2)
    assert contents(out) == before
    tune(tiny, out, overwrite=True)
    assert own.items() <= contents(out).items()
    assert before.keys() - contents(out).keys() == {"model-00001-of-00002.safetensors", "shotsmith-tuning/pool-2.json"}


@pytest.mark.parametrize("name", ["config.json", "vocab.json", "adapter_config.json"])
def test_a_users_file_with_a_models_name_is_never_replaced(tiny, tmp_path, name):
    (tmp_path / name).write_text('{"theme": "dark"}')
    with pytest.raises(InputError, match=r"[Cc]hoose another"):
        tune(tiny, tmp_path, overwrite=True)
    assert list(contents(tmp_path)) == [name]


def test_two_jobs_cannot_share_a_folder(tiny, tmp_path):
    with FileLock(tmp_path / ".shotsmith-unfinished/lock"), pytest.raises(StorageError, match="Another process"):
        tune(tiny, tmp_path)


def test_a_row_longer_than_the_context_is_left_out(tiny, tmp_path):
    tuned = tune(tiny, tmp_path / "out", rows=[*ROWS, {"question": "item " * 2000, "answer": "red"}])
    assert tuned.steps[0].rows == 12
    assert "context: trainset[12]" in str(tuned)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lm": dspy.LM("openai/gpt-4o-mini")}, "Only a local model"),
        ({"iterations": 0}, "iterations is 0"),
        ({"epochs": 0}, "epochs is 0"),
        ({"learning_rate": float("nan")}, "learning_rate is nan"),
        ({"mining": {"depth": 0}}, "depth is 0"),
        ({"rows": []}, "empty"),
        ({"rows": [{"question": "item 1"}]}, "fine-tuning needs"),
        ({"testset": ROWS}, "No row is left"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tiny, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        tune(tiny, tmp_path / "out", **settings)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("package", ["peft", "accelerate"])
def test_a_missing_extra_is_named_before_any_mining(tiny, tmp_path, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match=r"pip install '\.\[finetune\]'"):
        tune(tiny, tmp_path / "out")
    assert not list(tmp_path.iterdir())
