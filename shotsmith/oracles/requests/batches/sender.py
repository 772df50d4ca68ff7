"""Getting replies by batch: each line is reserved, written down, sent, waited for and settled."""

import functools
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import dspy

from shotsmith.errors import ModelError
from shotsmith.oracles.requests import provider_errors
from shotsmith.oracles.requests.batches.apis import BatchAPI, State
from shotsmith.oracles.requests.batches.journal import Entry, Journal
from shotsmith.oracles.requests.budget import Budget, BudgetExhaustedError, Cost
from shotsmith.oracles.requests.failure import Failure
from shotsmith.oracles.requests.outgoing import Outgoing
from shotsmith.oracles.requests.pricing import DEFAULT_MAX_TOKENS, REASONING_MAX_TOKENS, in_batch
from shotsmith.oracles.requests.reply import Reply
from shotsmith.oracles.requests.sender import Endpoint, Sender
from shotsmith.oracles.requests.truncation import reached

T = TypeVar("T")

MOST_LINES = 50_000
_MOST_BYTES = 190_000_000
_MOST_ATTEMPTS = 3
_LEAST_SHARE = 0.1  # of the lines, for a further batch: the last of a cap is not worth a wait for every few
_FIRST_PAUSE, _PAUSE_SHARE, _LONGEST_PAUSE = 0.05, 0.1, 60.0  # between looks; the share is of the time waited


@dataclass(eq=False)
class Line:
    """One request of a batch."""

    key: str
    outgoing: Outgoing
    api: BatchAPI
    limit: int | None = None
    """A `max_tokens` of ours, which a cap needs where the request has none."""
    least_limit: int = 0
    failures: int = 0
    result: Reply | BaseException | None = None
    entry: Entry | None = None

    @property
    def limited(self) -> Outgoing:
        return self.outgoing.limited(self.limit) if self.limit else self.outgoing


@dataclass
class _Sent:
    entry: Entry
    lines: list[Line]
    ids: list[str] = field(default_factory=list)
    """More than one where the id was lost, and these may be it."""
    is_new: bool = False


