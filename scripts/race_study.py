"""Run Race beside plain searches on simulated and replayed models, and print a table of held-out scores.

    python scripts/race_study.py                     # the table in docs/race.md
    python scripts/race_study.py --tasks sst5 trec --methods race@400 "race@400 optimism=1 covering_share=0.3"

A method is race, race-no-probs, halving, mutation, random-search, lens or case, with its checks after "@", or random.
After it may come `k=N`, and for Race `rounds=N` and any settings of shotsmith/optimizers/race/priors.py. Tune on
other seeds than you report. LENS makes new sets, so it needs a simulated task. CASE embeds the rows, so it needs a
replayed one.
`uneven` and `uneven-no-probs` are Race as Auto runs it on a few labels, where `k=None` is the default.
"""

import argparse
import ast
import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from race_simulator import TASKS, Checks, Problem
from scipy.special import log_softmax, stdtrit

from shotsmith.benchmarks.baselines.case import case
from shotsmith.benchmarks.baselines.halving import halving
from shotsmith.benchmarks.baselines.lens import lens, relative_loss
from shotsmith.benchmarks.baselines.mutation import mutation
from shotsmith.benchmarks.tasks import get_task
from shotsmith.models.encoder import DEFAULT_ENCODER, encode_cached
from shotsmith.optimizers.race.priors import PRIORS, UNEVEN, Priors
from shotsmith.optimizers.race.search import race
from shotsmith.optimizers.trials import Demos, Scores, ScoreTrials, Trial
from shotsmith.programs.content import text_of

METHODS = ["race@400", "race-no-probs@400", "race@600", "random", "halving@400", "mutation@400", "random-search@4800"]


