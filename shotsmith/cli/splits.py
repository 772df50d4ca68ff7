"""Which rows of a file may be scored: only those that a result was not made from."""

import hashlib
import random
import re
from typing import Any, NamedTuple

import dspy

from shotsmith.cli.spec import SplitSpec, TaskSpec
from shotsmith.cli.task import FileTask
from shotsmith.data.readers.values import folded
from shotsmith.errors import InputError
from shotsmith.oracles.requests.cache import digest
from shotsmith.programs.content import as_text
from shotsmith.programs.exemplars import ExemplarSet

_MOST_TEST_ROWS = 300
# What saving a file again can change: spacing, the kind of quotes, and a number's leading or trailing zeros.
_SAVED_DIFFERENTLY = re.compile("[\\s\"'\u2018\u2019\u201c\u201d]|(?<![\\d.])0+(?=\\d)|(?<=\\d)\\.0+(?!\\d)")


class UsedRows(NamedTuple):
    """The rows that a saved result was made from, as far as it tells."""

    keys: set[str]
    inputs: list[str]
    split: SplitSpec | None = None
    caveat: str | None = None

    @classmethod
    def of(cls, saved: ExemplarSet, task: FileTask) -> "UsedRows":
        spec = TaskSpec.of(saved.origin)
        inputs, split = spec.inputs or task.spec.inputs, spec.split
        if not set(inputs) <= set(task.spec.inputs):
            raise InputError(f"These demos take the inputs {', '.join(inputs)}. Give them all, or leave --input out.")
        sets = [demos for each in (saved.demos, *saved.runners_up) for demos in each.values()]
        sets += [retrieval.pool for retrieval in saved.retrieval.values()]
        keys = {_key(demo, inputs) for demos in sets for demo in demos}
        if split and split.used is not None:
            return cls(keys | set(split.used.split()), inputs, split)
        if split and (rows := _file_as_it_was(task.rows, split)):
            return cls(
                keys | {_key(row, inputs) for row in _shuffled(rows, split.seed)[split.test_size :]}, inputs, split
            )
        caveat = "This result does not record all the rows that it was made from, so only its demos can be left out. "
        if any(_key(row, inputs) in keys for row in task.rows):
            caveat += "Some are in this file, so the search probably saw other rows too: this is not a held-out score."
        else:
            caveat += "None is in this file."
        return cls(keys, inputs, caveat=caveat)

    def unused(self, rows: list[dspy.Example]) -> list[dspy.Example]:
        return [row for row in rows if _key(row, self.inputs) not in self.keys]


class HoldOut(NamedTuple):
    train: list[dspy.Example]
    test: list[dspy.Example]
    spec: SplitSpec
    notes: list[str]


def hold_out(task: FileTask, test_size: int | None, seed: int, source: UsedRows | None = None) -> HoldOut:
    """Training rows and test rows. None of the test rows is one that the `source` of a transfer was made from."""
    source = source or UsedRows(set(), task.spec.inputs)
    notes = [source.caveat] if source.caveat else []
    size = min(_MOST_TEST_ROWS, len(task.rows) // 3) if test_size is None else test_size
    unused = len(source.unused(task.rows))
    if source.split and unused <= source.split.test_size and unused < len(task.rows):
        ignored = "" if test_size in (None, unused) else f", whatever --test-size {test_size} says"
        notes.append(
            f"The source was made from this file, so its split is kept: {unused:,} rows are held out{ignored}. "
            f"The seed, {seed}, decides only the search."
        )
        size, seed = unused, source.split.seed
    elif unused < len(task.rows):
        notes.append(f"The source was made from {len(task.rows) - unused:,} of these rows. None of those is held out.")
    if size >= len(task.rows):
        raise InputError(f"--test-size {size} leaves none of the {len(task.rows)} rows to train on. Lower it.")
    rows = _shuffled(task.rows, seed)
    aside = {_key(row, task.spec.inputs) for row in source.unused(rows)[:size]}
    keys = [_key(row, task.spec.inputs) for row in rows]
    test = [row for row, key in zip(rows, keys, strict=True) if key in aside]
    train = [row for row, key in zip(rows, keys, strict=True) if key not in aside]
    # A source that tells only its demos leaves its successor unable to tell more.
    known = not source.caveat or unused == len(task.rows)
    used = " ".join(sorted(source.keys | set(keys) - aside)) if known else None
    return HoldOut(train, test, SplitSpec(test_size=len(test), seed=seed, used=used), notes)


def _shuffled(rows: list[dspy.Example], seed: int) -> list[dspy.Example]:
    return random.Random(seed).sample(rows, len(rows))


def _key(row: Any, inputs: list[str]) -> str:
    """The same for a question however it is labelled or saved. Stored results hang on it: it must never change."""
    texts = (_SAVED_DIFFERENTLY.sub("", folded(as_text(row.get(name, "")))) for name in sorted(inputs))
    return hashlib.sha256("\x1f".join(texts).encode(errors="replace")).hexdigest()[:12]


def _file_as_it_was(rows: list[dspy.Example], split: SplitSpec) -> list[dspy.Example] | None:
    """The rows whose digest release 0.1 recorded: all of these, or those before some that were appended."""
    for count in (len(rows), *range(3 * split.test_size, 3 * split.test_size + 3)):
        if digest([list(row.values()) for row in rows[:count]])[:16] == split.rows:
            return rows[:count]
    return None
