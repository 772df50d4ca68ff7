"""Simulated models for FEEDER's searches: a row is answered right when a demo teaches its skill."""

import numpy as np


class Coverage:
    """A `Passes` that records its batches. `noise` flips that share of verdicts, so more demos can do harm."""

    def __init__(self, seed, size, *, skills=4, known=0.0, noise=0.0):
        rng = np.random.default_rng(seed)
        self.seed, self.noise = seed, noise
        self.needs = rng.integers(skills, size=size)
        self.teaches = (rng.random((size, skills)) < 0.2) | np.eye(skills, dtype=bool)[self.needs]
        self.known = rng.random(size) < known
        self.batches = []

    def right(self, demos, item):
        flipped = self.noise > 0 and hash((self.seed, demos, item)) % 1009 < 1009 * self.noise
        return bool(self.known[item] or self.teaches[list(demos), self.needs[item]].any()) != flipped

    def __call__(self, trials):
        assert trials
        self.batches.append(list(trials))
        return np.array([self.right(*trial) for trial in trials])

    @property
    def trials(self):
        return {trial for batch in self.batches for trial in batch}


def always(verdict, size=1000):
    return Coverage(0, size, known=1, noise=0 if verdict else 1)


def last(states):
    *_, state = states
    return state
