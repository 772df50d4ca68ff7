import asyncio
import math
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import dspy
import pytest
from contract import Pipeline, always_right, async_model, compile_with, model, numbers, with_summaries
from scripted import LABELS, QUESTION, Colour, chance, gold, in_format, items_in, make_rows

from shotsmith import ExemplarSet, Feeder, Race, SelfConsistency, ShotsmithError
from shotsmith.models import encoder
from shotsmith.programs.content import demo_tokens
from shotsmith.programs.retrieval import METHODS, Retrieval, Retriever

POOL = [dict(row) for row in make_rows(40)]


def on_an_arc(texts):
    """Near numbers get near vectors."""
    angles = [int(QUESTION.search(text)[1]) / 20 for text in texts]
    return [[math.cos(angle), math.sin(angle)] for angle in angles]


def spec(method="similar", **changes):
    settings = {"k": 3, "inputs": ["question"], "embedder": on_an_arc, "pool": POOL}
    return Retrieval(method=method, **settings | changes)


def retrieving(program, **changes):
    return ExemplarSet(demos={"self": POOL[:2]}, retrieval={"self": spec(**changes)}).apply(program)


def picks(number, **changes):
    return numbers(Retriever(spec(**changes))({"question": f"item {number}"}))


def test_the_nearest_demo_goes_next_to_the_query():
    assert picks(41) == [37, 38, 39]


def test_diverse_starts_from_the_nearest_and_spreads_out():
    *others, nearest = picks(41, method="diverse", redundancy=2.0)
    assert nearest == 39
    assert min(others) < 30


def test_random_demos_follow_the_query_and_the_seed():
    assert picks(50, method="random") == picks(50, method="random") != picks(51, method="random")
    assert picks(50, method="random") != picks(50, method="random", seed=1)


@pytest.mark.parametrize("method", METHODS)
def test_no_question_comes_twice_nor_the_querys_own(method):
    twins = [{**demo, "question": demo["question"] + " "} for demo in POOL[:4]]
    assert sorted(picks(1, method=method, k=6, pool=POOL[:4] + twins)) == [0, 2, 3]


@pytest.mark.parametrize("method", METHODS)
def test_retrieved_demos_fit_in_max_demo_tokens(method):
    assert len(picks(50, method=method, max_demo_tokens=2 * max(map(demo_tokens, POOL)))) == 2


@pytest.mark.parametrize("method", METHODS)
def test_one_call_a_query_from_threads_and_from_async_code(method):
    lm, program, queries = async_model(), retrieving(dspy.ChainOfThought(Colour), method=method), range(41, 53)

    async def ask_all():
        await asyncio.gather(*(program.acall(question=f"item {number}", lm=lm) for number in queries))

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda number: program(question=f"item {number}", lm=lm), queries))
    asyncio.run(ask_all())
    expected = [(picks(number, method=method), number) for number in queries] * 2
    assert sorted(map(items_in, lm.engine.prompts)) == sorted(expected)


def test_a_subclass_of_predict_keeps_its_own_forward():
    class ByNumber(dspy.Predict):
        def forward(self, number):
            return super().forward(question=f"item {number}")

    lm, program = model(), retrieving(ByNumber(Colour))
    with dspy.context(lm=lm):
        for each in (program, program.deepcopy(), cloudpickle.loads(cloudpickle.dumps(program))):
            each(number=41)
    assert list(map(items_in, lm.engine.prompts)) == [([37, 38, 39], 41)] * 3
    assert type(ExemplarSet(demos={"self": []}).apply(program)) is ByNumber


def test_votes_share_their_neighbours():
    lm = model()
    with dspy.context(lm=lm):
        SelfConsistency(retrieving(dspy.Predict(Colour)), n=3, early_stop=False)(question="item 41")
    assert list(map(items_in, lm.engine.prompts)) == [([37, 38, 39], 41)] * 3


def test_a_state_loads_as_static_demos_until_its_retriever_is_put_back(tmp_path):
    retrieving(dspy.Predict(Colour)).save(tmp_path / "state.json")
    lm, plain, other = model(), dspy.Predict(Colour), retrieving(dspy.Predict(Colour), k=1)
    plain.load(tmp_path / "state.json")
    other.load(tmp_path / "state.json")
    with pytest.raises(ShotsmithError, match="embedder="):
        ExemplarSet.from_program(plain).apply(plain)
    for each in (plain, ExemplarSet.from_program(plain).apply(plain, embedder=on_an_arc), other):
        each(question="item 41", lm=lm)
    assert [items_in(prompt)[0] for prompt in lm.engine.prompts] == [[0, 1], [37, 38, 39], [37, 38, 39]]


def test_each_predictor_retrieves_by_its_own_inputs():
    lm = model(with_summaries(always_right))
    compiled = compile_with(Feeder, lm, Pipeline(), retriever="similar", embedder=on_an_arc)
    with dspy.context(lm=lm):
        compiled(question="item 40")
    first, second = map(items_in, lm.engine.prompts[-2:])
    assert min(first[0]) > 15
    assert list(dict.fromkeys(first[0])) == second[0]


@pytest.mark.parametrize("method", ["entropy", "inter_prompt"])
def test_uncertainty_ranks_first_the_rows_that_the_model_wavers_on(method):
    turns = iter(range(10**6))

    def wavers_on_fives(prompt):
        demos, query = items_in(prompt)
        if demos or query % 5:
            return in_format(prompt, gold(query if len(demos) > 1 else query + 1))
        return in_format(prompt, LABELS[next(turns) % 3 if method == "entropy" else int(3 * chance(prompt))])

    compiled = compile_with(Feeder, model(wavers_on_fives), retriever=method, num_threads=1)
    assert [number % 5 for number in numbers(compiled.retriever.spec.pool[:2])] == [0, 0]


def test_uncertainty_needs_labels():
    rows = [{"question": f"item {number}", "answer": f"essay {number}"} for number in range(20)]
    with pytest.raises(ShotsmithError, match="closed set of labels"):
        compile_with(Race, model(), dspy.Predict("question -> answer"), rows, retriever="entropy")


def test_the_real_encoder_finds_the_same_topic_and_its_vectors_are_cached(monkeypatch):
    texts = ["My card was charged twice.", "The app crashes when I open it.", "Where is my parcel?"]
    pool = [{"question": text, "answer": "red"} for text in texts]
    retriever = Retriever(spec(k=1, pool=pool, embedder=encoder.DEFAULT_ENCODER))
    assert retriever({"question": "The package has not been delivered."}) == [pool[2]]
    assert retriever({"question": "I see a double payment on my bill."}) == [pool[0]]
    monkeypatch.delattr(encoder, "_load")
    assert (encoder.encode_cached(texts, encoder.DEFAULT_ENCODER) == retriever.prepare()).all()
