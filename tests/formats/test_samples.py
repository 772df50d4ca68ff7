"""Files that a release wrote, which every later one must open whole. Those of version 1 are release 0.1's.

Never remake or edit a sample. A new format gets a new one beside it. The replies and scores are a scripted model's.
`expected.json` has what that release sent for "item 99" with each saved program, and what else the program held.
"""

import json
import shutil
from pathlib import Path

import dspy
import numpy as np
import pytest
from command import served_by, write_rows
from contract import always_right, model
from faulty import score
from scripted import Colour, Engine, Server, embed

from shotsmith import ExemplarSet, PlainAdapter, Pool, SelfConsistency
from shotsmith.benchmarks.results import Results
from shotsmith.errors import InputError
from shotsmith.models import encoder
from shotsmith.oracles.requests.endpoint import identity

SAMPLES = Path(__file__).parent / "samples"
DOCUMENTS = {
    "exemplars-v1.json": ExemplarSet,
    "exemplars-v2.json": ExemplarSet,
    "command-v1/exemplars.json": ExemplarSet,
    "pool-v1.json": Pool,
    "benchmark-v1.json": Results,
}
EXPECTED = json.loads((SAMPLES / "expected.json").read_bytes())
every_program = pytest.mark.parametrize("name", ["static", "retrieving", "voting"])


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


def prompts_of(program):
    with dspy.context(lm=(lm := model(always_right))):
        program(question="item 99")
    return lm.engine.prompts


@every_program
def test_a_pickled_program_opens_whole_and_can_be_saved_again_in_every_form(name, tmp_path):
    expected, votes = EXPECTED[name], 3 if name == "voting" else 1
    program = dspy.load(SAMPLES / "programs-v1" / name, allow_pickle=True)
    program.save(tmp_path / "again", save_program=True)
    for each in (program, dspy.load(tmp_path / "again", allow_pickle=True)):
        assert prompts_of(each) == [expected["prompt"]] * votes
        report = each.predictors()[0].report
        assert holds(report.to_dict(), expected["report"])
        assert "Race on scripted/model" in str(report)

    program.save(tmp_path / "state.json")
    old, new = (
        json.loads(path.read_bytes()) for path in (SAMPLES / f"programs-v1/{name}.json", tmp_path / "state.json")
    )
    del old["metadata"]
    assert holds(new, old)

    ExemplarSet.from_program(program).save(tmp_path / "set.json")
    exemplars = ExemplarSet.load(tmp_path / "set.json")
    assert (exemplars.origin, len(exemplars.runners_up)) == (expected["origin"], expected["runners_up"])
    assert set(prompts_of(exemplars.apply(dspy.Predict(Colour), embedder=embed))) == {expected["prompt"]}


@every_program
def test_a_programs_state_sends_the_same_prompt_in_plain_dspy_and_as_a_set(name):
    path, plain = SAMPLES / f"programs-v1/{name}.json", dspy.Predict(Colour)
    loaded = SelfConsistency(plain) if name == "voting" else plain.deepcopy()
    loaded.load(path)
    if name == "retrieving":  # plain DSPy keeps the retriever's settings, and cannot run it
        loaded = ExemplarSet.from_program(loaded).apply(plain, embedder=embed)
    for program in (loaded, ExemplarSet.load(path).apply(plain, embedder=embed)):
        assert set(prompts_of(program)) == {EXPECTED[name]["prompt"]}


def test_a_set_of_version_2_restores_the_whole_plan_on_a_bare_signature():
    program = ExemplarSet.load(SAMPLES / "exemplars-v2.json").apply(dspy.Predict("question -> answer"))
    assert (program.n, program.temperature) == (3, 0.7)
    assert set(prompts_of(program)) == {EXPECTED["exemplars-v2"]["prompt"]}


def test_the_commands_folder_is_still_scored_with_the_same_prompt_and_moved(shotsmith, tmp_path):
    folder = shutil.copytree(SAMPLES / "command-v1", tmp_path / "out")
    with Server() as server:
        ran = shotsmith("eval", write_rows(tmp_path / "new.csv", 3, 99), "--exemplars", folder, *served_by(server))
        assert shotsmith("transfer", folder, *served_by(server), "--out", "moved").status == ran.status == 0
    assert EXPECTED["command"]["messages"] in [body["messages"] for body in server.bodies]
    old, new = (ExemplarSet.load(each / "exemplars.json") for each in (folder, tmp_path / "moved"))
    assert (new.demos, new.runners_up, new.origin["task"]) == (old.demos, old.runners_up, old.origin["task"])


def test_the_pool_is_still_a_trainset():
    pool = Pool.load(SAMPLES / "pool-v1.json")
    assert pool.covered_by
    assert {(*row.inputs(), *row.labels()) for row in pool} == {("question", "answer")}


@pytest.mark.parametrize("name", DOCUMENTS)
def test_a_file_that_is_cut_short_newer_or_of_another_kind_says_so(name, tmp_path):
    path, content = tmp_path / Path(name).name, (SAMPLES / name).read_bytes()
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
