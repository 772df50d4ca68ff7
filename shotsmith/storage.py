"""Files that are whole or absent, and that say which format they hold."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

import diskcache

from shotsmith.errors import InputError, StorageError

PathLike = str | os.PathLike[str]


def cache_folder(chosen: PathLike | None = None) -> Path:
    """Where replies and embeddings are kept: the given folder, else $SHOTSMITH_CACHE_DIR, else ~/.cache/shotsmith."""
    return Path(chosen or os.environ.get("SHOTSMITH_CACHE_DIR") or "~/.cache/shotsmith").expanduser()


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
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise StorageError(
            f"Cannot write {target}: {error.strerror}. Free some space or choose another path."
        ) from None


def write_document(path: PathLike, kind: str, version: int, content: dict[str, Any]) -> None:
    """Write readable JSON that starts with its format's name and version."""
    document = {"format": f"shotsmith.{kind}", "version": version, **content}
    write_text(path, json.dumps(document, indent=2, ensure_ascii=False) + "\n")


def read_json(path: PathLike) -> Any:
    try:
        return json.loads(Path(path).read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not whole JSON ({error}). It may be cut short: restore or remake it.") from None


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
