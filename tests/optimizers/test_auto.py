"""Auto, through the public API. The models are scripted, so their scores mean nothing."""

import asyncio
import enum
import json
import math
from typing import Literal

import dspy
import numpy as np
import pytest
from contract import Pipeline, always_right, async_model, in_new_process, model, needs_a_demo, with_summaries
from scripted import LABELS, Colour, Server, chance, embed, exact, gold, in_format, items_in, make_rows

from shotsmith import Auto, Budget, ExemplarSet, PlainAdapter, SelfConsistency, ShotsmithError, compare, transfer

ROWS, TEST = make_rows(90), make_rows(30, 1000)


@pytest.fixture(autouse=True)
def short_prompts():
    with dspy.context(adapter=PlainAdapter()):
        yield


def auto(lm, program=None, rows=ROWS, *, metric=exact, valset=None, **settings):
    optimizer = Auto(
        metric, **{"lm": lm, "checks": 150, "embedder": embed, "progress": False, "num_threads": 2, **settings}
    )
    return optimizer.compile(dspy.Predict(Colour) if program is None else program, rows, valset=valset)


def accuracy(program, lm, rows=TEST, metric=exact):
    return compare({"": program}, rows, metric, lm=lm, progress=False, num_threads=2)[""].score


def shifted(by):
    """Knows every answer, and always names another label for it."""
    return lambda prompt: in_format(prompt, gold(items_in(prompt)[1] + by))


def by_label(texts):
    """An encoder that gives the label away."""
    return np.eye(3)[[items_in(text)[1] % 3 if "item" in text else 0 for text in texts]] + 0.01 * embed(texts)[:, :3]


@pytest.fixture
def headed():
    return auto(model(shifted(1)))


def test_a_head_mends_a_model_that_confuses_its_labels_in_one_call(headed):
    lm = async_model(shifted(1))
    answers = [headed(question="item 500", lm=lm), asyncio.run(headed.acall(question="item 500", lm=lm))]
    assert len(lm.engine.prompts) == 2
    assert [each.answer for each in answers] == [gold(500)] * 2
    assert answers[0].probabilities == answers[1].probabilities
    assert sum(answers[0].probabilities.values()) == pytest.approx(1)
    assert answers[0].probabilities[gold(500)] > 0.7
    assert accuracy(headed, lm) == 1


@pytest.mark.parametrize(("unlucky_rows", "keeps_head"), [(3, True), (12, False)])
def test_only_a_clear_loss_on_fresh_rows_discards_a_head_that_is_far_ahead(unlucky_rows, keeps_head):
    searching = Auto(exact, lm=model(always_right), checks=150, embedder=embed)
    problem = searching._read(dspy.Predict(Colour), ROWS, None, None)
    searching._split(problem)
    fresh = [items_in(row.example.question)[1] for row in problem.set_aside]

    def reply(prompt):
        """The head mends it on the search's rows. On fresh ones it is right as it stands, or wrong either way."""
        item = items_in(prompt)[1]
        return shifted(0 if item in fresh[:unlucky_rows] else 2 if item in fresh else 1)(prompt)

    report = auto(model(reply)).report
    assert report.improved is False
    assert ("It is kept" in report.verdict, "keeps no demos" in report.verdict) == (keeps_head, not keeps_head)


def test_a_stacked_head_answers_when_the_reply_does_not_parse_and_is_scored_so():
    def knows_some(prompt):
        """It rambles on a quarter of the rows, where the classifier is sure."""
        return "Let me see." if items_in(prompt)[1] % 4 == 0 else always_right(prompt)

    def shows_some(texts):
        return by_label(texts) * [["item" in text and items_in(text)[1] % 4 == 0] for text in texts] + 0.01

    with pytest.warns(UserWarning, match="classifier answered alone"):
        compiled = auto(model(knows_some), embedder=shows_some, rows=make_rows(200))
        assert compiled.report.details["parts"][-1]["score"] > 0.95
        lm = async_model(knows_some)
        assert accuracy(compiled, lm) == 1
        assert asyncio.run(compiled.acall(question="item 500", lm=lm)).answer == gold(500)


