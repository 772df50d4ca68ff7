"""The batches that are sent and not yet collected, on disk, so that a later process can collect them."""

import contextlib
import time
import uuid
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from filelock import FileLock

from shotsmith.errors import StorageError, storing
from shotsmith.storage import read_document, write_document

FOLDER = "batches-v1"
_KIND, _VERSION = "batch", 1
_KEPT_SECONDS = 31 * 86_400  # by then both providers have deleted the results


@dataclass
class Entry:
    """It is written before its batch is sent, and again with the id. It holds no prompt and no API key."""

    limits: dict[str, int | None]
    """By cache key, the lines that are still to be read, each with any `max_tokens` of ours."""
    size: int
    id: str | None = None
    name: str = field(default_factory=lambda: f"shotsmith-{uuid.uuid4().hex}")
    created: float = field(default_factory=time.time)


class Journal:
    def __init__(self, cache_folder: Path) -> None:
        self.folder = cache_folder / FOLDER
        self._lock = FileLock(self.folder / "lock")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold it from reading the entries until new ones are sent, or two processes could send the same lines."""
        with storing(f"Cannot use {self.folder}", "Make it writable, or choose another cache_dir (--cache-dir)."):
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        try:
            yield
        finally:
            self._lock.release()

    def entries(self) -> list[Entry]:
        entries = list(map(self._read, self.folder.glob("*.json")))
        for entry in entries:
            if time.time() - entry.created > _KEPT_SECONDS:
                self.forget(entry, entry.limits)
        return sorted(entries, key=lambda entry: -entry.created)

    def write(self, entry: Entry) -> None:
        write_document(self._path(entry), _KIND, _VERSION, asdict(entry))

    def forget(self, entry: Entry, keys: Collection[str]) -> None:
        """These lines are stored, or have no reply to collect."""
        with self.locked():
            if keys and (path := self._path(entry)).exists():
                entry.limits = {key: limit for key, limit in self._read(path).limits.items() if key not in keys}
                if entry.limits:
                    self.write(entry)
                else:
                    path.unlink()

    def _path(self, entry: Entry) -> Path:
        return self.folder / f"{Path(entry.name).name}.json"

    def _read(self, path: Path) -> Entry:
        try:
            return Entry(**read_document(path, _KIND, _VERSION))
        except TypeError:
            raise StorageError(
                f"{path} is damaged. Delete it, and its batch will be sent and paid for again."
            ) from None
