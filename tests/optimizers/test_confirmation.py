"""A gain is claimed only on rows that did not choose it, and the user's demos stay unless they are beaten."""

import dspy
import numpy as np
import pytest
from contract import always_right, chosen, compile_with, erratic, every_optimizer, model, needs_a_demo, static
from scripted import Colour, Server, items_in, make_rows

from shotsmith import Auto, Budget, PlainAdapter, Race
from shotsmith.optimizers.confirmation import confirm, is_gain, most_checks, rows_to_set_aside


@pytest.fixture(autouse=True)
def short_prompts():
    with dspy.context(adapter=PlainAdapter()):
        yield


def confirmed(table, checks=np.inf):
    """Whether candidate 0 is found to beat candidate 1, and how many rows each candidate had."""
    had = np.zeros(len(table), int)

    def score(candidates, rows):
        had[candidates] = np.maximum(had[candidates], len(rows))
        return table[np.ix_(candidates, rows)]

    confirm(score, 0, range(1, len(table)), range(table.shape[1]), checks)
    return is_gain((table[0] - table[1])[: had[1]]), had


def rate(draw, runs=1000):
    rng = np.random.default_rng(0)
    return np.mean([confirmed(draw(rng))[0] for _ in range(runs)])


@pytest.mark.parametrize("rows", [15, 50, 100])
@pytest.mark.parametrize("kind", ["even", "strong", "graded"])
def test_a_gain_that_is_not_there_is_seldom_found(rows, kind):
    def draw(rng):
        luck = rng.random((2, rows))
        return -np.exp(5 * luck) if kind == "graded" else 1.0 * (luck < {"even": 0.5, "strong": 0.95}[kind])

    assert rate(draw) <= 0.05


def test_twenty_points_are_found_four_times_in_five():
    assert rate(lambda rng: 1.0 * (rng.random((2, 100)) < [[0.6], [0.4]])) >= 0.8


@pytest.mark.parametrize(("ours", "theirs", "found", "rows"), [(1, 0, True, 16), (0, 1, False, 16), (1, 1, False, 48)])
def test_it_stops_once_the_answer_is_clear(ours, theirs, found, rows):
    is_found, had = confirmed(np.array([[ours], [theirs], [0.0]]).repeat(100, axis=1))
    assert (is_found, had.tolist()) == (found, [rows, rows, 16])


@pytest.mark.parametrize("seed", range(40))
def test_it_keeps_to_its_checks(seed):
    rng = np.random.default_rng(seed)
    baselines, rows, checks = rng.integers([1, 1, 0], [4, 101, 250]).tolist()
    _, had = confirmed(rng.random((1 + baselines, rows)), checks)
    assert had.sum() <= min(checks, most_checks(rows, baselines))
    assert had[0] == had[1] == had.max()


@pytest.mark.parametrize(
    ("rows", "checks", "count"),
    [(30, 1000, 0), (49, 1000, 0), (50, 90, 15), (50, 89, 0), (150, 600, 75), (999, 600, 100)],
)
def test_how_many_rows_are_set_aside(rows, checks, count):
    assert rows_to_set_aside(rows, 6, checks) == count


def enough(kind):
    return {"rows": make_rows(100), **({"checks": 120} if issubclass(kind, Race) else {})}


def with_demos():
    program = dspy.Predict(Colour)
    program.demos = make_rows(2, start=900)
    return program


@every_optimizer
def test_the_rows_that_confirm_appear_nowhere_before(kind):
    lm = model(needs_a_demo)
    report = compile_with(kind, lm, **enough(kind)).report
    checks = list(map(items_in, lm.engine.prompts))
    confirming = set([*dict.fromkeys(query for _, query in reversed(checks))][: report.confirmation_rows])
    start = next(place for place, (_, query) in enumerate(checks) if query in confirming)
    assert (report.improved, report.confirmation_rows >= 15) == (True, True)
    assert {query for _, query in checks[start:]} == confirming
    assert confirming.isdisjoint(row for demos, _ in checks for row in demos)
    assert "rows that did not choose it" in str(report)


@every_optimizer
@pytest.mark.parametrize("retriever", [None, "similar"])
def test_the_users_demos_stay_in_a_tie_and_go_when_beaten(kind, retriever):
    def dislikes_theirs(prompt):
        return erratic(prompt) if 900 in items_in(prompt)[0] else always_right(prompt)

    tied = compile_with(kind, model(always_right), with_demos(), retriever=retriever, **enough(kind))
    assert (chosen(tied), type(tied), tied.report.improved) == ([900, 901], dspy.Predict, False)
    lm = model(dislikes_theirs, name="scripted/other")
    only_demos = {} if retriever else static(kind)
    beaten = compile_with(kind, lm, with_demos(), retriever=retriever, **enough(kind), **only_demos)
    assert (len(chosen(beaten)), beaten.report.improved) == (3, True)


@every_optimizer
@pytest.mark.parametrize("program", [dspy.Predict(Colour), with_demos()], ids=["blank", "with-demos"])
def test_demos_that_harm_are_not_returned(kind, program):
    lm = model(lambda prompt: erratic(prompt) if items_in(prompt)[0] else always_right(prompt))
    more = {"checks": 200} if kind is Auto else {}  # no demos are the third prompt that it tries
    assert chosen(compile_with(kind, lm, program, **enough(kind) | more)) == []


@every_optimizer
@pytest.mark.parametrize("budget", [{"calls": 0}, {"calls": 7}, {"tokens": 500}, {"seconds": 0}], ids=str)
def test_a_budget_that_cannot_show_a_gain_keeps_the_users_demos(kind, budget):
    compiled = compile_with(kind, model(always_right, max_tokens=5), with_demos(), budget=Budget(**budget))
    assert chosen(compiled) == [900, 901]


def test_retries_in_the_search_cannot_take_the_confirmations_calls():
    with Server(needs_a_demo, fault=lambda number, handler: number < 70 and number % 2 and handler.fail(500)) as server:
        report = compile_with(Race, server.lm(), rows=make_rows(100), checks=None, budget=Budget(calls=120)).report
    assert (report.improved, report.cut_short) == (True, True)
    assert server.count <= 120


@every_optimizer
def test_no_answer_ranks_below_every_answer_on_a_negative_scale(kind):
    def reply(prompt):
        demos, query = items_in(prompt)
        return "Sorry." if demos and demos[-1] % 2 else str(query + (1 if demos else 9))

    rows = [{"question": f"item {n}", "answer": float(n)} for n in range(40)]
    program, metric = dspy.Predict("question -> answer: float"), lambda row, given: -abs(row.answer - given.answer)
    demos = chosen(compile_with(kind, model(reply), program, rows, metric=metric))
    assert not demos or demos[-1] % 2 == 0
