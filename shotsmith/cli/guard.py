"""The scores that `eval` can be told to require, so that CI fails without them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Option

from shotsmith.errors import InputError, ScoreError, ShotsmithError

if TYPE_CHECKING:
    from shotsmith.oracles.compare import Comparison


@dataclass
class Guard:
    fail_under: Annotated[
        float | None, Option(metavar="PERCENT", help="Exit with status 1 if the result scores less than this.")
    ] = None
    fail_if_worse: Annotated[
        bool, Option("--fail-if-worse", help="Exit with status 1 if the baseline leads by more than the noise.")
    ] = False

    def __post_init__(self) -> None:
        # 0.8 for 80% would pass for ever.
        if self.fail_under not in (None, 0) and not 1 < (self.fail_under or 0) <= 100:
            raise InputError(f"--fail-under is {self.fail_under:g}. Give a percentage above 1, such as 80 for 80%.")

    @property
    def is_set(self) -> bool:
        return self.fail_under is not None or self.fail_if_worse

    def failure(self, comparison: "Comparison", rows: int) -> ShotsmithError | None:
        """Why the last program, which is what is deployed, does not pass. All of the `rows` must have been scored."""
        baseline, *_, name = comparison
        result = comparison[name]
        if self.is_set and comparison.rows < rows:
            return InputError(
                f"The cap let only {comparison.rows:,} of the {rows:,} rows be scored, so the result cannot pass. "
                "Raise the cap, or run the command again to resume."
            )
        if self.fail_under is not None and not all(0 <= score <= 1 for score in result.scores):
            return InputError("--fail-under is a percentage, so it needs a metric from 0 to 1. Scale the metric.")
        if self.fail_under is not None and (percent := round(100 * result.score, 8)) < self.fail_under:
            return ScoreError(f"The result scores {percent:.4g}%, and --fail-under requires {self.fail_under:g}%.")
        if self.fail_if_worse and result.gain and result.gain.high < 0:
            return ScoreError(f"The result is behind {baseline!r} by more than the noise.")
        return None
