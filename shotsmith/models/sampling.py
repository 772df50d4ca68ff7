"""Drawing a token or a label, from a generator that belongs to one request."""

import numpy as np


class Sampler:
    def __init__(self, temperature: float | None, top_k: int | None, top_p: float | None, seed: int) -> None:
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._rng = np.random.default_rng(seed)

    def pick(self, logits: np.ndarray) -> int:
        if not self._temperature:
            return int(logits.argmax())
        weights = np.exp((logits.astype(np.float64) - logits.max()) / self._temperature)
        if self._top_k or (self._top_p is not None and self._top_p < 1):
            weights[weights < self._least_kept(weights)] = 0
        totals = weights.cumsum()
        return int(totals.searchsorted(self._rng.random() * totals[-1], side="right"))

    def _least_kept(self, weights: np.ndarray) -> float:
        ranked = np.sort(weights)[::-1][: self._top_k]
        if self._top_p is None:
            return float(ranked[-1])
        totals = ranked.cumsum()
        return float(ranked[totals.searchsorted(self._top_p * totals[-1])])
