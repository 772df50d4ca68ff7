"""`shotsmith bench` against a scripted server on loopback, whose scores mean nothing."""

import itertools
import json
import sys
import zlib

import bench_tasks
import pytest
from scripted import Server, items_in

from shotsmith.cli.main import main
from shotsmith.errors import InputError, ModelError, StorageError

SMALL = "--k 3 --calls 30 --seeds 1 --train-size 30 --test-size 8"


@pytest.fixture
def server():
    with Server(bench_tasks.reply) as server:
        yield server


@pytest.fixture
def bench(server, tmp_path, monkeypatch):
    """Runs the command with --json. Each `place` has its own results and its own cache."""
    bench_tasks.use_scripted_encoder(monkeypatch)
    monkeypatch.chdir(tmp_path)
    bench_tasks.write_tasks(tmp_path / "data", train=200, test=100)

    def bench(options, place="a", task="trec"):
        shared = f"--data-dir data --model gpt-4o-mini --api-base {server.url} --threads 8 --json"
        result = bench_tasks.bench(task, *f"{shared} --out {place} --cache-dir {place}-cache {options}".split())
        assert result.exit_code == 0, result.output
        return {**json.loads(result.stdout), "said": result.stderr}

    return bench


def outcomes(results):
    return [{name: run[name] for name in run.keys() - {"usd", "seconds"}} for run in results["runs"]]


def test_it_writes_what_it_prints_and_a_rerun_is_free(bench, server, tmp_path):
    results = bench(f"--methods zero-shot,random race {SMALL} --seeds 2")
    assert [row["name"] for row in results["summary"]] == ["zero-shot", "random", "race@30"]
    assert results["complete"] and results["calls_sent"] == server.count
    assert json.loads((tmp_path / "a/results.json").read_text())["runs"] == results["runs"]
    assert results["runs"][1]["demos"][0]["question"] in (tmp_path / "a/report.html").read_text()
    assert bench(f"--methods zero-shot,random race {SMALL} --seeds 2")["runs"] == results["runs"]
    assert server.count == results["calls_sent"]


def test_a_dry_run_sends_and_writes_nothing_and_is_near_the_real_cost(bench, server, tmp_path):
    options = f"--methods zero-shot feeder random-pool halving {SMALL} --seeds 2"
    estimate = bench(f"{options} --dry-run --max-usd 0.0001", task="gsm8k")["estimate"]
    assert "cut short" in estimate["notes"][-1]
    assert server.count == 0 and not (tmp_path / "a").exists()
    assert bench(options, task="gsm8k")["usd"] <= estimate["upper"]["usd"]
    assert estimate["expected"]["calls"] == pytest.approx(server.count, rel=0.25)


def test_auto_chooses_its_number_of_demos_unless_told_and_the_two_are_not_mixed(bench, tmp_path):
    options = f"--methods auto-static {SMALL.removeprefix('--k 3')}"
    (held,), (free,) = bench(f"{options} --k 6")["runs"], bench(options, "b")["runs"]
    assert (len(held["demos"]), held["chose_k"], free["chose_k"]) == (6, False, True)
    assert free["chosen"] in (tmp_path / "b/report.html").read_text()
    with pytest.raises(InputError, match="held to --k"):
        bench(options)


@pytest.mark.parametrize(
    ("options", "task", "why"),
    [
        ("auto --select-model gpt-4o", "trec", "one model's replies"),
        ("reanchor --select-model gpt-4o", "trec", "one model's replies"),
        ("reanchor", "gsm8k", "closed set"),
    ],
)
def test_a_method_that_cannot_run_is_refused_before_any_is_paid_for(bench, server, options, task, why):
    with pytest.raises(InputError, match=why):
        bench(f"{SMALL} --methods random {options}", task=task)
    assert server.count == 0


def test_more_rounds_mine_a_smaller_pool_and_need_their_own_folder(bench):
    options = f"--methods feeder random-pool --retriever similar {SMALL}"
    once, thrice = bench(options), bench(f"{options} --rounds 3", "b")
    assert once["runs"][0]["pool_size"] > thrice["runs"][0]["pool_size"] == thrice["runs"][1]["pool_size"]
    with pytest.raises(InputError, match="rounds was 3"):
        bench(options, "b")


