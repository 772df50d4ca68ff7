"""Files that are whole or absent, and that say which format they hold."""

import contextlib
import filecmp
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import diskcache
from filelock import FileLock

from shotsmith.errors import InputError, storing

PathLike = str | os.PathLike[str]

MAX_BYTES = 2_000_000_000
MAX_DEPTH = 100

_UNDO = ".shotsmith-undo"
"""While a folder's files are replaced, this holds a copy of each old one in `old`, and its new names in `added`."""


def cache_folder(chosen: PathLike | None = None) -> Path:
    """Where replies and embeddings are kept: the given folder, else $SHOTSMITH_CACHE_DIR, else ~/.cache/shotsmith."""
    return Path(chosen or os.environ.get("SHOTSMITH_CACHE_DIR") or "~/.cache/shotsmith").expanduser()


def open_store(folder: Path) -> diskcache.Cache:
    """Opening writes the settings, so a read-only folder fails here, before anything is paid for."""
    return diskcache.Cache(str(folder), disk=RawDisk, eviction_policy="none", cull_limit=0)


class RawDisk(diskcache.Disk):
    """Keeps text and bytes inside the database as they are, and never unpickles what someone else put there."""

    def store(self, value: str | bytes, read: bool, key: Any = None) -> tuple[int, int, None, str | bytes]:
        return 0, diskcache.core.MODE_RAW, None, value

    def fetch(self, mode: int, filename: str | None, value: Any, read: bool) -> Any:
        return value


def write_text(path: PathLike, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: PathLike, content: bytes) -> None:
    """Replace `path` atomically, so that a crash or a full disk leaves the old file as it was."""
    target = Path(path)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}.tmp")
    with storing(f"Cannot write {target}", "Free some space or choose another path."):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing(folder: Path, *, stale: Iterable[str] = ()) -> Iterator[Path]:
    """Yield an empty folder, whose files then replace those of `folder` together or not at all.

    The `stale` names are removed in the same step, unless they were written. Other files stay.
    """
    with storing(f"Cannot write in {folder}", "Its files are as they were. Free some space or choose another folder."):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".shotsmith-", dir=folder) as work:
            new, undo = Path(work, "new"), Path(work, "undo")
            for part in (new, undo / "old", undo / "added"):
                part.mkdir(parents=True)
            yield new
            with _settled(folder):
                names = sorted({*stale, *(file.name for file in new.iterdir())})
                for name in names:
                    if (folder / name).exists():
                        shutil.copy2(folder / name, undo / "old")
                    else:
                        (undo / "added" / name).touch()
                undo.rename(folder / _UNDO)
                for name in names:
                    if (new / name).exists():
                        (new / name).replace(folder / name)
                    else:
                        (folder / name).unlink(missing_ok=True)
                (folder / _UNDO).rename(undo)  # from here on the change stands


@contextlib.contextmanager
def _settled(folder: Path) -> Iterator[None]:
    """Keep other writers out, and undo any half-made change, on the way in and on the way out."""
    lock = folder / ".shotsmith-lock"
    with FileLock(lock):
        try:
            _undo(folder)
            yield
        finally:
            _undo(folder)
            with contextlib.suppress(OSError):  # Windows removes it on release
                lock.unlink()


def _undo(folder: Path) -> None:
    if (undo := folder / _UNDO).is_dir() and not any(path.is_symlink() for path in (undo, *undo.iterdir())):
        for added in undo.glob("added/*"):
            (folder / added.name).unlink(missing_ok=True)
        for old in undo.glob("old/*"):
            if not ((target := folder / old.name).exists() and filecmp.cmp(old, target, shallow=False)):
                old.replace(target)
        shutil.rmtree(undo)


def recover(folder: Path) -> None:
    """Restore the old files, if a process was killed while it replaced them."""
    if (folder / _UNDO).exists():
        with _settled(folder):
            pass


def write_document(path: PathLike, kind: str, version: int, content: dict[str, Any]) -> None:
    """Write readable JSON that starts with its format's name and version."""
    document = {"format": f"shotsmith.{kind}", "version": version, **content}
    write_text(path, json.dumps(document, indent=2, ensure_ascii=False) + "\n")


def read_json(path: PathLike) -> Any:
    too_deep = f"{path} nests lists and objects more than the limit of {MAX_DEPTH} deep. Restore or remake it."
    try:
        recover(Path(path).parent)
        if Path(path).stat().st_size > MAX_BYTES or Path(path).is_char_device():
            raise InputError(f"{path} holds more than the limit of {MAX_BYTES // 10**9} GB. Check the path.")
        content = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    try:
        document = json.loads(content)
    except RecursionError:
        raise InputError(too_deep) from None
    except ValueError as error:
        raise InputError(f"{path} is not whole JSON ({error}). It may be cut short: restore or remake it.") from None
    if nests_deeper(document, MAX_DEPTH):
        raise InputError(too_deep)
    return document


def nests_deeper(value: Any, limit: int) -> bool:
    """Whether lists and objects go more than `limit` deep. Past some depth, copying or printing them overflows."""
    level = [value]
    for _ in range(limit + 1):
        if not (nested := [each for each in level if isinstance(each, list | dict)]):
            return False
        level = [item for each in nested for item in (each.values() if isinstance(each, dict) else each)]
    return True


def read_document(path: PathLike, kind: str, newest: int) -> dict[str, Any]:
    """The content that `write_document` stored. Refuses other formats and versions above `newest`."""
    return content_of(read_json(path), path, kind, newest)


def content_of(document: Any, path: PathLike, kind: str, newest: int) -> dict[str, Any]:
    if not isinstance(document, dict) or document.pop("format", None) != f"shotsmith.{kind}":
        raise InputError(f"{path} is not a shotsmith {kind} file. Check the path.")
    version = document.pop("version", None)
    if not isinstance(version, int) or version > newest:
        raise InputError(f"{path} has format version {version}; this release reads up to {newest}. Upgrade shotsmith.")
    return document
