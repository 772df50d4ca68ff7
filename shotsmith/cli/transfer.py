"""`shotsmith transfer`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from shotsmith.cli.options import ModelOptions, Out, Seed, TaskOptions, TestSize, with_option_groups
from shotsmith.cli.terminal import Output
from shotsmith.errors import InputError


@with_option_groups
def command(
    exemplars: Annotated[Path, Argument(help="An exemplars.json, or the folder that holds it.")],
    options: ModelOptions,
    task_options: TaskOptions,
    file: Annotated[Path | None, Argument(help="Labelled rows to check on. With none, the set is only copied.")] = None,
    checks: Annotated[int | None, Option(min=1, help="The checks to plan for.  [default: 200]")] = None,
    test_size: TestSize = None,
    seed: Seed = 0,
    out: Out = Path("shotsmith-transfer"),
) -> None:
    """Move demos to the model named by --model, racing them there against fresh ones if rows are given."""
    from shotsmith.cli import held_out, outputs
    from shotsmith.cli.models import connected, shared_budget
    from shotsmith.cli.task import load_task
    from shotsmith.optimizers.transfer import DEFAULT_CHECKS, Transfer, transfer
    from shotsmith.oracles.estimate import Estimate
    from shotsmith.oracles.requests.budget import Cost

    output, source = Output(options.as_json), outputs.load_exemplars(exemplars)
    if (out / outputs.EXEMPLARS_FILE).resolve() == outputs.exemplars_path(exemplars).resolve():
        raise InputError(f"--out {out} would replace the source's demos. Choose another folder.")
    recipe = source.origin.get("task", {})
    task = load_task(file, task_options, recipe) if file else None
    with connected(options) as access:
        if task is None:
            if options.dry_run:
                output.estimate(Estimate(Cost(), Cost()))
                return
            transfer(source, to=access.lm).save(path := out / outputs.EXEMPLARS_FILE)
            output.say(f"Copied unverified to {path}: these demos were never tried on {options.model}.")
            output.say("A small model's best set can be below average on a large one. Give a file of rows to check it.")
            output.result({"calls": 0, "usd": 0.0, "verified": False, "files": [str(path)]})
            return
        if task.held_out_by(recipe):  # the source's own split, so that the test rows are new to it too
            test_size, seed = recipe["split"]["test_size"], recipe["split"]["seed"]
        train, test_rows = task.hold_out(test_size, seed)
        output.say("\n".join([*task.description, f"Target: {options.model}.\n"]))
        copied = source.model_copy(update={"adapter": None}).apply(task.program, cache_dir=options.cache_dir)
        k = max(1, *(len(predictor.demos) for predictor in copied.predictors()))
        test = held_out.HeldOutTest(task, train, test_rows, access, contenders=2, k=k, seed=seed)
        checks = checks or min(DEFAULT_CHECKS, test.checks_left or DEFAULT_CHECKS)
        verifier = Transfer(
            task.metric, source.renamed_for(task.program), checks=checks, seed=seed, **access.as_keywords()
        )
        blank = verifier.blank(task.program)
        estimate = (verifier.estimate(blank, train) + test.estimate()).within(access.budget)
        if options.dry_run:
            output.estimate(estimate)
            return
        budget = shared_budget(access, estimate)
        outputs.require_writable(out)
        moved = verifier.compile(blank, train)
        files = outputs.save_program(moved, task.recipe, out)
        output.say(f"{verifier.report}\n")
        comparison = test.run({"copied": copied, "verified": moved})
    output.say(held_out.describe(comparison, "verified"))
    outputs.finish(output, out, files, budget, search=verifier.report, test=comparison)
