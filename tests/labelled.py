"""Made-up labelled rows, with a classifier's signal and a model's replies of any strength."""

import numpy as np

from shotsmith.optimizers.auto.heads import Heads, Reply


class Labelled:
    """The first `train` rows are for fitting, and 400 more for testing."""

    def __init__(self, seed=0, *, labels=3, train=200, signal=1.0, payoff=None, gold=None):
        self.rng, self.train = np.random.default_rng(seed), train
        self.labels = [f"label {number}" for number in range(labels)]
        self.gold = self.rng.integers(labels, size=train + 400) if gold is None else np.array(gold)
        width = max(16, labels)
        vectors = signal * np.eye(width)[self.gold] + self.rng.normal(size=(len(self.gold), width))
        self.vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        self.texts = [f"row {row} says {row % 7}" for row in range(len(self.gold))]
        self.scores = (np.eye(labels) if payoff is None else np.array(payoff, dtype=float))[self.gold]
        self.heads = self.fit(self.scores)

    def fit(self, scores):
        rows = self.texts[: self.train], self.gold[: self.train]
        return Heads(self.labels, *rows, scores, model="m", embed=self.embed, embedder=self.embed)

    def embed(self, texts):
        return np.array([self.vectors[int(text.split()[1])] * text.startswith("row") for text in texts])

    def model(self, skill, bias=0.0, *, logprobs=True):
        """A reply for every row, from a model that leans towards the first label by `bias`."""
        logits = skill * np.eye(len(self.labels))[self.gold] + self.rng.normal(size=self.scores.shape)
        logits[:, 0] += bias
        return [
            Reply(scores[row.argmax()], int(row.argmax()), row if logprobs else None)
            for row, scores in zip(logits, self.scores, strict=True)
        ]

    def decide(self, head, replies, row):
        reply = replies[row]
        return head.decide(self.texts[row], model="m", label=self.labels[reply.label], logprobs=reply.logprobs)

    def test_score(self, head, replies):
        rows = range(self.train, len(self.gold))
        answers = [self.labels.index(self.decide(head, replies, r).label) if head else replies[r].label for r in rows]
        return self.scores[rows, answers].mean()


def first(replies, count):
    return dict(enumerate(replies[:count]))
