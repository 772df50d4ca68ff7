"""What a run found and what it cost."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import dspy

from shotsmith.data.labels import Labels
from shotsmith.data.wording import listed
from shotsmith.oracles.progress import dollars
from shotsmith.oracles.spending import Spending
from shotsmith.pages import render
from shotsmith.programs.plan import Plan

STATIC = "the static demos"
_DETAILS = {
    "chosen": "The search chose {}.",
    "no_model": "With no model at all, a light classifier of the input scores {score:.3f} on {rows:,} rows.",
    "pool": "Pool: {kept:,} of {of:,} rows kept.",
    "bootstrapped": "Bootstrapping: the teacher was right on {right:,} of {of:,} rows.",
    "audit": "Audit: {right:,} of {checked:,} removed rows are right with the kept rows that stand for them.",
    "trivial_share": "Of a sample of the removed rows, {:.0%} are right with no demos at all.",
}


@dataclass(kw_only=True)
class Report(Spending):
    optimizer: str
    model: str
    demos: int = 0
    score: float | None = None
    """The result's mean score on the validation rows that chose it, so too hopeful. `compare` measures a gain."""
    items: int = 0
    """How many rows `score` rests on."""
    baselines: dict[str, float] = field(default_factory=dict)
    """Each baseline's mean score, on the rows where it met the search's winner."""
    gains: dict[str, float] = field(default_factory=dict)
    """The winner's lead over each baseline on those rows."""
    baseline_rows: dict[str, int] = field(default_factory=dict)
    """How many rows those are."""
    improved: bool | None = None
    """Whether it beat what the user had on rows set aside. None if there were too few rows or checks to tell."""
    confirmation_rows: int = 0
    """How many of the rows set aside that took."""
    verdict: str = ""
    labels_left_out: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    """Figures particular to the optimizer."""
    plans: list[dict[str, Any]] = field(default_factory=list, repr=False)
    """Every plan tried, the returned one first, with `plan`, `instructions`, `demos`, `score`, `rows`, `chosen`."""
    progress: list[dict[str, Any]] = field(default_factory=list, repr=False)
    """After each round, the `calls` needed so far, and the leading plan's `score`, `low`, `high` and `rows`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle from an earlier release lacks the fields that came after it."""
        vars(self).update(vars(Report(optimizer="", model="")) | state)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Report":
        """Copies of a program share it: some wrappers copy theirs for every call, and `plans` can be long."""
        return self

    def describe(self, plan: Plan, scores: Mapping[str, float], labels: Labels) -> None:
        """Note what is returned."""
        self.demos, self.items = plan.size, len(scores)
        self.score = round(fmean(scores.values()), 8) if scores else None
        if plan == plan.static() and (
            covered := {labels.id_of(demo) for demos in plan.demos.values() for demo in demos} - {-1}
        ):
            self.labels_left_out = [
                text for index, text in enumerate(labels.spellings.values()) if index not in covered
            ]

    def figures(self) -> dict[str, float]:
        """Its scores and costs, flat, under names that a tracking server takes."""
        names = ("score", "items", "demos", "improved", "calls", "cached", "needed", "checks", "tokens", "usd")
        figures = {name: getattr(self, name) for name in (*names, "seconds", "cut_short")}
        for name, score in self.baselines.items():
            short = name.removeprefix("the ").replace(" ", "_")
            figures |= {f"baseline_{short}": score, f"gain_over_{short}": self.gains[name]}
        return {name: float(value) for name, value in figures.items() if value is not None}

    def _repr_html_(self) -> str:
        return render("notebook.html", search=self, test=None, dollars=dollars)

    def __str__(self) -> str:
        lines = self.lines()
        if len(self.plans) > 1:
            lines.append(f"It checked {len(self.plans):,} plans in all, which the report lists under plans.")
        return "\n".join(lines + self.closing_lines())

    def lines(self, without: Collection[str] = ()) -> list[str]:
        """What it found, less the named details."""
        mined_only = "pool" in self.details and not (self.verdict or self.baselines)
        says_more_below = mined_only or "chosen" in self.details
        lines = [f"{self.optimizer} on {self.model}" + ("." if says_more_below else f": {self.demos:,} demos.")]
        if self.score is not None:
            lines.append(f"Selection score: {self.score:z.3f} on {self.items} validation rows (not a held-out score).")
        lines += [
            f"  The winner scores {score + self.gains[name]:z.3f} where {name} score {score:z.3f}"
            + (f", on {self.baseline_rows[name]:,} rows." if name in self.baseline_rows else ".")
            + " They are all that plain DSPy would load." * (name == STATIC)
            for name, score in self.baselines.items()
        ]
        lines += filter(None, [self.verdict])
        if self.labels_left_out:
            lines.append(f"Labels with no demo: {listed(self.labels_left_out, most=12)}.")
        lines += [_detail(name, value) for name, value in self.details.items() if value != [] and name not in without]
        return lines


def attach(report: Report, program: dspy.Module) -> dspy.Module:
    if isinstance(getattr(program, "report", report), Report):  # never over an attribute of the user's own
        program.report = report
    return program


def _detail(name: str, value: Any) -> str:
    if name == "plans":
        return "\n".join(
            ["Kinds of plan tried, with the estimated cost of 1,000 predictions:", *map(_plan_line, value)]
        )
    if name == "parts":
        steps = zip([None, *value], value, strict=False)
        return "\n".join(["What each part added, on the rows that chose it:", *(_part_line(*step) for step in steps)])
    if name == "instructions":
        return _instructions_line(**value)
    if name == "votes":
        found = (
            "Votes: a majority of {samples} samples changed the score by {lead:+.3f} on {rows:,} rows, so the search "
        )
        return found.format(**value) + ("chose it." if value["kept"] else "kept to one sample.")
    if name not in _DETAILS:
        return f"{name.replace('_', ' ').capitalize()}: {_shown(value)}."
    return _DETAILS[name].format(**value) if isinstance(value, dict) else _DETAILS[name].format(value)


def _instructions_line(proposer: str, tried: int, rewritten: dict[str, str], lead: float, rows: int) -> str:
    start = f"Instructions: the search tried {tried:,} from {proposer}"
    if not rewritten:
        return f"{start}. None beat the program's own, which stay."
    whose = "" if [*rewritten] == ["self"] else f" for {listed(list(rewritten))}"
    return f"{start}, and chose new ones{whose}. They led by {lead:.3f} on the {rows:,} rows that chose them."


def _scored(entry: dict[str, Any]) -> str:
    return f"  {entry['score']:.3f} on {entry['rows']:>4,} rows: {entry['plan']}"


def _plan_line(entry: dict[str, Any]) -> str:
    cost = entry["cost_per_1000"]
    return f"{_scored(entry)} ({cost['tokens']:,} tokens, {dollars(cost['usd'])})"


def _part_line(before: dict[str, Any] | None, entry: dict[str, Any]) -> str:
    return _scored(entry) + (f" ({entry['score'] - before['score']:+.3f})" if before else "")


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return listed([f"{key} {_shown(each)}" for key, each in value.items()], most=20)
    return f"{value:.3f}" if isinstance(value, float) else str(value)
