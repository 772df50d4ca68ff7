"""What a run shows: a progress bar with calls, cache hits and dollars, and each of the clients' warnings once."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from shotsmith.models.encoder import texts_waiting


def dollars(usd: float | None) -> str:
    return "price unknown" if usd is None else f"${usd:,.2f}" if usd >= 1 or usd == 0 else f"${usd:.4f}"


@contextlib.contextmanager
def progress_bar(title: str, evaluator: Any, *, shown: bool) -> Iterator[None]:
    """Redraws itself from the evaluator's counters, so that a check pays nothing for it."""

    def render() -> Table:
        paid, hits = evaluator.total.paid, evaluator.cache.hits
        spent = dollars(None if evaluator.sender.unpriced else paid.usd)
        waiting = f", waiting for a batch of {lines:,}" if (lines := evaluator.batches.waiting_for) else ""
        waiting += f", {texts:,} rows left to embed" if (texts := texts_waiting()) else ""
        line = Table.grid(padding=(0, 1))
        line.add_row(
            Text(title),
            ProgressBar(total=evaluator.expected_checks, completed=evaluator.checks, width=16),
            Text(f"{paid.calls:,} calls, {hits:,} cache hits, {spent}, {evaluator.seconds:.0f} s{waiting}"),
        )
        return line

    if not shown:
        yield
        return
    console = Console(file=sys.stderr)
    try:
        with Live(console=console, get_renderable=render, refresh_per_second=2, redirect_stdout=False):
            yield
            evaluator.expected_checks = evaluator.checks or None
    finally:
        if not console.is_terminal:
            console.line()


@contextlib.contextmanager
def logging_only(level: int, *names: str) -> Iterator[None]:
    """Drop what these loggers say below `level`."""
    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, names):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
        yield


@contextlib.contextmanager
def without_repeats() -> Iterator[None]:
    """DSPy warns for every reply that reaches max_tokens, which in a search can be thousands."""
    first: dict[str, logging.LogRecord] = {}

    def is_new(record: logging.LogRecord) -> bool:
        return record.levelno < logging.WARNING or first.setdefault(record.getMessage(), record) is record

    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, ("dspy.clients.lm", "LiteLLM")):
            logger.addFilter(is_new)
            stack.callback(logger.removeFilter, is_new)
        yield
