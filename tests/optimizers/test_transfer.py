import dspy
import pytest
from contract import Pipeline, always_right, always_wrong, chosen, compile_with, model, numbers, with_summaries
from scripted import Colour, embed, exact, items_in, make_rows

from shotsmith import Budget, ExemplarSet, Feeder, Race, ShotsmithError, transfer

VALSET = make_rows(24, start=100)
CHECKED = {"metric": exact, "valset": VALSET, "progress": False, "num_threads": 2, "checks": 80}


@pytest.fixture
def source():
    return compile_with(Race, model())


def likes(wanted):
    def reply(prompt):
        return always_right(prompt) if wanted(items_in(prompt)[0]) else always_wrong(prompt)

    return model(with_summaries(reply), name="scripted/target")


def test_with_no_rows_the_winner_is_copied_and_marked_unverified(source):
    target = likes(bool)
    source.set_lm(model())
    moved = transfer(source, to=target)
    assert (chosen(moved), moved.lm) == (chosen(source), None)
    assert source.lm is not None
    assert "unverified" in str(moved.report)

    exemplars = ExemplarSet.from_program(source)
    assert transfer(exemplars, to=target).origin["copied_unverified_to"] == "scripted/target"
    assert chosen(transfer(exemplars, to=target, program=dspy.Predict(Colour))) == chosen(source)
    assert not target.engine.prompts


def test_a_runner_up_that_suits_the_target_wins_and_only_the_target_is_called(source):
    favourite, bound = numbers(ExemplarSet.from_program(source).runners_up[0]["self"]), model()
    target = likes(favourite.__eq__)
    source.set_lm(bound)
    moved = transfer(source, to=target, **CHECKED)
    assert (chosen(moved), moved.lm) == (favourite, None)
    assert moved.report.gains == {"the copied demos": 1, "no demos": 1, "random demos": 1}
    assert "Demos from the source: 3 of 3." in str(moved.report)
    assert moved.report.calls == len(target.engine.prompts) <= 80
    assert not bound.engine.prompts


@pytest.mark.parametrize(
    ("rows", "fresh"),
    [({}, 100), ({"trainset": make_rows(20, 200)}, 200), ({"trainset": make_rows(24, 200), "valset": None}, 200)],
    ids=["valset", "both", "trainset"],
)
def test_fresh_demos_win_where_the_sources_hurt(source, rows, fresh, tmp_path):
    ExemplarSet.from_program(source).save(tmp_path / "set.json")
    target = likes(lambda demos: sum(demo >= fresh for demo in demos) >= 2)
    exemplars = ExemplarSet.load(tmp_path / "set.json")
    moved = transfer(exemplars, to=target, program=dspy.Predict(Colour), **CHECKED | rows | {"checks": None})
    assert sum(number >= fresh for number in chosen(moved)) >= 2


@pytest.mark.parametrize("calls", [0, 1, 30, None])
def test_a_transfer_keeps_to_its_budget_or_to_200_checks(source, calls):
    target = likes(bool)
    moved = transfer(source, to=target, **CHECKED | {"checks": None}, budget=Budget(calls=calls))
    assert len(target.engine.prompts) <= (200 if calls is None else calls)
    assert len(chosen(moved)) == 3
    assert calls or calls is None or chosen(moved) == chosen(source)


def test_the_sources_own_rows_may_be_the_valset(source):
    target = likes(bool)
    assert len(chosen(transfer(source, to=target, **CHECKED | {"valset": make_rows(30)}))) == 3
    assert not any(
        query in demos or len(set(demos)) < len(demos) for demos, query in map(items_in, target.engine.prompts)
    )


def test_several_predictors_move_together_or_by_name():
    source = compile_with(Race, model(with_summaries(always_right)), Pipeline())
    moved = transfer(source, to=likes(bool), **CHECKED)
    assert numbers(moved.summarise.demos) == numbers(moved.classify.predict.demos, "summary") != []
    partly = transfer(source, to=likes(bool), **CHECKED, predictors=["classify"])
    assert partly.summarise.demos == source.summarise.demos
    assert len(partly.classify.predict.demos) == 3


@pytest.mark.parametrize("retriever", ["similar", "entropy"])
@pytest.mark.parametrize("settings", [{}, CHECKED], ids=["copied", "verified"])
def test_a_retrieving_source_keeps_its_pool(retriever, settings):
    source, target = compile_with(Feeder, model(), retriever=retriever), likes(bool)
    moved = transfer(source, to=target, **settings)
    assert ExemplarSet.from_program(moved).retrieval == ExemplarSet.from_program(source).retrieval
    for program in (source, moved):
        program(question="item 500", lm=target)
    assert target.engine.prompts[-1] == target.engine.prompts[-2]


def test_a_transfer_can_add_or_drop_retrieval(source):
    retrieving = transfer(source, to=likes(bool), **CHECKED, retriever="entropy", embedder=embed)
    pool = numbers(ExemplarSet.from_program(retrieving).retrieval["self"].pool)
    assert len(set(pool)) == len(pool) >= 3
    assert type(transfer(retrieving, to=likes(bool), **CHECKED, retriever=None)) is dspy.Predict


def test_mistakes_are_explained(source):
    target = likes(bool)
    for arguments, message in [
        ({"compiled_or_set": source, "to": "openai/gpt-5-mini"}, "model object"),
        ({"compiled_or_set": "set.json", "to": target}, "not a DSPy module"),
        ({"compiled_or_set": source, "to": target, "valset": VALSET}, "metric="),
        ({"compiled_or_set": source, "to": target, "lm": target}, "Leave lm= out"),
        ({"compiled_or_set": ExemplarSet.from_program(source), "to": target, **CHECKED}, "program="),
        ({"compiled_or_set": dspy.Predict(Colour), "to": target, **CHECKED}, "no demos to transfer"),
    ]:
        with pytest.raises(ShotsmithError, match=message):
            transfer(**arguments)
    assert not target.engine.prompts
