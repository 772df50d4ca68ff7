"""Print the tables of docs/results.md and draw docs/headline.svg, from the results in docs/results/."""

from pathlib import Path

from shotsmith.benchmarks.plot import plot_svg
from shotsmith.benchmarks.results import Results, Summary
from shotsmith.benchmarks.runner import PAGE_FILE, RESULTS_FILE

DOCS = Path(__file__).parents[1] / "docs"
TASKS = {"TREC": "trec", "SST-5": "sst5", "SUBJ": "subj"}
RACES = ("race@600", "race-no-probs@600")


def order(row: Summary) -> tuple[int, bool, str]:
    return int(row.name.partition("@")[2] or 0), row.name not in ("zero-shot", *RACES), row.method


def accuracy(row: Summary | None) -> str:
    if row is None:
        return ""
    return f"{100 * row.score:.1f} ({100 * row.low:.1f} to {100 * row.high:.1f}), n={len(row.seeds)}"


def lead(results: Results, name: str, over: str) -> str:
    if not {name, over} <= results.by_name().keys():
        return ""
    mean, low, high = (100 * value for value in results.gain(name, over))
    return f"{mean:+.1f} (one seed)" if high == float("inf") else f"{mean:+.1f} ({low:+.1f} to {high:+.1f})"


def table(header: list[str], rows: list[list[str]]) -> None:
    print("\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)), end="\n\n")


def without_quotations(folder: Path) -> Results:
    """The data sets' licences keep their rows out of this project, and demos and proposed instructions quote them."""
    results = Results.load(folder / RESULTS_FILE)
    for run in results.runs:
        run.demos, run.instructions = [], ""
    results.save(folder / RESULTS_FILE)
    (folder / PAGE_FILE).unlink(missing_ok=True)
    return results


def main() -> None:
    panels = {title: without_quotations(DOCS / "results" / task) for title, task in TASKS.items()}
    (DOCS / "headline.svg").write_text(plot_svg(panels), encoding="utf-8")
    summaries = [{row.name: row for row in results.summary()} for results in panels.values()]
    calls: dict[str, list[float]] = {}
    for row in sorted((row for each in summaries for row in each.values()), key=order):
        calls.setdefault(row.name, []).append(row.calls)
    table(
        ["Method", "Calls made", *panels],
        [
            [f"`{name}`", f"{sum(made) / len(made):,.0f}", *(accuracy(each.get(name)) for each in summaries)]
            for name, made in calls.items()
        ],
    )
    for race in RACES:
        others = [name for name in calls if name not in (*RACES, "zero-shot")]
        rows = [[f"`{name}`", *(lead(results, race, name) for results in panels.values())] for name in others]
        table([f"`{race}` less", *panels], rows)


if __name__ == "__main__":
    main()
