"""Running a batch on threads that inherit `dspy.context` and never hold up Ctrl-C."""

import contextvars
import math
import threading
import time
from collections.abc import Callable


def run_all(work: Callable[[int], None], count: int, *, threads: int, seconds: float = math.inf) -> None:
    """Call `work(0)`, ..., `work(count - 1)`, starting them in order.

    After an error no more are started; those running finish, and the earliest error is raised. Threads that outlast
    `seconds` are left behind. They are daemons, which is why this is no `ThreadPoolExecutor`: that waits for a hung
    request at exit.
    """
    indexes = iter(range(count))
    errors: dict[int, BaseException] = {}
    over = threading.Event()

    def drain() -> None:
        while not (errors or over.is_set()) and (index := next(indexes, None)) is not None:
            try:
                work(index)
            except BaseException as error:
                errors[index] = error

    deadline = time.monotonic() + seconds
    workers = [
        threading.Thread(target=contextvars.copy_context().run, args=(drain,), daemon=True)
        for _ in range(min(threads, count))
    ]
    try:
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join(None if seconds == math.inf else min(deadline - time.monotonic(), threading.TIMEOUT_MAX))
    finally:
        over.set()
    if errors:
        raise min(errors.copy().items(), key=lambda entry: (not isinstance(entry[1], Exception), entry[0]))[1]
