import io
import sys

import dspy
import numpy as np
import pytest
from faulty import score
from scripted import Engine

from shotsmith.models import encoder


def ask(folder):
    return score(dspy.LM("scripted/model", engine=Engine()), 5, cache_dir=folder).calls


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(encoder, "encode", lambda texts, name: np.ones((len(texts), 4), dtype=np.float32))
    folder = tmp_path / "a [red] cache?"
    ask(folder)
    encoder.encode_cached(["one", "two"], "stand-in", folder)
    return folder


def test_it_shows_the_folder_the_counts_and_the_size(shotsmith, folder):
    shown, listed = shotsmith("cache", "--cache-dir", folder), shotsmith("cache", "--cache-dir", folder, "--json")
    assert shown.out.split("\n")[:3] == [f"Folder:     {folder}", "Replies:    5", "Embeddings: 2"]
    assert listed.json.pop("bytes") > 0
    assert listed.json.items() > {"folder": str(folder), "replies": 5, "embeddings": 2, "cleared": False}.items()
    assert ask(folder) == 0


def test_looking_at_no_cache_creates_none(shotsmith, tmp_path):
    found = shotsmith("cache", "--json").json
    assert (found["folder"], found["replies"], found["bytes"]) == (str(tmp_path / "default-cache"), 0, 0)
    assert shotsmith("cache", "--clear").status == 0
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("typed", "status", "calls"), [("y\n", 0, 5), ("n\n", 2, 0), ("", 2, 0)])
def test_clearing_asks_first(shotsmith, folder, monkeypatch, typed, status, calls):
    monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
    ran = shotsmith("cache", "--cache-dir", folder, "--clear")
    assert (ran.status, "--yes" in ran.err, ask(folder)) == (status, status == 2, calls)


def test_clearing_deletes_only_what_is_ours(shotsmith, folder):
    others = [folder / "notes.txt", folder / "cache.db", folder / "replies-v1" / "mine.db"]
    for path in others:
        path.write_text("mine")
    assert shotsmith("cache", "--cache-dir", folder, "--clear", "--yes", "--json").json["cleared"]
    assert {path for path in folder.rglob("*") if path.is_file()} == set(others)


def test_a_damaged_cache_is_shown_and_cleared(shotsmith, tmp_path):
    (tmp_path / "replies-v1").mkdir()
    (tmp_path / "replies-v1" / "cache.db").write_bytes(b"not a database" * 500)
    assert "damaged" in shotsmith("cache", "--cache-dir", tmp_path).out
    assert shotsmith("cache", "--cache-dir", tmp_path, "--clear", "--yes").status == 0
    assert ask(tmp_path) == 5
