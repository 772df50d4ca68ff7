"""What batches and cache marks take off a compile's bill, on a scripted server that charges the published prices.

    python scripts/prices.py [batches] [marks] [--seeds 3] [--checks 1000]

The dollars are the server's own sum. No hosted API is called, and no figure here says anything of accuracy.
"""

import argparse
import logging
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import dspy
import scripted
from dspy.lm15 import CacheConfig
from hosted import CLAUDE, GPT, Provider, long_rows

import shotsmith

ROWS, K = 300, 4
DEMO_TOKENS = 4000


def bill(name: str, model: str, *, long: bool = False, marks: bool = True, **settings: Any) -> tuple[float, int]:
    """A compile's dollars and waits. Long demos are checked on short rows, so that they are most of each prompt."""
    train = long_rows(ROWS, DEMO_TOKENS // K) if long else scripted.make_rows(ROWS)
    valset = scripted.make_rows(ROWS, ROWS) if long else None
    with Provider() as server, tempfile.TemporaryDirectory() as folder:
        lm = server.lm(model, **({} if marks else {"prompt_cache": CacheConfig(mode="off")}))
        settings |= {"k": K, "lm": lm, "cache_dir": folder, "embedder": scripted.embed, "progress": False}
        getattr(shotsmith, name)(scripted.exact, **settings).compile(
            dspy.Predict(scripted.Colour), train, valset=valset
        )
    return server.usd, server.waits


def compare(title: str, seeds: int, before: dict[str, Any], after: dict[str, Any], **settings: Any) -> None:
    runs = [[bill(seed=seed, **settings, **side) for side in (before, after)] for seed in range(seeds)]
    old, new = (sum(run[side][0] for run in runs) / seeds for side in (0, 1))
    shares, waits = [run[1][0] / run[0][0] for run in runs], max(run[1][1] for run in runs)
    share = f"{new / old:.0%} ({min(shares):.0%} to {max(shares):.0%})"
    print(f"| {title} | ${old:.4f} | ${new:.4f} | {share} | {waits} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=["batches", "marks"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--checks", type=int, default=1000)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    print("| Compile | Without | With | Share (range over seeds) | Waits |\n| --- | --- | --- | --- | --- |")
    for name, model in (("Race", GPT), ("Auto", CLAUDE)) if "batches" in options.sections else ():
        sides = {"batch": False}, {"batch": True}
        compare(f"{name} on {model}, by batch", options.seeds, *sides, name=name, model=model, checks=options.checks)
    for name in ("Race", "Auto") if "marks" in options.sections else ():
        title, sides = (
            f"{name} on {CLAUDE}, {DEMO_TOKENS:,} tokens of demos marked",
            ({"marks": False}, {"marks": True}),
        )
        compare(title, options.seeds, *sides, name=name, model=CLAUDE, long=True, checks=options.checks)


if __name__ == "__main__":
    main()
