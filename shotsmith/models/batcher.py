"""Gathers requests from many threads, and runs them together on one."""

import threading
import time
from collections.abc import Generator
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from dspy.lm15 import Request, Response

from shotsmith.models.network import Network, Query
from shotsmith.models.replies import Replier
from shotsmith.models.vocabulary import Vocabulary

_LULL_SECONDS = 0.001


@dataclass(eq=False)
class _Job:
    steps: Generator[Query, Any, Response]
    future: "Future[Response]"
    query: Query | None = None

    def advance(self, answer: np.ndarray | None) -> None:
        try:
            self.query = self.steps.send(answer)
        except StopIteration as end:
            with suppress(InvalidStateError):  # The caller has cancelled.
                self.future.set_result(end.value)
        except Exception as error:
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)


class Batcher:
    """Continuous batching: requests join and leave between forward passes, oldest first."""

    def __init__(self, network: Network, vocabulary: Vocabulary) -> None:
        self.network = network
        self._replier = Replier(vocabulary, network)
        self._jobs: list[_Job] = []
        self._lock = threading.Lock()
        # Its thread ends when the batcher is collected, and takes no further step once the interpreter is exiting.
        self._worker = ThreadPoolExecutor(1, "shotsmith-model")

    def submit(self, request: Request, sample: str, chat_template: bool) -> "Future[Response]":
        """Queue a request. `sample` names the random draw; cancelling the future drops the work."""
        job = _Job(self._replier.reply(request, sample, chat_template), Future())
        with self._lock:
            self._jobs.append(job)
            if len(self._jobs) == 1:
                self._schedule()
        return job.future

    def _schedule(self) -> None:
        try:
            self._worker.submit(self._step)
        except RuntimeError as exiting:
            while self._jobs:
                self._jobs.pop().fail(exiting)

    def _step(self) -> None:
        jobs = self._gather()
        try:
            if jobs:
                for index, answer in self.network.step([job.query for job in jobs if job.query]).items():
                    jobs[index].advance(answer)
        except BaseException as error:
            for job in jobs:
                job.fail(error)
        with self._lock:
            self._jobs = [job for job in self._jobs if not job.future.done()]
            if self._jobs:
                self._schedule()

    def _gather(self) -> list[_Job]:
        """Start the new jobs. Callers come in bursts and a small pass is wasteful, so wait for a lull."""
        while True:
            with self._lock:
                jobs = [job for job in self._jobs if not job.future.done()]
            new = [job for job in jobs if job.query is None]
            if not new:
                return jobs
            for job in new:
                job.advance(None)
            time.sleep(_LULL_SECONDS)
