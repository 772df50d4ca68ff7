"""CPU time of predict and export, through Python and the command, at the usual size and at ten times that.

    python scripts/deploy_speed.py [features] [scale]

The model is a scripted server in another process, whose time is not counted. The text encoder is the real one.
"""

import os
import resource
import sys
import time
from pathlib import Path
from typing import Any

import dspy
from speed import (
    MODEL,
    THREADS,
    USUAL_ROWS,
    apart,
    connect,
    make_rows,
    run_command,
    server_process,
    table,
    timed,
    write_csv,
)

import shotsmith

KINDS = {"static": (), "retrieving": ("--retriever", "similar")}


def children_seconds() -> float:
    return sum(os.times()[2:4])


def prepare(url: str, labelled: int, new: int, kinds: Any = KINDS) -> tuple[list[dspy.Example], tuple[Any, ...]]:
    rows, model = make_rows(labelled + new), ("--model", MODEL, "--api-base", url, "--max-calls", 10**6)
    write_csv(rows[:labelled], "rows.csv")
    write_csv(rows[labelled:], "new.csv")
    for name in kinds:
        quick = ("--optimizer", "race", "--checks", 10, "--test-size", 2)
        run_command("compile", "rows.csv", *model, *quick, *KINDS[name], "--out", name)
    return rows[labelled:], model


def features_case(url: str, count: int) -> dict[str, tuple[float, float]]:
    rows, model = prepare(url, count, count)
    connect(url)

    def predict(name: str) -> tuple[float, float]:
        def python() -> None:
            shotsmith.load(name).batch(rows, num_threads=THREADS, disable_progress_bar=True)

        words = ("predict", "new.csv", "--exemplars", name, *model)
        return timed(python, time.process_time), timed(lambda: run_command(*words), children_seconds)

    times = {f"predict, {name}{state}": predict(name) for name in KINDS for state in ("", ", cached")}
    exported = timed(lambda: shotsmith.export("retrieving").template, time.process_time)
    return times | {"export": (exported, timed(lambda: run_command("export", "retrieving"), children_seconds))}


def features() -> None:
    sizes = (USUAL_ROWS, 10 * USUAL_ROWS)
    with server_process() as url:
        columns = [apart(features_case, url, size) for size in sizes]
    header = [f"{way}, {size:,} rows" for way in ("Python", "command") for size in sizes]
    rows = [[name, *(f"{each[name][way]:.2f}" for way in (0, 1) for each in columns)] for name in columns[0]]
    table(["CPU seconds", *header], rows)


def scale_case(url: str, count: int) -> list[str]:
    _, model = prepare(url, USUAL_ROWS, count, ["static"])
    words = ("predict", "new.csv", "--exemplars", "static", "--out", "labelled.csv", *model)
    seconds = [timed(lambda: run_command(*words), children_seconds) for _ in range(2)]
    assert Path("labelled.csv").read_text().count(",\n") == count, "every row is answered"
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return [f"{each:,.0f}" for each in (count, *seconds, peak)]


def scale() -> None:
    with server_process() as url:
        rows = [apart(scale_case, url, count) for count in (10_000, 100_000)]
    table(["Rows", "CPU seconds", "From the cache", "Peak MB"], rows)


if __name__ == "__main__":
    for section in sys.argv[1:] or ("features", "scale"):
        {"features": features, "scale": scale}[section]()
