"""Sizing a benchmark to a cap on calls, so that the first search does not spend it all."""

from collections.abc import Sequence
from typing import NamedTuple

from shotsmith.benchmarks.methods import METHODS, PlannedMethod

CALLS, SEEDS, DEMOS = 600, 3, 6
_FEWEST_CALLS = 20
_CALLS_WORTH_REPEATING = 100  # below this, one larger seed says more than three small ones
_OVERRUN, _CLOSING_CALLS = 1.15, 20  # a search ends its last round, and then checks its baselines


class Sizes(NamedTuple):
    calls: int
    """For each search whose name gives no number."""
    seeds: int
    train_size: int
    test_size: int


def plan_sizes(
    entries: Sequence[PlannedMethod],
    cap: int | None,
    *,
    k: int,
    votes: int = 1,
    rounds: int = 1,
    calls: int | None = None,
    seeds: int | None = None,
    train_size: int | None = None,
    test_size: int | None = None,
) -> Sizes:
    """The sizes that were given, and for the rest their defaults, scaled down together until the benchmark fits.

    If all the seeds cannot fit, the first is made to. If even that cannot, shrinking would gain nothing.
    """
    methods = [METHODS[entry.method] for entry in entries]
    mining = any(method.mines for method in methods)  # FEEDER's calls follow the training rows

    def scaled(scale: int, default_seeds: int) -> Sizes:
        rows = max(scale, 4 * k) if mining else CALLS
        return Sizes(calls or scale, seeds or default_seeds, train_size or rows, test_size or scale // 2)

    def cost(sizes: Sizes, repeats: int) -> float:
        searches = [e.calls or sizes.calls for e, m in zip(entries, methods, strict=True) if m.plans_calls]
        searches += [sizes.train_size * rounds + _CLOSING_CALLS] * mining
        tests = sum(method.calls_to_answer(k) * (1 if method.fixed else repeats) for method in methods)
        return repeats * sum(n * _OVERRUN + _CLOSING_CALLS for n in searches) + tests * sizes.test_size * votes

    attempts = [(seeds, _FEWEST_CALLS) if seeds else (SEEDS, _CALLS_WORTH_REPEATING), (1, _FEWEST_CALLS)]
    for repeats, smallest in attempts:
        for scale in range(CALLS, smallest - 1, -10):
            if cap is None or cost(scaled(scale, repeats), repeats) <= cap:
                return scaled(scale, repeats)
    return scaled(CALLS, SEEDS)
