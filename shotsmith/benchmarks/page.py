"""One self-contained HTML page for a benchmark's results."""

import jinja2

from shotsmith.benchmarks.plot import can_plot, plot_svg
from shotsmith.benchmarks.results import SLICES, Results
from shotsmith.oracles.progress import dollars
from shotsmith.storage import PathLike, write_text

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("shotsmith.benchmarks"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_page(results: Results, path: PathLike) -> None:
    page = _TEMPLATES.get_template("page.html").render(
        results=results,
        summary=sorted(results.summary(), key=lambda row: -row.score),
        plot=plot_svg({"": results}) if results.runs and can_plot() else None,
        slices=SLICES,
        dollars=dollars,
    )
    write_text(path, page)
