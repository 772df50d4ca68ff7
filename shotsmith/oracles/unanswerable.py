"""Why a check has no answer, and when so many have none that the run should stop."""

import json
from collections import Counter
from collections.abc import Callable, Iterable

import dspy
import pydantic

from shotsmith.data.rows import Row
from shotsmith.errors import InputError, ModelError, ShotsmithError
from shotsmith.oracles.checks import Check, Outcome
from shotsmith.oracles.requests.provider_errors import FAILED, REFUSED, TOO_LONG, FailedError, RefusedError
from shotsmith.oracles.requests.redaction import without_secrets
from shotsmith.oracles.requests.reply import Reply
from shotsmith.oracles.requests.scope import RequestLog
from shotsmith.oracles.trace import Observer

UNPARSABLE = "unparsable"
RAISED = "raised ValueError"
_CUT_OFF = "cut off"

_MODEL_FAILURES = {
    dspy.AdapterParseError: UNPARSABLE,
    dspy.ContextWindowExceededError: TOO_LONG,
    RefusedError: REFUSED,
    FailedError: FAILED,
}
_CAUSES = {
    TOO_LONG: "The prompts are too long for the model. Raise its context length, or shorten the rows or max_tokens",
    REFUSED: "The provider refused the prompts. Check its content filter, or choose another model",
    FAILED: "The requests failed. Check the model's name, address and settings",
    _CUT_OFF: "The model used up max_tokens before it began its answer. Raise max_tokens, or have it think less",
    UNPARSABLE: "The replies did not parse, with demos or without. A small model may need PlainAdapter",
    RAISED: "Mend the program, and run it again",
}
_FEWEST_AT_END, _FEWEST_TO_STOP = 10, 20
_DEMO_SETS, _DEMO_CHECKS = 10, 100  # either is enough to show that demos do not teach the format
_PROBES = 3


def unparsable(replies: Iterable[Reply]) -> Outcome:
    """The outcome of a check whose replies did not parse."""
    responses = (reply.response for reply in replies if reply.response)
    cut_off = any(each.finish_reason == "length" and not (each.text or "").strip() for each in responses)
    return Outcome(0.0, None, UNPARSABLE, cut_off=cut_off)


def outcome_of(error: Exception, culprit: str, row: Row, log: RequestLog, observer: Observer) -> Outcome:
    """The unanswerable check that an error of the "program" or the "metric" stands for. Any other ends the run."""
    if isinstance(error, ShotsmithError):
        raise error
    # After a wrapper has swallowed the model's failure, the code that trips over the missing answer is not at fault.
    for each in (error, *observer.errors):
        for kind, reason in _MODEL_FAILURES.items():
            if isinstance(each, kind):
                return unparsable(log.replies.values()) if reason == UNPARSABLE else Outcome(0.0, None, reason)
    said = f"The {culprit} raised {type(error).__name__} on {row.name}: {without_secrets(str(error), {})}"
    if culprit == "program" and isinstance(error, ValueError) and log.replies:
        # It may be the program's own parsing, such as int(prediction.answer), which fails on some replies only.
        values = [str(value).strip() for prediction in observer.predictions for value in prediction.values()]
        quotes_a_reply = any(repr(value[:40])[:-1] in str(error) for value in values if value)
        parsing = quotes_a_reply or isinstance(error, json.JSONDecodeError | pydantic.ValidationError)
        return Outcome(0.0, None, UNPARSABLE if parsing else RAISED, error=said)
    raise InputError(f"{said}. Mend it and run again: every reply so far is in the cache.") from error


class NoAnswers:
    """Follows a run until its first answer, and stops it once it is plain that none will come.

    That no reply parses without demos is no reason to stop: demos may be what teaches the format.
    """

    def __init__(self) -> None:
        self.so_far = True
        self._reasons: Counter[str] = Counter()
        self._errors: dict[str, str | None] = {}
        self._demo_sets: Counter[str] = Counter()
        self._rows: dict[str, Row] = {}

    def add(self, check: Check, outcome: Outcome, run: Callable[[Check], Outcome]) -> None:
        """Before it gives up, it will `run` a few checks with no demos, on the shortest rows."""
        if not outcome.unanswerable:
            self.so_far = False
            return
        reason = _CUT_OFF if outcome.cut_off else outcome.unanswerable
        self._reasons[reason] += 1
        self._errors.setdefault(reason, outcome.error)
        self._rows[check.row.key] = check.row
        if any(check.variant.demos.values()):
            self._demo_sets[repr(check.variant.demos)] += 1
        enough_with_demos = _FEWEST_TO_STOP if len(self._demo_sets) >= _DEMO_SETS else _DEMO_CHECKS
        if self._not_about_format >= _FEWEST_TO_STOP or self._demo_sets.total() >= enough_with_demos:
            variant = check.variant.using(dict.fromkeys(check.variant.demos, ()))
            shortest = sorted(self._rows, key=len)[:_PROBES]
            self.so_far = all(run(Check(variant, self._rows[key])).unanswerable for key in shortest)
            if self.so_far:
                raise self._error()

    def raise_at_end(self) -> None:
        """A run that was too short to be stopped, and had no answer, has no result either."""
        tried_both = _FEWEST_AT_END <= self._demo_sets.total() < self._reasons.total()
        if self.so_far and (tried_both or self._not_about_format >= _FEWEST_AT_END):
            raise self._error()

    @property
    def _not_about_format(self) -> int:
        return self._reasons.total() - self._reasons[UNPARSABLE]

    def _error(self) -> ShotsmithError:
        [(reason, _)] = self._reasons.most_common(1)
        start, end = f"None of the first {self._reasons.total()} checks had an answer.", f"{_CAUSES[reason]}."
        raised = self._errors[reason]
        return InputError(f"{start} {raised}. {end}") if raised else ModelError(f"{start} {end}")
