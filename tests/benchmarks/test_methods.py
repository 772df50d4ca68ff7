"""Every method, on a scripted model whose scores mean nothing."""

import json

import bench_tasks
import dspy
import pytest
import scripted

from shotsmith.benchmarks.methods import METHODS, PlannedMethod, parse_methods
from shotsmith.benchmarks.results import BenchmarkSettings
from shotsmith.benchmarks.runner import Benchmark
from shotsmith.benchmarks.sizes import Sizes, plan_sizes
from shotsmith.benchmarks.tasks import get_task
from shotsmith.errors import InputError, ModelError
from shotsmith.models.local import LocalLM
from shotsmith.oracles.evaluator import Access
from shotsmith.oracles.requests.budget import Budget
from shotsmith.programs.content import demo_tokens
from shotsmith.programs.labels import closed_set

K, TEST_ROWS = 3, 6
MORE_THAN_K_DEMOS = (
    "no-model",
    "auto",
    "auto-no-probs",
    "auto-static",
    "knn-fewshot",
    "reanchor",
    "gepa",
    "gepa-demos",
    "simba",
)
MANUAL = [{"question": f"item {n}", "type": "human", "reasoning": "Count.", "answer": "0"} for n in (900, 903, 906)]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs methods for one seed. Checks that the engine, the results and the estimate agree on the cost."""
    bench_tasks.use_scripted_encoder(monkeypatch)

    def run(task, *names, reply=bench_tasks.reply, proposer=None, **settings):
        task, engine = get_task(task), scripted.Engine(reply)
        lm = dspy.LM("scripted/model", engine=engine, max_tokens=32)
        access = Access(lm, Budget(prices={lm.model: (1, 2)}), tmp_path / "cache", num_threads=2, progress=False)
        settings = BenchmarkSettings(
            task=task.name, model="", adapter="", k=K, train_size=24, test_size=TEST_ROWS, **settings
        )
        entries = [entry.planned(30) for entry in parse_methods(names)]
        splits = task.load(bench_tasks.write_tasks(tmp_path))
        benchmark = Benchmark(
            task, splits, settings, entries, 1, access, tmp_path / "out", manual=MANUAL, proposer=proposer
        )
        estimate = benchmark.estimate()
        assert not engine.prompts
        results = benchmark.run()
        assert results.complete
        assert results.calls_sent == len(engine.prompts) <= estimate.upper.calls
        assert 0 < results.usd <= estimate.upper.usd
        assert not any(each.unanswerable for each in results.runs)
        return results.runs, engine

    return run


@pytest.mark.parametrize("task", ["trec", "gsm8k"])
@pytest.mark.parametrize("method", [name for name in METHODS if name not in MORE_THAN_K_DEMOS])
def test_a_method_is_tested_with_k_demos_and_its_calls_are_counted(run, task, method):
    (result,), engine = run(task, method)
    prompts = [scripted.items_in(prompt) for prompt in engine.prompts if "proposed_instruction" not in prompt]
    tested = [demos for demos, query in prompts if query >= 5000]
    assert len(tested) == len(result.scores) == TEST_ROWS
    assert all(demo < 5000 for demos, _ in prompts for demo in demos)
    assert {len(demos) for demos in tested} == {K if method == "promptpg" else len(result.demos)}
    # A search may find that no demos do best.
    searches = METHODS[method].plans_calls or method == "feeder"
    expected = {0} if method in ("zero-shot", "current", "plan-and-solve") else {0, K} if searches else {K}
    assert len(result.demos) in expected
    assert max(len(demos) for demos, _ in prompts) <= K
    if method != "random-pool":
        assert result.calls == len(engine.prompts) - TEST_ROWS
    if method in ("knn", "mmr", "random-pool", "promptpg"):
        assert len(set(map(tuple, tested))) > 1


@pytest.mark.parametrize("task", ["trec", "gsm8k"])
@pytest.mark.parametrize("method", ["auto", "auto-no-probs", "auto-static"])
def test_auto_keeps_to_its_calls_and_says_what_it_chose(run, task, method):
    (result,), engine = run(task, method)
    assert result.calls == len(engine.prompts) - result.test_calls <= 30
    assert result.chose_k and ("demos" in result.chosen or "no model" in result.chosen)
    if method == "auto-static":
        assert result.pool_size is None and "head" not in result.chosen


@pytest.mark.parametrize("task", ["trec", "gsm8k"])
@pytest.mark.parametrize(("method", "demos"), [("gepa", {0}), ("gepa-demos", {K}), ("simba", {*range(K + 1)})])
def test_gepa_and_simba_stay_near_their_calls(run, task, method, demos):
    (result,), engine = run(task, f"{method}@60")
    assert 15 < result.calls == len(engine.prompts) - TEST_ROWS <= 80
    assert len(result.demos) in demos


def test_gepa_asks_a_local_proposer_for_plain_text(run, monkeypatch):
    asked = []

    def write(lm, prompt):
        asked.append(prompt)
        return ["```\nAnswer with care.\n```"]

    def heeding(prompt):
        label = list(bench_tasks.TYPES.values())[scripted.items_in(prompt)[1] % 3]
        return f"<type>\n{label if 'with care' in prompt else 'entity'}\n</type>"

    monkeypatch.setattr(LocalLM, "__call__", write)
    (result,), _ = run("trec", "gepa", reply=heeding, proposer=LocalLM())
    assert (result.instructions, result.score) == ("Answer with care.", 1)
    assert "right answer is type:" in asked[0] and "JSON" not in asked[0]


def test_no_model_makes_no_calls(run):
    (_, result), engine = run("trec", "zero-shot", "no-model")
    assert (result.calls, result.test_calls, len(engine.prompts)) == (0, 0, TEST_ROWS)
    assert "no model" in result.chosen


def test_knn_fewshot_pays_as_it_answers_and_is_not_taken_for_the_bare_program(run, capsys):
    (_, result), engine = run("trec", "zero-shot", "knn-fewshot")
    tested = [demos for demos, query in map(scripted.items_in, engine.prompts) if query >= 5000]
    assert sorted(map(len, tested)) == [0] * TEST_ROWS + [K] * TEST_ROWS
    assert result.calls == 0 and TEST_ROWS < result.test_calls == len(engine.prompts) - TEST_ROWS
    assert capsys.readouterr() == ("", "")


def test_reanchor_asks_twice_a_row_and_needs_written_probabilities(run):
    def reply(prompt):
        if "probabilities" not in prompt:
            return bench_tasks.reply(prompt)
        labels = closed_set(get_task("trec").program().signature.fields["type"].annotation)
        right = list(bench_tasks.TYPES.values())[scripted.items_in(prompt)[1] % 3]
        evidence = {"probabilities": {label: 0.5 if label == right else 0.1 for label in labels}, "confidence": 1}
        return f"<type>\n{json.dumps(evidence)}\n</type>"

    (result,), _ = run("trec", "reanchor", reply=reply)
    assert (result.calls, result.score) == (30, 1)


def test_reanchor_says_why_a_model_that_writes_no_probabilities_ended_it(run):
    with pytest.raises(ModelError, match="probability for each label"):
        run("trec", "reanchor")


def test_the_three_pools_of_feeders_table(run):
    (full, mined, control), _ = run("trec", "random", "feeder", "random-pool", retriever="similar")
    assert full.pool_size == 24 > mined.pool_size == control.pool_size
    assert mined.calls > control.calls == 0


@pytest.mark.parametrize("retriever", ["random", "diverse", "entropy", "inter_prompt"])
def test_a_retriever_serves_the_methods_that_keep_a_pool(run, retriever):
    (explora, subset), _ = run("trec", "explora", "graph-cut", retriever=retriever)
    assert explora.pool_size >= K
    assert subset.pool_size is None


def test_auto_cot_uses_the_models_own_rationales(run):
    (result,), _ = run("gsm8k", "auto-cot")
    assert result.calls >= K
    assert {demo["reasoning"] for demo in result.demos} == {"Count."}


def test_plan_and_solve_gets_room_to_plan_on_a_label_task(run):
    _, engine = run("trec", "plan-and-solve")
    assert all("make a plan" in prompt for prompt in engine.prompts)
    assert {request.config.max_tokens for request in engine.requests} == {256}


def test_votes_sample_each_test_row_until_the_winner_is_safe(run):
    _, engine = run("gsm8k", "bootstrap-rs", votes=5)
    assert sum(scripted.items_in(prompt)[1] >= 5000 for prompt in engine.prompts) == 3 * TEST_ROWS


def test_max_demo_tokens_binds_dspys_optimizers_too(run):
    bound = K * demo_tokens({"question": "What is item 10?", "reasoning": "Count on on on on.", "answer": "1"})
    _, engine = run("gsm8k", "bootstrap-rs", max_demo_tokens=bound)
    assert {demo % 9 for prompt in engine.prompts for demo in scripted.items_in(prompt)[0]} <= set(range(6))


def test_names_are_read_with_their_aliases_and_calls():
    entries = parse_methods(["Zero_Shot", "MIPROv2@4800", "race", "race"])
    assert [entry.planned(600) for entry in entries] == [
        ("zero-shot", None),
        ("mipro", 4800),
        PlannedMethod("race", 600),
    ]


@pytest.mark.parametrize("names", [["lense"], ["random@5"], ["race@0"], ["race@many"], []])
def test_a_bad_name_lists_the_good_ones(names):
    with pytest.raises(InputError, match="race"):
        parse_methods(names)


@pytest.mark.parametrize(
    ("names", "cap", "given", "planned"),
    [
        ("zero-shot random race", None, {}, Sizes(600, 3, 600, 300)),
        ("zero-shot random race", 100_000, {}, Sizes(600, 3, 600, 300)),
        ("zero-shot random race", 1000, {}, Sizes(130, 3, 600, 65)),
        ("zero-shot random race", 300, {}, Sizes(100, 1, 600, 50)),
        ("zero-shot random race", 300, {"votes": 5}, Sizes(30, 1, 600, 15)),
        ("race explora", 1000, {"seeds": 2, "test_size": 50}, Sizes(150, 2, 600, 50)),
        ("race explora", 300, {"seeds": 9, "test_size": 50}, Sizes(60, 9, 600, 50)),
        ("race feeder", 500, {}, Sizes(130, 1, 130, 65)),
        ("race", 300, {"test_size": 300}, Sizes(600, 3, 600, 300)),
    ],
)
def test_sizes_follow_the_cap(names, cap, given, planned):
    assert plan_sizes(parse_methods(names.split()), cap, k=6, **given) == planned
