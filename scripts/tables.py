"""Print the tables of docs/results.md and draw docs/headline.svg, from the results in docs/results/."""

from pathlib import Path
from statistics import fmean

from figures import in_percent

from shotsmith.benchmarks.plot import plot_svg
from shotsmith.benchmarks.results import Results, Summary
from shotsmith.benchmarks.runner import RESULTS_FILE
from shotsmith.oracles.intervals import Interval
from shotsmith.pages import PAGE_FILE

DOCS = Path(__file__).parents[1] / "docs"
TASKS = {"TREC": "trec", "SST-5": "sst5", "SUBJ": "subj"}
MORE_TASKS = {"FPB": "fpb", "CLINC150": "clinc150"}
REASONING = {"GSM8K": "gsm8k", "StrategyQA": "strategyqa", "FinQA": "finqa"}
OURS = ("auto", "auto-no-probs", "auto-static", "race", "race-no-probs")
DSPYS_BEST = ("bootstrap-rs@4800", "mipro@4800")
RIVALS = {
    "auto@150": ("no-model", "knn-fewshot", "race@600", *DSPYS_BEST),
    "auto-static@600": ("random", "race@600", "lens@1200", "promptpg@1200", "case@1200", *DSPYS_BEST),
    "race@600": ("random", "bootstrap-rs@600", "mipro@600", "halving@600", "mutation@600", *DSPYS_BEST),
}


def order(row: Summary) -> tuple[int, bool, str]:
    return int(row.name.partition("@")[2] or 0), row.method not in ("zero-shot", *OURS), row.method


def accuracy(row: Summary | None) -> str:
    if row is None:
        return ""
    return f"{in_percent(Interval(row.score, row.low, row.high))}, n={len(row.seeds)}"


def lead(results: Results, name: str, over: str) -> str:
    if not {name, over} <= results.by_name().keys():
        return ""
    return in_percent(results.gain(name, over), "+")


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


def headline(panels: dict[str, Results]) -> None:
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
    for ours, rivals in RIVALS.items():
        rows = [[f"`{name}`", *(lead(results, ours, name) for results in panels.values())] for name in rivals]
        table([f"`{ours}` less", *panels], [row for row in rows if any(row[1:])])


def feeder(panels: dict[str, Results]) -> None:
    rows = []
    for title, results in panels.items():
        for row in results.summary():
            pool = fmean(run.pool_size or 0 for run in results.by_name()[row.name])
            paired = "" if row.name == "feeder" else lead(results, "feeder", row.name)
            rows.append([title, f"`{row.name}`", f"{pool:.0f}", f"{row.calls:.0f}", accuracy(row), paired])
    table(["Task", "Method", "Pool", "Calls made", "Accuracy", "`feeder` less this"], rows)


def reasoning(stored: dict[str, Results]) -> None:
    """A folder of runs with votes is compared with the random demos of the same task and model."""
    rows = []
    for title, task in REASONING.items():
        for plain in (each for each in stored.values() if each.settings.task == task and each.settings.votes == 1):
            model, baseline = plain.settings.model, plain.by_name()["random"]
            for results in (r for r in stored.values() if (r.settings.task, r.settings.model) == (task, model)):
                votes = f", {results.settings.votes} votes" if results.settings.votes > 1 else ""
                beside = results if results is plain else results.model_copy(update={"runs": results.runs + baseline})
                for row in results.summary():
                    paired = "" if row.name == "random" else lead(beside, row.name, "random")
                    sizes = f"{row.calls:.0f}", str(len(baseline[0].scores))
                    rows.append(
                        [title, model.rpartition("/")[2], f"`{row.name}`{votes}", *sizes, accuracy(row), paired]
                    )
    table(["Task", "Model", "Method", "Calls made", "Test rows", "Accuracy", "Lead over `random`"], rows)


def main() -> None:
    stored = {path.parent.name: without_quotations(path.parent) for path in sorted(DOCS.glob(f"*/*/{RESULTS_FILE}"))}
    figure = plot_svg({title: stored[task] for title, task in TASKS.items()})
    (DOCS / "headline.svg").write_text(figure, encoding="utf-8")
    headline({title: stored[task] for title, task in (TASKS | MORE_TASKS).items() if task in stored})
    feeder({title: stored[f"feeder-{task}"] for title, task in TASKS.items()})
    reasoning(stored)


if __name__ == "__main__":
    main()
