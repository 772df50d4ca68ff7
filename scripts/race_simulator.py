"""Simulated and replayed models, on which a search runs in a fraction of a second. scripts/race_study.py uses them.

A simulated model's logits for a set of demos on an item are

    gain(set) * logits(item) + shift(set) + noise(set, item)

and `fit` sizes each term from a table that scripts/record_logprobs.py wrote.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import recorded
from recorded import read_lines
from scipy.special import expit

from shotsmith.optimizers.trials import Demos, Scores, Trial

FOLDER = Path(__file__).parents[1] / "docs" / "results" / "logprobs"
HELD_OUT = 2000  # fresh items that score a simulated search's winner
USUAL_SIZE = 6
RIDGE = 3
DEMOS_SHARE = 0.5  # of the variance of a set's shift and gain is the sum of its demos' own. The tables cannot size it.


@dataclass(frozen=True)
class Effects:
    """A model on a task. A `root` turns standard normal noise into noise with the term's covariance."""

    frequencies: np.ndarray  # [label]
    means: np.ndarray  # [gold label, label] of the items' logits
    item_root: np.ndarray
    label_shifts: np.ndarray  # [demos' label, label] for each unit of the logarithm of the demos' count
    shift_root: np.ndarray
    gain_sd: float
    size_gain: float  # for each unit of the logarithm of the set's size
    noise_root: np.ndarray
    length_shift: float = 0.0  # of the first label, for demos that are one SD longer
    labelled: bool = True  # whether the search sees labels and margins, or only scores
    graded: bool = False
    rows: int = 500  # what the confirmation leaves of 600. Two thirds are items, and the rest is the pool.
    k: int = USUAL_SIZE


@functools.cache
def fit(task: str) -> Effects:
    plan, *sets = read_lines(FOLDER / f"{task}.jsonl")
    gold, labels = np.array(plan["gold"]), len(plan["labels"])
    tables = [_centred(np.array(each["logprobs"]), axis=1) for each in sets]
    items = np.mean([_centred(table) for table in tables if len(table) == len(gold)], axis=0)

    gains, gain_errors, shifts, residuals = [], [], [], []
    for table in tables:
        x, y = _centred(items[: len(table)]), _centred(table)
        gains.append((x * y).sum() / (x * x).sum())
        shifts.append((table - gains[-1] * items[: len(table)]).mean(axis=0))
        residuals.append(y - gains[-1] * x)
        gain_errors.append(((x * residuals[-1]).sum(axis=1) ** 2).sum() / (x * x).sum() ** 2)
    counts = np.array([_log_counts(each["gold"], labels) for each in sets])
    # Ridge regression, shrunk towards one slope by which each label shifts only itself.
    x, identity = _centred(counts), np.eye(labels)
    slope, inverse = (x * shifts).sum() / (x * x).sum(), np.linalg.inv(x.T @ x + RIDGE * identity)
    label_shifts = slope * identity + inverse @ x.T @ (shifts - slope * x)
    shifts = shifts - counts @ label_shifts
    sizes = np.log([len(each["demos"]) / USUAL_SIZE for each in sets])
    size_gain, gain = np.linalg.lstsq(np.c_[sizes, np.ones(len(sets))], gains)[0]
    gain_variance = np.var(gains - size_gain * sizes, ddof=1) - np.mean(gain_errors)

    # A label that no item has is left out of the simulated rows.
    means = np.array([items[gold == label].sum(axis=0) / max(1, sum(gold == label)) for label in range(labels)])
    frequencies = plan["counts"] * np.isin(range(labels), gold)
    return Effects(
        frequencies=frequencies / frequencies.sum(),
        means=gain * means + shifts.mean(axis=0),
        item_root=gain * _root(items - means[gold], fitted=labels),
        label_shifts=label_shifts,
        shift_root=_root(_centred(shifts), fitted=1 + np.trace(inverse @ x.T @ x)),
        gain_sd=np.sqrt(max(0, gain_variance)) / gain,
        size_gain=size_gain / gain,
        noise_root=_root(np.concatenate(residuals), fitted=2 * len(sets)),
    )


def many_labels(like: Effects, labels: int = 41) -> Effects:
    """Labels with Zipf's frequencies, and terms of the same sizes as in `like`."""
    frequencies = 1 / np.arange(1, labels + 1)
    roots = {name: getattr(like, name) for name in ("item_root", "shift_root", "noise_root")}
    roots = {name: np.sqrt((root**2).sum() / len(root)) * np.eye(labels) for name, root in roots.items()}
    shifts, means = like.label_shifts.diagonal().mean() * np.eye(labels), 2 * roots["item_root"]
    return replace(like, frequencies=frequencies / frequencies.sum(), means=means, label_shifts=shifts, **roots)


