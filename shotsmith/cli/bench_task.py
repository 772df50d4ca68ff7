"""From `bench`'s first argument to a task and its rows: a public data set, or the user's own file."""

import dataclasses
import inspect
from pathlib import Path
from typing import NamedTuple

from shotsmith.benchmarks.splits import Splits
from shotsmith.benchmarks.tasks import TASKS, Task, get_task
from shotsmith.cli.options import TaskOptions
from shotsmith.cli.splits import hold_out
from shotsmith.cli.task import EXACT, load_task
from shotsmith.cli.user_code import import_program, imported
from shotsmith.errors import InputError
from shotsmith.oracles.requests.cache import digest
from shotsmith.programs.content import as_text
from shotsmith.programs.plan import Plan
from shotsmith.programs.structure import clone, with_lm


class BenchTask(NamedTuple):
    task: Task
    splits: Splits
    description: list[str]
    fingerprint: str | None
    """Of what the user brought, so that runs on changed rows or code are not mixed with earlier ones."""


def load_bench_task(name: str, options: TaskOptions, data_dir: Path | None, test_size: int | None) -> BenchTask:
    if name.lower() in TASKS or not (Path(name).suffix or Path(name).is_file()):
        return _public(name, options, data_dir)
    if data_dir:
        raise InputError(f"--data-dir holds the public tasks, and {name} is a file of your own. Leave it out.")
    own = load_task(Path(name), options)
    # The split is `compile`'s. Fewer test rows are a sample of these, so that a cap does not change the training rows.
    split = hold_out(own, None, seed=0)
    if (test_size or 1) > len(split.test):
        split = hold_out(own, test_size or 1, seed=0)
    program = with_lm(own.program, None)
    task = Task(Path(name).name, lambda: clone(program), own.metric, None, f"Your file {Path(name).name}")
    rows = [[as_text(value) for value in row.values()] for row in own.rows]
    return BenchTask(task, Splits(split.train, split.test), own.description, _fingerprint(task, options, rows))


def _public(name: str, options: TaskOptions, data_dir: Path | None) -> BenchTask:
    task = get_task(name)
    if dataclasses.replace(options, program=None, metric=None) != TaskOptions() or options.metric == EXACT:
        raise InputError(
            f"{task.name} has its own fields, wording and metric. To change them, give --program MODULE:NAME or "
            "--metric MODULE:NAME, and leave out the options that describe a file."
        )
    if options.program:
        program = with_lm(import_program(options.program), None)
        task = dataclasses.replace(task, program=lambda: clone(program), max_tokens=None)
    if options.metric:
        task = dataclasses.replace(task, metric=imported(options.metric, "--metric"))
    return BenchTask(task, task.load(data_dir), [], _fingerprint(task, options) if options != TaskOptions() else None)


def _fingerprint(task: Task, options: TaskOptions, rows: object = None) -> str:
    program = task.program()
    named = [code for code, name in ((program, options.program), (task.metric, options.metric)) if name]
    sources = [inspect.getsource(module) for module in map(inspect.getmodule, named) if module]
    return digest(rows, Plan.of(program).model_dump_json(), options.program, options.metric, sources)[:16]
