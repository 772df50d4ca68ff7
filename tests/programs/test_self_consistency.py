import asyncio
import json
import threading
from typing import Literal

import dspy
import pytest
from dspy import lm15
from dspy.utils.exceptions import AdapterParseError

from shotsmith.errors import InputError
from shotsmith.programs.sampling import Sampling
from shotsmith.programs.self_consistency import SelfConsistency


class Engine:
    """Gives sample i the i-th answer, in whatever order the requests arrive. None is a reply that does not parse."""

    def __init__(self, answers, barrier=None):
        self.answers, self.barrier, self.requests = answers, barrier, []

    def complete(self, request):
        self.requests.append(request)
        if self.barrier:
            self.barrier.wait(timeout=20)
        index = dspy.settings.adapter.index
        answer = self.answers[index]
        if isinstance(answer, BaseException):
            raise answer
        text = "?" if answer is None else f"<reasoning>way {index}</reasoning><answer>{answer}</answer>"
        return lm15.Response(
            id=None,
            model=request.model,
            message=lm15.Message.assistant(text),
            finish_reason="stop",
            usage=lm15.Usage(1, 1, 2),
        )


class AsyncEngine:
    def __init__(self, engine):
        self.engine = engine

    async def complete(self, request):
        return await asyncio.to_thread(self.engine.complete, request)


def model(answers, *, name="test/voter", barrier=None, cache=False, **settings):
    engine = Engine(answers, barrier)
    lm = dspy.LM(name, engine=engine, async_engine=AsyncEngine(engine), cache=cache, num_retries=0, **settings)
    return lm, engine.requests


def solver(**config):
    return dspy.ChainOfThought("question -> answer", rationale_field_type=str, **config)


@pytest.fixture(params=["sync", "async"])
def ask(request):
    def run(program, lm):
        with dspy.context(lm=lm):
            return program(question="q") if request.param == "sync" else asyncio.run(program.acall(question="q"))

    return run


def test_the_earliest_sample_of_the_most_frequent_answer_wins(ask):
    lm, _ = model(["-1000", "1,000", "7", "1000.0", "$1000"])
    result = ask(SelfConsistency(solver(), 5, early_stop=False), lm)
    assert (result.answer, result.reasoning, result.agreement) == ("1,000", "way 1", 0.6)
    assert [(entry["answer"]["answer"], entry["count"]) for entry in result.votes] == [
        ("1,000", 3),
        ("-1000", 1),
        ("7", 1),
    ]


@pytest.mark.parametrize(
    ("answers", "winner", "drawn"),
    [("1111122222", "1", 5), ("2111111222", "1", 7), ("1212121212", "1", 9), ("0123456789", "0", 10)],
)
def test_sampling_stops_once_the_winner_is_safe(ask, answers, winner, drawn):
    lm, requests = model(answers)
    assert ask(SelfConsistency(solver()), lm).answer == winner
    assert len(requests) == drawn


def test_a_wave_runs_concurrently(ask):
    lm, _ = model("11111", barrier=threading.Barrier(3))
    assert ask(SelfConsistency(solver(), 5), lm).agreement == 1


def test_more_votes_pay_only_for_the_new_samples(ask):
    dspy.cache.reset_memory_cache()
    lm, requests = model("1231222", cache=True)
    first = ask(SelfConsistency(solver(), 5, early_stop=False), lm)
    assert ask(SelfConsistency(solver(), 5, early_stop=False), lm) == first
    assert (first.answer, len(requests)) == ("1", 5)
    assert ask(SelfConsistency(solver(), 7, early_stop=False), lm).answer == "2"
    assert len(requests) == 7


def test_unparsable_samples_abstain(ask):
    result = ask(SelfConsistency(solver(), 4), model([None, None, None, "3"])[0])
    assert (result.answer, result.agreement) == ("3", 0.25)
    with pytest.raises(AdapterParseError):
        ask(SelfConsistency(solver(), 2), model([None, None])[0])


class Halt(BaseException):
    pass


@pytest.mark.parametrize("kind", [Halt, KeyError])
def test_other_errors_propagate_from_the_earliest_sample(ask, kind):
    class Failing(dspy.Module):
        def forward(self, question):
            if index := dspy.settings.adapter.index:
                raise kind(index)
            return dspy.Prediction(answer="1")

    with pytest.raises(kind, match="1"):
        ask(SelfConsistency(Failing()), None)


