"""Mining, through the public API."""

import dspy
import pytest
from contract import always_right, always_wrong, build, compile_with, model, numbers
from scripted import Colour, embed, exact, items_in, make_rows

from shotsmith import Budget, Feeder, PlainAdapter, Pool, ShotsmithError

PROGRAM = dspy.Predict(Colour)


@pytest.fixture(autouse=True)
def short_prompts():
    with dspy.context(adapter=PlainAdapter()):
        yield


def copies_its_kind(prompt):
    """Right only beside a demo of the query's own colour, so one row of each is sufficient and necessary."""
    demos, query = items_in(prompt)
    return always_right(prompt) if any(demo % 3 == query % 3 for demo in demos) else always_wrong(prompt)


def mine(lm, rows, *, program=PROGRAM, valset=None, update=None, **settings):
    """The pool, once its cost is shown to be within the estimate."""
    feeder = build(Feeder, lm=lm, **settings)
    upper = feeder.estimate_mining(program, rows, valset=valset, update=update).upper
    pool = feeder.mine(program, rows, valset=valset, update=update)
    assert pool.report.calls <= upper.calls
    return pool


@pytest.mark.parametrize(
    ("settings", "kept"), [({}, 32), ({"depth": 2}, 16), ({"rounds": 2}, 16), ({"depth": None}, 1)]
)
def test_each_level_or_round_halves_a_pool_of_interchangeable_rows(settings, kept):
    rows = [{"question": f"item {number}", "answer": "red"} for number in range(64)]
    pool = mine(model(lambda prompt: "red"), rows, **settings)
    assert (len(pool), len(pool.covered_by)) == (kept, 64 - kept)
    assert f"Pool: {kept} of 64 rows kept." in str(pool.report)
    assert pool.report.details["trivial_share"] == 1


def test_a_row_goes_only_if_it_was_answered_right_and_no_label_vanishes():
    assert len(mine(model(always_wrong, name="scripted/wrong"), make_rows(30))) == 30
    assert {row.answer for row in mine(model(always_right), make_rows(30), depth=None)} == {"red", "green", "blue"}


def test_require_gain_keeps_rows_that_needed_no_demo():
    assert len(mine(model(always_right, name="scripted/right"), make_rows(30), require_gain=True)) == 30
    assert len(mine(model(copies_its_kind), make_rows(30), require_gain=True)) < 30


@pytest.mark.parametrize("necessity", ["exhaustive", "tournament"])
@pytest.mark.parametrize("valset", [None, make_rows(3, start=100)], ids=["removed-rows", "valset"])
def test_necessity_shrinks_the_pool_and_keeps_it_sufficient(necessity, valset):
    lm, rows = model(copies_its_kind), make_rows(32)
    pruned = mine(lm, rows, valset=valset, depth=3, necessity=necessity, audit=True)
    assert set(numbers(pruned)) < set(numbers(mine(lm, rows, depth=3)))
    audit = pruned.report.details["audit"]
    assert audit["right"] == audit["checked"] == len(pruned.covered_by)


def test_the_audit_finds_cover_that_is_not_transitive():
    def near(prompt):
        demos, query = items_in(prompt)
        return "red" if any(abs(demo - query) < 14 for demo in demos) else "blue"

    rows = [{"question": f"item {number}", "answer": "red"} for number in range(48)]
    audit = mine(model(near), rows, rounds=5, audit=True).report.details["audit"]
    assert 0 < audit["right"] < audit["checked"]


@pytest.mark.parametrize("settings", [{}, {"depth": 2, "necessity": "tournament"}], ids=["default", "necessity"])
def test_five_percent_more_rows_cost_at_most_a_tenth(settings, tmp_path):
    lm, rows = model(copies_its_kind), make_rows(126)
    earlier = mine(lm, rows[:120], cache_dir=tmp_path / "first", **settings)
    earlier.save(tmp_path / "pool.json")
    loaded = Pool.load(tmp_path / "pool.json")
    assert (loaded, loaded.covered_by, loaded.origin) == (earlier, earlier.covered_by, earlier.origin)
    updated = [mine(lm, rows, update=p, cache_dir=tmp_path / str(id(p)), **settings) for p in (earlier, loaded)]
    assert updated[0] == updated[1]
    assert 6 <= updated[1].report.calls <= earlier.report.calls / 10
    assert len(updated[1]) + len(updated[1].covered_by) == 126


def test_an_update_rechecks_the_rows_whose_coverer_is_gone():
    lm, rows = model(always_right), make_rows(30)
    earlier = mine(lm, rows)
    left = [row for row in rows if row not in earlier[:4]]
    updated = mine(lm, left, update=earlier)
    assert 1 <= updated.report.checks <= 4
    assert len(updated) + len(updated.covered_by) == len(left)
    with pytest.raises(ShotsmithError, match=r"Pool\.load"):
        mine(lm, rows, update="pool.json")


def test_mining_that_is_cut_keeps_what_it_learned_and_resumes():
    lm, rows = model(always_right), make_rows(60)
    cut = mine(lm, rows, budget=Budget(calls=10))
    assert (len(cut), cut.report.stop_reason) == (50, "budget")
    resumed = mine(lm, rows)
    assert (len(resumed), resumed.report.calls) == (30, resumed.report.needed - 10)


def test_mining_holds_no_rows_out():
    lm, rows = model(copies_its_kind), make_rows(30)
    assert mine(lm, rows, valset=rows) == mine(lm, rows)


def test_rows_too_long_to_be_demos_are_kept_and_counted():
    rows = [{**row, "question": row.question + " on" * 50 * (index < 4)} for index, row in enumerate(make_rows(30))]
    pool = mine(model(always_right), rows, max_demo_tokens=40)
    assert set(numbers(pool)) >= {0, 1, 2, 3}
    assert "4 rows are kept unchecked" in str(pool.report)


def test_a_pool_is_a_trainset_for_dspys_optimizers(tmp_path):
    lm = model(always_right)
    mine(lm, make_rows(20), program=dspy.ChainOfThought(Colour)).save(tmp_path / "pool.json")
    pool = Pool.load(tmp_path / "pool.json")
    with dspy.context(lm=lm):
        compiled = dspy.BootstrapFewShot(exact, max_labeled_demos=4).compile(PROGRAM, trainset=pool)
    assert len(compiled.demos) == 4
    assert set(numbers(compiled.demos)) <= set(numbers(pool))


def test_necessity_after_retrieval_prunes_each_query_within_the_budget():
    lm, budget = model(always_right), Budget(calls=70)
    settings = {"retriever": "similar", "necessity_after_retrieval": True, "budget": budget, "embedder": embed}
    compiled = compile_with(Feeder, lm, **settings)
    sizes = []
    for number in range(500, 520):
        compiled(question=f"item {number}", lm=lm)
        sizes.append(len(items_in(lm.engine.prompts[-1])[0]))
    assert sizes[0] < 3 == max(sizes)
    assert len(lm.engine.prompts) == 70 + 20
