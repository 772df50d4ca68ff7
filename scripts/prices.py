"""What batches and cache marks take off a compile's bill, on a scripted server that charges the published prices.

    python scripts/prices.py [batches] [marks] [--seeds 3] [--checks 1000]

The dollars are the server's own sum. No hosted API is called, and no figure here says anything of accuracy.
"""

import argparse
import logging
import os
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import dspy
import scripted
from hosted import CLAUDE, GPT, Provider, long_rows

import shotsmith

ROWS, K = 300, 4
DEMO_TOKENS = 4000


def compiled_on(name: str, model: str, *, long: bool = False, **settings: Any) -> Provider:
    """The server after one compile. Long demos are checked on short rows, so that they are most of each prompt."""
    train = long_rows(ROWS, DEMO_TOKENS // K) if long else scripted.make_rows(ROWS)
    valset = scripted.make_rows(ROWS, ROWS) if long else None
    with Provider() as server, tempfile.TemporaryDirectory() as folder:
        settings |= {"k": K, "lm": server.lm(model), "cache_dir": folder, "embedder": scripted.embed, "progress": False}
        search = getattr(shotsmith, name)(scripted.exact, **settings)
        search.compile(dspy.Predict(scripted.Colour), train, valset=valset)
    return server


def row(title: str, before: list[float], after: list[Provider]) -> None:
    old, new = statistics.mean(before), statistics.mean(server.usd for server in after)
    shares = [server.usd / usd for server, usd in zip(after, before, strict=True)]
    share = f"{new / old:.0%} ({min(shares):.0%} to {max(shares):.0%})"
    print(f"| {title} | ${old:.4f} | ${new:.4f} | {share} | {max(server.waits for server in after)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=["batches", "marks"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--checks", type=int, default=1000)
    options = parser.parse_args()
    logging.disable(logging.WARNING)

    def runs(name: str, model: str, **settings: Any) -> list[Provider]:
        return [compiled_on(name, model, seed=seed, checks=options.checks, **settings) for seed in range(options.seeds)]

    print("| Compile | Without | With | Share (range over seeds) | Waits |\n| --- | --- | --- | --- | --- |")
    for name, model in (("Race", GPT), ("Auto", CLAUDE)) if "batches" in options.sections else ():
        direct = [server.usd for server in runs(name, model)]
        row(f"{name} on {model}, by batch", direct, runs(name, model, batch=True))
    for name in ("Race", "Auto") if "marks" in options.sections else ():
        marked = runs(name, CLAUDE, long=True)  # marks change no prompt, so one run gives both bills
        row(f"{name} on {CLAUDE}, {DEMO_TOKENS:,} tokens of demos marked", [each.list_usd for each in marked], marked)


if __name__ == "__main__":
    main()
