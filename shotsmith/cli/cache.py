"""`shotsmith cache`"""

import contextlib
import sqlite3
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from shotsmith.cli.options import AsJson, CacheDir
from shotsmith.cli.terminal import Output
from shotsmith.errors import InputError, storing

# SQLite's log goes first: left behind without its database, it would be replayed into the next one.
_FILES = ("cache.db-wal", "cache.db-shm", "cache.db")


def command(
    cache_dir: CacheDir = None,
    clear: Annotated[bool, Option("--clear", help="Delete the stored replies and embeddings.")] = False,
    yes: Annotated[bool, Option("--yes", help="Clear without asking.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show what the cache holds, or clear it."""
    from shotsmith.models import encoder
    from shotsmith.oracles.requests import cache
    from shotsmith.storage import cache_folder

    output, folder = Output(as_json), cache_folder(cache_dir).absolute()
    stores = {"replies": folder / cache.FOLDER, "embeddings": folder / encoder.FOLDER}
    with storing(f"Cannot use the cache in {folder}", "Check its permissions."):
        size = sum(file.stat().st_size for store in stores.values() for file in _files(store))
        counts = {name: _count(store, cache.ALIAS_PREFIX) for name, store in stores.items()}
        output.say(f"Folder:     {folder}")
        for name, count in counts.items():
            shown = "unreadable: damaged, or not yours to open" if count is None else f"{count:,}"
            output.say(f"{name.capitalize() + ':':<12}{shown}")
        output.say(f"Size:       {size / 1e6:,.1f} MB")
        if clear:
            if size and not yes:
                _confirm()
            for store in stores.values():
                _delete(store)
            output.say("Cleared.")
    output.result({"folder": str(folder), **counts, "bytes": size, "cleared": clear})


def _files(store: Path) -> list[Path]:
    return [store / name for name in _FILES if (store / name).is_file()]


def _count(store: Path, skipped_prefix: str) -> int | None:
    """None if the store cannot be read. It goes around diskcache, which would create or alter what it opens."""
    database = store / _FILES[-1]
    if not database.is_file() or not database.stat().st_size:
        return 0
    try:
        with contextlib.closing(sqlite3.connect(f"{database.as_uri()}?mode=rw", uri=True)) as connection:
            query = "SELECT COUNT(*) FROM Cache WHERE key NOT LIKE ?"
            return int(connection.execute(query, [f"{skipped_prefix}%"]).fetchone()[0])
    except sqlite3.Error:
        return None


def _confirm() -> None:
    with contextlib.suppress(typer.Abort):  # no terminal to ask at
        if typer.confirm("Delete them? Replies will be paid for again", err=True):
            return
    raise InputError("Nothing was deleted. To clear the cache without being asked, add --yes.")


def _delete(store: Path) -> None:
    """Only our own files: --cache-dir may name a folder that holds other things."""
    for file in _files(store):
        file.unlink()
    with contextlib.suppress(OSError):
        store.rmdir()