@pytest.mark.parametrize("method", ["race", "feeder", "bootstrap-rs", "mipro", "gepa"])
def test_a_cut_run_counts_every_request_and_resumes_to_the_unbroken_result(bench, server, method):
    options = f"--methods random {method} {SMALL}"
    unbroken = bench(options, "unbroken")
    server.bodies.clear()
    server.latency = 0.05  # so that requests are in flight at the cut
    cut = bench(f"{options} --max-calls 13")
    assert (cut["complete"], len(cut["runs"]), len(cut["missing"])) == (False, 1, 1)
    assert cut["calls_sent"] == server.count == 13
    assert "cut this short" in cut["said"]
    server.latency = 0
    while not (resumed := bench(f"{options} --max-calls 25"))["complete"]:
        assert server.count < unbroken["calls_sent"]
    assert outcomes(resumed) == outcomes(unbroken)
    # A cut search confirms its winner so far, which an unbroken one need not. Nothing is paid for twice.
    assert resumed["calls_sent"] == server.count == len({json.dumps(body) for body in server.bodies})
    assert server.count <= unbroken["calls_sent"] + 5


@pytest.mark.parametrize("method", ["explora", "mipro"])
def test_the_dollar_cap_bounds_the_whole_run(bench, server, method):
    server.usage = (100, 10)
    results = bench(f"--methods zero-shot {method} {SMALL} --price 1,10 --max-usd 0.006")
    assert not results["complete"] and server.count > 8
    assert results["usd"] == pytest.approx(server.count * 0.0002)
    assert results["usd"] <= 0.006


@pytest.mark.parametrize("method", ["bootstrap-rs", "mipro"])
def test_an_outage_is_never_scored(bench, server, tmp_path, method):
    options = f"--methods {method} {SMALL}"
    clean = bench(options, "clean")
    server.bodies.clear()
    server.fault = lambda number, handler: number > 12 and handler.fail(503)
    with pytest.raises(ModelError):
        bench(f"{options} --patience 0")
    saved = json.loads((tmp_path / "a/results.json").read_text())
    assert (saved["complete"], saved["runs"], saved["calls_sent"]) == (False, [], server.count)
    server.fault = lambda number, handler: number % 9 == 0 and handler.fail(503, headers={"Retry-After": "0.01"})
    resumed = bench(options)
    assert outcomes(resumed) == outcomes(clean)
    assert resumed["calls_sent"] == server.count


@pytest.mark.parametrize(
    ("methods", "cap"), [("zero-shot random race", 300), ("race explora feeder mutation bootstrap-rs mipro", 500)]
)
def test_a_modest_cap_is_shared_so_that_every_method_finishes(bench, server, methods, cap):
    results = bench(f"--methods {methods} --max-calls {cap}")
    assert results["complete"] and cap / 3 < server.count <= cap
    assert [row["method"] for row in results["summary"]] == methods.split()
    assert f"Planned: {', '.join(row['name'] for row in results['summary'])}, with" in results["said"]
    assert bench("--methods zero-shot --max-calls 9999")["settings"] == results["settings"]


def test_demos_are_chosen_on_one_model_and_tested_on_another_under_one_cap(bench, server):
    with Server(bench_tasks.reply, usage=(100, 0)) as cheap:
        server.usage = (100, 0)
        options = f"--methods zero-shot race bootstrap-rs {SMALL} --adapter plain --price 10,0 --max-usd 1"
        options += f" --select-model hosted_vllm/small --select-api-base {cheap.url}"
        with pytest.raises(InputError, match="--select-price"):
            bench(options)
        with pytest.raises(InputError, match="price of openai/unheard-of"):
            bench(
                f"{options.replace('zero-shot', '').replace('--price 10,0', '')} --select-price 1,0 --model unheard-of"
            )
        assert server.count == cheap.count == 0
        results = bench(f"{options} --select-price 1,0")
    assert results["usd"] == pytest.approx(server.count * 0.001 + cheap.count * 0.0001)
    for each, is_test in ((server, True), (cheap, False)):
        assert {items_in(str(body["messages"]))[1] >= 5000 for body in each.bodies} == {is_test}
        assert not any("<type>" in str(body) for body in each.bodies)


