"""`shotsmith mine`"""

import json
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from shotsmith.cli.options import (
    OUT,
    File,
    ModelOptions,
    Out,
    Rounds,
    Seed,
    TaskOptions,
    TeacherOptions,
    was_given,
    with_option_groups,
)

POOL_FILE, ROWS_FILE, CHAT_FILE, EARLIER_FILE = "pool.json", "pool.jsonl", "chat.jsonl", "pool-before-update.json"


@with_option_groups
def command(
    context: Context,
    file: File,
    options: ModelOptions,
    task_options: TaskOptions,
    teaching: TeacherOptions,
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
    from shotsmith.cli.models import connected, may_start, teacher_for
    from shotsmith.cli.outputs import REPORT_FILE, OutFolder, origin_with, require_checks
    from shotsmith.cli.result import EXEMPLARS_FILE
    from shotsmith.cli.spec import TaskSpec, model_named_by
    from shotsmith.cli.task import load_task
    from shotsmith.optimizers.feeder.optimizer import Feeder
    from shotsmith.optimizers.feeder.pool import Pool
    from shotsmith.programs.chat_export import write_chat_jsonl
    from shotsmith.programs.demos import stored
    from shotsmith.storage import write_text

    output = options.output
    report = f"pool-{REPORT_FILE}" if (out / EXEMPLARS_FILE).exists() else REPORT_FILE  # that one is compile's
    folder = OutFolder(out, (POOL_FILE, ROWS_FILE, CHAT_FILE, EARLIER_FILE, report), output)
    folder.protect(file)
    earlier = Pool.load(update / POOL_FILE if update.is_dir() else update) if update else None
    if earlier is not None and not was_given(context, "model"):
        options.model = model_named_by(earlier.origin)
    task = load_task(file, task_options, None if earlier is None else TaskSpec.of(earlier.origin))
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
        teacher = teacher_for(task, teaching, options, access)
        estimate = feeder.estimate_mining(task.program, task.rows, teacher=teacher, update=earlier)
        if not may_start(estimate, options, access, folder):
            return
        pool = feeder.mine(task.program, task.rows, teacher=teacher, update=earlier)
        assert pool.report
        require_checks(pool.report)
        output.say(pool.report)
        checked = not pool.report.cut_short
        pool.origin = origin_with(pool.origin, task.spec, checked=checked)

        def save(draft: Path) -> None:
            pool.save(draft / POOL_FILE)
            write_text(draft / ROWS_FILE, "".join(json.dumps(stored(row), ensure_ascii=False) + "\n" for row in pool))
            if len(task.program.predictors()) == 1:  # a chat example is one predictor's exchange
                write_chat_jsonl(draft / CHAT_FILE, task.program, pool)
            if earlier is not None:  # --out may be the very folder that is updated
                earlier.save(draft / EARLIER_FILE)

        folder.finish(save, access.budget_in_force(), checked=checked, search=pool.report)
