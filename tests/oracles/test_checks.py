"""What one check may do to the user's rows and code, and what it makes of their errors."""

import io
import pickle
import sys
import threading
import time
import types

import dspy
import pytest
from command import write_rows
from faulty import after, on, race, score, with_choice
from scripted import Colour, Engine, Server, chance, embed, exact, gold, in_format, items_in, learner, make_rows

from shotsmith import Budget, Explora, Race, compare
from shotsmith.data.rows import read_rows
from shotsmith.errors import InputError, ModelError
from shotsmith.oracles.checks import Check
from shotsmith.oracles.evaluator import Access, Evaluator


def model(reply=learner, **settings):
    return dspy.LM("scripted/model", engine=Engine(reply), **settings)


class Then(dspy.Module):
    """Asks once, and hands the prediction to a function."""

    def __init__(self, function):
        self.ask, self.function = dspy.Predict("question -> answer"), function

    def forward(self, question):
        return self.function(self.ask(question=question))


def test_each_check_has_its_own_row_and_shares_what_cannot_be_copied():
    class Appending(dspy.Module):
        def __init__(self):
            self.ask = dspy.Predict(Colour)

        def forward(self, question, notes):
            notes["turns"].append(question)
            return self.ask(question=question)

    def metric(example, prediction):
        example.answer += "!"
        return example.notes["lock"] is lock and len(example.notes["turns"]) == example.answer.count("!") == 1

    lock = threading.Lock()
    rows = [row.copy(notes={"turns": [], "lock": lock}).with_inputs("question", "notes") for row in make_rows(3)]
    result = compare({"a": Appending(), "b": Appending()}, rows, metric, lm=model(), progress=False)
    assert result["a"].scores == result["b"].scores == [1, 1, 1]
    assert [(row.answer, row.notes["turns"]) for row in rows] == [(gold(n), []) for n in range(3)]


class Insisting(dspy.Module):
    def __init__(self):
        self.ask = dspy.Predict("question -> answer")

    def forward(self, question):
        while (prediction := self.ask(question=question)).answer == "unsure":
            pass
        return prediction


def test_asking_again_gets_a_new_sample_which_the_cache_replays():
    lm = model(lambda prompt: in_format(prompt, "red" if len(lm.engine.prompts) % 3 == 0 else "unsure"))
    first, again = (score(lm, 3, program=Insisting(), num_threads=1) for _ in range(2))
    assert (first.calls, again.calls, again.cached) == (9, 0, 9)


def test_a_loop_that_never_gets_its_answer_ends_at_the_cap():
    result = score(model(lambda prompt: in_format(prompt, "unsure")), program=Insisting(), budget=Budget(calls=30))
    assert (result.calls, result.rows) == (30, 0)


def test_the_programs_own_parsing_may_fail_on_some_replies():
    lm = model(lambda prompt: in_format(prompt, "many" if items_in(prompt)[1] % 2 else "7"))
    result = score(lm, 30, program=Then(lambda prediction: int(prediction.answer)), metric=lambda row, number: True)
    assert result.unanswerable == {"unparsable": 15}
    assert "invalid literal for int() with base 10: 'many'" in str(result)


def test_a_value_error_on_every_row_is_shown_early_with_its_row():
    lm = model()
    with pytest.raises(InputError, match=r"program raised ValueError on .*\d.*could not convert"):
        score(lm, 300, program=Then(lambda prediction: float("")))
    assert len(lm.engine.prompts) < 100


def test_a_value_error_that_no_reply_caused_is_not_called_unparsable():
    result = score(model(), program=Then(lambda prediction: float("") if prediction.answer == "red" else prediction))
    assert list(result.unanswerable) == ["raised ValueError"]


def shrugs_at_thirds(prompt):
    return "Pardon?" if items_in(prompt)[1] % 3 == 0 else learner(prompt)


class SideBySide(dspy.Module):
    def __init__(self):
        self.ask = dspy.Predict(Colour)

    def forward(self, question):
        [prediction] = dspy.Parallel(num_threads=2)([(self.ask, {"question": question})])
        return dspy.Prediction(answer=prediction.answer)


def accept(inputs, prediction):
    return 1.0