def test_manual_demos_come_from_a_file_and_may_not_change(bench, server, tmp_path):
    options = f"--methods manual --manual-demos demos.csv {SMALL}"
    (tmp_path / "demos.csv").write_text("question,type\n[red]item 900,human\nitem 901,location\n")
    assert bench(options)["runs"][0]["demos"][0] == {"question": "[red]item 900", "type": "human"}
    assert items_in(str(server.bodies[0]["messages"]))[0] == [900, 901]
    assert bench(options)["complete"]
    (tmp_path / "demos.csv").write_text("question,type\nitem 903,human\n")
    with pytest.raises(InputError, match="manual demos differ"):
        bench(options)
    with pytest.raises(InputError, match="no reasoning and no answer"):
        bench(options, "b", "gsm8k")


@pytest.mark.parametrize(
    "change", ["--k 2", "--test-size 9", "--votes 3", "--adapter chat", "--temperature 1", "--reasoning-effort low"]
)
def test_other_settings_in_the_same_folder_are_refused(bench, change):
    bench(f"{SMALL} --max-calls 1")
    with pytest.raises(InputError, match="other settings"):
        bench(f"{SMALL} {change}")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--methods zero-shot manual", "--manual-demos"),
        ("--methods manual --manual-demos absent.csv", "absent.csv"),
        ("--k 40", "larger than the pool"),
        ("--methods zero-shot mipro --train-size 6", "--train-size"),
        ("--max-demo-tokens 2", "--max-demo-tokens"),
        ("--retriever best", "similar"),
        ("--methods zero-shot gepa --proposer none", "--proposer none"),
        ("--instructions Guess", "--program"),
        ("--select-price 1,1", "--select-model"),
        ("--data-dir nowhere", "nowhere"),
        ("--max-calls 0", "too small"),
        ("--seeds 1000", "--max-calls"),
        ("--out data/trec/TREC_10.label", "Cannot write"),
    ],
)
def test_a_mistake_is_refused_before_any_call(bench, server, options, message):
    with pytest.raises((InputError, StorageError), match=message):
        bench(f"{SMALL} {options}")
    assert server.count == 0


def test_a_mistake_ends_with_a_message_and_no_traceback(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["shotsmith", "bench", "[red]trek"])
    with pytest.raises(SystemExit) as stop:
        main()
    assert stop.value.code == 2
    assert capsys.readouterr().err.startswith("Error: There is no task named '[red]trek'")


def test_the_page_of_a_compiled_result_in_the_same_folder_stays(bench, tmp_path):
    (tmp_path / "a").mkdir()
    (page := tmp_path / "a/report.html").write_text(compiled := "<title>shotsmith result: a model</title>")
    assert "bench-report.html" in bench(f"{SMALL} --methods zero-shot")["said"]
    assert page.read_text() == compiled and "trec" in (tmp_path / "a/bench-report.html").read_text()


@pytest.mark.parametrize("method", ["gepa@90", "gepa-demos@90", "simba@200", "auto-static@250"])
def test_a_proposer_writes_the_instructions_under_the_same_cap_and_may_not_change(bench, server, method):
    def heeding(prompt):
        """Right under the new text, and otherwise on some of its requests."""
        right = "with care" in prompt or zlib.crc32(f"{prompt} {next(draws) * ('simba' in method)}".encode()) % 3 == 0
        label = list(bench_tasks.TYPES.values())[items_in(prompt)[1] % 3] if right else "entity"
        return f"<type>\n{label}\n</type>"

    def writing(prompt):
        return "```\nAnswer with care.\n```" if "auto" in method else bench_tasks.reply(prompt)

    draws = itertools.count()
    with Server(heeding) as student, Server(writing) as writer:
        options = f"--methods {method} {SMALL} --train-size 150 --api-base {student.url} --threads 1 --max-usd 1"
        named = f"{options} --proposer writer --proposer-api-base {writer.url} --proposer-price 1,1"
        upper = bench(f"{named} --dry-run")["estimate"]["upper"]
        results = bench(named)
    (run,) = results["runs"]
    assert "with care" in run["instructions"] and run["proposer"] == "openai/writer"
    assert results["summary"][0]["score"] == 1
    assert 0 < writer.count == results["calls_sent"] - student.count
    assert results["calls_sent"] <= upper["calls"] and results["usd"] <= upper["usd"]
    with pytest.raises(InputError, match="proposer was openai/writer"):
        bench(options)
