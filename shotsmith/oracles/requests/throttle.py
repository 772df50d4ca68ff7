"""How many requests one endpoint gets at a time."""

import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shotsmith.oracles.requests.budget import POLL_SECONDS

_OUTAGE_STREAK = 4  # this many failures with no success between them is an outage, not bad luck
_RECOVERY = 0.2  # places regained for each success
_FIRST_PAUSE, _GROWTH, _LONGEST_PAUSE = 0.02, 1.1, 5.0  # 40 failures in a row take about 10 s, and 60 a minute


class Throttle:
    """Halves the concurrency under rate limits and regains it.

    A wait that the server states holds for every request. In an outage, one goes at a time.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._places = float(most)
        self._busy = 0
        self._streak = 0
        self._failing_since = self._resume_at = self._last_cut = 0.0
        self._jitter = random.Random()  # its own, to leave the global state alone
        self._changed = threading.Condition()

    @contextmanager
    def place(self, check_stopped: Callable[[], None]) -> Iterator[None]:
        """Wait for a turn to send. `check_stopped` raises once the run is over."""
        with self._changed:
            while True:
                check_stopped()
                pause = self._resume_at - time.monotonic()
                if pause <= 0 and self._busy < (1 if self._streak >= _OUTAGE_STREAK else int(self._places)):
                    break
                self._changed.wait(min(pause, POLL_SECONDS) if pause > 0 else POLL_SECONDS)
            self._busy += 1
        try:
            yield
        finally:
            with self._changed:
                self._busy -= 1
                self._changed.notify_all()

    def succeeded(self) -> None:
        with self._changed:
            self._streak = 0
            self._places = min(self._most, self._places + _RECOVERY)

    def failed(self, sent_at: float, *, overloaded: bool, retry_after: float | None) -> None:
        with self._changed:
            now = time.monotonic()
            if self._streak == 0:
                self._failing_since = now
            self._streak += 1
            # Requests sent before the last cut say nothing about the new rate.
            if overloaded and sent_at > self._last_cut:
                self._places, self._last_cut = max(1.0, self._places / 2), now
            if retry_after or self._streak >= _OUTAGE_STREAK:
                self._resume_at = max(self._resume_at, now + (retry_after or self.back_off(self._streak)))

    def seconds_failing(self) -> float:
        """How long the endpoint has gone with failures alone."""
        return time.monotonic() - self._failing_since if self._streak else 0.0

    def back_off(self, failures: int) -> float:
        """How long to wait after that many failures in a row."""
        return min(_FIRST_PAUSE * _GROWTH ** min(failures, 100), _LONGEST_PAUSE) * self._jitter.uniform(0.5, 1.5)
