"""Runs the command in this process, as the shell would."""

import json
import sys
from typing import NamedTuple

import pytest
from bench_tasks import use_scripted_encoder
from scripted import gold

from shotsmith.cli.main import main


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def shotsmith(monkeypatch, capsys, tmp_path, request):
    if not request.node.get_closest_marker("real_encoder"):
        use_scripted_encoder(monkeypatch)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["shotsmith", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            main()
        return Ran(end.value.code or 0, *capsys.readouterr())

    return run


def write_rows(path, count, start=0):
    lines = [f"item {number},{gold(number)}" for number in range(start, start + count)]
    path.write_text("\n".join(["Question,Answer", *lines]) + "\n")
    return path


def served_by(server, model="openai/gpt-4o-mini"):
    return "--model", model, "--api-base", server.url
