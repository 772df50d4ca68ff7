"""One self-contained HTML page for a benchmark's results."""

from shotsmith.benchmarks.plot import TEMPLATES, plot_svg
from shotsmith.benchmarks.results import SLICES, Results
from shotsmith.oracles.progress import dollars
from shotsmith.storage import PathLike, write_text

__all__ = ["plot_svg", "write_page"]


def write_page(results: Results, path: PathLike) -> None:
    page = TEMPLATES.get_template("page.html").render(
        results=results,
        summary=sorted(results.summary(), key=lambda row: -row.score),
        plot=plot_svg({"": results}),
        slices=SLICES,
        dollars=dollars,
    )
    write_text(path, page)
