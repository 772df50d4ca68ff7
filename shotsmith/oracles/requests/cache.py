"""The disk cache of models' replies."""

import hashlib
import json
import sqlite3
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import diskcache
from dspy.adapters.utils import serialize_for_json

from shotsmith.errors import StorageError
from shotsmith.storage import PathLike, RawDisk, cache_folder

FOLDER = "replies-v1"
ALIAS_PREFIX = "alias:"
"""Starts the key of a record that only points to a reply."""


def digest(*parts: Any) -> str:
    """A key for JSON-like content. Stored replies hang on it: it must never change."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=serialize_for_json).encode()).hexdigest()


class ReplyCache:
    """JSON records by key, safe between threads and processes. Nothing is ever evicted."""

    def __init__(self, cache_dir: PathLike | None = None) -> None:
        self.folder = cache_folder(cache_dir) / FOLDER
        self._writing = threading.Lock()  # SQLite makes a second writer sleep; a lock hands over at once
        with self._explaining_faults():
            # Opening writes the settings, so a read-only folder fails here, before anything is paid for.
            self._store = diskcache.Cache(str(self.folder), disk=RawDisk, eviction_policy="none", cull_limit=0)

    def get(self, key: str) -> Any:
        """The record, or None if there is none or it is damaged."""
        with self._explaining_faults():
            text = self._store.get(key)
        try:
            return json.loads(text)
        except (TypeError, ValueError):
            return None

    def put(self, records: Mapping[str, Any]) -> None:
        # SQLite waits a minute for another process. With `retry`, diskcache would spin for ever on a broken disk.
        with self._explaining_faults(), self._writing, self._store.transact():
            for key, record in records.items():
                self._store.set(key, json.dumps(record))

    def close(self) -> None:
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
