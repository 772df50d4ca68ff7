from types import SimpleNamespace

import numpy as np
import pytest
from labelled import Labelled, first
from scipy import sparse
from sklearn.linear_model import Ridge

from shotsmith.models.encoder import DEFAULT_ENCODER, JOINED_ENCODER
from shotsmith.optimizers.auto import classifier
from shotsmith.optimizers.auto.classifier import encoder_for
from shotsmith.optimizers.auto.heads import Heads, Reply
from shotsmith.optimizers.auto.regression import Prior, regress
from shotsmith.programs.classifier import log_softmax


@pytest.mark.parametrize("solve", [classifier._by_rows, classifier._by_columns])
def test_the_classifiers_left_out_predictions_are_those_of_a_refit(solve):
    rng = np.random.default_rng(0)
    dense, words, targets = rng.normal(size=(30, 4)), rng.random((30, 6)).round(), np.eye(3)[rng.integers(3, size=30)]
    weights, held = next(solve(dense, sparse.csr_array(words), sparse.csr_array(targets), np.array([0])))
    rows = np.hstack([dense, words])
    scaled = rows * np.sqrt(next(classifier._scales(dense, words))).T
    ridge = Ridge(classifier._PENALTIES[0], fit_intercept=False)
    assert rows @ weights == pytest.approx(ridge.fit(scaled, targets).predict(scaled))
    assert held == pytest.approx(ridge.fit(scaled[1:], targets[1:]).predict(scaled[:1]))


def test_the_regressions_left_out_logits_are_near_those_of_a_refit():
    rng = np.random.default_rng(0)
    design = rng.normal(size=(40, 3, 8))
    gold = (design[:, :, 0] + rng.normal(size=(40, 3))).argmax(axis=1)
    priors = [Prior(np.zeros(8), np.ones(8)), Prior(np.eye(8)[0], np.eye(8)[0])]
    refits = [
        design[row] @ regress(np.delete(design, row, 0), np.delete(gold, row), priors).weights for row in range(40)
    ]
    found = regress(design, gold, priors).left_out
    assert np.exp(log_softmax(found)) == pytest.approx(np.exp(log_softmax(np.array(refits))), abs=0.03)


def blank(texts):
    return np.full((len(texts), 4), 0.5)


def test_a_label_with_no_rows_is_known_by_its_name():
    texts, gold = ["pay my bill", "a bill to pay", "my parcel", "the parcel is late"], [0, 0, 1, 1]
    heads = Heads(["bill", "parcel", "lost_card"], texts, gold, np.eye(3)[gold], model="m", embed=blank)
    assert heads.fit("classifier", {}).decide("lost card", vector=np.full(4, 0.5)).label == "lost_card"


def test_words_are_learnt_when_the_vectors_say_nothing_by_either_solver(monkeypatch):
    gold = np.arange(60) % 2
    texts = [f"ticket {row} about {['refunds', 'parcels'][label]}" for row, label in enumerate(gold)]
    for most in (99, 40):
        monkeypatch.setattr(classifier, "_MOST_SOLVED", most)
        heads = Heads(["pay", "post"], texts, gold, np.eye(2)[gold], model="m", embed=blank)
        assert heads.classifier_score == 1
        assert heads.fit("classifier", {}).decide("lost parcels", vector=np.full(4, 0.5)).label == "post"


@pytest.mark.parametrize("logprobs", [True, False])
def test_cross_validated_scores_foretell_those_of_the_deployed_heads(logprobs):
    gaps = []
    for seed in range(6):
        task = Labelled(seed)
        replies = task.model(1.5, bias=1.5, logprobs=logprobs)
        judged = task.heads.judge(first(replies, 100))
        tested = {kind: task.test_score(task.heads.fit(kind, first(replies, 100)), replies) for kind in judged}
        gaps.append([judged[kind].scores.mean() - tested[kind] for kind in judged])
        assert tested["stacked"] > max(tested["none"], tested["classifier"])
    assert np.abs(np.mean(gaps, axis=0)).max() < 0.05


def test_probabilities_are_calibrated():
    task = Labelled()
    replies = [reply._replace(logprobs=4 * reply.logprobs) for reply in task.model(1, bias=1)]
    head = task.heads.fit("stacked", first(replies, 100))
    confidence = np.mean([max(task.decide(head, replies, row).probabilities.values()) for row in range(200, 600)])
    assert confidence == pytest.approx(task.test_score(head, replies), abs=0.06)


@pytest.mark.parametrize("kind", ["calibrated", "stacked", "classifier"])
def test_a_costly_mistake_moves_the_decision(kind):
    task = Labelled(labels=2, payoff=[[1, 0], [-9, 1]])
    replies = task.model(1)
    head = task.heads.fit(kind, first(replies, 80))
    assert task.test_score(head, replies) > task.test_score(head.model_copy(update={"payoff": None}), replies) + 0.3


def test_a_function_serves_as_the_table_does():
    task = Labelled(payoff=[[1, 0.5, 0], [0.5, 1, 0.5], [0, 0.5, 1]])
    heads = task.fit(lambda row, label: task.scores[row, label])
    assert heads.fit("classifier", {}) == task.heads.fit("classifier", {})


def test_no_head_is_credited_for_an_unanswerable_reply():
    task = Labelled(signal=6)
    replies = {row: reply if row % 2 else Reply(0.0) for row, reply in first(task.model(3), 40).items()}
    judged = task.heads.judge(replies)
    assert not judged["stacked"].scores[::2].any()
    assert judged["classifier"].scores.mean() > 0.9


@pytest.mark.parametrize("seed", range(25))
def test_odd_rows_and_replies_give_sound_heads(seed):
    rng = np.random.default_rng(seed)
    labels, train = int(rng.choice([2, 3, 12, 13, 40])), int(rng.choice([2, 15, 30]))
    task = Labelled(seed, labels=labels, train=train, gold=rng.integers(rng.integers(labels) + 1, size=train + 40))
    replies = task.model(rng.choice([0, 50]), bias=rng.choice([0, 1e3]))
    forms = [lambda reply: reply, lambda reply: reply._replace(logprobs=None), lambda reply: Reply(0.0)]
    forms = forms[rng.integers(3) :]
    given = {row: rng.choice(forms)(replies[row]) for row in range(rng.integers(train) + 1)}
    for kind, judgement in task.heads.judge(given).items():
        assert np.isfinite(judgement).all()
        if head := task.heads.fit(kind, given):
            assert sum(task.decide(head, replies, train).probabilities.values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("rows", "characters", "encoder"),
    [(600, 100_000, JOINED_ENCODER), (1500, 2000, DEFAULT_ENCODER), (30_000, 80, DEFAULT_ENCODER)],
)
def test_the_slower_encoder_is_chosen_by_how_much_text_it_would_read(rows, characters, encoder):
    assert encoder_for([SimpleNamespace(inputs={"text": "x" * characters})] * rows) == encoder
