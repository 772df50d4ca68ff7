"""Running batches on threads that inherit `dspy.context` and never hold up Ctrl-C."""

import contextvars
import math
import queue
import threading
import time
from collections.abc import Callable

from shotsmith.oracles.requests.threads import raise_earliest


class Workers:
    """Up to `most` threads, kept between batches: starting one and opening its cache connection costs a request's CPU.

    They are daemons, which is why this is no `ThreadPoolExecutor`: that waits for a hung request at exit.
    """

    def __init__(self, most: int, at_end: Callable[[], None] = lambda: None) -> None:
        """Each thread calls `at_end` last, to close what only it can."""
        self._most, self._at_end, self._unfinished = most, at_end, 0
        self._threads: list[threading.Thread] = []
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    def run_all(self, work: Callable[[int], None], count: int, seconds: float = math.inf) -> None:
        """Call `work(0)`, ..., `work(count - 1)`, starting them in order.

        After an error no more are started; those running finish, and the earliest error is raised. Work that outlasts
        `seconds` is left behind.
        """
        indexes = iter(range(count))
        errors: dict[int, BaseException] = {}
        over, ended = threading.Event(), threading.Semaphore(0)
        context = contextvars.copy_context()

        def job() -> None:
            while not (errors or over.is_set()) and (index := next(indexes, None)) is not None:
                try:
                    context.copy().run(work, index)
                except BaseException as error:
                    errors[index] = error
            ended.release()

        deadline, threads = time.monotonic() + seconds, min(self._most, count)
        self._unfinished += threads
        try:
            for place in range(threads):
                self._jobs.put(job)
                if place == len(self._threads):
                    self._threads.append(threading.Thread(target=self._serve, daemon=True))
                    self._threads[-1].start()
            for _ in range(threads):
                wait = min(max(0.0, deadline - time.monotonic()), threading.TIMEOUT_MAX)
                self._unfinished -= ended.acquire(timeout=wait)
        finally:
            over.set()
        raise_earliest(errors)

    def close(self) -> None:
        for _ in self._threads:
            self._jobs.put(None)
        # A thread can hold the last reference to a local model, and a daemon that frees tensors at exit aborts Python.
        if not self._unfinished:
            for thread in self._threads:
                thread.join()

    def _serve(self) -> None:
        for job in iter(self._jobs.get, None):
            job()
        self._at_end()