def two_labels() -> Effects:
    """A model that nearly always gives one label, and that only some sets teach the task, as in the table for SUBJ.

    That table has too few items for `fit`, so these are its means and deviations of the labels' gap, rounded.
    """
    gap = np.diag([0.0, 1.0])
    means = np.array([[0, -2.1], [0, -1.6]])
    return Effects(np.array([0.5, 0.5]), means, 0.3 * gap, 0 * gap, 0.8 * gap, 1.2, 0.8, 0.3 * gap)


def free_answers(accuracy_logit: float = 0.0, graded: bool = False) -> Effects:
    """Right is label 0. Sets differ by about 4 points, and items far more, as a small model's do on GSM8K."""
    right = np.diag([1.0, 0.0])
    means = accuracy_logit * right
    return Effects(
        right[0], means, 2 * right, 0 * right, 0.25 * right, 0, 0, 1.4 * right, labelled=False, graded=graded
    )


class Problem:
    """What a search is given, and the held-out score of its winner."""

    pool: int
    items: int
    k: int
    gold: np.ndarray  # of the items, and then of the held-out ones
    labels: dict[str, np.ndarray]  # Race's arguments
    sets: Sequence[Demos] = ()  # the only ones that can be checked, if any are listed
    lengths: np.ndarray | None = None
    graded = False
    rows: tuple[str, Sequence[int], Sequence[int]]  # of a replay: its task, and the pool's and items' training rows

    def logits(self, demos: Demos, held_out: bool) -> np.ndarray:
        raise NotImplementedError

    def outcomes(self, demos: Demos, held_out: bool = False) -> Scores:
        logits, gold = self.logits(demos, held_out), self.gold[self.items :] if held_out else self.gold[: self.items]
        is_gold = gold[:, None] == range(logits.shape[1])
        margins = logits[is_gold] - np.where(is_gold, -np.inf, logits).max(axis=1)
        scores = expit(margins) if self.graded else 1.0 * (margins > 0)
        if not self.labels:
            return Scores(scores, np.full(len(gold), np.nan), np.full(len(gold), -1))
        return Scores(scores, margins, logits.argmax(axis=1))

    def score(self, demos: Demos) -> float:
        return 100 * self.outcomes(demos, held_out=True).scores.mean()


class Simulation(Problem):
    def __init__(self, effects: Effects, seed: int) -> None:
        rng, labels = np.random.default_rng([seed, 1]), len(effects.frequencies)
        self.effects, self.seed, self.k, self.graded = effects, seed, effects.k, effects.graded
        self.items, self.pool = effects.rows - effects.rows // 3, effects.rows // 3
        self.pool_gold = rng.choice(labels, self.pool, p=effects.frequencies)
        self.gold = rng.choice(labels, self.items + HELD_OUT, p=effects.frequencies)
        seen = {"pool_labels": self.pool_gold, "item_labels": self.gold[: self.items]}
        self.labels = seen if effects.labelled else {}
        self.mean = effects.frequencies @ effects.means
        self.item_logits = effects.means[self.gold] - self.mean
        self.item_logits += rng.normal(size=self.item_logits.shape) @ effects.item_root
        self.demo_draws = rng.normal(size=(self.pool, labels + 1))
        self.standard_lengths = rng.normal(size=self.pool)
        self.lengths = None if effects.labelled else 100 * np.exp(0.35 * self.standard_lengths)

    def logits(self, demos: Demos, held_out: bool) -> np.ndarray:
        effects, rng = self.effects, np.random.default_rng([self.seed, 2, len(demos), *demos])
        size = max(1, len(demos))  # no table has the prompt with no demos, so it is taken for one of average worth
        draws = np.sqrt(DEMOS_SHARE / size) * self.demo_draws[list(demos)].sum(axis=0)
        draws += np.sqrt(1 - DEMOS_SHARE) * rng.normal(size=len(draws))
        gain = 1 + effects.size_gain * np.log(size / USUAL_SIZE) + effects.gain_sd * draws[0]
        shift = _log_counts(self.pool_gold[list(demos)], len(self.mean)) @ effects.label_shifts
        shift += self.mean + draws[1:] @ effects.shift_root
        shift[0] += effects.length_shift * self.standard_lengths[list(demos)].sum() / size
        items = self.item_logits[: None if held_out else self.items]
        logits = gain * items + shift + rng.normal(size=items.shape) @ effects.noise_root
        return logits[self.items :] if held_out else logits


