"""`shotsmith eval`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

from shotsmith.cli.guard import Guard
from shotsmith.cli.options import OUT, Exemplars, File, ModelOptions, TaskOptions, Votes, was_given, with_option_groups
from shotsmith.errors import InputError

if TYPE_CHECKING:
    import dspy

    from shotsmith.cli.result import SavedResult
    from shotsmith.cli.task import FileTask
    from shotsmith.data.rows import Row

SCORES_FILE = "scores.json"
BASELINE = "baseline"


@with_option_groups
def command(
    context: Context,
    file: File,
    options: ModelOptions,
    task_options: TaskOptions,
    guard: Guard,
    exemplars: Exemplars = OUT,
    against: Annotated[Path | None, Option(help="Another result, as the baseline.  [default: no demos]")] = None,
    static: Annotated[bool, Option("--static", help="Score only the static part, which `export` gives.")] = False,
    votes: Votes = 1,
    out: Annotated[Path | None, Option(help="A folder for the scores and report.html.  [default: none]")] = None,
) -> None:
    """Score a result on a file of labelled rows, beside no demos or another result, on rows that made neither."""
    from shotsmith.cli.models import connected
    from shotsmith.cli.outputs import STATIC_PART, OutFolder, page_files
    from shotsmith.cli.result import SavedResult
    from shotsmith.cli.result_view import ResultView
    from shotsmith.cli.task import load_task
    from shotsmith.optimizers.problem import NO_DEMOS
    from shotsmith.oracles.compare import estimate_comparison, run_comparison
    from shotsmith.programs.plan import Plan
    from shotsmith.programs.self_consistency import SelfConsistency
    from shotsmith.storage import write_document

    output, result = options.output, SavedResult.read(exemplars)
    other = SavedResult.read(against) if against else None
    pages = page_files(out, "eval") if out else ()
    if folder := out and OutFolder(out, (SCORES_FILE, *pages), output):
        folder.protect(file, result.path, other.path if other else None)
    result.complete(options, model_given=was_given(context, "model"))
    task = load_task(file, task_options, result.spec)
    if other and other.spec.outputs and other.spec.columns != task.spec.columns:
        raise InputError(f"{other.path} and {result.path} have different columns. Score each by itself.")
    notes = _unknown_labels(result, task)
    rows = _rows_new_to([result, other] if other else [result], task, notes)
    output.say("\n".join([*task.description, f"Model: {options.model}."]))
    name, plan = (STATIC_PART, result.plan.static()) if static else ("compiled", result.plan)
    with connected(options) as access:
        program = _program_of(result, task)
        if other:
            programs = {BASELINE: _baseline(other, task, options, context)}
            notes.append(f"The {BASELINE} is {against}.")
        else:
            programs = {NO_DEMOS: Plan.of(program).without_demos().apply(program)}
        programs[name] = plan.replace(votes=None).apply(program, cache_dir=options.cache_dir)
        if (votes := votes if was_given(context, "votes") else plan.votes_added_to(program)) > 1:
            programs[f"{name}, {votes} votes"] = SelfConsistency(programs[name], n=votes)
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
    failure = guard.failure(comparison, len(rows))
    scores = comparison.to_dict() | ({"passed": failure is None} if guard.is_set else {})
    output.say(view.confusions())

    def save(draft: Path) -> None:
        write_document(draft / SCORES_FILE, "scores", 1, scores)
        view.write(draft, pages)

    if folder:
        folder.write(save, checked=not comparison.cut_short)
    else:
        output.say("Give --out for a page with the wrong rows, and a file of every prediction.")
    output.result(scores)
    if failure:
        raise failure
    if guard.is_set:
        output.say("Passed.")


def _rows_new_to(results: list["SavedResult"], task: "FileTask", notes: list[str]) -> list["Row"]:
    from shotsmith.cli.splits import UsedRows
    from shotsmith.data.rows import read_rows

    rows, subject = task.rows, "these demos were" if len(results) == 1 else "one result or the other was"
    for used in (UsedRows.of(result.plan, task) for result in results):
        rows = used.unused(rows)
        if used.caveat and used.caveat not in notes:
            notes.append(used.caveat)
    if not rows:
        raise InputError(f"{subject.capitalize()} made from every row of this file. Score them on other rows.")
    if left_out := len(task.rows) - len(rows):
        notes.append(f"Left out {left_out:,} rows that {subject} made from. The other {len(rows):,} are scored.")
    return read_rows(rows, "testset", task.program, notes)


def _unknown_labels(result: "SavedResult", task: "FileTask") -> list[str]:
    from shotsmith.data.wording import listed, shown

    known, found = (
        spec.label_sets | {name: shape.labels for name, shape in spec.lists.items()}
        for spec in (result.spec, task.spec)
    )
    unknown = [shown(label) for name in known for label in found.get(name, ()) if label not in known[name]]
    return [f"The result cannot answer {listed(unknown)}, so rows labelled so count as wrong."] if unknown else []


def _program_of(result: "SavedResult", task: "FileTask") -> "dspy.Module":
    """It has the result's own labels and types, as when it is deployed, whatever the file holds."""
    saved, spec = result.spec, task.spec
    if spec.program or (saved.inputs, saved.outputs) != (spec.inputs, spec.outputs):
        return task.program
    return saved.model_copy(update=spec.model_dump(include={"instructions", "chain_of_thought"})).build()


def _baseline(other: "SavedResult", task: "FileTask", options: ModelOptions, context: Context) -> "dspy.Module":
    """The other result under its own adapter and settings, but for those that were typed."""
    from shotsmith.programs.as_tested import keep_as_tested

    is_built = other.spec.outputs and not other.spec.program
    program = other.apply(None if is_built else task.program, cache_dir=options.cache_dir)
    if tested := other.settings_on(options.model):
        for predictor in program.predictors():
            own = {name: value for name, value in tested.generation.items() if not was_given(context, name)}
            predictor.config = own | predictor.config
    return keep_as_tested(program, None if was_given(context, "adapter") else other.adapter)
