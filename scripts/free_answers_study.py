"""Run the searches where there are no labels, on simulated models or on a recorded table, and print held-out scores.

    python scripts/free_answers_study.py --checks 155 400          # the table in docs/auto.md
    python scripts/free_answers_study.py --table gsm8k --seeds 200  # once scripts/record_outcomes.py has written it

Checks are the search's own: a run of 600 calls has 400, since the confirmation takes the rest. A simulation says how a
search behaves, and nothing of any real model. On a table, searches check training rows and are scored on test rows.
They can choose only among its sets, and random search has fewer items than its checks would pay for.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
from race_simulator import Checks, Problem, Simulation, free_answers
from race_study import row, run_plain, run_race
from recorded import FOLDER, Table, load

from shotsmith.optimizers.auto import pairwise
from shotsmith.optimizers.auto.heads import Reply
from shotsmith.optimizers.auto.search import Prompt
from shotsmith.optimizers.race.priors import PRIORS
from shotsmith.optimizers.trials import Demos

RETRIEVED, NONE, MANY = (-1,), (-2,), (-3,)  # stand for the prompts that are no static set of the usual size
TASKS = {  # the logit of a static set's accuracy, and what each other kind adds to it
    "demos help, as on GSM8K": (-0.6, {RETRIEVED: 0.0, NONE: -0.7, MANY: 0.0}),
    "demos help a little": (0.4, {RETRIEVED: 0.0, NONE: -0.2, MANY: 0.0}),
    "retrieval adds 15 points": (-0.6, {RETRIEVED: 1.0, NONE: -0.7, MANY: 0.0}),
    "only retrieval works, as on SMCalFlow": (-6.0, {RETRIEVED: 3.8, NONE: -9.0, MANY: 0.7}),
}
WORTH_A_RACE = 60


class Kinds(Simulation):
    """Sets differ as in the simulator, and each other kind of prompt has a shift of its own."""

    def __init__(self, task: str, seed: int) -> None:
        logit, self.shifts = TASKS[task]
        super().__init__(free_answers(logit), seed)

    def logits(self, demos: Demos, held_out: bool) -> np.ndarray:
        if demos not in self.shifts:
            return super().logits(demos, held_out)
        noise = np.random.default_rng([self.seed, 3, -demos[0]]).normal(size=self.item_logits.shape)
        logits = self.item_logits + self.mean + [self.shifts[demos], 0] + noise @ self.effects.noise_root
        return logits[self.items :] if held_out else logits[: self.items]


class Recorded(Problem):
    """Each seed has the table's random sets and its training rows in another order."""

    def __init__(self, table: Table, seed: int) -> None:
        rng = np.random.default_rng([seed, 1])
        train, test = (np.flatnonzero(table.split == split) for split in ("train", "test"))
        order, ids = np.r_[rng.permutation(train), test], {}
        sets = [tuple(ids.setdefault(demo, len(ids)) for demo in demos) for demos in table.demos]
        self.right = dict(zip(sets, table.right[:, order], strict=True))
        self.sets = [sets[index] for index in 1 + rng.permutation(len(sets) - 1)]
        self.gold, self.items, self.labels = np.zeros(len(order), int), len(train), {}
        self.pool, self.k = len(ids), len(self.sets[0])

    def logits(self, demos: Demos, held_out: bool) -> np.ndarray:
        right = self.right[demos][self.items :] if held_out else self.right[demos][: self.items]
        return np.column_stack([right, ~right]).astype(float)


def auto(problem: Problem, checks: int, rng: np.random.Generator) -> float:
    """Auto's two steps: the kinds of prompt, and then a race if a static set leads."""
    check, first = Checks(problem, margins=False), tuple(rng.choice(problem.pool, problem.k, replace=False).tolist())
    prompts = {
        first: Prompt("static", 600, [-1]),  # no item is a demo
        RETRIEVED: Prompt("retrieved", 600),
        NONE: Prompt("none", 100),
        MANY: Prompt("many", 2100),
    }
    listed = list(prompts)

    def replies(trials: list[tuple[int, int]]) -> list[Reply]:
        return [Reply(check([(listed[prompt], item)]).scores[0]) for prompt, item in trials]

    *_, standing = pairwise.search(list(prompts.values()), range(problem.items), replies, checks, rng)
    if standing.race_pays and (left := checks - standing.checks) >= WORTH_A_RACE:
        return race(problem, left, rng)
    return problem.score(listed[standing.ranked[0].prompt])


def race(problem: Problem, checks: int, rng: np.random.Generator) -> float:
    return problem.score(run_race(problem, Checks(problem, margins=False), checks, rng, PRIORS))


def plain(name: str) -> Callable[..., float]:
    return lambda problem, checks, rng: problem.score(run_plain(problem, Checks(problem, False), checks, rng, name))


def average_set(problem: Problem, _: int, rng: np.random.Generator) -> float:
    sets = problem.sets or [tuple(rng.choice(problem.pool, problem.k, replace=False).tolist()) for _ in range(30)]
    return float(np.mean([problem.score(demos) for demos in sets]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--table", help="a recorded task, in place of the simulated ones")
    parser.add_argument("--folder", type=Path, default=FOLDER)
    parser.add_argument("--checks", type=int, nargs="+", default=[400])
    parser.add_argument("--seeds", type=int, default=40)
    parser.add_argument("--first-seed", type=int, default=1000)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    methods: dict[str, Callable[..., float]] = {"the average random set": average_set}
    if arguments.table:
        table = load(arguments.table, arguments.folder)
        problems = {arguments.table: [Recorded(table, seed) for seed in seeds]}
        methods |= {"Race": race, "halving": plain("halving")}
        methods["random search, 4,800"] = lambda problem, _, rng: plain("random-search")(problem, 4800, rng)
    else:
        problems = {task: [Kinds(task, seed) for seed in seeds] for task in TASKS}
        methods |= {"retrieval": lambda problem, *_: problem.score(RETRIEVED), "Auto": auto}
    print(f"| task | checks | {' | '.join(methods)} |\n{'|---' * (len(methods) + 2)}|")
    for task, drawn in problems.items():
        for checks in arguments.checks:
            scores = [
                [
                    method(problem, checks, np.random.default_rng(seed))
                    for seed, problem in zip(seeds, drawn, strict=True)
                ]
                for method in methods.values()
            ]
            print(row(task, np.array(scores), checks), flush=True)


if __name__ == "__main__":
    main()
