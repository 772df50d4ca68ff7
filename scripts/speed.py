"""Time shotsmith's own work: every feature, through Python and the command, at the usual size and at ten times that.

    python scripts/speed.py [overhead] [features] [scale] [retrieval] [help] [finetune]

The model is a scripted server in another process, so no figure here says anything of accuracy. Each case runs in a
fresh process with an empty cache. Run it on an idle machine.
"""

import csv
import gc
import json
import logging
import multiprocessing
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from timeit import timeit
from typing import Any

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import dspy
import numpy as np
import scripted

import shotsmith
from shotsmith.programs.retrieval import Retrieval, Retriever

MODEL = "openai/gpt-4o-mini"
SMALL_MODEL = "local/HuggingFaceTB/SmolLM2-135M-Instruct"
OPTIMIZERS = ("Auto", "Race", "Explora", "Feeder")
USUAL_ROWS, THREADS, LATENCY = 300, 32, 0.1
WORDS = ["order", "parcel", "late", "refund", "card", "login", "broken", "invoice", "size", "app", "email", "twice"]
SPAWN = multiprocessing.get_context("spawn")


def make_rows(count: int) -> list[dspy.Example]:
    rng = random.Random(count)
    texts = (f"item {number} {' '.join(rng.choices(WORDS, k=10))}" for number in range(count))
    return [dspy.Example(question=t, answer=scripted.gold(n)).with_inputs("question") for n, t in enumerate(texts)]


def serve(latency: float, addresses: Any) -> None:
    server = scripted.Server(latency=latency)
    addresses.put(server.url)
    server.serve_forever()


@contextmanager
def server_process(latency: float = 0.0) -> Iterator[str]:
    addresses = SPAWN.Queue()
    process = SPAWN.Process(target=serve, args=(latency, addresses), daemon=True)
    process.start()
    try:
        yield addresses.get()
    finally:
        process.terminate()


def apart(case: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, SPAWN) as pool, tempfile.TemporaryDirectory() as folder:
        return pool.submit(in_folder, folder, case, *arguments).result()


