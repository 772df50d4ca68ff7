"""Marks for providers' prompt caches, against a scripted provider that keeps its own bill."""

import asyncio
import pickle

import dspy
import pytest
from dspy.lm15 import CacheConfig
from hosted import CLAUDE, GPT, OLD_GPT, Provider, blocks, is_marked, long_rows, prompt_of, with_demos
from scripted import Colour, embed, exact, make_rows

from shotsmith import Budget, ExemplarSet, Feeder, PlainAdapter, Race, compare
from shotsmith.oracles.compare import estimate_comparison
from shotsmith.oracles.evaluator import Access
from shotsmith.programs import marking_predict
from shotsmith.programs.prompt_cache import PromptCache
from shotsmith.programs.retrieval import Retrieval

DEMOS = long_rows(4, 500, start=100)


def score(lm, program=None, rows=12, **settings):
    programs = {"it": program or with_demos(DEMOS)}
    return compare(programs, make_rows(rows), exact, lm=lm, progress=False, **settings)


def deployed(**parts):
    return ExemplarSet(demos={"self": list(map(dict, DEMOS))}, **parts).apply(dspy.Predict(Colour))


@pytest.fixture
def unmarked(monkeypatch):
    """Calling it switches marks off."""
    return lambda: monkeypatch.setattr(PromptCache, "of", classmethod(lambda cls, lm: None))


@pytest.mark.parametrize(("model", "kind"), [(CLAUDE, "auto"), (CLAUDE, "chat"), (GPT, "auto"), (GPT, "chat")])
def test_shared_demos_are_written_once_and_billed_as_the_provider_does(model, kind):
    with Provider(latency=0.02) as server:
        result = score(server.lm(model, model_type=kind))
    assert all(map(is_marked, server.bodies)) and not any(blocks(body)[-1][1] for body in server.bodies)
    assert result.usd == pytest.approx(server.usd)
    assert server.usd < 0.3 * sum(len(prompt) / 4 for prompt in server.paid_for) * 0.1e-6


@pytest.mark.parametrize("model", [CLAUDE, GPT])
@pytest.mark.parametrize("adapter", [None, PlainAdapter()])
def test_marks_change_neither_the_prompt_nor_its_key(model, adapter, unmarked):
    with Provider() as server, dspy.context(adapter=adapter):
        lm = server.lm(model)
        marked = score(lm, rows=3, num_threads=1)
        unmarked()
        assert score(lm, program=with_demos(DEMOS), rows=3).calls == 0
        with dspy.context(lm=lm):
            with_demos(DEMOS)(question=marked.scored[0].inputs["question"])
    *ours, plain = server.bodies
    assert "".join(text for text, _ in blocks(plain)) in ["".join(text for text, _ in blocks(body)) for body in ours]
    assert all(map(is_marked, ours)) == (model == CLAUDE or adapter is None)


def test_replies_stored_without_marks_are_found(monkeypatch):
    class Own(dspy.Module):  # so that its requests are looked up by their keys
        def __init__(self):
            self.predict = with_demos(DEMOS)

        def forward(self, question):
            return self.predict(question=question)

    with Provider() as server:
        with monkeypatch.context() as patch:
            patch.setattr(PromptCache, "of", classmethod(lambda cls, lm: None))
            assert score(server.lm(CLAUDE), Own(), rows=3).calls == 3
        assert score(server.lm(CLAUDE), Own(), rows=3).calls == 0


@pytest.mark.parametrize(
    ("model", "demos", "rows", "settings"),
    [
        (CLAUDE, make_rows(4, 100), 4, {}),
        ("anthropic/claude-haiku-4-5", DEMOS, 4, {}),
        (CLAUDE, DEMOS, 1, {}),
        (OLD_GPT, DEMOS, 4, {}),
        (GPT, DEMOS, 4, {"prompt_cache": CacheConfig()}),
        (CLAUDE, DEMOS, 4, {"prompt_cache": CacheConfig(mode="off")}),
    ],
)
def test_no_mark_where_it_would_not_pay_or_the_user_has_chosen(model, demos, rows, settings):
    with Provider() as server:
        score(server.lm(model, **settings), with_demos(demos), rows)
    assert server.count == rows and not any("cache" in str(body) for body in server.bodies)


