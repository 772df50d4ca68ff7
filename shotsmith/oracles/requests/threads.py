"""Which block a thread is working for, where DSPy's context does not follow it."""

import contextlib
import contextvars
import functools
import multiprocessing.pool
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from typing import Any, TypeVar

from shotsmith._dspy import handing_down

T = TypeVar("T")

_QUEUE_READERS = (queue.Queue.get.__code__, multiprocessing.pool.worker.__code__)  # type: ignore[attr-defined]


def follow_threads(for_thread: Callable[[], Any], for_task: Callable[[], Any]) -> None:
    """From now on, hand each new thread, and each task of a thread pool, the value that these give where it is made.

    Python passes no context on to either, and has no hook for it. Nothing else of theirs changes.
    """
    start, submit = threading.Thread.start, ThreadPoolExecutor.submit

    @functools.wraps(start)
    def starting(thread: threading.Thread) -> None:
        if value := for_thread():
            run = thread.run

            def running() -> None:
                vars(thread).pop("run", None)  # or the thread would keep itself alive
                _call_with(value, run)

            vars(thread)["run"] = running
        start(thread)

    @functools.wraps(submit)  # type: ignore[arg-type]
    def submitting(pool: ThreadPoolExecutor, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return submit(pool, functools.partial(_call_with, for_task(), function), *args, **kwargs)

    threading.Thread.start, ThreadPoolExecutor.submit = starting, submitting  # type: ignore[method-assign, assignment]


def _call_with(value: Any, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    with handing_down(value):
        return function(*args, **kwargs)


def queue_workers() -> set[int]:
    """The ids of the threads that are waiting on a queue. Nothing shows whose work they will do next."""
    frames = sys._current_frames()
    return {
        thread
        for thread, frame in frames.items()
        if any(each and each.f_code in _QUEUE_READERS for each in (frame, frame.f_back))
    }


def in_background(function: Callable[[], T], future: Future[T]) -> Future[T]:
    """Complete the future on a new thread, in this context. It is a daemon, so a hung request cannot hold up exit."""

    def complete() -> None:
        with contextlib.suppress(InvalidStateError):  # the future was cancelled
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(complete,), daemon=True).start()
    return future


def raise_earliest(errors: dict[int, BaseException]) -> None:
    """Of the errors of numbered tasks. One that is no `Exception`, such as a refusal, may follow from another."""
    if errors:
        raise min(errors.copy().items(), key=lambda entry: (not isinstance(entry[1], Exception), entry[0]))[1]