WRAPPERS = {
    "BestOfN": lambda inner: dspy.BestOfN(inner, 2, accept, 1.0),
    "Refine": lambda inner: dspy.Refine(inner, 2, accept, 1.0),
}


@pytest.mark.parametrize("wrap", [*WRAPPERS.values(), lambda inner: SideBySide()])
def test_a_failure_that_a_wrapper_swallows_is_an_unanswerable_check(wrap):
    assert score(model(shrugs_at_thirds), 12, program=wrap(dspy.Predict(Colour))).unanswerable == {"unparsable": 4}


def test_a_bug_that_a_wrapper_swallows_is_blamed_on_the_program():
    with pytest.raises(InputError, match="program raised ZeroDivisionError"):
        score(model(), program=WRAPPERS["BestOfN"](Then(lambda prediction: 1 / 0)))


class Agent(dspy.Module):
    def __init__(self):
        self.step = dspy.Predict("question, turns: list[str] -> answer")

    def forward(self, question):
        turns = []
        for _ in range(2):
            prediction = self.step(question=question, turns=turns)
            turns.append(prediction.answer)
        return prediction


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_trace_names_a_copied_predictor_and_holds_its_inputs_as_they_were(wrapper):
    program, lm, other = WRAPPERS[wrapper](Agent()), model(), model()
    program.set_lm(other)
    [row] = read_rows(make_rows(1), "rows", program, [])
    with Evaluator.open(exact, Access(lm, progress=False), "Test") as evaluator:
        [outcome] = evaluator.outcomes([Check(evaluator.admit(program), row)], traced=True)
    assert [(name, len(inputs["turns"])) for name, (_, inputs, _) in outcome.steps] == [
        ("module.step", n) for n in (0, 1)
    ]
    assert (len(lm.engine.prompts), other.engine.prompts) == (2, [])


def only_thought(handler):
    return with_choice(handler, finish_reason="length", message={"role": "assistant", "content": ""})


HOPELESS = {
    "too long": lambda handler: handler.fail(400, "Too many.", "context_length_exceeded"),
    "refused": lambda handler: handler.fail(400, "No.", "content_filter"),
    "used up max_tokens": only_thought,
    "did not parse": lambda handler: with_choice(handler, message={"role": "assistant", "content": "Pardon?"}),
}


@pytest.mark.parametrize("cause", HOPELESS)
def test_a_run_in_which_nothing_can_be_answered_stops_early_with_the_cause(cause):
    with Server(fault=after(0, HOPELESS[cause])) as server, pytest.raises(ModelError, match=cause):
        race(server.lm(), checks=1000, num_threads=2)
    assert server.count < 250


def test_a_format_that_only_demos_teach_is_no_reason_to_stop():
    lm = model(lambda prompt: learner(prompt) if items_in(prompt)[0] else "Pardon?")
    assert score(lm, 110).unanswerable == {"unparsable": 110}
    assert race(lm, program=dspy.ChainOfThought(Colour)).report.score > 0


def test_demos_that_make_every_prompt_too_long_are_no_reason_to_stop():
    def reply(prompt):
        if items_in(prompt)[0]:
            raise dspy.lm15.ContextLengthError("Too long.")
        return learner(prompt)

    program = dspy.Predict(Colour)
    program.demos = make_rows(2, start=100)
    assert score(model(reply), 30, program=program).unanswerable == {"too long": 30}


def test_a_reply_that_trickles_times_out_and_is_sent_again():
    def trickle(handler):
        handler.send(200, b"", {"Content-Length": 10**6})
        while not done.wait(0.1):
            handler.wfile.write(b" ")
        return True

    done = threading.Event()
    with Server(fault=on({1}, trickle)) as server:
        result = score(server.lm(timeout=1), 1)
        done.set()
    assert (result.rows, result.calls) == (1, result.failed + 1)
    assert result.failed >= 1


def test_a_stated_wait_holds_back_every_thread():
    def fault(number, handler):
        arrivals.append(time.monotonic())
        return handler.fail(429, headers={"Retry-After": 1}) if number == 1 else time.sleep(0.3 * (number == 2))

    arrivals = []
    with Server(fault=fault) as server:
        score(server.lm(), 6, num_threads=2)
    assert sorted(arrivals)[2] >= arrivals[0] + 1


