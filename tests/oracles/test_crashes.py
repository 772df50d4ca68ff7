"""Killed processes, shared caches and failing disks: nothing that was paid for is lost."""

import json
import os
import random
import signal
import tempfile
import threading
from pathlib import Path

import doomed
import dspy
import pytest
from doomed import Child
from faulty import KEY, after, bytes_under, chosen, fresh, race, score
from scripted import Engine, Server

from shotsmith import ExemplarSet

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")
THREADS = 8


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return race(dspy.LM("scripted/model", engine=Engine()), cache_dir=tmp_path_factory.mktemp("unbroken"))


def test_a_run_killed_again_and_again_repays_only_what_was_in_flight(unbroken, tmp_path):
    rng, kills = random.Random(0), 4
    with Server() as server:
        for _ in range(kills):
            moment, reached = server.count + rng.randint(10, 22), threading.Event()
            server.fault = lambda number, handler, moment=moment, reached=reached: number == moment and reached.set()
            child = Child(doomed.compile_against, server.url, tmp_path)
            assert reached.wait(120)
            child.process.kill()
            child.process.join()
            assert child.process.exitcode == -signal.SIGKILL
        compiled = race(server.lm(), cache_dir=tmp_path)
    assert chosen(compiled) == chosen(unbroken)
    assert server.count <= unbroken.report.calls + kills * THREADS
    assert {path.name for path in tmp_path.rglob("*.*")} <= {"cache.db", "cache.db-wal", "cache.db-shm"}
    assert KEY.encode() not in bytes_under(tmp_path)


def test_ctrl_c_does_not_wait_for_a_hung_server(unbroken, tmp_path):
    released = threading.Event()
    with Server(fault=after(20, lambda handler: released.wait(300))) as server:
        child = Child(doomed.compile_against, server.url, tmp_path)
        doomed.wait_for(lambda: server.count == 20 + THREADS)
        os.kill(child.process.pid, signal.SIGINT)
        assert child.result() == "KeyboardInterrupt: "
        assert server.busy == THREADS
        server.fault = None
        released.set()
        compiled = race(server.lm(), cache_dir=tmp_path)
    assert chosen(compiled) == chosen(unbroken)
    assert compiled.report.calls == unbroken.report.calls - 20


def test_two_processes_share_a_new_cache(unbroken, tmp_path):
    with Server() as server:
        children = [Child(doomed.compile_against, server.url, tmp_path) for _ in range(2)]
        assert [child.result() for child in children] == [chosen(unbroken)] * 2
        assert race(server.lm(), cache_dir=tmp_path).report.calls == 0
    assert len({json.dumps(body) for body in server.bodies}) == unbroken.report.calls


def test_a_full_disk_stops_the_spending_and_keeps_what_was_stored(tmp_path):
    with Server() as server:
        score(server.lm(), 10, cache_dir=tmp_path)
        error = Child(doomed.score_on_a_small_disk, server.url, tmp_path, 500_000).result()
        assert error.startswith("StorageError: Cannot use the cache")
        assert "disk" in error
        assert 10 < server.count < 100
        score(server.lm(), 100, cache_dir=tmp_path)
    assert server.count <= 100 + THREADS


def test_a_full_disk_leaves_the_old_file_and_no_other(tmp_path):
    path, old = tmp_path / "exemplars.json", ExemplarSet(demos={"self": [{"question": "item 0", "answer": "red"}]})
    old.save(path)
    assert Child(doomed.save_on_a_small_disk, path).result().startswith("StorageError: Cannot write")
    assert ExemplarSet.load(path) == old
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("used_before", [False, True])
def test_a_read_only_cache_is_refused_before_anything_is_paid_for(used_before, tmp_path):
    with tempfile.TemporaryDirectory() as folder:  # not tmp_path, which other users cannot even enter
        if used_before:
            score(dspy.LM("scripted/model", engine=Engine()), 2, cache_dir=folder)
        for path in [Path(folder), *Path(folder).rglob("*")]:
            path.chmod(0o555)
        error, requests = Child(doomed.score_without_write_access, folder, fresh(tmp_path)).result()
    assert error.startswith("StorageError")
    assert "writable" in error
    assert requests == 0
