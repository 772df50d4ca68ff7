"""Accuracy against calls, as SVG. This file places things; templates/plot.svg draws them."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np
from scipy.optimize import isotonic_regression

from shotsmith.benchmarks.results import Results, Summary

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("shotsmith.benchmarks"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)

# In pixels.
_HEIGHT, _LONE_WIDTH, _SHARED_WIDTH = 320, 600, 280
_TOP, _LEFT, _BOTTOM = 38, 64, 52
_CHARACTER, _LINE, _POINT_GAP, _TICK_GAP = 7.4, 18, 8, 46

_POINT_RATIO = 1.04  # in calls: moving points further apart than this would misstate their cost

# Colours and shapes repeat at different rates, so that no two methods share both, in print or on a screen.
_COLOURS = ("#d55e00", "#0072b2", "#009e73", "#a83f8e", "#b8860b", "#2aa3d8", "#222222", "#6f4bd1", "#8c564b")
_SHAPES = (
    "M-4.5 0a4.5 4.5 0 1 0 9 0a4.5 4.5 0 1 0-9 0",
    "M-4-4h8v8h-8z",
    "M0-5.5l5 9h-10z",
    "M0-5.5l5.5 5.5l-5.5 5.5l-5.5-5.5z",
    "M0 5.5l5-9h-10z",
)


class _Style(NamedTuple):
    colour: str
    shape: str


def plot_svg(panels: Mapping[str, Results]) -> str:
    """A stand-alone SVG with one titled panel for each entry, side by side over one legend."""
    summaries = {title: results.summary() for title, results in panels.items()}
    methods = {row.method for rows in summaries.values() for row in rows if row.calls >= 1}
    styles = {
        method: _Style(_COLOURS[place % len(_COLOURS)], _SHAPES[place % len(_SHAPES)])
        for place, method in enumerate(sorted(methods, key=lambda name: (not name.startswith("race"), name)))
    }
    placed, right = [], 0.0
    for title, rows in summaries.items():
        placed.append(_panel(title, rows, right + _LEFT, _LONE_WIDTH if len(panels) == 1 else _SHARED_WIDTH))
        right = placed[-1]["right"]
    legend, x, y = [], float(_LEFT), _TOP + _HEIGHT + _BOTTOM + _LINE
    for method in styles:
        length = 44 + _CHARACTER * len(method)
        if x + length > right:
            x, y = _LEFT, y + _LINE + 4
        legend.append({"method": method, "x": round(x), "y": y})
        x += length
    return TEMPLATES.get_template("plot.svg").render(
        panels=placed, legend=legend, styles=styles, top=_TOP, height=_HEIGHT, size=(round(right), y + _LINE)
    )


def _panel(title: str, rows: list[Summary], left: float, width: int) -> dict[str, Any]:
    """Within a panel, (0, 0) is the top left corner of the axes."""
    searches = sorted((row for row in rows if row.calls >= 1), key=lambda row: row.calls)
    references = sorted((row for row in rows if row.calls < 1), key=lambda row: -row.score)
    percents = _percent_ticks(min((r.low for r in rows), default=0), max((r.high for r in rows), default=1))
    fewest, most = (searches[0].calls / 1.5, searches[-1].calls * 1.5) if searches else (1, 10)

    def x(calls: float) -> float:
        return round(width * math.log(calls / fewest) / math.log(most / fewest), 1)

    def y(score: float) -> float:
        return round(_HEIGHT * (percents[-1] - 100 * score) / (percents[-1] - percents[0]), 1)

    def mark(row: Summary) -> dict[str, Any]:
        return {"row": row, "y": y(row.score), "low": y(row.low), "high": y(row.high)}

    places = _apart([x(row.calls) for row in searches], min(_POINT_GAP, x(fewest * _POINT_RATIO)), width)
    labels = _apart([y(row.score) for row in references], _LINE, _HEIGHT)
    curves: dict[str, list[dict[str, Any]]] = {}
    for row, place in zip(searches, places, strict=True):
        curves.setdefault(row.method, []).append({**mark(row), "x": place})
    return {
        "title": title,
        "left": round(left),
        "width": width,
        "right": left + width + 24 + _CHARACTER * max((len(row.name) for row in references), default=0),
        "y_ticks": [(y(percent / 100), percent) for percent in percents],
        "x_ticks": [(x(calls), calls) for calls in _call_ticks(fewest, most, width)] if searches else [],
        "bands": [mark(row) | {"label": place} for row, place in zip(references, labels, strict=True)],
        "band_opacity": round(0.3 / max(2, len(references)), 3),
        "curves": curves,
    }


def _apart(places: Sequence[float], gap: float, length: float) -> list[float]:
    """Ascending places, moved as little as will leave `gap` between neighbours and keep them within `length`."""
    if not places:
        return []
    steps = min(gap, length / len(places)) * np.arange(len(places))
    packed = isotonic_regression(np.array(places) - steps).x
    return (packed.clip(0, length - steps[-1]) + steps).round(1).tolist()


def _percent_ticks(low: float, high: float) -> list[int]:
    step = next(step for step in (1, 2, 5, 10, 20) if 100 * (high - low) <= 7 * step)
    first = min(100 - step, math.floor(100 * low / step) * step)
    return list(range(first, max(first + step, math.ceil(100 * high / step) * step) + 1, step))


def _call_ticks(fewest: float, most: float, width: int) -> list[int]:
    """The densest round numbers whose labels have room."""
    decade = width / math.log10(most / fewest)
    for digits in ((1, 1.5, 2, 3, 4, 6), (1, 2, 5), (1, 3), (1,)):
        if decade * min(math.log10(b / a) for a, b in itertools.pairwise((*digits, 10))) >= _TICK_GAP:
            break
    ticks = (digit * 10**power for power in range(math.ceil(math.log10(most))) for digit in digits)
    return [int(tick) for tick in ticks if fewest <= tick <= most and tick == int(tick)]
