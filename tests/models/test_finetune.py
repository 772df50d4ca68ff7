import random

import dspy
import numpy as np
import pytest
import torch
import transformers
from scripted import Colour, make_rows
from tiny_model import write_tiny_model

from shotsmith import LocalLM, PlainAdapter
from shotsmith.errors import ModelError
from shotsmith.models.finetune import train
from shotsmith.models.packed import PackedNetwork
from shotsmith.models.packing import packs
from shotsmith.models.tuning import TrainingPair, Tuning
from shotsmith.tuning.bilevel import training_pairs


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


def random_pairs(seed):
    rng = random.Random(seed)

    def tokens(least, most):
        return rng.choices(range(2, 5), k=rng.randint(least, most))

    shared = tokens(0, 10)
    return [TrainingPair(shared + tokens(1, 8), tokens(1, 4)) for _ in range(rng.randint(1, 8))]


def plain_loss(model, pairs):
    """transformers' own loss on the answers, one sequence at a time."""
    total = 0
    for prompt, answer in pairs:
        labels = torch.tensor([[-100] * len(prompt) + answer])
        total += model(torch.tensor([prompt + answer]), labels=labels).loss * len(answer)
    return total


def gradient(model, loss):
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_packs_give_the_gradient_of_separate_sequences(tmp_path, architecture):
    model = transformers.AutoModelForCausalLM.from_pretrained(write_tiny_model(tmp_path, architecture))
    for seed in range(12):
        pairs, loss = random_pairs(seed), 0
        for pack in packs(pairs, most_tokens=(1, 30, 512)[seed % 3]):
            targets = pack.pop("targets")
            loss += torch.nn.functional.cross_entropy(model(**pack).logits[0], targets, reduction="sum")
        expected = gradient(model, plain_loss(model, pairs))
        torch.testing.assert_close(gradient(model, loss), expected, atol=1e-3, rtol=1e-3)


def test_the_loss_is_the_mean_over_answer_tokens(tiny, tmp_path):
    pairs = [TrainingPair(list(range(2, 200))[::step], [5, 6, 7][:size]) for step, size in ((1, 1), (-1, 3), (1, 2))]
    (loss,) = train(LocalLM(tiny, dtype="float32"), pairs, tmp_path, Tuning(epochs=1), seed=0, progress=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    assert loss == pytest.approx(plain_loss(model, pairs).item() / 6, rel=1e-4)


@pytest.mark.parametrize("adapter", [PlainAdapter(), None], ids=["plain", "default"])
def test_the_model_is_taught_the_prompt_of_inference_and_to_stop(tiny, tmp_path, monkeypatch, adapter):
    program, row = dspy.Predict("question -> answer"), dspy.Example(question="item 1", answer="green")
    prompts, step = [], PackedNetwork.step
    monkeypatch.setattr(PackedNetwork, "step", lambda self, asked: prompts.append(asked[0].tokens) or step(self, asked))
    with dspy.context(adapter=adapter):
        pairs = training_pairs(program, [row], LocalLM(tiny))
        train(LocalLM(tiny), pairs, tmp_path, Tuning(False, 60, 1e-2), seed=0, progress=False)
        assert program(question=row.question, lm=LocalLM(tmp_path)).answer == "green"
    assert prompts[0] == pairs[0].prompt
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    written = model.generate(torch.tensor([prompts[0]]), max_new_tokens=30)[0, len(prompts[0]) :]
    assert written.tolist() == pairs[0].answer
    assert model.config.use_cache
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_training_follows_its_seed_and_leaves_no_trace(tmp_path, monkeypatch, capsys, architecture):
    lm = LocalLM(write_tiny_model(tmp_path / "base", architecture))
    pairs = training_pairs(dspy.Predict(Colour), make_rows(4), lm)
    (cwd := tmp_path / "cwd").mkdir()
    monkeypatch.chdir(cwd)
    capsys.readouterr()

    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    def weights(name, seed):
        train(lm, pairs, tmp_path / name, Tuning(epochs=2), seed=seed, progress=False)
        return (tmp_path / name / "model.safetensors").read_bytes()

    before = states()
    assert weights("a", 1) == weights("b", 1) != weights("c", 2)
    assert states() == before
    assert not list(cwd.iterdir())
    assert not capsys.readouterr().out


def test_a_run_that_diverges_writes_no_model(tiny, tmp_path):
    with pytest.raises(ModelError, match="Lower the learning rate"):
        train(LocalLM(tiny), random_pairs(0), tmp_path, Tuning(False, 9, 1e30), seed=0, progress=False)
    assert not list(tmp_path.iterdir())