def in_folder(folder: str, case: Callable[..., Any], *arguments: Any) -> Any:
    os.chdir(folder)
    os.environ |= {"SHOTSMITH_CACHE_DIR": f"{folder}/cache", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    dspy.configure_cache(disk_cache_dir=f"{folder}/dspy")
    logging.disable(logging.WARNING)
    return case(*arguments)


def connect(url: str, **settings: Any) -> dspy.LM:
    lm = dspy.LM(MODEL, api_base=url, api_key="none", model_type="chat", **settings)
    dspy.configure(lm=lm)
    dspy.Predict(scripted.Colour)(question="item 0")  # imports, and the price table
    return lm


def timed(work: Callable[[], Any], clock: Callable[[], float] = time.perf_counter) -> float:
    gc.collect()  # or one case pays for another's garbage
    start = clock()
    work()
    return clock() - start


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def optimizer(name: str, **settings: Any) -> Any:
    return getattr(shotsmith, name)(scripted.exact, progress=False, **settings)


def run_command(*words: Any) -> bytes:
    return subprocess.run([sys.executable, "-m", "shotsmith", *map(str, words)], check=True, capture_output=True).stdout


def write_csv(rows: list[dspy.Example], path: str) -> None:
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows([("question", "answer"), *((row.question, row.answer) for row in rows)])


def spread(values: list[float], digits: int = 2) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def table(header: list[str], rows: list[list[Any]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)


def python_features(url: str, count: int) -> dict[str, float]:
    lm, rows, program = connect(url), make_rows(count), dspy.Predict(scripted.Colour)
    optimizer("Explora", rounds=0, top=1, others=0).compile(program, rows[:8])  # loads the encoder
    budget, made = shotsmith.Budget(calls=10**6), {}

    def compiling(name: str, **settings: Any) -> Callable[[], None]:
        return lambda: made.update({name: optimizer(name, cache_dir=name, **settings).compile(program, rows)})

    def scoring(program: dspy.Module, rows: list[dspy.Example]) -> None:
        shotsmith.compare({"": program}, rows, scripted.exact, budget=budget, progress=False)

    features = {
        "compile, Auto": compiling("Auto"),
        "compile, Auto, static": lambda: optimizer("Auto", static=True, cache_dir="static").compile(program, rows),
        "compile, Race": compiling("Race"),
        "compile, Race, cached": compiling("Race"),
        "compile, Explora": compiling("Explora"),
        "compile, Feeder with retrieval": compiling("Feeder", retriever="similar"),
        "mine": lambda: optimizer("Feeder").mine(program, rows),
        "eval": lambda: [scoring(each, rows) for each in (program, made["Race"])],
        "eval, 5 votes": lambda: scoring(shotsmith.SelfConsistency(made["Race"], n=5), rows),
        "transfer": lambda: shotsmith.transfer(
            made["Race"], to=lm, metric=scripted.exact, valset=rows, cache_dir="transfer", progress=False
        ),
        "estimate": lambda: optimizer("Race").estimate(program, rows),
    }
    return {name: timed(work) for name, work in features.items()}


def command_features(url: str, count: int) -> dict[str, float]:
    rows = make_rows(2 * count)
    write_csv(rows[:count], "rows.csv")
    write_csv(rows[count:], "new.csv")
    model, big = ("--model", MODEL, "--api-base", url), ("--max-calls", 10**6)
    commands = {
        "compile, Auto": ("compile", "rows.csv", "--cache-dir", "auto"),
        "compile, Auto, static": ("compile", "rows.csv", "--static", "--cache-dir", "static"),
        "compile, Race": ("compile", "rows.csv", "--optimizer", "race", "--out", "race"),
        "compile, Race, cached": ("compile", "rows.csv", "--optimizer", "race", "--out", "race"),
        "compile, Explora": ("compile", "rows.csv", "--optimizer", "explora"),
        "compile, Feeder with retrieval": ("compile", "rows.csv", "--optimizer", "feeder", "--retriever", "similar"),
        "mine": ("mine", "rows.csv", "--cache-dir", "mine"),
        "eval": ("eval", "new.csv", "--exemplars", "race"),
        "eval, 5 votes": ("eval", "new.csv", "--exemplars", "race", "--votes", 5, *big),
        "transfer": ("transfer", "race", "rows.csv", "--cache-dir", "transfer"),
        "estimate": ("compile", "rows.csv", "--dry-run"),
        "bench": ("bench", "rows.csv", "--seeds", 1, "--test-size", count // 3, "--out", "bench", *big),
    }
    times = {name: timed(lambda words=words: run_command(*words, *model)) for name, words in commands.items()}
    return times | {"cache": timed(lambda: run_command("cache"))}


def features() -> None:
    sizes = (USUAL_ROWS, 10 * USUAL_ROWS)
    with server_process() as url:
        columns = [apart(case, url, size) for case in (python_features, command_features) for size in sizes]
    header = [f"{way}, {size:,} rows" for way in ("Python", "command") for size in sizes]
    rows = [[name, *(f"{each[name]:.1f}" if name in each else "" for each in columns)] for name in columns[-1]]
    table(["Seconds", *header], rows)


def overhead_case(url: str, has_labels: bool, seed: int) -> list[float]:
    """A whole Race, and then the same compile from the cache beside as many hits under `dspy.Evaluate`."""
    connect(url)
    rows, program = make_rows(200), dspy.Predict(scripted.Colour if has_labels else "question -> answer")
    optimizer("Race", k=4, checks=8, cache_dir="warm").compile(program, rows[:20])  # imports
    search = optimizer("Race", k=4, checks=2000, num_threads=THREADS, seed=seed)
    gc.collect()
    clocks = np.array([time.perf_counter(), time.process_time()])
    compiled = search.compile(program, rows)
    (seconds, own), calls = [time.perf_counter(), time.process_time()] - clocks, search.report.calls

    def evaluate(devset: list[dspy.Example]) -> None:
        dspy.Evaluate(devset=devset, metric=scripted.exact, num_threads=THREADS)(compiled)

    evaluate(rows)
    rerun = timed(lambda: search.compile(program, rows), time.process_time)
    assert not search.report.calls
    hits = timed(lambda: evaluate(list(islice(cycle(rows), calls))), time.process_time)
    return [calls, seconds / (calls * LATENCY / THREADS), 1e3 * own / calls, rerun, hits, rerun / hits]


def overhead() -> None:
    with server_process(LATENCY) as url:
        runs = np.array([[apart(overhead_case, url, labels, seed) for labels in (True, False)] for seed in range(3)])
    names = [
        "Calls",
        "Time over calls x latency / threads",
        "CPU ms a call",
        "CPU s of a rerun from the cache",
        "CPU s of as many hits under dspy.Evaluate",
        "The rerun over those hits",
    ]
    rows = [[name, *(spread(list(each), 2 * bool(i)) for each in runs.T[i])] for i, name in enumerate(names)]
    table(["A Race of 2,000 checks (200 rows, k=4, 100 ms, 32 threads)", "Labels", "Free text"], rows)


def scale_case(name: str, count: int) -> list[str]:
    rows, first = make_rows(count), []

    def reply(prompt: str) -> str:
        if len(first) < 2:
            first.append(time.perf_counter() - start)
        engine.prompts.clear()
        engine.requests.clear()
        return scripted.learner(prompt)

    engine = scripted.Engine(reply)
    budget = shotsmith.Budget(calls=10**6) if name == "Feeder" else None
    search = optimizer(name, lm=dspy.LM("scripted/model", engine=engine), budget=budget)
    start = time.perf_counter()
    search.compile(dspy.Predict(scripted.Colour), rows)
    seconds = time.perf_counter() - start
    counts = (search.report.calls, json.loads(run_command("cache", "--json"))["embeddings"], peak_megabytes())
    return [name, f"{count:,}", *(f"{each:.1f}" for each in (*first, seconds)), *(f"{each:,.0f}" for each in counts)]


def scale() -> None:
    rows = [apart(scale_case, name, count) for name in OPTIMIZERS for count in (10_000, 100_000)]
    table(
        ["Optimizer", "Rows", "First request, s", "Second, s", "In all, s", "Calls", "Rows embedded", "Peak MB"], rows
    )


def retrieval_case(method: str, count: int) -> str:
    vectors = np.random.default_rng(0).normal(size=(count, 384)).astype(np.float32)
    pool = [dict(row) for row in make_rows(count)]

    def look_up(texts: list[str]) -> np.ndarray:
        return vectors if len(texts) > 1 else vectors[[len(texts[0])]]

    retrieve = Retriever(Retrieval(method=method, k=6, inputs=["question"], embedder=look_up, pool=pool))
    retrieve({"question": "warm up"})
    return spread([1e3 * timeit(lambda n=n: retrieve({"question": "x" * n}), number=1) for n in range(1, 101)], 1)


def retrieval() -> None:
    sizes = (10_000, 100_000)
    rows = [[m, *(apart(retrieval_case, m, size) for size in sizes)] for m in ("similar", "diverse", "random")]
    table(["ms a query, apart from encoding it", *(f"pool of {size:,}" for size in sizes)], rows)


def help() -> None:
    table(["Command", "Seconds"], [["--help", spread([timed(lambda: run_command("--help")) for _ in range(10)])]])


def finetune_case(count: int, through_python: bool) -> str:
    rows = make_rows(count)
    if not through_python:
        write_csv(rows, "rows.csv")
        words = ("finetune", "rows.csv", "--model", SMALL_MODEL, "--out", "tuned", "--epochs", 1, "--test-size", 0)
        return f"{timed(lambda: run_command(*words)):.0f}"
    dspy.configure(adapter=shotsmith.PlainAdapter())
    settings = {"lm": shotsmith.LocalLM(SMALL_MODEL), "out": "tuned", "epochs": 1, "progress": False}
    return f"{timed(lambda: shotsmith.finetune(dspy.Predict(scripted.Colour), rows, scripted.exact, **settings)):.0f}"


def finetune() -> None:
    rows = [[count, *(apart(finetune_case, count, python) for python in (True, False))] for count in (30, 300)]
    table(["Rows mined and tuned on, with the real 135M model", "Python, s", "command, s"], rows)


SECTIONS = {each.__name__: each for each in (overhead, features, scale, retrieval, help, finetune)}

if __name__ == "__main__":
    for section in sys.argv[1:] or SECTIONS:
        SECTIONS[section]()
