import csv
import os

import numpy as np
import pytest

from shotsmith.cli.demo import SAMPLE
from shotsmith.models import encoder, onnx_encoders
from shotsmith.models.encoder import DEFAULT_ENCODER, JOINED_ENCODER, encode

TICKETS = [row[0] for row in csv.reader(SAMPLE.read_text().splitlines())][1:61]
ODD = ["", " ", "Héllo ÅÖ 你好 😀 İ ß", "[CLS] x [SEP]", "a\x00b\tc\n\u200b", "x" * 500, " ".join(TICKETS)]


def test_the_default_encoder_gives_the_vectors_and_neighbours_of_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    ours = encode(TICKETS + ODD, DEFAULT_ENCODER)
    theirs = SentenceTransformer(DEFAULT_ENCODER, device="cpu").encode(TICKETS + ODD)

    assert np.abs(ours - theirs).max() < 1e-5
    # A pool that an earlier release cached, under queries embedded today.
    pool, queries = theirs[:40], slice(40, 60)
    assert (np.argsort(ours[queries] @ pool.T)[:, -8:] == np.argsort(theirs[queries] @ pool.T)[:, -8:]).all()


def test_our_graph_of_e5_gives_the_vectors_of_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    texts = TICKETS[:5] + ODD
    theirs = SentenceTransformer("intfloat/e5-small-v2", device="cpu").encode(texts)
    assert np.abs(encode(texts, onnx_encoders.e5().encode) - theirs).max() < 1e-5


def test_the_joined_encoder_keeps_the_vectors_that_saved_heads_were_fitted_on():
    (vector,) = encode(["Where is my parcel?"], JOINED_ENCODER)
    assert np.allclose(vector[:384] * 2**0.5, encode(["Where is my parcel?"], DEFAULT_ENCODER), atol=1e-6)
    assert np.allclose(vector[384:388], [0.00236, -0.02562, 0.03624, -0.01607], atol=1e-4)


def test_a_vector_does_not_depend_on_the_texts_beside_it():
    texts = [*TICKETS[:10], *[TICKETS[0]] * 70]
    alone = np.vstack([encode([text], "all-MiniLM-L6-v2") for text in texts[:11]])
    assert np.allclose(encode(texts, DEFAULT_ENCODER), alone[[*range(10), *[10] * 70]], atol=1e-6)


@pytest.mark.parametrize(("asked", "threads"), [("1", 1), ("3,1", 3), ("", 5), ("0", 5), ("many", 5)])
def test_it_takes_the_threads_it_is_given_and_sends_no_telemetry(monkeypatch, asked, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    monkeypatch.setattr(onnx_encoders.joblib, "cpu_count", lambda **_: 5)
    assert onnx_encoders.minilm()._session.get_session_options().intra_op_num_threads == threads
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


def test_a_long_job_counts_the_texts_that_it_has_left(monkeypatch, tmp_path):
    seen = []
    monkeypatch.setattr(encoder, "_CHUNK", 2)
    monkeypatch.setattr(encoder, "encode", lambda *job: seen.append(encoder.texts_waiting()) or encode(*job))
    encoder.encode_cached([*"abcde"], DEFAULT_ENCODER, tmp_path)
    assert [*seen, encoder.texts_waiting()] == [5, 3, 1, 0]
