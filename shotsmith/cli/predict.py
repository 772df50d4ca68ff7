"""`shotsmith predict`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from shotsmith.cli.options import OUT, Encoding, Exemplars, ModelOptions, Program, was_given, with_option_groups
from shotsmith.errors import InputError, ModelError

if TYPE_CHECKING:
    import dspy

    from shotsmith.cli.spec import TaskSpec
    from shotsmith.cli.terminal import Output
    from shotsmith.oracles.predict import Predictions


@with_option_groups
def command(
    context: Context,
    file: Annotated[Path, Argument(help="Rows to answer: CSV, TSV, JSON, JSON Lines, Parquet or xlsx.")],
    options: ModelOptions,
    exemplars: Exemplars = OUT,
    out: Annotated[
        Path | None, Option(help="The file to write, in any of those formats.  [default: NAME-predictions]")
    ] = None,
    columns: Annotated[
        list[str] | None, Option("--input", help="The column for each of the result's inputs, if it has another name.")
    ] = None,
    encoding: Encoding = None,
    program: Program = None,
) -> None:
    """Answer each row of a file with a result, and write the file again with the answers beside its columns."""
    from shotsmith.cli.models import connected, may_start
    from shotsmith.cli.predictions_file import PredictionsFile
    from shotsmith.cli.result import SavedResult
    from shotsmith.cli.user_code import import_program
    from shotsmith.data.readers.unlabelled import read_unlabelled
    from shotsmith.data.rows import inputs_of
    from shotsmith.data.typed_cells import typed_value
    from shotsmith.oracles.predict import Predictions
    from shotsmith.programs.structure import field_types

    output, result = options.output, SavedResult.read(exemplars)
    result.complete(options, model_given=was_given(context, "model"))
    own = import_program(program) if program else None
    with connected(options) as access:
        applied = result.apply(own, cache_dir=options.cache_dir)
        wanted, types = _input_columns(applied, result.spec, columns), field_types(applied)
        data = read_unlabelled(file, wanted, optional=wanted.keys() - inputs_of(applied)[0], encoding=encoding)
        target = PredictionsFile(out, file, data, protected=result.path.parent)
        numbers = data.table.numbers
        inputs = [
            {name: typed_value(value, types.get(name), name, number) for name, value in given.items()}
            if any(given.values())
            else given
            for number, given in zip(numbers, data.inputs, strict=True)
        ]
        predictions = Predictions(applied, inputs, [f"row {number}" for number in numbers])
        about = f"{len(inputs):,} rows. Input: {', '.join(inputs[0])}. Model: {options.model}."
        output.say("\n".join([about, *data.table.notes]))
        if not may_start(predictions.estimate(access).within(access.budget), options, access):
            return
        target.require_writable()
        try:
            predictions.run(access)
        finally:  # what is paid for is written, however the run ends
            if answered := len(inputs) - predictions.unanswered.total():
                added = target.write(predictions)
                output.say(
                    f"Answered {answered:,} of {len(inputs):,} rows. Wrote {target.path}, adding {', '.join(added)}."
                )
    _conclude(predictions, answered, target.path, output)


def _input_columns(program: "dspy.Module", spec: "TaskSpec", columns: list[str] | None) -> dict[str, str]:
    from shotsmith.data.rows import inputs_of
    from shotsmith.programs.structure import field_types

    order, (_, accepted) = [*field_types(program)], inputs_of(program)
    names = spec.inputs or sorted(accepted, key=lambda name: (order.index(name) if name in order else len(order), name))
    if columns and len(columns) != len(names):
        raise InputError(f"The result takes {', '.join(names)}. Give --input once for each, in that order.")
    return dict(zip(names, columns or names, strict=True))


def _conclude(predictions: "Predictions", answered: int, path: Path, output: "Output") -> None:
    spending, unanswered = predictions.spending, predictions.unanswered
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in unanswered.items())
    if not answered and predictions.failures:
        raise predictions.failures[0]
    if not answered and spending.cut_short and not spending.checks:
        raise InputError(" ".join(["The cap is too small to answer one row. Raise it.", *spending.notes]))
    if not answered:
        raise ModelError(f"No row was answered ({reasons}), so nothing was written. Check the model and the rows.")
    if unanswered:
        output.say(f"Marked as unanswered: {reasons}.")
    output.say(spending.cost_line())
    if spending.cut_short:
        output.say("The cap was reached. Run the same command again to go on from the cache.")
    cost = {name: getattr(spending, name) for name in ("calls", "cached", "tokens", "usd", "seconds", "cut_short")}
    counts = {"rows": answered + unanswered.total(), "answered": answered, "unanswered": unanswered}
    output.result(counts | cost | {"files": [str(path)]})
    if predictions.failures:
        raise ModelError(f"Some rows failed, and the same command tries those again. {predictions.failures[0]}")
