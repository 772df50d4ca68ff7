"""Jobs for processes that are killed, or whose disk fails them."""

import multiprocessing
import os
import resource
import signal
import time

import dspy
from faulty import KEY, chosen, race, score
from scripted import Engine

from shotsmith import ExemplarSet, ShotsmithError

# Forks of one clean process, which imports DSPy once.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["dspy", "shotsmith.optimizers.race.optimizer", "shotsmith.oracles.compare"])
_NOBODY = 65534


class Child:
    """Runs `job(*arguments)`. Its result is the job's, or the name and text of the error that ended it."""

    def __init__(self, job, *arguments):
        self._reader, writer = _PROCESSES.Pipe(duplex=False)
        self.process = _PROCESSES.Process(target=_report, args=(writer, job, *arguments), daemon=True)
        self.process.start()
        writer.close()

    def result(self):
        assert self._reader.poll(120)
        result = self._reader.recv()
        self.process.join(120)
        assert self.process.exitcode == 0
        return result


def _report(writer, job, *arguments):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs inherit it ignored
    try:
        writer.send(job(*arguments))
    except (ShotsmithError, KeyboardInterrupt) as error:
        writer.send(f"{type(error).__name__}: {error}")


def compile_against(url, folder):
    lm = dspy.LM("openai/gpt-4o-mini", api_base=url, api_key=KEY, model_type="chat")
    return chosen(race(lm, cache_dir=folder))


def score_on_a_small_disk(url, folder, size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    score(dspy.LM("openai/gpt-4o-mini", api_base=url, api_key=KEY, model_type="chat"), 100, cache_dir=folder)


def save_on_a_small_disk(path):
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    ExemplarSet(demos={"self": [{"question": "long " * 1000, "answer": "red"}]}).save(path)


def score_without_write_access(folder, warm_up_folder):
    """The error, and how many requests went before it."""
    score(dspy.LM("scripted/model", engine=Engine()), 1, cache_dir=warm_up_folder)  # imports, while it still may
    if os.geteuid() == 0:  # root may write anywhere
        os.setuid(_NOBODY)
    engine = Engine()
    try:
        score(dspy.LM("scripted/model", engine=engine), cache_dir=folder)
    except ShotsmithError as error:
        return f"{type(error).__name__}: {error}", len(engine.prompts)
    return None


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
