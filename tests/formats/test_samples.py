"""Files that release 0.1 wrote, which every later release must open whole.

Never remake or edit a sample. A new format gets a new one beside it. The replies and scores are a scripted model's.
"""

import json
import shutil
from pathlib import Path

import dspy
import numpy as np
import pytest
from faulty import score
from scripted import Colour, Engine, Server, embed

from shotsmith import ExemplarSet, PlainAdapter, Pool, SelfConsistency
from shotsmith.benchmarks.results import Results
from shotsmith.errors import InputError
from shotsmith.models import encoder
from shotsmith.oracles.requests.endpoint import identity

SAMPLES = Path(__file__).parent / "samples"
DOCUMENTS = {"exemplars-v1.json": ExemplarSet, "pool-v1.json": Pool, "benchmark-v1.json": Results}


@pytest.fixture
def cache(tmp_path):
    return shutil.copytree(SAMPLES / "cache", tmp_path / "cache")


@pytest.mark.parametrize(
    ("adapter", "votes"), [(None, 1), (PlainAdapter(), 1), (PlainAdapter(), 3)], ids=["default", "plain", "votes"]
)
def test_stored_replies_are_still_found(cache, adapter, votes):
    """A change to the key or to a prompt fails here: it would make every user pay again."""
    program = dspy.Predict(Colour)
    program.demos = [{"question": "item 20", "answer": "blue"}]
    program = SelfConsistency(program, n=votes, early_stop=False) if votes > 1 else program
    with dspy.context(adapter=adapter):
        result = score(dspy.LM("scripted/model", engine=Engine()), 4, program=program, cache_dir=cache)
    # The stored model always said "green". It found item 3 too long, which is no answer, so that is asked again.
    assert (result.calls, result["it"].scores[:3], result.unanswerable) == (votes, [0, 1, 0], {})


def test_a_served_model_keeps_its_name_in_the_key():
    with Server() as server:
        assert identity(server.lm(api_base=server.url + "/")) == ("openai/gpt-4o-mini", "chat", server.url)


def test_stored_embeddings_are_still_found(cache, monkeypatch):
    monkeypatch.setattr(encoder, "encode", lambda *given: pytest.fail("It was not found."))
    vectors = encoder.encode_cached(["naïve", "item 1"], "sample/encoder", cache)
    np.testing.assert_allclose(vectors, [[0, 0.6, 0.8], [1, 0, 0]], rtol=1e-6)


def holds(new, old):
    """Whether all of `old` is in `new`, which may have gained keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == (pytest.approx(old) if isinstance(old, float) else old)


@pytest.mark.parametrize("name", DOCUMENTS)
def test_nothing_in_a_document_is_lost(name, tmp_path):
    DOCUMENTS[name].load(SAMPLES / name).save(tmp_path / name)
    old, new = (json.loads((folder / name).read_bytes()) for folder in (SAMPLES, tmp_path))
    del old["version"]
    for row in old.get("summary", ()):  # an interval is worked out afresh from the scores
        del row["low"], row["high"]
    assert holds(new, old)


def test_the_exemplar_set_still_retrieves():
    exemplars, engine = ExemplarSet.load(SAMPLES / "exemplars-v1.json"), Engine()
    program = exemplars.apply(dspy.Predict(Colour), embedder=embed)
    assert len(program.demos) == 2
    assert exemplars.runners_up
    with dspy.context(lm=dspy.LM("scripted/model", engine=engine, cache=False)):
        program(question="item 99")
    pool = exemplars.retrieval["self"].pool
    assert sum(f"{demo['question']}\n" in engine.prompts[0] for demo in pool) == 2


def test_the_pool_is_still_a_trainset():
    pool = Pool.load(SAMPLES / "pool-v1.json")
    assert pool.covered_by
    assert {(*row.inputs(), *row.labels()) for row in pool} == {("question", "answer")}


@pytest.mark.parametrize("name", DOCUMENTS)
def test_a_file_that_is_cut_short_newer_or_of_another_kind_says_so(name, tmp_path):
    path, content = tmp_path / name, (SAMPLES / name).read_bytes()
    document = json.loads(content)
    cases = [(content[:end], "cut short") for end in (0, 1, len(content) // 2, len(content) - 2)] + [
        (json.dumps({**document, "version": 99}).encode(), "version 99.*Upgrade"),
        (json.dumps({**document, "format": "shotsmith.other"}).encode(), "is not a shotsmith"),
        (json.dumps({key: document[key] for key in ("format", "version")}).encode(), "damaged"),
    ]
    for broken, message in cases:
        path.write_bytes(broken)
        with pytest.raises(InputError, match=message):
            DOCUMENTS[name].load(path)