class BatchSender:
    """`sender` keeps the run's prices and its count of failures."""

    def __init__(self, sender: Sender, journal: Journal) -> None:
        self._sender, self._journal = sender, journal
        self.waiting_for = 0
        """The lines that are with the provider now."""
        self._most_queued: int | None = None
        self._longest_reply = 0
        self._collected: set[str] = set()

    def send(self, lines: list[Line]) -> None:
        """Give each line its result. Those that the caps have no room for are refused, from the last one back."""
        pending, least = lines, 1.0
        while pending:
            pending[0].outgoing.budgets.require_open()
            with self._journal.locked():
                sent = self._adopt(pending)
                unsent = [line for line in pending if line.entry is None]
                self._choose_limits(unsent)
                reserved, full = self._reserve(unsent[: self._most_queued], least)
                try:
                    sent += [self._submit(part) for part in _parts(reserved)]
                finally:
                    _release(line for line in reserved if line.entry is None)
            if not sent:
                for line in pending:
                    line.result = BudgetExhaustedError(full)
                return
            pending[0].outgoing.budgets.count_wait()
            self.waiting_for = sum(len(each.lines) for each in sent)
            for each in sent:
                self._collect(each)
                self.waiting_for -= len(each.lines)
            pending, least = [line for line in pending if line.result is None], _LEAST_SHARE * len(lines)

    def marked(self, outgoing: Outgoing) -> Outgoing:
        return self._sender.prefixes.marked(outgoing)

    def forget(self, lines: Collection[Line]) -> None:
        """Their replies are in the cache now."""
        keys = {line.key for line in lines}
        for entry in {line.entry.name: line.entry for line in lines if line.entry}.values():
            self._journal.forget(entry, keys)

    def _adopt(self, lines: list[Line]) -> list[_Sent]:
        """The batches in which an earlier run sent some of these lines. The run that collects a line counts it."""
        wanted, adopted = {line.key: line for line in lines}, []
        for entry in self._journal.entries():
            if own := [wanted.pop(key) for key in entry.limits if key in wanted]:
                adopted.append(sent := _Sent(entry, own))
                sent.ids = [entry.id] if entry.id else self._patiently(own[0], functools.partial(self._find, sent))
                for line in own:
                    line.entry, line.limit = entry, entry.limits[line.key]
                    line.outgoing.budgets.hold(line.key, self._worst(line))
        return adopted

    def _find(self, sent: _Sent) -> list[str]:
        found = sent.lines[0].api.find(sent.entry.name, sent.entry.size, sent.entry.created)
        return [each for each in found if each not in self._collected]

    def _choose_limits(self, lines: list[Line]) -> None:
        """As high as lets all the lines go at once. A reply that reaches its limit is asked for again."""
        unbounded = [line for line in lines if line.outgoing.call.request.config.max_tokens is None]
        unbounded = [line for line in unbounded if line.outgoing.budgets.bounds_tokens]
        for limit in (REASONING_MAX_TOKENS, 4 * DEFAULT_MAX_TOKENS, DEFAULT_MAX_TOKENS) if unbounded else ():
            for line in unbounded:
                endpoint = self._endpoint(line)
                usual = limit if endpoint.prices.max_output_tokens else min(limit, endpoint.max_tokens)
                line.limit = int(
                    min(max(usual, line.least_limit, self._longest_reply * 3 // 2), endpoint.longest_reply)
                )
            if lines[0].outgoing.budgets.have_left(sum(map(self._worst, lines), Cost())):
                return

    def _reserve(self, lines: list[Line], least: float) -> tuple[list[Line], Budget | None]:
        """The first lines, as many as fit unless that is under `least`, and the budget that stopped them."""
        for count, line in enumerate(lines):
            worst = self._sender.last_bound = self._worst(line)
            if full := line.outgoing.budgets.hold(line.key, worst):
                if count < least:
                    _release(lines[:count])
                return lines[: 0 if count < least else count], full
        return lines, None

    def _submit(self, part: list[tuple[Line, str]]) -> _Sent:
        lines, api, attempts = [line for line, _ in part], part[0][0].api, itertools.count()
        sent = _Sent(entry := Entry({line.key: line.limit for line in lines}, len(lines)), lines)

        def create() -> None:
            # After a failure, the provider may have the batch all the same.
            sent.ids = self._find(sent) if next(attempts) else []
            if not sent.ids:
                entry.id, sent.is_new = api.create(entry.name, [text for _, text in part]), True
                sent.ids = [entry.id]

        self._journal.write(entry)
        for line in lines:
            line.entry = entry
        try:
            self._patiently(lines[0], create)
        except _RefusedError:
            if next(attempts) == 1:
                self._drop(sent, lines)
            raise
        self._journal.write(entry)
        return sent

    def _collect(self, sent: _Sent) -> None:
        lines = {line.key: line for line in sent.lines}
        for batch_id in sent.ids:
            state, results = self._wait(sent, batch_id)
            if state and (sent.entry.id or state.failure or not lines.keys().isdisjoint(results)):
                break
        else:  # it was never created, or the provider has deleted it
            self._drop(sent, sent.lines)
            return
        if sent.entry.id is None:
            sent.entry.id = batch_id
            self._journal.write(sent.entry)
        for key, line in () if state.failure else lines.items():
            self._read(line, results.get(key), state)
        self._drop(sent, [line for line in sent.lines if not isinstance(line.result, Reply)])
        if state.failure:
            self._refused(sent.lines, state.failure)

    def _wait(self, sent: _Sent, batch_id: str) -> tuple[State | None, dict[str, tuple[int, Any]]]:
        line, began = sent.lines[0], time.monotonic()

        def look() -> tuple[State, dict[str, tuple[int, Any]]]:
            state = line.api.state(batch_id)
            results = line.api.results(state) if state.ended else ()
            return state, {key: (status, body) for key, status, body in results}

        try:
            # A long wait outlasts a lost connection, so the patience grows with it.
            while not (found := self._patiently(line, look, time.monotonic() - began))[0].ended:
                _pause(line, min(max(_FIRST_PAUSE, _PAUSE_SHARE * (time.monotonic() - began)), _LONGEST_PAUSE))
        except _RefusedError as refusal:
            if sent.is_new or refusal.status != 404:
                raise
            return None, {}
        self._collected.add(batch_id)
        return found

    def _read(self, line: Line, result: tuple[int, Any] | None, state: State) -> None:
        """Settle the line, and give it its result unless it is to be sent again."""
        outgoing, endpoint, worst = line.limited, self._endpoint(line), self._worst(line)
        lm, request, cost = outgoing.lm, outgoing.call.request, Cost(calls=1)
        self._sender.unpriced |= not endpoint.prices.known
        try:
            if result is None:
                raise dspy.LMProviderError("The request was not run before its batch ended.", model=lm.model)
            cost = worst if result[0] == 200 else cost
            response = line.api.client.response(request, *result)
            billed = endpoint.prices.actual_in_batch(request, response)
            cost = billed or cost
            outgoing.budgets.billing(outgoing.endpoint).record(in_batch(endpoint.worst(outgoing)), billed or Cost(1))
            reason = provider_errors.reason_in_reply(response, lm, request)
        except dspy.LMError as error:
            self._failed(line, error, state)
            return
        finally:
            outgoing.budgets.release(line.key, cost)
        if line.limit and line.limit < endpoint.longest_reply and reached(line.limit, response):
            line.least_limit = 8 * line.limit
        else:
            line.result = Reply(response, reason, cost)
            self._longest_reply = max(self._longest_reply, response.usage.output_tokens or 0)

    def _failed(self, line: Line, error: dspy.LMError, state: State) -> None:
        line.failures += 1
        if not provider_errors.reason_in_error(error):
            self._sender.note_failure(error, line.outgoing)
        if not provider_errors.is_transient(error, line.outgoing.lm):
            line.result = error
        elif state.cancelled or line.failures == _MOST_ATTEMPTS:
            cause = "was cancelled with its batch" if state.cancelled else f"failed in {line.failures} batches"
            line.result = ModelError(
                f"A request to {line.outgoing.lm.model} {cause}: {_quoted(error, line)}. "
                "Run again to send it once more: every reply so far is in the cache."
            )

    def _refused(self, lines: list[Line], failure: Mapping[str, Any]) -> None:
        if failure.get("code") == "token_limit_exceeded" and len(lines) > 1:
            self._most_queued = len(lines) // 2  # the account may queue only so many tokens
            return
        error = dspy.LMInvalidRequestError(f"The batch was refused. {failure.get('message')}")
        raise self._sender.explain(error, lines[0].outgoing)

    def _drop(self, sent: _Sent, lines: Collection[Line]) -> None:
        """Nothing of these lines is left to collect."""
        _release(lines)
        self._journal.forget(sent.entry, {line.key for line in lines})
        for line in lines:
            line.entry = None

    def _patiently(self, line: Line, action: Callable[[], T], more_patience: float = 0.0) -> T:
        """One exchange about a batch, retried while its failure may pass."""
        outgoing, deadline = line.outgoing, time.monotonic() + self._sender.patience + more_patience
        for attempts in itertools.count(1):
            try:
                return action()
            except dspy.LMError as error:
                failure = error
            wait, passes = provider_errors.stated_wait(failure), provider_errors.is_transient(failure, outgoing.lm)
            if not passes or time.monotonic() > deadline or (wait or 0) > self._sender.patience + more_patience:
                break
            _pause(line, wait or self._endpoint(line).throttle.back_off(4 * attempts))
        status, explained = Failure.of(failure).status, self._sender.explain(failure, outgoing)
        if status in (404, 405):
            explained = ModelError(
                f"The server of {outgoing.lm.model} has no batch API, or has lost the batch: "
                f"{_quoted(failure, line)}. Check its address, or leave out batch (--batch)."
            )
        raise explained if passes else _RefusedError(str(explained), status)

    def _worst(self, line: Line) -> Cost:
        outgoing = line.limited
        return outgoing.budgets.billing(outgoing.endpoint).bound(in_batch(self._endpoint(line).worst(outgoing)))

    def _endpoint(self, line: Line) -> Endpoint:
        return self._sender.endpoint(line.outgoing.lm, line.outgoing.endpoint, line.outgoing.budgets)


class _RefusedError(ModelError):
    """The server said no, so it has done nothing."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


def _parts(lines: list[Line]) -> list[list[tuple[Line, str]]]:
    """The lines with their text, in batches: each for one model and one key, and within the providers' limits."""
    parts: dict[Any, list[list[tuple[Line, str]]]] = defaultdict(lambda: [[]])
    sizes: dict[Any, int] = defaultdict(int)
    for line in lines:
        text, to = line.api.line(line.key, line.limited.call.request), line.api.client.account
        if parts[to][-1] and (len(parts[to][-1]) == MOST_LINES or sizes[to] + len(text) > _MOST_BYTES):
            parts[to].append([])
            sizes[to] = 0
        parts[to][-1].append((line, text))
        sizes[to] += len(text) + 1
    return [part for each in parts.values() for part in each]


def _quoted(error: Exception, line: Line) -> str:
    return provider_errors.quoted(error, {**line.outgoing.lm.kwargs, **line.outgoing.call.options})


def _release(lines: Iterable[Line]) -> None:
    for line in lines:
        line.outgoing.budgets.release(line.key, Cost())


def _pause(line: Line, seconds: float) -> None:
    time.sleep(max(0.0, min(seconds, line.outgoing.budgets.seconds_left())))
    line.outgoing.budgets.require_open()
