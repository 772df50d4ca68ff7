"""`shotsmith compile`"""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from shotsmith.cli.options import (
    OUT,
    File,
    MaxDemoTokens,
    ModelOptions,
    Out,
    ProposerOptions,
    Retriever,
    Seed,
    TaskOptions,
    TeacherOptions,
    TestSize,
    Votes,
    with_option_groups,
)
from shotsmith.errors import InputError

if TYPE_CHECKING:
    from shotsmith.optimizers.base import Optimizer


def run(
    file: File,
    options: ModelOptions,
    task_options: TaskOptions,
    proposer: ProposerOptions,
    teaching: TeacherOptions,
    optimizer: Annotated[str, Option(help="auto, race, explora or feeder.")] = "auto",
    static: Annotated[
        bool, Option("--static", help="Keep Auto to what plain DSPy loads: no retrieval, no head.")
    ] = False,
    k: Annotated[
        str | None, Option("--k", "-k", help="Demos in a prompt, or 'auto'.  [default: auto for Auto, else 6]")
    ] = None,
    checks: Annotated[
        int | None, Option(min=1, help="The checks to plan for.  [default: 1,000, or what the caps afford]")
    ] = None,
    retriever: Retriever = None,
    max_demo_tokens: MaxDemoTokens = None,
    votes: Votes = 1,
    test_size: TestSize = None,
    seed: Seed = 0,
    out: Out = OUT,
) -> None:
    """Find the best plan for a file of labelled rows, and test it on rows held out."""
    from shotsmith.cli.held_out import HeldOutTest
    from shotsmith.cli.models import connected, may_start, proposing_model, teacher_for
    from shotsmith.cli.outputs import OutFolder, compiled_files
    from shotsmith.cli.splits import hold_out
    from shotsmith.cli.task import load_task

    output = options.output
    folder = OutFolder(out, compiled_files(out), output)
    folder.protect(file)
    task = load_task(file, task_options)
    split = hold_out(task, test_size, seed)
    train = split.train
    output.say("\n".join(task.description))
    output.say(f"Model: {options.model}. Training on {len(train):,} rows; {len(split.test):,} are held out.\n")
    demos = {"k": _size(k, optimizer), "seed": seed, "max_demo_tokens": max_demo_tokens}
    if static and retriever:
        raise InputError("--static keeps to what plain DSPy loads, which cannot retrieve. Leave out --retriever.")
    may_be_more = bool(retriever) or (optimizer.lower() == "auto" and not static)
    with connected(options) as access:
        random_demos = demos | {"k": demos["k"] or min(6, len(train))}
        teacher = teacher_for(task, teaching, options, access)
        test = HeldOutTest(task, split, access, teacher, contenders=1 + may_be_more, votes=votes, **random_demos)
        settings: dict[str, Any] = demos | {"retriever": retriever}
        if (writer := proposing_model(proposer, options, access)) is not None:
            if optimizer.lower() != "auto":
                raise InputError("Only Auto rewrites instructions. Leave out --proposer, or --optimizer.")
            settings["proposer"] = writer
        search = _optimizer(optimizer, static, task.metric, checks, test.checks_left, settings | access.as_keywords())
        search.most_waits -= test.waits
        estimate = (search.estimate(task.program, train, teacher=teacher) + test.estimate()).within(access.budget)
        if not may_start(estimate, options, access, folder):
            return
        compiled = search.compile(task.program, train, teacher=teacher)
        assert search.report
        test.run_and_save({"compiled": compiled}, search.report, folder)


command = with_option_groups(run)


def _size(k: str | None, optimizer: str) -> int | None:
    k = k or ("auto" if optimizer.lower() == "auto" else "6")
    if k.lower() == "auto" and optimizer.lower() in ("auto", "race"):
        return None
    if not k.isdecimal() or int(k) < 1:
        raise InputError(f"--k is {k!r}. Give a whole number of 1 or more or, with Auto or Race, 'auto'.")
    return int(k)


def _optimizer(
    name: str, static: bool, metric: Any, checks: int | None, affordable: int | None, settings: Any
) -> "Optimizer":
    from shotsmith.optimizers.auto.optimizer import Auto
    from shotsmith.optimizers.base import MOST_CHECKS
    from shotsmith.optimizers.explora.optimizer import Explora
    from shotsmith.optimizers.feeder.optimizer import Feeder
    from shotsmith.optimizers.race.optimizer import DEFAULT_CHECKS, Race

    planned = checks or min(affordable or DEFAULT_CHECKS, MOST_CHECKS)
    match name.lower():
        case "auto":
            return Auto(metric, checks=planned, static=static, **settings)
        case "race":
            return Race(metric, checks=planned, **settings)
        case "explora":
            return Explora(metric, checks=checks or affordable, **settings)
        case "feeder" if checks is None:
            return Feeder(metric, **settings)
        case "feeder":
            raise InputError("Feeder's checks follow from the rows, so --checks has no use. Use --max-calls.")
    raise InputError(f"--optimizer is {name!r}. Choose auto, race, explora or feeder.")
