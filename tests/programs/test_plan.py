"""What is stored is what was tested: seeded random plans, and the command's own."""

import pickle
import random

import dspy
import pytest
from command import served_by, write_rows
from contract import always_right, model
from scripted import LABELS, Colour, Server, embed, items_in, make_rows

from shotsmith import ExemplarSet, PlainAdapter, SelfConsistency
from shotsmith.programs.plan import FieldWording, Plan, Votes
from shotsmith.programs.retrieval import METHODS, Retrieval

ADAPTERS = [dspy.XMLAdapter, dspy.ChatAdapter, dspy.JSONAdapter, PlainAdapter]
DEMOS = [dict(row) for row in make_rows(12)]
QUERY = {"question": "item 99"}
many_seeds = pytest.mark.parametrize("seed", range(24))


def bare():
    return dspy.Predict("question -> answer")


def retrieval(method="random", k=2, **settings):
    return Retrieval(method=method, k=k, inputs=["question"], embedder=embed, pool=DEMOS, **settings)


def random_plan(seed):
    rng = random.Random(seed)
    wording = {
        "question": FieldWording(
            prefix=rng.choice(["Question:", "Thing:"]), desc=rng.choice(["${question}", "Its id"])
        ),
        "answer": FieldWording(prefix="Answer:", desc="${answer}", labels=rng.choice([None, rng.sample(LABELS, 3)])),
    }
    spec = retrieval(rng.choice(METHODS), rng.randint(1, 3), after_static=rng.random() < 0.5, seed=seed)
    return Plan(
        demos={"self": rng.sample(DEMOS, rng.randrange(4))},
        retrieval=rng.choice([{}, {"self": spec}]),
        instructions={"self": rng.choice(["Name the colour.", "Say it in a word.\n\n  Be naïve, {not} <clever>."])},
        field_wording={"self": wording},
        votes=rng.choice([None, Votes(n=3), Votes(n=2, temperature=0.9)]),
    )


def requests_of(program, server):
    """The bodies that the program sends for the query. The reply need not parse, and votes come in any order."""
    server.bodies.clear()
    with dspy.context(lm=server.lm(cache=False)):
        try:
            program(**QUERY)
        except dspy.AdapterParseError:
            assert server.bodies
    return [server.bodies[0], *sorted(server.bodies[1:], key=str)]


@pytest.fixture(scope="module")
def server():
    with Server(always_right) as running:
        yield running


def test_plans_are_equal_by_content_and_equal_plans_are_one_key():
    plans = {random_plan(seed): seed for seed in range(60)}
    assert len(plans) > 55
    for plan, seed in plans.items():
        assert plans[random_plan(seed)] == plans[pickle.loads(pickle.dumps(plan))] == seed


def test_a_change_to_any_part_is_another_plan():
    plan = Plan.of(dspy.Predict(Colour)).replace(demos={"self": DEMOS[:2]}, retrieval={"self": retrieval()})
    changes = [
        {"demos": {"self": DEMOS[1::-1]}},
        {"demos": {"other": DEMOS[:2]}},
        {"retrieval": {}},
        {"retrieval": {"self": retrieval(after_static=True)}},
        {"instructions": {"self": "Guess."}},
        {"field_wording": {}},
        {"votes": Votes(n=3)},
    ]
    assert len({plan, *(plan.replace(**change) for change in changes)}) == 1 + len(changes)


@many_seeds
def test_a_program_follows_the_plan_that_it_was_given_and_the_original_stays(seed):
    plan, program = random_plan(seed), bare()
    before, found = Plan.of(program), Plan.of(plan.apply(program))
    (name,) = found.demos
    for part in ("demos", "retrieval", "instructions", "field_wording"):
        assert getattr(found, part).get(name) == getattr(plan, part).get("self")
    assert found.votes == plan.votes
    assert Plan.of(program) == before


