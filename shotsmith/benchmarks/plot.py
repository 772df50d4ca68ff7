"""Accuracy against calls, as SVG."""

import importlib.util
import io
import itertools
from collections.abc import Mapping
from typing import Any

from shotsmith.benchmarks.results import Results, Summary
from shotsmith.errors import require_extra

_SETTINGS = {
    "svg.fonttype": "none",
    "svg.hashsalt": "shotsmith",  # the same results give the same file
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
# Colours and shapes repeat at different rates, so that no two methods share both, in print or on a screen.
_COLOURS = ("#d55e00", "#0072b2", "#009e73", "#a83f8e", "#b8860b", "#2aa3d8", "#222222", "#6f4bd1", "#8c564b")
_SHAPES = "os^Dv"
_DASHES = ("--", ":", "-.", (0, (8, 2)))
_NUDGE = 1.02  # in calls: parts the bars of equal searches, and more would misstate their cost


def can_plot() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def plot_svg(panels: Mapping[str, Results]) -> str:
    """A stand-alone SVG with one titled panel for each entry, side by side over one legend."""
    require_extra("Plotting", "bench", "matplotlib")
    from matplotlib import style
    from matplotlib.figure import Figure

    summaries = {title: results.summary() for title, results in panels.items()}
    methods = sorted(
        {
            (row.calls < 1, not row.method.startswith(("auto", "race")), row.method)
            for rows in summaries.values()
            for row in rows
        }
    )
    looks = zip(*map(itertools.cycle, (_COLOURS, _SHAPES, _DASHES)), strict=False)
    look_of = {method: next(looks) for *_, method in methods}
    with style.context(["default", _SETTINGS]):
        figure = Figure(figsize=(max(8, 3.8 * len(panels)), 4.8), layout="constrained")
        drawn: dict[str, Any] = {}
        for place, (title, rows) in enumerate(summaries.items(), start=1):
            axes = figure.add_subplot(1, len(panels), place, title=title, ylabel="Test accuracy" * (place == 1))
            drawn |= _draw(axes, rows, look_of)
        if drawn:
            figure.legend(
                [drawn[method] for method in look_of], look_of, loc="outside lower center", ncols=5, frameon=False
            )
        figure.savefig(
            svg := io.StringIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return "<svg" + svg.getvalue().partition("<svg")[2]  # with no prologue, a page can hold it


def _draw(axes: Any, rows: list[Summary], look_of: dict[str, Any]) -> dict[str, Any]:
    """A curve for each search, and a band for each method that needs no calls. Returns the legend's handles."""
    from matplotlib import ticker

    drawn = {}
    searches = [method for method in look_of if any(row.method == method and row.calls >= 1 for row in rows)]
    for row in (row for row in rows if row.calls < 1):
        colour, _, dashes = look_of[row.method]
        axes.axhspan(row.low, row.high, color=colour, alpha=0.07, linewidth=0)
        drawn[row.method] = axes.axhline(row.score, color=colour, linestyle=dashes, linewidth=1.2)
    for place, method in enumerate(searches):
        points = sorted(
            (r.calls, r.score, r.score - r.low, r.high - r.score) for r in rows if r.method == method and r.calls >= 1
        )
        calls, scores, *errors = zip(*points, strict=True)
        colour, shape, _ = look_of[method]
        nudged = [count * _NUDGE ** (place - len(searches) // 2) for count in calls]
        drawn[method] = axes.errorbar(nudged, scores, errors, color=colour, marker=shape, markersize=5, elinewidth=0.7)
    axes.yaxis.set_major_locator(ticker.MaxNLocator(8, steps=(1, 2, 5, 10)))
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.grid(axis="y", color="#e8e8e8")
    if costs := [row.calls for row in rows if row.calls >= 1]:
        axes.set(xscale="log", xlim=(min(costs) / 1.7, max(costs) * 1.7), xlabel="Calls to compile (log scale)")
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.xaxis.set_minor_locator(ticker.NullLocator())
    else:
        axes.set_xticks([])
    return drawn
