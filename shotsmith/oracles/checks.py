"""The question that the evaluator is asked, and its answer."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import dspy

from shotsmith._dspy import serialize_for_json
from shotsmith.data.rows import Row
from shotsmith.oracles.requests.cache import ALIAS_PREFIX, digest
from shotsmith.oracles.requests.reply import Reply
from shotsmith.oracles.shortcut import Shortcut
from shotsmith.oracles.trace import name_predictors
from shotsmith.programs.content import content_key, demo_tokens
from shotsmith.programs.marking_predict import MarkingPredict
from shotsmith.programs.prompt_cache import LEAST_TOKENS
from shotsmith.programs.structure import DemosByPredictor, bare_predictor, clone, modules_of, with_demos


class Variant:
    """A program with particular demos. The copy that holds them is made only if a check misses the cache."""

    def __init__(
        self, base: dspy.Module, demos: DemosByPredictor, shortcut: Shortcut | None, adapter: dspy.Adapter | None
    ) -> None:
        self.base, self.demos, self.shortcut = base, demos, shortcut
        self.adapter = adapter
        """A faster equal of the one in force, where there is one."""
        self._questions: dict[tuple[str, ...], set[str]] = {}

    @property
    def program(self) -> dspy.Module:
        """For one check. `BestOfN` and `Refine` count failures across calls, so each check gets its own."""
        program, counts_failures = self._built
        return clone(program) if counts_failures else program

    @cached_property
    def _built(self) -> tuple[dspy.Module, bool]:
        program = with_demos(self.base, self.demos)
        name_predictors(program)
        return program, any(isinstance(module, dspy.BestOfN | dspy.Refine) for module in modules_of(program))

    @cached_property
    def is_bare(self) -> bool:
        """Whether it is one predictor, with none of the user's code."""
        return bare_predictor(self.base) is not None

    @cached_property
    def marks_demos(self) -> bool:
        """Whether its demos may go to a provider's prompt cache."""
        marking = [name for name, each in self.base.named_predictors() if isinstance(each, MarkingPredict)]
        return any(sum(map(demo_tokens, self.demos.get(name, ()))) >= LEAST_TOKENS for name in marking)

    def using(self, demos: DemosByPredictor) -> "Variant":
        return Variant(self.base, {**self.demos, **demos}, self.shortcut, self.adapter)

    def unaware_of(self, row: Row) -> "Variant":
        """This variant, less any demo that asks the row's own question."""
        fields = tuple(row.inputs)
        if fields not in self._questions:
            self._questions[fields] = {content_key(demo, fields) for demos in self.demos.values() for demo in demos}
        if row.key not in self._questions[fields]:
            return self
        # A later predictor's demo from the same run holds the answer but not the question. It has the same place.
        lists = self.demos.values()
        own = {(len(demos), i) for demos in lists for i, d in enumerate(demos) if content_key(d, fields) == row.key}
        return self.using(
            {name: [d for i, d in enumerate(ds) if (len(ds), i) not in own] for name, ds in self.demos.items()}
        )

    def alias(self, row: Row) -> str | None:
        """The shortcut's name for this variant on that row."""
        return ALIAS_PREFIX + digest(self._state, _spelled([row.inputs])) if self.shortcut else None

    @cached_property
    def _state(self) -> str:
        assert self.shortcut
        return digest(self.shortcut.state, [_spelled(demos) for demos in self.demos.values()])


def _spelled(rows: Sequence[Any]) -> list[Any]:
    # repr keeps what JSON with sorted keys would lose, such as the order inside a dict.
    return [[(name, type(value).__name__, repr(serialize_for_json(value))) for name, value in r.items()] for r in rows]


class Check(NamedTuple):
    variant: Variant
    row: Row
    sample: int | None = None
    """An index asks for that independent sample, at a temperature above 0."""


def writers_first(checks: Sequence[Check]) -> list[int]:
    """The order to start them in. Those that will read marked demos go last, or threads would idle for the write."""
    first: dict[Variant, int] = {}
    reads = [first.setdefault(check.variant, i) != i and check.variant.marks_demos for i, check in enumerate(checks)]
    return sorted(range(len(checks)), key=reads.__getitem__)


class Outcome(NamedTuple):
    """A check that was scored, or that was unanswerable. A failed request never becomes one."""

    score: float
    """0 if the check was unanswerable. To rank checks, use `score_or_nan`."""
    prediction: Any = None
    unanswerable: str | None = None
    """Why there is no answer: "unparsable", "refused", "too long" or "raised ValueError"."""
    steps: Sequence[tuple[str, Any]] = ()
    """For a traced check, each entry of the DSPy trace under its predictor's name."""
    error: str | None = None
    """What the program raised and on which row, if that is why there is no answer."""
    cut_off: bool = False
    """Whether a reply that did not parse had reached `max_tokens` before its first word."""
    replies: Sequence[Reply] = ()
    """To the program's own requests."""

    @property
    def score_or_nan(self) -> float:
        """What `metric.filled` takes: NaN if the check was unanswerable."""
        return math.nan if self.unanswerable else self.score
