"""`shotsmith mine`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from shotsmith.cli.options import OUT, File, ModelOptions, Out, Rounds, Seed, TaskOptions, with_option_groups
from shotsmith.cli.terminal import Output

POOL_FILE, ROWS_FILE, CHAT_FILE = "pool.json", "pool.jsonl", "chat.jsonl"


@with_option_groups
def command(
    file: File,
    options: ModelOptions,
    task_options: TaskOptions,
    depth: Annotated[int, Option(min=0, help="Levels of the sufficiency tree; 0 climbs to the root.")] = 1,
    rounds: Rounds = 1,
    require_gain: Annotated[
        bool, Option("--require-gain", help="Remove a row only if a demo turns a wrong answer right.")
    ] = False,
    necessity: Annotated[str | None, Option(help="Then prune each node: exhaustive or tournament.")] = None,
    audit: Annotated[bool, Option("--audit", help="Check each removed row against the kept ones.")] = False,
    update: Annotated[
        Path | None, Option(help="An earlier pool.json of this file. Only new and changed rows are checked.")
    ] = None,
    seed: Seed = 0,
    out: Out = OUT,
) -> None:
    """Mine the rows that stand for all the others (FEEDER), for retrieval or fine-tuning."""
    import json

    from shotsmith.cli import outputs
    from shotsmith.cli.models import connected, shared_budget
    from shotsmith.cli.task import load_task
    from shotsmith.optimizers.feeder import Feeder
    from shotsmith.optimizers.pool import Pool
    from shotsmith.programs.chat_export import write_chat_jsonl
    from shotsmith.programs.demos import stored
    from shotsmith.storage import write_text

    output = Output(options.as_json)
    earlier = Pool.load(update / POOL_FILE if update.is_dir() else update) if update else None
    task = load_task(file, task_options, earlier.origin.get("task") if earlier else None)
    output.say("\n".join([*task.description, f"Model: {options.model}.\n"]))
    with connected(options) as access:
        feeder = Feeder(
            task.metric,
            depth=depth or None,
            rounds=rounds,
            require_gain=require_gain,
            necessity=necessity,  # type: ignore[arg-type]
            audit=audit,
            seed=seed,
            **access.as_keywords(),
        )
        estimate = feeder.estimate_mining(task.program, task.rows, update=earlier)
        if options.dry_run:
            output.estimate(estimate)
            return
        budget = shared_budget(access, estimate)
        outputs.require_writable(out)
        pool = feeder.mine(task.program, task.rows, update=earlier)
        pool.origin["task"] = task.recipe
        pool.save(out / POOL_FILE)
        write_text(out / ROWS_FILE, "".join(json.dumps(stored(row), ensure_ascii=False) + "\n" for row in pool))
        files = [POOL_FILE, ROWS_FILE]
        if len(task.program.predictors()) == 1:  # a chat example is one predictor's exchange
            write_chat_jsonl(out / CHAT_FILE, task.program, pool)
            files.append(CHAT_FILE)
    output.say(pool.report)
    outputs.finish(output, out, files, budget, search=pool.report)