def writing(tokens, context=10**6):
    """A model that needs this many tokens for its answer, and bills for all that it writes."""

    def fault(number, handler):
        given, limit = (
            len(handler.prompt) // 4,
            handler.body.get("max_tokens") or handler.body.get("max_completion_tokens"),
        )
        if limit and given + limit > context:
            return handler.fail(400, f"This model's maximum context length is {context} tokens.")
        body, made = handler.completion(), min(tokens, limit or tokens)
        if made < tokens:
            body["choices"][0].update(finish_reason="length", message={"role": "assistant", "content": "Well,"})
        body["usage"] = {"prompt_tokens": given, "completion_tokens": made, "total_tokens": given + made}
        fault.billed += given + made
        return handler.send(200, body)

    fault.billed = 0
    return fault


@pytest.mark.parametrize("name", ["openai/gpt-4o-mini", "hosted_vllm/unlisted"])
@pytest.mark.parametrize("cap", [5_000, 70_000, 10**7])
@pytest.mark.parametrize(("tokens", "context"), [(5000, 10**6), (10, 900)])
def test_a_token_cap_holds_and_changes_no_reply(name, cap, tokens, context):
    with Server(lambda prompt: in_format(prompt, gold(items_in(prompt)[1])), fault=writing(tokens, context)) as server:
        result = score(server.lm(name), 6, budget=Budget(tokens=cap))
    assert result.tokens == server.fault.billed <= cap
    assert not result.unanswerable
    assert result.rows == 6 or cap == 5_000


def test_only_an_estimate_runs_the_program_on_made_up_replies():
    seen, lm = [], model(lambda prompt: in_format(prompt, "written"), max_tokens=20)
    program = Then(lambda prediction: seen.append(prediction.answer) or prediction)
    rows = [row.without("answer") for row in make_rows(30)]
    settings = {"lm": lm, "budget": Budget(usd=0.02, prices={lm.model: (1, 1)}), "progress": False}
    for optimizer in (Race, Explora):
        optimizer(lambda row, prediction: chance(row.question), k=2, embedder=embed, **settings).compile(program, rows)
    compare({"it": program}, rows, lambda row, prediction: 1, **settings)
    assert set(seen) == {"written"}


def test_the_upper_figure_for_a_pipeline_is_near_what_it_costs():
    class Pipeline(dspy.Module):
        def __init__(self):
            self.first, self.second = dspy.Predict("question -> answer"), dspy.Predict(Colour)

        def forward(self, question):
            return self.second(question=f"{self.first(question=question).answer} {question}")

    lm = model()
    optimizer = Race(exact, lm=lm, budget=Budget(calls=200, prices={lm.model: (0.4, 1.6)}), progress=False)
    upper = optimizer.estimate(Pipeline(), make_rows(90)).upper
    assert 1 <= upper.usd / optimizer.compile(Pipeline(), make_rows(90)).report.usd < 6


def test_history_shows_the_last_calls_of_a_run_and_stays_out_of_its_result():
    with Server() as server:
        lm, before = server.lm(), len(dspy.clients.base_lm.GLOBAL_HISTORY)
        compiled = race(lm, checks=200)
    dspy.inspect_history(file=(shown := io.StringIO()))
    assert "Name the colour." in shown.getvalue()
    assert 0 < len(dspy.clients.base_lm.GLOBAL_HISTORY) - before <= 100 < compiled.report.calls
    assert lm.history == compiled.history == []
    assert b"test-secret" not in pickle.dumps((compiled.report, compiled.dump_state()))


def test_only_the_commands_dry_run_runs_the_users_program(shotsmith, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "rows.csv", 30)
    monkeypatch.setitem(sys.modules, "my_tools", module := types.ModuleType("my_tools"))
    seen = []
    module.program = Then(lambda prediction: seen.append(prediction.answer) or prediction)
    with Server(lambda prompt: in_format(prompt, "written")) as server:
        model = ("--model", "openai/gpt-4o-mini", "--api-base", server.url, "--max-usd", 0.01, "--max-calls", 40)
        words = ("compile", "rows.csv", "--program", "my_tools:program", "--k", 2, "--static", *model)
        assert shotsmith(*words).status == 0
        assert set(seen) == {"written"}
        assert shotsmith(*words, "--dry-run").status == 0
        assert set(seen) != {"written"}
