import pickle
from functools import partial

import numpy as np
import pydantic
import pytest
from labelled import Labelled, first

from shotsmith.errors import InputError, ModelError
from shotsmith.models.encoder import DEFAULT_ENCODER, encode
from shotsmith.optimizers.auto.heads import Heads
from shotsmith.programs.classifier import ngrams
from shotsmith.programs.head import Head


@pytest.fixture(scope="module")
def task():
    return Labelled()


@pytest.fixture(scope="module")
def replies(task):
    return task.model(2, bias=2)


@pytest.fixture(scope="module")
def stacked(task, replies):
    return task.heads.fit("stacked", first(replies, 60))


def test_a_head_is_a_value_that_survives_json(task, replies, stacked):
    loaded = Head.model_validate_json(stacked.model_dump_json())
    assert Head(**stacked.model_dump(mode="json")) == loaded == pickle.loads(pickle.dumps(loaded))
    with pytest.raises(InputError, match="embedder="):
        task.decide(loaded, replies, 300)
    restored = loaded.with_embedder(task.embed)
    assert task.decide(restored, replies, 300) == task.decide(stacked, replies, 300)
    assert len({restored, stacked}) == 1
    assert "says" not in stacked.model_dump_json()


def test_a_damaged_head_does_not_load(stacked):
    for change in ({"labels": ["a", "b"]}, {"payoff": {"dtype": "<f4", "shape": [3, 3], "data": "AAAA"}}):
        with pytest.raises(pydantic.ValidationError):
            Head(**stacked.model_dump(mode="json") | change)


def test_another_model_or_embedder_is_refused(stacked):
    with pytest.raises(InputError, match="transfer"):
        stacked.decide("row 1", model="other", label="label 0")
    with pytest.raises(InputError, match="vectors of 16"):
        stacked.decide("row 1", model="m", label="label 0", vector=np.ones(4))


@pytest.mark.parametrize("logprobs", [None, [np.nan, -1, -2]])
def test_lost_probabilities_warn_and_use_the_weights_for_the_label_alone(task, replies, stacked, logprobs):
    bare = task.heads.fit("stacked", first([reply._replace(logprobs=None) for reply in replies], 60))
    assert (stacked.evidence, bare.evidence) == ("logprobs", "label")
    with pytest.warns(UserWarning, match="from the label alone"):
        decision = stacked.decide("row 300", model="m", label="label 1", logprobs=logprobs)
    assert decision == bare.decide("row 300", model="m", label="label 1")


def test_an_unknown_label_warns_or_raises(task, replies, stacked):
    alone = task.heads.fit("classifier", {})
    with pytest.warns(UserWarning, match="classifier answered alone"):
        assert stacked.decide("row 300", model="m", label="?") == alone.decide("row 300")
    with pytest.raises(ModelError):
        task.heads.fit("calibrated", first(replies, 60)).decide("row 300", model="m", label="?")


@pytest.mark.parametrize("text", ["", "\ud800", "word " * 100_000, "退款还没到"], ids=["empty", "broken", "long", "zh"])
def test_any_text_gets_probabilities(task, text):
    decision = task.heads.fit("classifier", {}).decide(text, vector=task.vectors[0])
    assert sum(decision.probabilities.values()) == pytest.approx(1)


def test_stored_hashes_keep_their_meaning():
    assert ngrams("Hi") == ngrams(" hi ") == [1207182433, 1581688737, 3633523372]
    assert set(ngrams("退款还没到")) & set(ngrams("我要退款"))


def test_a_loaded_head_embeds_new_texts_with_the_real_encoder():
    texts = ["I was charged twice", "Send me the invoice", "My parcel is late", "The courier never came"]
    gold, embed = [0, 0, 1, 1], partial(encode, embedder=DEFAULT_ENCODER)
    heads = Heads(["billing", "shipping"], texts, gold, np.eye(2)[gold], model="m", embed=embed)
    head = Head.model_validate_json(heads.fit("classifier", {}).model_dump_json())
    assert [head.decide(text).label for text in ("Wrong payment amount", "Package not delivered")] == [*head.labels]
