"""Marking a run's requests for the provider's prompt cache, so that each prefix is written once and then read."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from dspy.lm15 import Request

from shotsmith import _dspy
from shotsmith.oracles.requests.outgoing import Outgoing
from shotsmith.programs.marking_predict import marker_of
from shotsmith.programs.prompt_cache import shared_messages


class Prefixes:
    """The prefixes that a run has written."""

    def __init__(self) -> None:
        self._expiry: dict[int, float] = {}
        self._writing: dict[int, threading.Lock] = {}

    def marked(self, outgoing: Outgoing) -> Outgoing:
        """With a mark if another request will read what this one writes, or if an earlier one has written it."""
        marker, request = marker_of(outgoing.lm), outgoing.call.request
        if marker is None or (marked := marker.mark(request, reused=True)) is request:
            return outgoing
        reused = marker.reused if outgoing.reused is None else outgoing.reused
        if not (reused or self._is_written(_prefix(marked))):
            marked = marker.mark(request, reused=False)
        takes_marks = _dspy.native_client(outgoing.lm, request, outgoing.call.options)
        return outgoing.sending(marked) if takes_marks else outgoing

    @contextmanager
    def turn(self, outgoing: Outgoing) -> Iterator[None]:
        """A prefix can be read only once its first request is answered, so the others wait for that."""
        marker, prefix = marker_of(outgoing.lm), _prefix(outgoing.call.request)
        if marker is None or prefix is None:
            yield
            return
        with self._writing.setdefault(prefix, threading.Lock()):
            expiry = time.monotonic() + marker.cache.lifetime
            if not self._is_written(prefix):
                yield
                self._expiry[prefix] = expiry
                return
            self._expiry[prefix] = expiry
        yield

    def _is_written(self, prefix: int | None) -> bool:
        return prefix is not None and time.monotonic() < self._expiry.get(prefix, -math.inf)


def _prefix(request: Request) -> int | None:
    shared = shared_messages(request)
    return None if shared is None else hash(repr((request.model, request.system, request.messages[:shared])))
