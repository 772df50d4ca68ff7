"""`shotsmith transfer`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from shotsmith.cli.options import ModelOptions, Out, Seed, TaskOptions, TeacherOptions, TestSize, with_option_groups

if TYPE_CHECKING:
    from shotsmith.cli.outputs import OutFolder
    from shotsmith.programs.exemplars import ExemplarSet


@with_option_groups
def command(
    exemplars: Annotated[Path, Argument(help="An exemplars.json, or the folder that holds it.")],
    options: ModelOptions,
    task_options: TaskOptions,
    teaching: TeacherOptions,
    file: Annotated[Path | None, Argument(help="Labelled rows to check on. With none, the set is only copied.")] = None,
    checks: Annotated[int | None, Option(min=1, help="The checks to plan for.  [default: 200]")] = None,
    test_size: TestSize = None,
    seed: Seed = 0,
    out: Out = Path("shotsmith-transfer"),
) -> None:
    """Move demos to the model named by --model, racing them there against fresh ones if rows are given."""
    from shotsmith.cli.held_out import HeldOutTest
    from shotsmith.cli.models import connected, may_start, teacher_for
    from shotsmith.cli.outputs import OutFolder, compiled_files
    from shotsmith.cli.result import exemplars_path
    from shotsmith.cli.spec import TaskSpec
    from shotsmith.cli.splits import UsedRows, hold_out
    from shotsmith.cli.task import load_task
    from shotsmith.optimizers.transfer import DEFAULT_CHECKS, verifier
    from shotsmith.programs.exemplars import ExemplarSet

    output, source = options.output, ExemplarSet.load(exemplars_path(exemplars))
    folder = OutFolder(out, compiled_files(out), output)
    folder.protect(exemplars_path(exemplars), file)
    if file is None:
        _copy(source, options, folder)
        return
    task = load_task(file, task_options, TaskSpec.of(source.origin))
    split = hold_out(task, test_size, seed, UsedRows.of(source, task))
    output.say("\n".join([*task.description, *split.notes]))
    output.say(f"Target: {options.model}. Training on {len(split.train):,} rows; {len(split.test):,} are held out.\n")
    source, votes = source.replace(votes=None), source.votes_added_to(task.program)
    with connected(options) as access:
        assert access.lm
        copied = (
            source.for_model(access.lm.model).replace(adapter=None).apply(task.program, cache_dir=options.cache_dir)
        )
        k = max(1, *(len(predictor.demos) for predictor in copied.predictors()))
        may_be_more = source != source.static() or source.origin.get("settings", {}).get("static") is False
        teacher = teacher_for(task, teaching, options, access)
        test = HeldOutTest(task, split, access, teacher, contenders=2 + may_be_more, votes=votes, k=k, seed=seed)
        checks = checks or min(DEFAULT_CHECKS, test.checks_left or DEFAULT_CHECKS)
        search = verifier(task.metric, source, task.program, checks=checks, seed=seed, **access.as_keywords())
        search.most_waits -= test.waits
        estimate = (search.estimate(task.program, split.train, teacher=teacher) + test.estimate()).within(access.budget)
        if not may_start(estimate, options, access, folder):
            return
        moved = search.compile(task.program, split.train, teacher=teacher)
        assert search.report
        test.run_and_save({"copied": copied, "verified": moved}, search.report, folder)


def _copy(source: "ExemplarSet", options: ModelOptions, folder: "OutFolder") -> None:
    from shotsmith.cli.models import connected
    from shotsmith.cli.result import EXEMPLARS_FILE
    from shotsmith.optimizers.transfer import transfer
    from shotsmith.oracles.estimate import Estimate

    output = options.output
    with connected(options) as access:
        copy = transfer(source.replace(origin=source.origin | {"checked": False}), to=access.lm)
    if options.dry_run:
        output.estimate(Estimate())
        return
    output.say(f"Copied unverified: these demos were never tried on {options.model}.")
    if copy.heads != source.heads:
        output.say("The head was fitted on another model's replies, so it is left out. Rows would refit it.")
    output.say("A small model's best set can be below average on a large one. Give a file of rows to check it.")
    files = folder.write(lambda draft: copy.save(draft / EXEMPLARS_FILE), checked=False)
    output.result({"calls": 0, "usd": 0.0, "verified": False, "files": files})
