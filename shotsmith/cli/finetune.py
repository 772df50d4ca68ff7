"""`shotsmith finetune`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from shotsmith.cli.options import File, ModelOptions, Seed, TaskOptions, TestSize, with_option_groups


@with_option_groups
def command(
    file: File,
    options: ModelOptions,
    task_options: TaskOptions,
    out: Annotated[Path, Option(help="The folder for the tuned model.")] = Path("shotsmith-model"),
    iterations: Annotated[int, Option(min=1, help="Times to mine and tune, each with the model of the last.")] = 1,
    lora: Annotated[bool, Option("--lora/--full", help="Train low-rank adapters, or every weight.")] = True,
    epochs: Annotated[float | None, Option(help="Passes over the pool.  [default: 2]")] = None,
    learning_rate: Annotated[float | None, Option(help="The peak.  [default: 1e-3, or 1e-4 with --full]")] = None,
    batch_size: Annotated[int | None, Option(min=1, help="Rows in one update.  [default: 8]")] = None,
    depth: Annotated[int, Option(min=1, help="Levels of the sufficiency tree. More give a smaller pool.")] = 1,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a model in --out. Other files stay.")] = False,
    test_size: TestSize = None,
    seed: Seed = 0,
) -> None:
    """Mine a pool, tune a local model on it, and test the model on rows held out."""
    from shotsmith.cli.models import connected, may_start
    from shotsmith.cli.splits import hold_out
    from shotsmith.cli.task import load_task
    from shotsmith.models.tuning import Tuning
    from shotsmith.tuning.bilevel import TuningJob

    given = {"lora": lora, "epochs": epochs, "learning_rate": learning_rate, "batch_size": batch_size}
    tuning = Tuning(**{name: value for name, value in given.items() if value is not None})  # type: ignore[arg-type]
    output, task = options.output, load_task(file, task_options)
    train, test, *_ = hold_out(task, test_size, seed)
    output.say("\n".join(task.description))
    output.say(f"Model: {options.model}. Training on {len(train):,} rows; {len(test):,} are held out.\n")
    with connected(options) as access:
        job = TuningJob(
            task.program,
            train,
            task.metric,
            access,
            out=out,
            iterations=iterations,
            tuning=tuning,
            mining={"depth": depth},
            testset=test or None,
            overwrite=overwrite,
            seed=seed,
        )
        if not may_start(job.estimate(), options, access):
            return
        tuned = job.run()
    output.say(f"{tuned}\n\nWrote the model in {out}. Use it with --model local/{out}.")
    output.result(tuned.to_dict())