def random_search(
    check: ScoreTrials, *, pool: int, items: int, k: int, checks: int, rng: np.random.Generator
) -> list[list[Demos]]:
    """DSPy's scheme, as the benchmark sizes it: every random set on the same items."""
    asked = range(min(items, round(1.7 * math.sqrt(checks))))
    sets = [tuple(rng.choice(pool, k, replace=False).tolist()) for _ in range(checks // len(asked))]
    return [sorted(sets, key=lambda demos: -check([(demos, item) for item in asked]).scores.sum())]


RACES = {"race": PRIORS, "uneven": UNEVEN}
PLAIN = {"halving": halving, "mutation": mutation, "random-search": random_search}


def run_race(
    problem: Problem, check: Checks, checks: int, rng: np.random.Generator, priors: Priors, rounds: float = math.inf
) -> Demos:
    if problem.sets:
        priors = replace(priors, first_proposals=0, proposals=0, mutants=0)
    *_, last = race(
        check,
        pool=problem.pool,
        items=problem.items,
        k=problem.k,
        remaining=lambda: checks - len(check.made),
        rng=rng,
        starts=problem.sets,
        most_rounds=rounds,
        lengths=problem.lengths,
        priors=priors,
        **problem.labels,
    )
    return last.ranking[0]


def run_plain(problem: Problem, check: Checks, checks: int, rng: np.random.Generator, name: str) -> Demos:
    # On a replay, the search draws whole recorded sets, as sets of one.
    pool, k = (len(problem.sets), 1) if problem.sets else (problem.pool, problem.k)

    def whole(demos: Demos) -> Demos:
        return problem.sets[demos[0]] if problem.sets else demos

    def check_whole(trials: Sequence[Trial]) -> Scores:
        return check([(whole(demos), item) for demos, item in trials])

    if name == "random":
        return whole(tuple(rng.choice(pool, k, replace=False).tolist()))
    *_, ranking = PLAIN[name](check_whole, pool=pool, items=problem.items, k=k, checks=checks, rng=rng)
    return whole(ranking[0])


def run_lens(problem: Problem, check: Checks, checks: int, rng: np.random.Generator) -> Demos:
    if problem.sets:
        raise SystemExit("LENS checks single demos and new sets, which no table holds. Choose a simulated task.")

    def losses(trials: Sequence[Trial]) -> np.ndarray:
        scores = check(trials).scores
        if not problem.labels:
            return 1 - scores
        logprobs = functools.cache(lambda demos: log_softmax(problem.logits(demos, held_out=False), axis=1))
        return np.array([relative_loss(logprobs(demos)[item], problem.gold[item]) for demos, item in trials])

    labels = problem.labels.get("pool_labels", np.zeros(problem.pool, dtype=int))
    *_, ranking = lens(check, losses, labels=labels, items=problem.items, k=problem.k, checks=checks, rng=rng)
    return ranking[0]


def run_case(problem: Problem, check: Checks, checks: int, rng: np.random.Generator, data_dir: Path | None) -> Demos:
    """The recorded sets stand in for its own, which take one row from each cluster."""
    if not problem.sets:
        raise SystemExit("CASE embeds the rows, and simulated ones have no text. Choose a replayed task.")
    task, *numbers = problem.rows
    texts = training_texts(task, data_dir)
    pool, items = (encode_cached([texts[row] for row in rows], DEFAULT_ENCODER) for rows in numbers)
    *_, ranking = case(check, problem.sets, pool @ items.T, checks=checks, rng=rng)
    return ranking[0]


@functools.cache
def training_texts(task: str, data_dir: Path | None) -> list[str]:
    return [text_of(row, row.inputs()) for row in get_task(task).load(data_dir).train]


def run(task: str, method: str, seed: int, data_dir: Path | None = None) -> tuple[float, int]:
    """The winner's held-out score, and the checks that found it."""
    head, *changes = method.split()
    name, _, checks = head.partition("@")
    settings = {key: ast.literal_eval(value) for key, value in (change.split("=") for change in changes)}
    problem = TASKS[task](seed, **{"k": settings.pop("k")} if "k" in settings else {})
    check, rng = Checks(problem, margins=name in RACES), np.random.default_rng(seed)
    if priors := RACES.get(name.removesuffix("-no-probs")):
        rounds = settings.pop("rounds", math.inf)
        winner = run_race(problem, check, int(checks), rng, replace(priors, **settings), rounds)
    elif name == "lens":
        winner = run_lens(problem, check, int(checks), rng)
    elif name == "case":
        winner = run_case(problem, check, int(checks), rng, data_dir)
    else:
        winner = run_plain(problem, check, int(checks or 0), rng, name)
    return problem.score(winner), len(check.made)


def row(title: str, scores: np.ndarray, spent: float) -> str:
    """The first method's mean, and each other's paired difference from it with a 95% interval, from [method, seed]."""
    gaps, seeds = scores[1:] - scores[0], scores.shape[1]
    errors = stdtrit(seeds - 1, 0.975) * gaps.std(axis=1, ddof=1) / math.sqrt(seeds)
    cells = [f"{gap:+.1f} ± {error:.1f}" for gap, error in zip(gaps.mean(axis=1), errors, strict=True)]
    return f"| {title} | {spent:.0f} | {scores[0].mean():.1f} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--methods", nargs="+", default=METHODS, help="the others are compared with the first")
    parser.add_argument("--seeds", type=int, default=60)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--data-dir", type=Path, help="holds the rows that CASE embeds. By default they are downloaded")
    arguments = parser.parse_args()
    methods, seeds = arguments.methods, range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    print(f"| task | checks made | {' | '.join(methods)} |\n{'|---' * (len(methods) + 2)}|")
    results = []
    for task in arguments.tasks:
        results.append(
            np.array([[run(task, method, seed, arguments.data_dir) for seed in seeds] for method in methods])
        )
        print(row(task, results[-1][..., 0], results[-1][0, :, 1].mean()), flush=True)
    means = np.mean(results, axis=0)
    print(row("mean", means[..., 0], means[0, :, 1].mean()))


if __name__ == "__main__":
    main()
