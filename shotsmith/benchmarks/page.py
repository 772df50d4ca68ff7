"""One self-contained HTML page for a benchmark's results."""

from shotsmith.benchmarks.results import Results
from shotsmith.storage import PathLike, write_text


def write_page(results: Results, path: PathLike) -> None:
    write_text(path, "")
