"""`compile` against a real llama-server. `.ci/llama` sets one up; without it these tests skip."""

import contextlib
import math
import os
from pathlib import Path
from typing import Literal

import dspy
import pytest
from scripted import embed, exact
from servers.real import CONTEXT, ONE_LABEL, LlamaServer, Review, review, reviews

from shotsmith import Auto, Budget, ExemplarSet, PlainAdapter, Race
from shotsmith.optimizers.exemplar_pool import ExemplarPool
from shotsmith.programs.probabilities import label_logprobs, logprob_settings

FOLDER = Path(__file__).parents[2] / ".llama"
EXECUTABLE = Path(os.environ.get("SHOTSMITH_LLAMA_SERVER", FOLDER / "env/bin/llama-server"))
GGUF = Path(os.environ.get("SHOTSMITH_GGUF", FOLDER / "model.gguf"))

PRAISE = """great superb lovely excellent amazing wonderful perfect fantastic brilliant delightful splendid terrific
marvellous beautiful outstanding enjoyable charming pleasant awesome fabulous impressive magnificent nice fun"""
BLAME = """awful terrible horrible dreadful poor nasty lousy useless boring disgusting pathetic miserable disappointing
ugly painful rubbish atrocious dull broken worthless annoying unbearable rotten stupid"""

pytestmark = pytest.mark.skipif(not (EXECUTABLE.is_file() and GGUF.is_file()), reason="no llama-server: run .ci/llama")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with LlamaServer(EXECUTABLE, GGUF, tmp_path_factory.mktemp("llama") / "server.log") as running:
        yield running


def compile_on(server, engine, *, checks, valset=None, **settings):
    """The compiled program, and how many requests the server took meanwhile."""
    address = {"api_base": server.url, "api_key": "none", "model_type": "chat"}
    lm = dspy.LM("openai/smollm2", engine=engine, **address, **ONE_LABEL, **settings)
    optimizer = Race(exact, k=2, checks=checks, lm=lm, budget=Budget(calls=checks), num_threads=4, progress=False)
    before = server.count
    with dspy.context(adapter=PlainAdapter()):
        compiled = optimizer.compile(dspy.Predict(Review), reviews()[:24], valset=valset)
    return compiled, server.count - before


def test_calls_match_the_servers_count_and_a_rerun_is_free(server):
    first, taken = compile_on(server, "litellm", checks=24)
    assert 12 <= first.report.calls == taken <= 24
    assert first.report.tokens > 20 * taken
    assert first.report.failed == 0
    assert first.report.score > 0

    again, taken = compile_on(server, "litellm", checks=24)
    assert again.report.calls == taken == 0
    assert again.demos == first.demos


@pytest.mark.parametrize("engine", ["litellm", "lm15"])
def test_a_prompt_past_the_context_is_counted_and_the_run_goes_on(server, engine):
    valset = [review("It went on. " * CONTEXT, "bad"), review("I loved it.", "good")]
    compiled, taken = compile_on(server, engine, checks=8, valset=valset)
    report = compiled.report
    assert 0 < report.unanswerable["too long"] < report.checks
    assert report.calls == taken
    assert report.failed == 0
    assert report.score == 0.5
    assert not report.cut_short


@pytest.mark.parametrize("engine", ["litellm", "lm15"])
def test_the_search_gets_label_margins(server, engine, monkeypatch):
    seen, run = [], ExemplarPool.__call__

    def watched(pool, trials):
        results = run(pool, trials)
        seen.extend(zip(results.scores, results.margins, strict=True))
        return results

    monkeypatch.setattr(ExemplarPool, "__call__", watched)
    compile_on(server, engine, checks=8, logprobs=True)
    read = [(score, margin) for score, margin in seen if math.isfinite(margin)]
    assert len(read) >= len(seen) / 2 > 0
    assert all((margin > 0) == (score == 1) for score, margin in read)


@pytest.mark.parametrize("engine", ["litellm", "lm15"])
def test_labels_that_share_a_first_token_get_their_own_probabilities(server, engine):
    labels = ["very good", "very bad", "mixed"]
    predict = dspy.Predict(Review.with_updated_fields("answer", type_=Literal[tuple(labels)]))
    demos = [review(row.review, f"very {row.answer}") for row in reviews()[:6]]
    address = {"api_base": server.url, "api_key": "none", "model_type": "chat"}
    lm = dspy.LM("openai/smollm2", engine=engine, cache=False, **address, **ONE_LABEL)
    leads = []
    for text in ("The hotel was superb.", "The hotel was awful."):
        with dspy.context(lm=lm, adapter=PlainAdapter()):
            prediction = predict(review=text, demos=demos, config=logprob_settings(lm))
        found = label_logprobs(prediction, "answer", labels)
        assert len(prediction.logprobs[0].top) == 20
        assert max(found, key=found.get) == prediction.answer
        assert 0.5 < sum(map(math.exp, found.values())) <= 1.001
        leads.append(found["very good"] - found["very bad"])
    assert leads[0] > 0 > leads[1]


@pytest.mark.filterwarnings("error:A reply lacked")
def test_auto_fits_a_head_on_log_probabilities_and_deploys_it(server):
    """A head learns swapped labels where so small a model cannot. No opinion repeats, so its words cannot teach it."""
    pairs = zip(PRAISE.split(), BLAME.split(), strict=True)
    swapped = [
        review(f"It was {word}.", label) for pair in pairs for word, label in zip(pair, ("bad", "good"), strict=True)
    ]
    train, test = swapped[:40], swapped[40:]
    lm = dspy.LM("openai/smollm2", api_base=server.url, api_key="none", model_type="chat", cache=False, **ONE_LABEL)
    optimizer = Auto(exact, k=2, lm=lm, budget=Budget(calls=80), embedder=embed, num_threads=4, progress=False)
    before = server.count
    with dspy.context(adapter=PlainAdapter()):
        compiled = optimizer.compile(dspy.Predict(Review), train)
        assert compiled.report.calls == server.count - before <= 80
        answered = []
        for row in test:
            with contextlib.suppress(dspy.utils.exceptions.AdapterParseError):  # it may echo the review
                answered.append((row, compiled(review=row.review, lm=lm)))

    assert ExemplarSet.from_program(compiled).heads["self"].evidence == "logprobs", compiled.report
    assert server.count - before == compiled.report.calls + len(test)
    assert sum(exact(*each) for each in answered) >= 5
    assert len({prediction.probabilities["good"] for _, prediction in answered}) == len(answered)
