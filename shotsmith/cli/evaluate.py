"""`shotsmith eval`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from shotsmith.cli.options import OUT, File, ModelOptions, TaskOptions, Votes, with_option_groups
from shotsmith.cli.terminal import Output
from shotsmith.errors import InputError


@with_option_groups
def command(
    file: File,
    options: ModelOptions,
    task_options: TaskOptions,
    exemplars: Annotated[Path, Option(help="An exemplars.json, or the folder that holds it.")] = OUT,
    votes: Votes = 1,
    out: Annotated[Path | None, Option(help="A folder for the scores.  [default: print them only]")] = None,
) -> None:
    """Score saved demos on a file of labelled rows, beside no demos."""
    from shotsmith.cli import held_out, outputs
    from shotsmith.cli.models import adapter_name, connected
    from shotsmith.cli.task import load_task
    from shotsmith.optimizers.comparison import estimate_comparison, run_comparison
    from shotsmith.programs.self_consistency import SelfConsistency
    from shotsmith.storage import write_document

    output, saved = Output(options.as_json), outputs.load_exemplars(exemplars)
    recipe = saved.origin.get("task", {})
    task = load_task(file, task_options, recipe)
    output.say("\n".join([*task.description, f"Model: {options.model}."]))
    rows = task.held_out_by(recipe)
    if rows is None:
        rows = task.rows
    elif rows:
        output.say(f"These demos were chosen on this file, so only the {len(rows):,} rows held out then are scored.")
    else:
        raise InputError("These demos were chosen on every row of this file. Score them on other rows.")
    options.adapter = options.adapter or adapter_name(saved.adapter)
    with connected(options) as access:
        compiled = saved.apply(task.program, cache_dir=options.cache_dir)
        programs = {held_out.NO_DEMOS: held_out.without_demos(task.program), "compiled": compiled}
        if votes > 1:
            programs[f"compiled, {votes} votes"] = SelfConsistency(compiled, n=votes)
        if options.dry_run:
            output.estimate(estimate_comparison(programs, rows, task.metric, access).within(access.budget))
            return
        if out:
            outputs.require_writable(out)
        comparison = run_comparison(programs, rows, task.metric, access)
    output.say(f"\n{comparison}")
    if out:
        write_document(out / "scores.json", "scores", 1, comparison.to_dict())
        output.say(f"Wrote {out / 'scores.json'}.")
    output.result(comparison.to_dict())