def test_gpt_is_not_paid_to_write_prompts_that_are_never_read():
    with Provider() as server:
        Feeder(exact, lm=server.lm(GPT), embedder=embed, progress=False).mine(dspy.Predict(Colour), long_rows(8, 1100))
    assert server.count >= 4 and not server.cached


def test_only_the_static_demos_before_retrieved_ones_are_marked():
    pool = list(map(dict, long_rows(6, 300, start=200)))
    retrieval = Retrieval(method="random", k=2, inputs=["question"], embedder=None, pool=pool)
    with Provider() as server:
        score(server.lm(CLAUDE), deployed(retrieval={"self": retrieval}), rows=3)
        assert not any(map(is_marked, server.bodies))
        score(server.lm(CLAUDE), deployed(retrieval={"self": retrieval.replace(after_static=True)}), rows=3)
    assert len(server.cached) == 1 and "item 103" in (prefix := server.cached.pop()) and "item 20" not in prefix


@pytest.mark.parametrize("model", [CLAUDE, GPT])
def test_a_deployed_program_marks_while_it_is_called_often(model, monkeypatch):
    program, now = pickle.loads(pickle.dumps(deployed())), [0.0]
    monkeypatch.setattr(marking_predict, "time", type("Clock", (), {"time": lambda: now[0]}))
    with Provider() as server, dspy.context(lm=(lm := server.lm(model))):
        for number, pause in enumerate([0, 10, 4000, 4000, 10]):
            now[0] += pause
            program(question=f"item {number}")
        with Budget() as budget:
            program(question="item 5")
    assert list(map(is_marked, server.bodies)) == [True, True, False, False, True, True]
    assert len(server.cached) == 1 and len(lm.history) == 6 and budget.spent.calls == 1
    assert program.dump_state() == with_demos(DEMOS).dump_state()


def test_a_deployed_program_marks_async_calls():
    async def ask(lm):
        await deployed().acall(question="item 1", lm=lm)
        await lm.aclose()

    with Provider() as server:
        asyncio.run(ask(server.lm(CLAUDE)))
    assert is_marked(server.bodies[0])


def test_a_program_with_short_demos_keeps_its_class():
    assert type(ExemplarSet(demos={"self": list(map(dict, make_rows(6)))}).apply(dspy.Predict(Colour))) is dspy.Predict


@pytest.mark.parametrize("model", [CLAUDE, GPT])
def test_the_estimate_and_the_cap_follow_the_caches_prices(model):
    with Provider() as server:
        lm = server.lm(model, max_tokens=None if model == GPT else 50)
        estimate = estimate_comparison({"it": with_demos(DEMOS)}, make_rows(40), exact, Access(lm))
        budget = Budget(usd=0.012 if model == GPT else 0.003)  # forty calls with no cache cost $0.009 or more
        result = score(lm, rows=40, budget=budget)
    assert result.rows == 40 and server.usd == pytest.approx(budget.spent.usd)
    assert 0.7 * server.usd < estimate.usd < 1.5 * server.usd


def test_a_race_with_long_demos_on_claude_costs_half_and_chooses_the_same(unmarked, tmp_path):
    def race(name):
        with Provider() as server:
            search = Race(exact, k=4, checks=150, lm=server.lm(CLAUDE), cache_dir=tmp_path / name, progress=False)
            compiled = search.compile(dspy.Predict(Colour), long_rows(40, 500), valset=make_rows(60, 100))
        return compiled.demos, sorted(map(prompt_of, server.bodies)), server.usd

    *chosen, usd = race("marked")
    unmarked()
    *before, full_price = race("plain")
    assert chosen == before and usd < 0.5 * full_price