@pytest.mark.parametrize(
    ("given", "of_predictor", "of_lm", "sent"),
    [
        (0, {"temperature": 0.9}, {}, 0),
        (0.1, {}, {"temperature": 1.0}, 0.1),
        (None, {"temperature": 0.9}, {"temperature": 0.2}, 0.9),
        (None, {}, {"temperature": 0.2}, 0.2),
        (None, {}, {"temperature": 0}, 0.5),
        (None, {}, {}, 0.5),
        (None, {}, {"name": "openai/gpt-5-mini"}, None),
    ],
)
def test_temperature(given, of_predictor, of_lm, sent):
    lm, requests = model("11", **of_lm)
    with dspy.context(lm=lm):
        SelfConsistency(solver(**of_predictor), 2, temperature=given, early_stop=False)(question="q")
    assert [request.config.temperature for request in requests] == [sent, sent]


def test_samples_stay_distinct_under_a_fixed_seed_a_rollout_id_and_an_outer_sample():
    dspy.cache.reset_memory_cache()
    lm, requests = model("11", cache=True, seed=3)
    for rollout_id in (1, 2):
        for outer in (0, 1):
            with dspy.context(lm=lm, adapter=Sampling(outer)):
                SelfConsistency(solver(rollout_id=rollout_id), 2, temperature=0, early_stop=False)(question="q")
    assert len(requests) == 8
    assert len({request.config.seed for request in requests}) == 4
    assert {request.config.temperature for request in requests} == {0}


class TwoSteps(dspy.Module):
    def __init__(self):
        self.draft, self.check = solver(), solver()

    async def aforward(self, question):
        draft = await self.draft.acall(question=question)
        return await self.check.acall(question=draft.answer)


def test_an_async_program_with_bound_models_leaves_only_the_winning_trace(ask):
    program = TwoSteps()
    lm, requests = model("122")
    program.set_lm(lm)
    voted = SelfConsistency(program, 3)
    with dspy.context(trace=(trace := [])):
        assert ask(voted, None).answer == "2"
    assert [(predictor, outputs.reasoning) for predictor, _, outputs in trace] == [
        (predictor, "way 1") for predictor in voted.predictors()
    ]
    assert [request.config.temperature for request in requests] == [0.5] * 6


def test_a_compiled_program_is_saved_and_left_alone(tmp_path):
    program = solver()
    program.predict.demos, program._compiled = [dspy.Example(question="a", reasoning="b", answer="c")], True
    voted = SelfConsistency(program)
    voted.save(tmp_path / "voted.json")
    assert json.loads((tmp_path / "voted.json").read_text())["program.predict"]["demos"][0]["answer"] == "c"
    voted.predictors()[0].demos.clear()
    assert program._compiled and len(program.predict.demos) == 1


def test_labels_of_a_closed_set_stay_distinct(ask):
    class Identify(dspy.Signature):
        question: str = dspy.InputField()
        answer: Literal["007", "7"] = dspy.OutputField()

    program = dspy.ChainOfThought(Identify, rationale_field_type=str)
    result = ask(SelfConsistency(program, 3), model(["7", "007", "007"])[0])
    assert (result.answer, result.agreement) == ("007", 2 / 3)


def test_the_programs_own_fields_are_kept_and_logprobs_dropped(ask):
    class Poll(dspy.Module):
        def forward(self, question):
            return dspy.Prediction(agreement="signed", votes=12, logprobs=[dspy.settings.adapter.index])

    result = ask(SelfConsistency(Poll(), 3), None)
    assert (result.agreement, result.votes, result.vote_agreement) == ("signed", 12, 1)
    assert "logprobs" not in result


def test_a_vote_over_votes_ignores_the_inner_tally(ask):
    result = ask(SelfConsistency(SelfConsistency(solver(), 3), 2), model("122")[0])
    assert result.vote_votes == [{"answer": {"answer": "2"}, "count": 1}]


@pytest.mark.parametrize("settings", [{"n": 0}, {"n": 2.5}, {"temperature": -1}, {"program": dspy.Predict}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(InputError):
        SelfConsistency(**{"program": solver(), **settings})


def test_a_program_must_return_a_prediction(ask):
    class Bare(dspy.Module):
        def forward(self, question):
            return "7"

    with pytest.raises(InputError, match="returned a str"):
        ask(SelfConsistency(Bare()), None)
