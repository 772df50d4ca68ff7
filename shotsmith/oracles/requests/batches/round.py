"""Running checks until each has ended or needs a reply, sending what they need as a batch, and going on."""

import contextvars
import threading
import time
from collections import deque
from collections.abc import Callable

from shotsmith.oracles.requests.batches.apis import batch_api
from shotsmith.oracles.requests.batches.sender import BatchSender, Line
from shotsmith.oracles.requests.budget import POLL_SECONDS, BudgetExhaustedError
from shotsmith.oracles.requests.cache import ReplyCache
from shotsmith.oracles.requests.outgoing import Outgoing
from shotsmith.oracles.requests.reply import Reply
from shotsmith.oracles.requests.scope import RequestLog
from shotsmith.oracles.requests.threads import raise_earliest

MOST_WAITING = 4000
"""Threads that wait for a batch at one time."""

_SETTLING_SECONDS = 0.5  # for the other threads of a check that has several
_STALLED_SECONDS = 30.0  # a check may be held up by a lock that a waiting check holds


class _StartAgain(BaseException):
    """Ends a check that has run none of the user's code, so that it needs no thread while it waits."""


class Round:
    """One call of `Evaluator.run`. The user's code runs once for each check, on a thread that waits for the batch."""

    def __init__(self, sender: BatchSender, cache: ReplyCache, num_threads: int, most_waiting: int) -> None:
        self._sender, self._cache, self._num_threads, self._most_waiting = sender, cache, num_threads, most_waiting
        self._lines: dict[str, Line] = {}
        self._unsent: dict[Line, int] = {}
        self._taken: set[Line] = set()
        self._running: set[int] = set()
        self._waiting: dict[int, threading.Event | None] = {}  # None for a check that will start again
        self._threads: dict[int, threading.Thread] = {}
        self._threads_waiting = 0
        self._errors: dict[int, BaseException] = {}
        self._over = self._has_failed = self._has_side_threads = False
        self._changed, self._last_change = threading.Condition(), time.monotonic()

    def run_all(self, work: Callable[[int], None], count: int, seconds: float) -> None:
        """As `Workers.run_all`. After a refusal the other checks go on, since their replies are paid for."""
        ready: deque[tuple[int, threading.Event | None]] = deque((place, None) for place in range(count))
        deadline, context = time.monotonic() + seconds, contextvars.copy_context()
        try:
            while True:
                with self._changed:
                    while not self._has_failed and time.monotonic() < deadline:
                        self._resume(ready, lambda place: context.copy().run(self._work, work, place))
                        if self._is_quiet:
                            break
                        self._changed.wait(POLL_SECONDS)
                    lines, self._unsent = sorted(self._unsent, key=self._unsent.__getitem__), {}
                    # Those with a thread go first, since only their end makes room for more.
                    waiting = sorted(self._waiting.items(), key=lambda each: (each[1] is not None, -each[0]))
                    ready.extendleft(waiting)
                    self._waiting = {}
                if self._has_failed or time.monotonic() >= deadline or not (ready or self._running):
                    break
                self._sender.send(lines)
        finally:
            with self._changed:
                self._over = True
                for _, event in (*ready, *self._waiting.items()):
                    if event:
                        event.set()
            self._sender.forget([line for line in self._taken.copy() if self._cache.has(line.key)])
        raise_earliest(self._errors)

    def wait_for(self, key: str, outgoing: Outgoing, log: RequestLog) -> None:
        """Return once `take` has the request's result, or at once if no batch API takes it."""
        if not (api := batch_api(outgoing.lm, outgoing.call.request, outgoing.call.options)):
            return
        line = self._lines.get(key) or Line(key, self._sender.marked(outgoing), api)
        with self._changed:
            if key not in self._lines:
                self._lines[key], self._unsent[line] = line, log.place
            elif self._lines[key].result is not None:
                return
            on_its_own_thread = threading.current_thread() is self._threads.get(log.place)
            if log.may_start_again and on_its_own_thread and not log.replies:
                raise _StartAgain
            event = self._waiting[log.place] = self._waiting.get(log.place) or threading.Event()
            if self._over:
                event.set()
            self._has_side_threads |= not on_its_own_thread
            self._threads_waiting += 1
            self._stop_running(log.place)
        self._cache.close()  # this thread's connection only: thousands would use up the process's files
        event.wait()
        with self._changed:
            self._threads_waiting -= 1
        if self._over:
            log.refusal = BudgetExhaustedError()
            raise log.refusal

    def take(self, key: str) -> Reply | None:
        """A line's reply, or its error raised. None for a request that went in no batch."""
        if (line := self._lines.get(key)) is None:
            return None
        if isinstance(line.result, BaseException):
            raise line.result
        self._taken.add(line)
        return line.result

    def _resume(self, ready: deque[tuple[int, threading.Event | None]], run: Callable[[int], None]) -> None:
        while ready and len(self._running) < self._num_threads:
            place, event = ready[0]
            if event:
                event.set()
            elif self._threads_waiting < self._most_waiting:
                self._threads[place] = threading.Thread(target=run, args=(place,), daemon=True)
                self._threads[place].start()
            else:
                return
            if place in self._threads and place not in self._waiting:
                self._running.add(place)
            self._last_change = time.monotonic()
            ready.popleft()

    def _work(self, work: Callable[[int], None], place: int) -> None:
        again = False
        try:
            work(place)
        except _StartAgain:
            again = True
        except BaseException as error:
            self._errors[place] = error
            self._has_failed |= not isinstance(error, BudgetExhaustedError)
        self._cache.close()
        with self._changed:
            del self._threads[place]
            if again:
                self._waiting[place] = None
            self._stop_running(place)

    def _stop_running(self, place: int) -> None:
        self._running.discard(place)
        self._last_change = time.monotonic()
        self._changed.notify()

    @property
    def _is_quiet(self) -> bool:
        """Whether no more requests are about to come."""
        still = time.monotonic() - self._last_change
        if self._running:
            return bool(self._unsent) and still > _STALLED_SECONDS
        return not (self._has_side_threads and self._threads) or still > _SETTLING_SECONDS