@many_seeds
def test_messages_are_the_request_that_is_sent_before_and_after_saving(seed, server, tmp_path):
    plan = random_plan(seed)
    with dspy.context(adapter=ADAPTERS[seed % len(ADAPTERS)]()):
        ExemplarSet.from_program(tested := plan.apply(bare())).save(tmp_path / "set.json")
        loaded = ExemplarSet.load(tmp_path / "set.json").apply(bare(), embedder=embed)
        sent = requests_of(tested, server)
        with dspy.context(lm=server.lm()):
            assert list(plan.messages(bare(), QUERY).values()) == [sent[0]["messages"]]
        assert requests_of(loaded, server) == sent


@pytest.mark.parametrize("method", METHODS)
def test_retrieved_demos_follow_the_static_ones_and_repeat_none(method):
    plan = Plan(demos={"self": DEMOS[1::-1]}, retrieval={"self": retrieval(method, k=10, after_static=True)})
    with dspy.context(lm=(lm := model(always_right))):
        plan.apply(dspy.Predict(Colour))(**QUERY)
        plan.static().apply(dspy.Predict(Colour))(**QUERY)
    (both, _), (static, _) = map(items_in, lm.engine.prompts)
    assert both[:2] == static == [1, 0]
    assert sorted(both) == list(range(12))


def test_queries_can_share_a_few_random_sets():
    program = Plan(demos={"self": []}, retrieval={"self": retrieval(k=3, sets=4)}).apply(dspy.Predict(Colour))
    with dspy.context(lm=(lm := model(always_right))):
        for row in make_rows(40, 100):
            program(**row.inputs())
    assert len({tuple(items_in(prompt)[0]) for prompt in lm.engine.prompts}) == 4


def test_votes_are_drawn_at_their_temperature_and_never_nested(server):
    plan = Plan(demos={}, votes=Votes(n=5, temperature=0.9))
    assert [body["temperature"] for body in requests_of(plan.apply(bare()), server)] == [0.9] * 3  # then it is decided
    assert len(requests_of(plan.apply(SelfConsistency(bare(), n=2, early_stop=False)), server)) == 2


@pytest.mark.parametrize("options", [(), ("--retriever", "random"), ("--votes", 3)], ids=str)
def test_the_commands_set_sends_the_very_request_that_the_command_tested(options, shotsmith, server, tmp_path):
    server.bodies.clear()
    task = (write_rows(tmp_path / "rows.csv", 18), "--instructions", "Tell each item's colour.", "--optimizer", "race")
    ran = shotsmith("compile", *task, *served_by(server), "--k", 2, "--checks", 12, *options, "--out", "out")
    assert ran.status == 0, ran.err
    tested, exemplars = [body["messages"] for body in server.bodies], ExemplarSet.load("out/exemplars.json")
    program = exemplars.apply(bare())
    assert isinstance(program, SelfConsistency) == ("--votes" in options)

    server.bodies.clear()
    with dspy.context(lm=server.lm(cache=False)):
        program(question=f"item {items_in(str(tested[-1]))[1]}")  # a held-out row
    sent = server.bodies[0]["messages"]
    assert sent in tested
    assert len(items_in(str(sent))[0]) == 2


def test_the_commands_votes_stay_with_the_set_and_out_of_the_plain_program(shotsmith, server, tmp_path):
    rows, lm = write_rows(tmp_path / "rows.csv", 18), served_by(server)
    assert shotsmith("compile", rows, *lm, "--optimizer", "race", "--k", 2, "--checks", 12, "--votes", 3).status == 0
    assert "compiled, 3 votes" in shotsmith("eval", rows, *lm).out
    assert "votes" not in shotsmith("eval", rows, *lm, "--votes", 1).out
    assert shotsmith("transfer", "shotsmith-out", rows, *lm, "--checks", 12).status == 0
    for folder in (tmp_path / "shotsmith-out", tmp_path / "shotsmith-transfer"):
        assert ExemplarSet.load(folder / "exemplars.json").votes == Votes(n=3)
        bare().load(folder / "program.json")
