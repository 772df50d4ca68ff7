"""Replay Auto's search on recorded and on simulated replies, and score what it would deploy on other rows.

python scripts/auto_replay.py --data-dir DATA --seeds 40

No model is called. The recordings are SmolLM2-360M's, from `auto_record.py`; a simulated task says how the search
behaves, and nothing of any real model. Intervals are over seeds, so they leave out the choice of the recorded rows.
"""

import argparse
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from auto_record import PROMPTS, RECORDINGS, load
from scipy import stats

from shotsmith.models.encoder import JOINED_ENCODER, encode_cached
from shotsmith.optimizers.auto.heads import Heads, Reply
from shotsmith.optimizers.auto.search import Prompt, search

ORDER = ("static-1", "retrieved", "none", "many", "static-2", "mixed", "static-3")
TEST_ROWS = 600


class Task(NamedTuple):
    labels: list[str]
    texts: list[str]
    vectors: np.ndarray
    """For the texts, and then for the labels' names."""
    gold: np.ndarray
    logprobs: dict[str, np.ndarray]
    """By prompt, for the first rows."""
    items: np.ndarray
    train: np.ndarray
    test: np.ndarray


def recorded(name, data_dir):
    _, labels, texts, gold = load(name, data_dir)
    recording = np.load(RECORDINGS / f"{name}.npz")
    rows, logprobs = [*recording["asked"], *recording["pool"]], recording["logprobs"].astype(float)
    texts, asked = [texts[row] for row in rows], len(recording["asked"])
    vectors = encode_cached([*texts, *labels], JOINED_ENCODER)

    def draw(rng):
        items, test = np.split(rng.permutation(asked), [min(asked * 5 // 8, 105)])
        train = np.concatenate([items, np.arange(asked, len(rows))])[:500]
        names = [*PROMPTS][: len(logprobs)]
        names[1:4] = rng.permutation(names[1:4]).tolist()  # any static set may come first
        return Task(labels, texts, vectors, gold[rows], dict(zip(names, logprobs, strict=True)), items, train, test)

    return draw


def simulated(labels, rows, signal, skill, bias, *, ordinal=False, retrieval=1.0):
    """`signal` is how well the vectors tell the label, `skill` how well the model does, and `bias` how far it leans."""

    def draw(rng):
        count = rows + TEST_ROWS
        gold = rng.integers(labels, size=count)
        places = np.linspace(-1.4, 1.4, labels)
        position = places[gold] + rng.normal(0, 0.45, count)  # annotators disagree about neighbouring labels
        meaning = position[:, None] if ordinal else np.eye(labels)[gold]
        vectors = signal * meaning @ rng.normal(size=(meaning.shape[1], 96)) / 96**0.5 + rng.normal(size=(count, 96))
        shared = rng.normal(size=meaning.shape)  # a row that is hard under one prompt is hard under the others
        logprobs = {}
        for name in PROMPTS:
            own = (
                skill * rng.lognormal(0, 0.15) * {"none": 0.7, "retrieved": retrieval, "mixed": retrieval}.get(name, 1)
            )
            seen = own * meaning + 0.8 * shared + 0.6 * rng.normal(size=meaning.shape)
            if ordinal:  # a small model tells good from bad, and hardly "very"
                seen = (
                    seen * np.tanh(2 * places) / 2 + abs(seen) * abs(places) / 8 + rng.normal(0, 0.2, (count, labels))
                )
            logprobs[name] = seen + rng.normal(0, bias, labels)
        vectors = np.vstack([vectors / np.linalg.norm(vectors, axis=1, keepdims=True), np.zeros((labels, 96))])
        train, test = np.arange(rows), np.arange(rows, count)
        return Task([*map(str, range(labels))], [""] * count, vectors, gold, logprobs, train, train, test)

    return draw


SIMULATED = {
    "ordinal": simulated(5, 500, 0.9, 2.0, 1.0, ordinal=True),
    "150 labels": simulated(150, 500, 5.5, 2.0, 1.0, retrieval=1.8),
    "strong model": simulated(4, 500, 1.8, 3.1, 0.2),
    "useless model": simulated(4, 500, 2.2, 0.0, 1.0),
    "weak model, 2 labels": simulated(2, 500, 1.9, 1.2, 1.0),
    "weak model, 3 labels": simulated(3, 500, 2.0, 1.3, 1.0),
    "15 rows": simulated(3, 15, 2.5, 2.2, 0.7),
    "15 rows, strong": simulated(3, 15, 2.5, 3.0, 0.2),
}


def fitted(task):
    gold = task.gold[task.train]
    texts, right = [task.texts[row] for row in task.train], np.eye(len(task.labels))[gold]
    vectors = task.vectors[np.r_[task.train, -len(task.labels) : 0]]
    return Heads(task.labels, texts, gold, right, model="replayed", embed=lambda _: vectors)


def accuracy(task, head, logprobs, probabilities):
    """On the test rows, through the head as it would be deployed."""
    right = []
    for row in task.test:
        label = task.labels[logprobs[row].argmax()]
        if head:
            reply = {"model": "replayed", "label": label, "logprobs": logprobs[row] if probabilities else None}
            label = head.decide(task.texts[row], vector=task.vectors[row], **reply).label
        right.append(label == task.labels[task.gold[row]])
    return 100 * np.mean(right)


def replay(task, heads, checks, probabilities, rng):
    """The chosen plan's test accuracy, and its kinds of prompt and head."""
    names = [name for name in ORDER if name in task.logprobs]
    prompts = [Prompt(name.partition("-")[0], 50 + 25 * sum(PROMPTS[name])) for name in names]

    def reply(prompt, item):
        row = task.train[item]
        logprobs = task.logprobs[names[prompt]][row]
        label = int(logprobs.argmax())
        return Reply(float(label == task.gold[row]), label, logprobs if probabilities else None)

    *_, standing = search(prompts, range(len(task.items)), lambda pairs: [reply(*p) for p in pairs], checks, heads, rng)
    best = standing.ranked[0]
    head = heads.fit(best.head, standing.replies.get(best.prompt, {}))
    return accuracy(task, head, task.logprobs[names[best.prompt or 0]], probabilities), best.head


def interval(values):
    return f"{np.mean(values):+.1f} ± {stats.t.ppf(0.975, len(values) - 1) * stats.sem(values):.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=[*sorted(p.stem for p in RECORDINGS.glob("*.npz")), *SIMULATED])
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--seeds", type=int, default=40)
    parser.add_argument("--checks", type=int, default=105)
    arguments = parser.parse_args()
    print("| task | random demos | no model | evidence | Auto | less no model | less random demos | heads chosen |")
    print("|---" * 8 + "|")
    for name in arguments.tasks:
        draw = SIMULATED.get(name) or recorded(name, arguments.data_dir)
        plain, alone, results = [], [], {"logprobs": [], "label": []}
        for seed in range(arguments.seeds):
            task = draw(np.random.default_rng(seed))
            heads, static = fitted(task), task.logprobs["static-1"]
            plain.append(accuracy(task, None, static, False))
            alone.append(accuracy(task, heads.fit("classifier", {}), static, False))
            for evidence, runs in results.items():
                runs.append(replay(task, heads, arguments.checks, evidence == "logprobs", np.random.default_rng(seed)))
        for evidence, runs in results.items():
            scores = np.array([score for score, _ in runs])
            chosen = ", ".join(f"{kind} {count}" for kind, count in Counter(kind for _, kind in runs).most_common())
            means = f"{np.mean(plain):.1f} | {np.mean(alone):.1f} | {evidence} | {scores.mean():.1f}"
            print(
                f"| {name} | {means} | {interval(scores - alone)} | {interval(scores - plain)} | {chosen} |", flush=True
            )


if __name__ == "__main__":
    main()
