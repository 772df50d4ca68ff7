"""The built-in model on a GPU, beside the same weights on the CPU. The weights are random, so nothing is downloaded."""

from concurrent.futures import ThreadPoolExecutor

import dspy
import numpy as np
import pytest
import torch
import transformers
from scripted import Colour, embed, exact, make_rows
from tiny_model import write_tiny_model

from shotsmith import Auto, Budget, LocalLM, PlainAdapter
from shotsmith.models.finetune import train
from shotsmith.models.tuning import Tuning
from shotsmith.tuning.bilevel import training_pairs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.fixture(params=["llama", "gpt2", "gemma2"])
def folder(request, tmp_path):
    """The last architecture runs through transformers, one request at a time."""
    write_tiny_model(tmp_path, request.param)
    config = transformers.AutoConfig.from_pretrained(tmp_path, initializer_range=0.3)  # so that the demos matter
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    return tmp_path


def answers(lm, signature):
    """Requests that share some demos and not others, all in flight together."""

    def ask(number):
        with dspy.context(lm=lm, adapter=PlainAdapter()):
            return dspy.Predict(signature)(question=f"item {number}", demos=make_rows(4 * (number % 3)))

    with ThreadPoolExecutor(12) as pool:
        return list(pool.map(ask, range(12)))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 0.01), ("float16", 0.2), (None, 1.0)])
def test_labels_score_as_on_the_cpu(folder, dtype, tolerance):
    def scores(lm):
        return np.array([[label.logprob for label in each.logprobs[0].top] for each in answers(lm, Colour)])

    expected = scores(LocalLM(folder, device="cpu", dtype="float32"))
    lm = LocalLM(folder, dtype=dtype)
    assert lm.checkpoint.placement[0] == "cuda"
    assert np.ptp(expected, axis=0).max() > 1
    assert scores(lm) == pytest.approx(expected, abs=tolerance)


def test_text_is_written_as_on_the_cpu(folder):
    ours, expected = (
        [
            each.answer
            for each in answers(LocalLM(folder, device=device, dtype="float32", max_tokens=12), "question -> answer")
        ]
        for device in ("cuda", "cpu")
    )
    assert ours == expected
    assert len(set(ours)) > 1


def test_auto_compiles_within_its_budget(folder):
    optimizer = Auto(exact, lm=LocalLM(folder), budget=Budget(calls=100), embedder=embed, progress=False)
    with dspy.context(adapter=PlainAdapter()):
        report = optimizer.compile(dspy.Predict(Colour), make_rows(60)).report
    assert (0 < report.calls <= 100, report.failed, report.unanswerable) == (True, 0, {})


@pytest.mark.parametrize("lora", [False, True])
def test_tuning_teaches_an_answer(tmp_path, lora):
    lm = LocalLM(write_tiny_model(tmp_path / "base"))
    program, row = dspy.Predict("question -> answer"), dspy.Example(question="item 1", answer="green")
    with dspy.context(adapter=PlainAdapter()):
        pairs = training_pairs(program, [row], lm)
        losses = train(lm, pairs, tmp_path / "tuned", Tuning(lora, 60, 1e-2), seed=0, progress=False)
        assert losses[-1] < losses[0]
        assert program(question=row.question, lm=LocalLM(tmp_path / "tuned")).answer.startswith("green")