class Replay(Problem):
    """A real model's answers. Each seed holds out another third of the items, and no search can make a new set."""

    def __init__(self, task: str, seed: int) -> None:
        plan, *sets = read_lines(FOLDER / f"{task}.jsonl")
        rng = np.random.default_rng([seed, 1])
        order, label_of = rng.permutation(len(plan["gold"])), {}
        for each in sets:
            label_of.update(zip(each["demos"], each["gold"], strict=True))
        ids = {row: index for index, row in enumerate(label_of)}
        self.tables = {tuple(map(ids.get, each["demos"])): np.array(each["logprobs"])[order] for each in sets}
        self.sets = [list(self.tables)[index] for index in rng.permutation(len(sets))]
        self.gold, self.items = np.array(plan["gold"])[order], len(order) * 2 // 3
        self.pool, self.k = len(ids), len(self.sets[0])
        self.labels = {"pool_labels": np.array(list(label_of.values())), "item_labels": self.gold[: self.items]}
        self.rows = task, list(ids), np.array(plan["items"])[order[: self.items]]

    def logits(self, demos: Demos, held_out: bool) -> np.ndarray:
        return self.tables[demos][self.items :] if held_out else self.tables[demos][: self.items]


class OutcomeReplay(Replay):
    """A real model's right and wrong answers. Each seed shuffles the sets and training items, and tests on the rest."""

    def __init__(self, task: str, seed: int) -> None:
        table, rng = recorded.load(task), np.random.default_rng([seed, 1])
        searched = rng.permutation(np.flatnonzero(table.split == "train"))
        order = np.r_[searched, np.flatnonzero(table.split == "test")]
        ids = {row: index for index, row in enumerate(dict.fromkeys(row for demos in table.demos for row in demos))}
        self.tables = {
            tuple(map(ids.get, table.demos[index])): np.eye(2)[1 - table.right[index, order]]  # right is label 0
            for index in 1 + rng.permutation(len(table.demos) - 1)
        }
        self.sets, self.labels, self.rows = list(self.tables), {}, (task, list(ids), table.rows[searched])
        self.gold, self.items = np.zeros(len(order), dtype=int), len(searched)
        self.pool, self.k = len(ids), len(self.sets[0])


class Checks:
    """Runs a search's trials on a problem, and counts those that are new."""

    def __init__(self, problem: Problem, margins: bool) -> None:
        self.outcomes, self.margins, self.made = functools.cache(problem.outcomes), margins, set()

    def __call__(self, trials: Sequence[Trial]) -> Scores:
        self.made.update(trials)
        rows = [[column[item] for column in self.outcomes(demos)] for demos, item in trials]
        scores, margins, answers = map(np.array, zip(*rows, strict=True))
        return Scores(scores, margins if self.margins else np.full(len(trials), np.nan), answers)


def _simulated(effects: Callable[[], Effects], **fixed: Any) -> Callable[..., Problem]:
    return lambda seed, **changes: Simulation(replace(effects(), **fixed | changes), seed)


TASKS: dict[str, Callable[..., Problem]] = {
    "replayed-trec": functools.partial(Replay, "trec"),
    **{
        f"replayed-{path.stem}": functools.partial(OutcomeReplay, path.stem) for path in recorded.FOLDER.glob("*.jsonl")
    },
    "trec": _simulated(lambda: fit("trec")),
    # Nine sets size the labels' pull poorly, and `fit` shrinks it. Ninety-six sets gave this slope.
    "trec-pulled": _simulated(lambda: fit("trec"), label_shifts=0.8 * np.eye(6)),
    "sst5": _simulated(lambda: fit("sst5")),
    "subj": _simulated(two_labels),
    "repelling": _simulated(lambda: fit("trec"), label_shifts=-0.4 * np.eye(6)),
    "41-labels": _simulated(lambda: many_labels(fit("trec"))),
    "no-labels": _simulated(free_answers),
    "longer-help": _simulated(free_answers, length_shift=0.15),
    "shorter-help": _simulated(free_answers, length_shift=-0.15),
    "graded": _simulated(lambda: free_answers(graded=True)),
    "strong": _simulated(lambda: free_answers(accuracy_logit=3.2)),
    "15-rows": _simulated(lambda: fit("trec"), rows=15, k=3),
}


def _centred(values: np.ndarray, axis: int = 0) -> np.ndarray:
    return values - values.mean(axis=axis, keepdims=True)


def _log_counts(gold: Sequence[int] | np.ndarray, labels: int) -> np.ndarray:
    return _centred(np.log(np.bincount(np.array(gold, dtype=int), minlength=labels) + 0.5))


def _root(residuals: np.ndarray, fitted: float) -> np.ndarray:
    """A root of the covariance of rows, from which so many means or slopes were taken."""
    _, scales, directions = np.linalg.svd(residuals, full_matrices=False)
    return scales[:, None] * directions / np.sqrt(len(residuals) - fitted)
