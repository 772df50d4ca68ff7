"""The disk cache of models' replies."""

import dataclasses
import functools
import hashlib
import json
import math
import sqlite3
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

import diskcache
from dspy.lm15 import Request

from shotsmith._dspy import serialize_for_json
from shotsmith.errors import StorageError
from shotsmith.oracles.requests.budget import Cost
from shotsmith.oracles.requests.reply import Reply
from shotsmith.storage import PathLike, cache_folder, open_store

FOLDER = "replies-v1"
ALIAS_PREFIX = "alias:"
"""Starts the key of a record that only points to a reply."""

_KEPT_WHEN_EMPTY = {"text", "input", "content", "value", "parameters", "data"}
_EMPTY: tuple[Any, ...] = ("", [], {})
_fields = functools.cache(dataclasses.fields)


def digest(*parts: Any) -> str:
    """A key for JSON-like content. Stored replies hang on it: it must never change."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=serialize_for_json).encode()).hexdigest()


def as_json(value: Any) -> Any:
    """A request in the form that its key is made from. It must never change either.

    That is each object's fields, less those left unset, so a field that DSPy adds later leaves the keys as they are.
    """
    if isinstance(value, tuple):
        return [as_json(each) for each in value]
    if not hasattr(value, "__dataclass_fields__"):
        return value.as_posix() if isinstance(value, PurePath) else value
    form = {}
    for field in _fields(value.__class__):
        given = getattr(value, field.name)
        if (given is None and field.name != "value") or (given is False and field.default is False):
            continue
        given = given if type(given) is str else as_json(given)
        if given not in _EMPTY or field.name in _KEPT_WHEN_EMPTY:
            form[field.name] = given
    return form


class ReplyCache:
    """The replies on disk, as one run uses them. It is safe between threads and processes, and never evicts.

    A reply that may not be stored is remembered until the run ends.
    """

    def __init__(self, cache_dir: PathLike | None = None) -> None:
        self.folder = cache_folder(cache_dir) / FOLDER
        self.hits = 0
        self._unstored: dict[str, Reply] = {}
        self._costs: dict[str, Cost] = {}
        self._asked: Cost | None = None
        self._locks: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()
        self._writing = threading.Lock()  # SQLite makes a second writer sleep; a lock hands over at once
        with self._explaining_faults():
            self._store = open_store(self.folder)

    @property
    def asked(self) -> Cost:
        """The cost of the distinct requests so far, cached or not. Faults and thread timing do not move it."""
        with self._lock:
            costs = self._costs.values()
            self._asked = self._asked or Cost(len(costs), sum(c.tokens for c in costs), math.fsum(c.usd for c in costs))
            return self._asked

    def lock_for(self, key: str) -> Any:
        """Hold it while a request is sent, so that an identical one waits and then finds the reply."""
        with self._lock:
            return self._locks.setdefault(key, threading.Lock())

    def has(self, key: str, request: Request | None = None) -> bool:
        return key in self._costs or Reply.load(self._read(key), request) is not None

    def get(self, key: str, request: Request | None = None) -> Reply | None:
        reply = self._unstored.get(key) or Reply.load(self._read(key), request)
        if reply:
            with self._lock:
                self.hits += 1
                self._costs[key], self._asked = reply.cost, None
        return reply

    def put(self, key: str, reply: Reply) -> None:
        with self._lock:
            self._costs[key], self._asked = reply.cost, None
        if reply.storable:
            self.write({key: reply.dump()})
        else:
            self._unstored[key] = reply

    def by_alias(self, alias: str) -> Reply | None:
        key = self._read(alias)
        return self.get(key) if isinstance(key, str) else None

    def write(self, records: Mapping[str, Any]) -> None:
        # SQLite waits a minute for another process. With `retry`, diskcache would spin for ever on a broken disk.
        with self._explaining_faults(), self._writing, self._store.transact():
            for key, record in records.items():
                self._store.set(key, json.dumps(record))

    def _read(self, key: str) -> Any:
        """The JSON record, or None if there is none or it is damaged."""
        with self._explaining_faults():
            text = self._store.get(key)
        try:
            return json.loads(text)
        except (TypeError, ValueError):
            return None

    def close(self) -> None:
        """Close the calling thread's connection."""
        self._store.close()

    @contextmanager
    def _explaining_faults(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.OperationalError, diskcache.Timeout) as error:
            # When a write fails, diskcache's rollback can fail too and hide the cause.
            cause = error.__context__ if isinstance(error.__context__, sqlite3.Error) else error
            raise StorageError(
                f"Cannot use the cache in {self.folder}: {cause}. "
                "Free some space, make the folder writable, or choose another with cache_dir (--cache-dir)."
            ) from None
        except sqlite3.DatabaseError as error:
            raise StorageError(
                f"The cache in {self.folder} is damaged: {error}. It was left as it is. "
                "Restore it, choose another with cache_dir (--cache-dir), or run `shotsmith cache --clear`."
            ) from None
