"""Figures as the studies print them."""

import math

from shotsmith.oracles.intervals import Interval


def in_percent(interval: Interval, sign: str = "") -> str:
    """As the results tables give it, such as 51.3 (44.6 to 58.0). A `sign` of "+" marks a difference."""
    mean, low, high = (f"{100 * value:{sign}.1f}" for value in interval)
    return f"{mean} ({low} to {high})" if math.isfinite(interval.high) else f"{mean} (one seed)"