def test_the_report_says_what_was_chosen_what_it_added_and_what_it_costs(headed):
    report, text = headed.report, str(headed.report)
    assert (report.improved, report.calls <= 150) == (True, True)
    assert "with a head that" in report.details["chosen"] in text
    assert [part["score"] for part in report.details["parts"]][-2:] == [0, 1]
    assert 0.15 < report.details["no_model"]["score"] < 0.55
    assert report.baselines["the static demos"] == 0
    assert "all that plain DSPy would load" in text
    costs = {plan["plan"].partition(",")[0]: plan["cost_per_1000"]["tokens"] for plan in report.details["plans"]}
    assert 0 == costs["a light classifier of the input"] < costs["no demos"] < costs["6 static demos"]
    json.dumps(report.to_dict())


def test_a_model_that_adds_nothing_is_not_called():
    lm = model(lambda prompt: LABELS[int(3 * chance(prompt))])
    compiled = auto(lm, embedder=by_label)
    lm.engine.prompts.clear()
    assert (accuracy(compiled, lm), lm.engine.prompts) == (1, [])
    assert "The model added nothing" in str(compiled.report)


def test_a_tie_goes_to_the_cheapest_plan():
    assert ExemplarSet.from_program(auto(model(always_right))).size == 0


def test_retrieval_wins_where_only_neighbours_help():
    def copies_the_nearest(prompt):
        demos, query = items_in(prompt)
        return f"group-{demos[-1] // 2}" if demos and demos[-1] // 2 == query // 2 else "no idea"

    def by_pair(texts):
        return embed([str(items_in(text)[1] // 2) for text in texts])

    rows = [{"question": f"item {n}", "answer": f"group-{n // 2}"} for n in range(1300)]
    compiled = auto(model(copies_the_nearest), dspy.Predict("question -> answer"), rows, embedder=by_pair)
    assert "retrieved from" in compiled.report.details["chosen"]
    assert compiled.report.improved


def test_free_answers_get_a_race_with_the_checks_that_are_left():
    def reply(prompt):
        demos, query = items_in(prompt)
        return str(query + (chance(query, demos) > 0.2 + 0.25 * sum(demo % 5 == 0 for demo in demos[:3])))

    rows = [{"question": f"item {n}", "answer": str(n)} for n in range(200)]
    compiled = auto(model(reply), dspy.Predict("question -> answer"), rows, checks=600, k=3)
    assert any("race" in plan["plan"] for plan in compiled.report.details["plans"])
    assert (compiled.report.improved, len(compiled.demos)) == (True, 3)


def test_the_users_metric_decides_the_answer():
    def fears_missing_red(example, prediction):
        return 1 if example.answer == prediction.answer else -20 if example.answer == "red" else 0

    lm = model(lambda prompt: shifted(int(3 * chance(prompt)) % 2)(prompt))
    compiled = auto(lm, metric=fears_missing_red)
    assert {compiled(**row.inputs(), lm=lm).answer for row in TEST if row.answer == "red"} == {"red"}


def test_static_keeps_to_what_plain_dspy_loads_and_still_shows_the_classifier():
    compiled = auto(model(needs_a_demo), static=True, embedder=by_label)
    assert (type(compiled), bool(compiled.demos)) == (dspy.Predict, True)
    assert compiled.report.details["no_model"]["score"] == 1
    with pytest.raises(ShotsmithError, match="static"):
        Auto(exact, static=True, retriever="similar")


def test_static_sets_show_labels_unevenly_to_undo_the_models_bias():
    def leans_to_red(prompt):
        demos, query = items_in(prompt)
        pull = np.log(np.bincount([demo % 3 for demo in demos], minlength=3) + 0.5) + np.array([2.2, 0, 0])
        return LABELS[np.argmax(pull + [(label == gold(query)) + chance(query, label) for label in LABELS])]

    lm = model(leans_to_red)
    compiled = auto(lm, rows=make_rows(240), static=True, checks=300)
    assert [demo.answer for demo in compiled.demos].count("red") <= len(compiled.demos) / 8
    assert accuracy(compiled, lm) > 0.8


def test_static_demos_are_not_drawn_from_rows_that_look_mislabelled():
    rows = [row.copy(answer=gold(n + (n % 5 == 0))).with_inputs("question") for n, row in enumerate(make_rows(240))]
    auto(lm := model(), rows=rows, static=True, embedder=by_label, checks=60)
    shown = {demo for prompt in lm.engine.prompts for demo in items_in(prompt)[0]}
    assert len(shown) > 15 and all(demo % 5 for demo in shown)


@pytest.mark.parametrize(
    ("labels", "settings", "warns"),
    [
        (False, {"checks": 100}, True),
        (False, {"budget": Budget(calls=100)}, True),
        (False, {"checks": 600}, False),
        (True, {"checks": 100}, False),
        (True, {"checks": 100, "static": True}, True),
    ],
)
def test_the_estimate_says_when_the_budget_cannot_tell_sets_apart(labels, settings, warns):
    rows = [{"question": f"item {n}", "answer": gold(n) if labels else str(n)} for n in range(200)]
    estimate = Auto(exact, lm=model(), **settings).estimate(dspy.Predict("question -> answer"), rows)
    assert ("too small to tell sets" in str(estimate)) is warns


def test_a_head_refuses_another_model_before_paying_it(headed):
    other = model(always_right, name="scripted/other")
    for use in (lambda: headed(question="item 5", lm=other), lambda: auto(other, headed)):
        with pytest.raises(ShotsmithError, match=r"scripted/model.*scripted/other.*transfer"):
            use()
    assert not other.engine.prompts


def test_transfer_refits_the_head_and_a_plain_copy_leaves_it_out(headed):
    target = model(shifted(2), name="scripted/target")
    copied = transfer(headed, to=target)
    assert (type(copied), "head" in copied.report.verdict) == (dspy.Predict, True)
    moved = transfer(headed, to=target, metric=exact, trainset=ROWS, embedder=embed, progress=False, checks=100)
    assert (accuracy(moved, target), moved.report.calls <= 100) == (1, True)


def test_a_whole_plan_is_saved_and_loaded_in_every_way(tmp_path):
    compiled = auto(model(shifted(1)), retriever="similar")
    compiled.save(tmp_path / "whole", save_program=True)
    compiled.save(tmp_path / "state.json")
    ExemplarSet.from_program(compiled).save(tmp_path / "set.json")
    code = """
        from contract import *
        from shotsmith import ExemplarSet, PlainAdapter
        dspy.configure(lm=(lm := model(always_wrong)), adapter=PlainAdapter())
        sets = map(ExemplarSet.load, ("state.json", "set.json"))
        applied = [each.apply(dspy.Predict(Colour), embedder=embed) for each in sets]
        for program in [*applied, dspy.load("whole", allow_pickle=True)]:
            print(program(question="item 500").probabilities, items_in(lm.engine.prompts[-1]))
    """
    lm = model(shifted(1))
    expected = f"{compiled(question='item 500', lm=lm).probabilities} {items_in(lm.engine.prompts[-1])}"
    assert in_new_process(code, tmp_path).splitlines() == [expected] * 3


def test_votes_on_a_head_agree_and_carry_no_single_samples_probabilities(headed):
    prediction = SelfConsistency(headed, n=3)(question="item 500", lm=model(shifted(1)))
    assert (prediction.answer, prediction.agreement, "probabilities" in prediction) == (gold(500), 1, False)


Shade = enum.Enum("Shade", {"RED": "red", "GREEN": "green", "BLUE": "blue"})


@pytest.mark.parametrize(
    ("kind", "values", "spelled"),
    [
        (Shade, list(Shade), LABELS),
        (Literal[1, 2, 3], [1, 2, 3], "123"),
        (Literal["a", "b"] | None, ["a", "b", None], ["a", "b", "null"]),
    ],
    ids=["enum", "numbers", "none"],
)
def test_a_head_answers_in_the_outputs_own_type(kind, values, spelled):
    program = dspy.Predict(dspy.Signature({"question": dspy.InputField(), "answer": (kind, dspy.OutputField())}))
    lm = model(lambda prompt: spelled[(items_in(prompt)[1] + 1) % 3])
    compiled = auto(lm, program, [{"question": f"item {n}", "answer": values[n % 3]} for n in range(90)])
    assert [compiled(question=f"item {n}", lm=lm).answer for n in (300, 301, 302)] == values


def test_a_judge_is_not_asked_about_every_label():
    judge, asks = model(lambda prompt: "yes", name="scripted/judge"), dspy.Predict("question -> verdict")

    def judged(example, prediction):
        return exact(example, prediction) or asks(question=example.question, lm=judge).verdict == "no"

    report = auto(model(shifted(1)), metric=judged, checks=None, budget=Budget(calls=80)).report
    assert report.calls <= 80
    assert "No head" in str(report)


@pytest.mark.parametrize("program", [dspy.ChainOfThought(Colour), Pipeline()], ids=["reasoning", "pipeline"])
@pytest.mark.parametrize("calls", [0, 4, 40, 150])
def test_any_budget_gives_a_program_that_runs(program, calls):
    lm = model(with_summaries())
    compiled = auto(lm, program, checks=None, budget=Budget(calls=calls))
    assert compiled.report.calls == len(lm.engine.prompts) <= calls
    with dspy.context(lm=lm):
        assert compiled(question="item 500").answer in LABELS
    str(compiled.report)


@pytest.mark.parametrize("count", [15, 30])
def test_a_head_that_has_learned_a_few_rows_does_not_replace_the_users_demos(count):
    program = dspy.Predict(Colour)
    program.demos = make_rows(2, 900)
    lm = model(lambda prompt: gold(items_in(prompt)[1] + (chance(prompt) > (0.7 if "item 900" in prompt else 0.4))))
    compiled = auto(
        lm,
        program,
        make_rows(count),
        embedder=lambda texts: np.hstack([embed([t + s for t in texts]) for s in "abcdefgh"]),
    )
    assert (compiled.demos, type(compiled)) == (program.demos, dspy.Predict)
    assert "not enough rows to tell" in str(compiled.report)


def test_a_valset_is_never_learned_or_shown():
    lm, valset = model(shifted(1)), make_rows(40, 500)
    compiled = auto(lm, valset=valset, retriever="similar")
    assert all(demo < 500 for demos, _ in map(items_in, lm.engine.prompts) for demo in demos)
    assert compiled.report.details["no_model"]["rows"] == 40


def test_a_feeder_pool_is_tried_where_the_budget_allows():
    plans = auto(model(), rows=make_rows(110), checks=400).report.details["plans"]
    assert len({plan["plan"].partition(",")[0] for plan in plans if plan["plan"].startswith("6 demos retr")}) == 2


def with_alternatives(number, handler):
    """Always says red, and a little less surely where it is not."""
    body, right = handler.completion(), gold(items_in(handler.prompt)[1])
    chances = {label: 0.6 if label == "red" else 0.3 if label == right else 0.02 for label in LABELS}
    top = [{"token": label, "logprob": math.log(p), "bytes": None} for label, p in chances.items()]
    if handler.body.get("logprobs"):
        body["choices"][0]["logprobs"] = {"content": [top[0] | {"top_logprobs": top}]}
    return handler.send(200, body)


def test_it_asks_for_probabilities_and_says_so_when_they_are_lost():
    with Server(lambda prompt: "red", fault=with_alternatives) as server:
        compiled = auto(server.lm(cache=False))
        assert server.bodies[0]["top_logprobs"] == 20
        assert accuracy(compiled, server.lm()) == 1
        server.fault = None
        with pytest.warns(UserWarning, match="lacked the logprobs"):
            compiled(question="item 500", lm=server.lm(cache=False))


def test_a_server_that_refuses_probabilities_is_asked_without():
    def refuses(number, handler):
        return handler.body.get("logprobs") and handler.fail(400, "logprobs are not supported")

    with Server(shifted(1), fault=refuses) as server:
        compiled = auto(server.lm(), checks=None, budget=Budget(calls=150))
        assert compiled.report.calls == server.count <= 150
        assert accuracy(compiled, server.lm()) == 1
