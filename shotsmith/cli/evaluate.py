"""`shotsmith eval`"""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from shotsmith.cli.options import OUT, File, ModelOptions, TaskOptions, Votes, was_given, with_option_groups
from shotsmith.errors import InputError

SCORES_FILE = "scores.json"


@with_option_groups
def command(
    context: Context,
    file: File,
    options: ModelOptions,
    task_options: TaskOptions,
    exemplars: Annotated[Path, Option(help="An exemplars.json, or the folder that holds it.")] = OUT,
    votes: Votes = 1,
    out: Annotated[Path | None, Option(help="A folder for the scores and report.html.  [default: none]")] = None,
) -> None:
    """Score saved demos on a file of labelled rows, beside no demos. Rows that they were made from are left out."""
    from shotsmith.cli.models import adapter_name, connected
    from shotsmith.cli.outputs import OutFolder, exemplars_path
    from shotsmith.cli.result_view import ResultView, page_files
    from shotsmith.cli.spec import TaskSpec, model_named_by
    from shotsmith.cli.splits import UsedRows
    from shotsmith.cli.task import load_task
    from shotsmith.optimizers.problem import NO_DEMOS
    from shotsmith.oracles.compare import estimate_comparison, run_comparison
    from shotsmith.programs.exemplars import ExemplarSet
    from shotsmith.programs.self_consistency import SelfConsistency
    from shotsmith.storage import write_document

    output, saved = options.output, ExemplarSet.load(exemplars_path(exemplars))
    if folder := out and OutFolder(out, (SCORES_FILE, *page_files(out)), output):
        folder.protect(file, exemplars_path(exemplars))
    if not was_given(context, "model"):
        options.model = model_named_by(saved.origin)
    task = load_task(file, task_options, TaskSpec.of(saved.origin))
    used = UsedRows.of(saved, task)
    if not (rows := used.unused(task.rows)):
        raise InputError("These demos were made from every row of this file. Score them on other rows.")
    notes = [used.caveat] if used.caveat else []
    if left_out := len(task.rows) - len(rows):
        notes.append(f"Left out {left_out:,} rows that these demos were made from. The other {len(rows):,} are scored.")
    output.say("\n".join([*task.description, f"Model: {options.model}."]))
    options.adapter = options.adapter or adapter_name(saved.adapter)
    with connected(options) as access:
        compiled = saved.replace(votes=None).apply(task.program, cache_dir=options.cache_dir)
        programs = {NO_DEMOS: ExemplarSet.of(task.program).without_demos().apply(task.program), "compiled": compiled}
        if not was_given(context, "votes"):
            votes = saved.votes_added_to(task.program)
        if votes > 1:
            programs[f"compiled, {votes} votes"] = SelfConsistency(compiled, n=votes)
        if options.dry_run:
            output.say("\n".join(notes))
            output.estimate(estimate_comparison(programs, rows, task.metric, access).within(access.budget))
            return
        if folder:
            folder.require_writable()
        comparison = run_comparison(programs, rows, task.metric, access)
        view = ResultView([*programs.values()][-1], task, access, comparison)
    comparison.notes += notes
    output.say(f"\n{comparison}")
    if not comparison.rows:
        raise InputError("The cap is too small to score one row. Raise it.")
    scores = comparison.to_dict()
    output.say(view.confusions())

    def save(draft: Path) -> None:
        write_document(draft / SCORES_FILE, "scores", 1, scores)
        view.write(draft, page_files(out))

    if folder:
        folder.write(save, checked=not comparison.cut_short)
    else:
        output.say("Give --out for a page with the wrong rows, and a file of every prediction.")
    output.result(scores)
