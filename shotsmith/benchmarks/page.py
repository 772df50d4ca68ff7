"""One self-contained HTML page for a benchmark's results."""

import itertools
from pathlib import Path

from shotsmith.benchmarks.plot import can_plot, plot_svg
from shotsmith.benchmarks.results import SLICES, Results
from shotsmith.oracles.progress import dollars
from shotsmith.pages import PAGE_FILE, page_prefix, render
from shotsmith.storage import PathLike, write_text


def page_file(folder: Path) -> str:
    return page_prefix(folder, "bench") + PAGE_FILE


def write_page(results: Results, path: PathLike) -> None:
    summary = sorted(results.summary(), key=lambda row: -row.score)
    pairs = [(a.name, b.name) for a, b in itertools.permutations(summary, 2) if set(a.seeds) & set(b.seeds)]
    page = render(
        "benchmark.html",
        results=results,
        summary=summary,
        gains={pair: results.gain(*pair) for pair in pairs},
        plot=plot_svg({"": results}) if results.runs and can_plot() else None,
        slices=SLICES,
        dollars=dollars,
    )
    write_text(path, page)
