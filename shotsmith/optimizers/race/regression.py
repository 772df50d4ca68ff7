"""Gaussian-process regression of `value = set effect + item effect + noise`, with the item effects summed out."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from scipy.sparse import csr_array
from threadpoolctl import ThreadpoolController

_thread_pools = functools.cache(ThreadpoolController)
_limiting = threading.Lock()  # the limit is the whole process's, so two searches must not restore it out of turn


@contextmanager
def on_one_thread() -> Iterator[None]:
    """These matrices are small. More threads gain nothing, and then spin while the next requests need the cores."""
    with _limiting, _thread_pools().limit(limits=1, user_api="blas"):
        yield


class Regression:
    """What some checks say of their sets' effects, once each item's difficulty is allowed for.

    `values` has a row for each check and a column for each quantity measured. Sets are numbered from 0.
    A `kernel` is the prior covariance of the sets' effects, in units of the noise's variance. It lists the checked
    sets first, and may go on to sets that have had no check.
    """

    def __init__(self, sets: np.ndarray, items: np.ndarray, values: np.ndarray, most_shrinkage: float) -> None:
        items = np.unique(items, return_inverse=True)[1]
        by_set, by_item = _summing_by(sets), _summing_by(items)
        self.mean = values.mean(axis=0)
        values = values - self.mean
        counts, sums = np.bincount(items)[:, None], by_item @ values

        covariance = values.T @ values / len(values)
        total = covariance.trace()
        self.effective_columns = max(1, total**2 / ((covariance**2).sum() or 1))
        within_items = (((values - (sums / counts)[items]) ** 2).sum() + total) / (len(values) - len(counts) + 1)
        # An item's effect is its mean value, shrunk as if it had this many more checks, all of them average.
        weights = 1 / (counts + within_items / (max(total - within_items, within_items / most_shrinkage) or 1))
        self.checks, self.squares = len(values), (values**2).sum() - (weights * sums**2).sum()

        checked = (by_item @ by_set.T).toarray()
        self.precision = np.diag(checked.sum(axis=0)) - checked.T @ (weights * checked)
        self.information = by_set @ (values - (weights * sums)[items])
        self.checked = len(self.precision)

    def means(self, kernel: np.ndarray, prior: np.ndarray) -> np.ndarray:
        """The posterior mean of every set's values, given their prior mean."""
        unexplained = self.information - self.precision @ prior[: self.checked]
        return self.mean + prior + kernel[:, : self.checked] @ np.linalg.solve(self._system(kernel), unexplained)

    def variances(self, kernel: np.ndarray, contrast: np.ndarray) -> np.ndarray:
        """The posterior variance of every set's effect less a weighted sum of the checked sets' effects."""
        cross = kernel[:, : self.checked]
        explained = cross @ np.linalg.solve(self._system(kernel), self.precision)
        own = kernel.diagonal() - (explained * cross).sum(axis=1)
        shared = cross @ contrast - explained @ (cross[: self.checked] @ contrast)
        return self.noise(kernel) * np.maximum(own - 2 * shared + contrast @ shared[: self.checked], 0)

    def slope(self, kernel: np.ndarray, feature: np.ndarray, prior: float, sd: float) -> float:
        """The posterior mean of one coefficient that all columns share, for a feature shaped like the means."""
        feature = feature[: self.checked]
        weighted = np.linalg.solve(self._system(kernel).T, feature) * self.effective_columns / self.noise(kernel)
        precision = (weighted * (self.precision @ feature)).sum() + 1 / sd**2
        return ((weighted * self.information).sum() + prior / sd**2) / precision

    def noise(self, kernel: np.ndarray) -> float:
        """The variance of one check that neither its set nor its item explains, summed over the columns."""
        effects = kernel[: self.checked, : self.checked] @ np.linalg.solve(self._system(kernel), self.information)
        return max(1e-12, (self.squares - (self.information * effects).sum()) / self.checks)

    def log_evidence(self, kernel: np.ndarray) -> float:
        """How well a kernel explains the values, up to a constant."""
        misfit = self.checks * np.log(self.noise(kernel)) + np.linalg.slogdet(self._system(kernel))[1]
        return -self.effective_columns * misfit / 2

    def _system(self, kernel: np.ndarray) -> np.ndarray:
        return np.eye(self.checked) + self.precision @ kernel[: self.checked, : self.checked]


def _summing_by(groups: np.ndarray) -> csr_array:
    return csr_array((np.ones(len(groups)), (groups, np.arange(len(groups)))))
