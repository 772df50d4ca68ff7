"""Auto's rewriting of instructions, through the public API. The models are scripted, so their scores mean nothing."""

import json

import dspy
import pytest
from contract import Pipeline, always_right, model
from scripted import QUESTION, Colour, Server, embed, exact, gold, in_format, items_in, learner, make_rows

from shotsmith import Auto, Budget, ExemplarSet, PlainAdapter, ShotsmithError, compare
from shotsmith.optimizers.auto.proposer import instructions_in

ROWS, TEST = make_rows(100), make_rows(12, 1000)
RULE, OWN = "Count in threes.", "Name the colour."


@pytest.fixture(autouse=True)
def short_prompts():
    with dspy.context(adapter=PlainAdapter()):
        yield


def is_a_request_for_instructions(prompt):
    return "write a new instruction" in prompt


def needs_the_rule(prompt):
    if is_a_request_for_instructions(prompt):
        return f"Here it is.\n```\n{RULE}\n```"
    number = items_in(prompt)[1]
    return in_format(prompt, gold(number if RULE in prompt else number + number // 3 % 4))


def writer(reply=needs_the_rule):
    return model(reply, name="scripted/proposer")


def build(lm, metric=exact, **settings):
    usual = {"checks": 150, "static": True, "embedder": embed, "progress": False, "num_threads": 2}
    return Auto(metric, lm=lm, **usual | settings)


def auto(lm, program=None, rows=ROWS, valset=None, **settings):
    return build(lm, **settings).compile(dspy.Predict(Colour) if program is None else program, rows, valset=valset)


def accuracy(program, lm):
    return compare({"": program}, TEST, exact, lm=lm, progress=False, num_threads=2)[""].score


@pytest.mark.parametrize("static", [True, False])
def test_a_text_that_beats_the_users_is_what_is_deployed(static, tmp_path):
    lm, proposer, program = model(needs_the_rule), writer(), dspy.Predict(Colour)
    compiled = auto(lm, program, proposer=proposer, static=static)
    report = compiled.report
    assert report.calls == len(lm.engine.prompts) + len(proposer.engine.prompts) <= 150
    assert (report.improved, report.details["instructions"]["rewritten"]) == (True, {"self": RULE})
    assert "chose new ones" in str(report)
    json.dumps(report.to_dict())
    assert program.signature.instructions == OWN

    compiled.save(tmp_path / "program.json")
    program.load(tmp_path / "program.json")
    assert accuracy(program, lm) == accuracy(compiled, lm) == 1
    assert ExemplarSet.from_program(compiled).origin["optimizer"] == "Auto"


def test_the_users_text_stays_unless_it_is_beaten():
    compiled = auto(model(learner), proposer=writer(lambda prompt: f"```\nRule number {len(prompt)}.\n```"))
    assert compiled.signature.instructions == OWN
    assert "None beat the program's own" in str(compiled.report)


def test_the_users_demos_stay_under_a_better_text_unless_they_are_beaten_too():
    program = dspy.Predict(Colour)
    program.demos = make_rows(2, 900)
    compiled = auto(model(needs_the_rule), program, proposer=writer())
    assert (compiled.signature.instructions, compiled.demos) == (RULE, program.demos)


def test_the_proposer_sees_mistakes_and_feedback_but_no_row_that_judges_its_texts():
    def explains(example, prediction):
        return dspy.Prediction(score=exact(example, prediction), feedback=f"Not {prediction.answer}!")

    proposer = writer()
    auto(model(needs_the_rule), valset=make_rows(30, 500), metric=explains, proposer=proposer)
    prompt = proposer.engine.prompts[0]
    numbers = [int(number) for number in QUESTION.findall(prompt)]
    assert numbers and all(number < 500 and number // 3 % 4 in (1, 2) for number in numbers)
    for part in (OWN, f"Not {gold(numbers[0] + numbers[0] // 3 % 4)}!", f"answer: {gold(numbers[0])}", "red, green"):
        assert part in prompt


def test_two_predictors_that_both_need_a_text_get_their_own_from_their_own_feedback():
    def task(prompt):
        number = items_in(prompt)[1]
        if prompt.endswith("Summary:"):
            return f"item {number}" + " in full" * ("Mend summarise." in prompt)
        is_mended = "Mend classify.predict." in prompt and prompt.endswith("in full\nReasoning:")
        return in_format(prompt, gold(number + (not is_mended)))

    def metric(gold, pred, trace, pred_name, pred_trace):
        assert pred_name is None or pred_trace[0] in trace
        return dspy.Prediction(score=exact(gold, pred), feedback=f"<<Mend {pred_name}.>>")

    proposer = writer(lambda prompt: f"```\n{prompt.partition('<<')[2].partition('>>')[0]}\n```")
    compiled = auto(lm := model(task), Pipeline(), metric=metric, proposer=proposer, k=2)
    assert [each.signature.instructions for each in compiled.predictors()] == [
        "Mend summarise.",
        "Mend classify.predict.",
    ]
    assert accuracy(compiled, lm) == 1


def test_a_text_is_built_on_the_last_one():
    def task(prompt):
        number = items_in(prompt)[1]
        return gold(number + (number % 2 >= prompt.count("Rule.")))

    proposer = writer(lambda prompt: f"```\n{'Rule. ' * (1 + prompt.count('Rule.'))}\n```")
    compiled = auto(model(task), proposer=proposer, checks=300, k=2)
    assert compiled.signature.instructions == "Rule. Rule."


@pytest.mark.parametrize(
    ("settings", "rewrites"),
    [
        ({"checks": 450}, True),
        ({"checks": 450, "proposer": False}, False),
        ({"checks": 450, "static": False}, False),
        ({"checks": 300}, False),
    ],
)
def test_the_tasks_own_model_proposes_where_the_budget_is_large(settings, rewrites):
    lm = model(needs_the_rule, max_tokens=5)

    build(lm, **settings).compile(dspy.Predict(Colour), make_rows(150), valset=make_rows(30, 500))
    asked = [request for request in lm.engine.requests if is_a_request_for_instructions(request.messages[0].text)]
    assert {request.config.max_tokens for request in asked} == ({600} if rewrites else set())


@pytest.mark.parametrize("calls", [0, 5, 30, 60])
def test_any_budget_holds_for_both_models_and_a_rerun_is_free(calls):
    lm, proposer = model(needs_the_rule), writer()
    first, again = (auto(lm, proposer=proposer, checks=None, budget=Budget(calls=calls)) for _ in range(2))
    assert first.report.calls == len(lm.engine.prompts) + len(proposer.engine.prompts) <= calls
    assert (again.report.calls, again.dump_state()) == (0, first.dump_state())


def test_the_estimate_covers_a_dear_proposer_and_a_dollar_cap_limits_it():
    prices = {"openai/cheap": (0.1, 0.1), "openai/dear": (100, 100)}
    with Server(needs_the_rule) as server:
        lm, dear = server.lm("openai/cheap", max_tokens=5), server.lm("openai/dear", max_tokens=100)

        def optimizer(proposer, **caps):
            return build(lm, proposer=proposer, budget=Budget(prices=prices, **caps))

        without, estimate = (optimizer(each).estimate(dspy.Predict(Colour), ROWS) for each in (False, dear))
        assert server.count == 0

        capped = optimizer(dear, usd=0.2).compile(dspy.Predict(Colour), ROWS).report
        assert (capped.cut_short, capped.usd < 0.2) == (False, True)
        assert "not rewritten: the budget" in str(capped)

        report = optimizer(dear).compile(dspy.Predict(Colour), ROWS).report
        assert without.upper.usd < report.usd <= estimate.upper.usd
        assert report.usd / 5 < estimate.usd < 5 * report.usd

        sent = server.count
        with pytest.raises(ShotsmithError, match="price of openai/unlisted"):
            optimizer(server.lm("openai/unlisted"), usd=1).compile(dspy.Predict(Colour), make_rows(60, 2000))
        assert server.count == sent


@pytest.mark.parametrize(
    ("task", "reply", "note"), [(always_right, "unused", "no mistake"), (needs_the_rule, "red", "proposed no new text")]
)
def test_the_report_says_why_nothing_was_rewritten(task, reply, note):
    assert note in str(auto(model(task), proposer=writer(lambda prompt: reply), checks=90).report)


def test_a_proposer_is_a_model():
    with pytest.raises(ShotsmithError, match="proposer is 'gpt'"):
        Auto(exact, proposer="gpt")


@pytest.mark.parametrize(
    ("reply", "text"),
    [
        ("Sure:\n```text\nOne.\n  - Two.\n```\nDone.", "One.\n  - Two."),
        ("<think>```\nA draft.\n```</think>\n```\nOne.\n```", "One."),
        ("<think>It never ends", ""),
        ("Sure:\n```\nOne. Two. And thr", "One. Two."),
        ("```\nOne.\n- feedback: This scored 0.\n```", ""),
        ("On and on. " * 90, ""),
        ("Read it with care.", "Read it with care."),
        ("```\nOne. Two. " + "word " * 30 + "\n```", "One. Two."),
    ],
)
def test_reading_a_proposal(reply, text):
    assert instructions_in(reply, 20) == text
