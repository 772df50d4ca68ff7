"""From a data file and a command's options to a program, a metric and rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dspy

from shotsmith.cli.metric import FileMetric, OutputScore, f1, same_answer, same_final_answer, same_label
from shotsmith.cli.options import TaskOptions
from shotsmith.cli.spec import TaskSpec
from shotsmith.cli.typed_rows import read_for
from shotsmith.cli.user_code import import_program, imported
from shotsmith.data.readers import Dataset, Reading, field_name, read_dataset
from shotsmith.data.readers.rationales import REASONING
from shotsmith.errors import InputError
from shotsmith.programs.content import normalised
from shotsmith.programs.labels import closed_set
from shotsmith.programs.structure import answers_of, field_types

EXACT = "exact"
_LONG_WORDS, _LONG_CHARACTERS = 10, 80


@dataclass
class FileTask:
    program: dspy.Module
    metric: Callable[..., Any]
    rows: list[dspy.Example]
    description: list[str]
    """What was chosen and what was left out, for the user."""
    spec: TaskSpec


def load_task(path: Path, options: TaskOptions, saved: TaskSpec | None = None) -> FileTask:
    """`saved` is an earlier result's task. It gives the program's shape, unless an option says otherwise."""
    saved = saved or TaskSpec()
    if saved.program and not options.program:
        # A file must never decide what code is imported.
        raise InputError(f"These demos are for your own program. Name it again: --program {saved.program}.")
    inputs, outputs = options.inputs or saved.inputs, options.outputs or saved.outputs
    if options.program:
        if options.instructions or options.chain_of_thought:
            raise InputError(
                "--instructions and --chain-of-thought do not apply to --program. Set them in your program."
            )
        program, inputs, outputs = import_program(options.program), options.inputs or [], options.outputs or []
        reading = _reading(options, saved, reasons=_reasons_once(program))
        data = read_for(program, path, inputs, outputs, options.encoding, reading)
        spec = TaskSpec(inputs=data.inputs, outputs=data.outputs, program=options.program)
        description = [f"{len(data.rows):,} rows for {options.program}. Output: {', '.join(data.outputs)}."]
    else:
        reasons = options.chain_of_thought or bool(options.rationale) or saved.chain_of_thought
        outputs, reading = [*outputs, *(options.lists or ())], _reading(options, saved, reasons=reasons)
        data = read_dataset(path, inputs=inputs, outputs=outputs, encoding=options.encoding, reading=reading)
        spec = _spec_of(data, options.instructions or saved.instructions, saved, reasons=reasons)
        program, description = spec.build(), _describe(spec, len(data.rows))
    spec.lists, spec.worked, spec.metric = data.lists, data.worked, options.metric
    spec.rationale = reading.keeps_reasoning and (data.rationale or bool(data.worked))
    rows = [dspy.Example(row).with_inputs(*data.inputs) for row in data.rows]
    task = FileTask(
        program,
        _default_metric(spec, program, exact=(options.metric or saved.metric) == EXACT),
        rows,
        description,
        spec,
    )
    if options.metric not in (None, EXACT):
        task.metric = imported(str(options.metric), "--metric")
    elif not options.metric and saved.metric != EXACT:
        _refuse_long_answers(task)
        if saved.metric:
            description.append(f"Scoring by equal answers. The result was made with --metric {saved.metric}.")
    description += [*_how_it_is_read(task), *data.notes]
    return task


def _reasons_once(program: dspy.Module) -> bool:
    """With several predictors, nothing tells whose reasoning a rationale is."""
    first, *others = program.predictors() or [None]
    return bool(first and not others and REASONING in first.signature.output_fields.keys() - answers_of(program))


def _reading(options: TaskOptions, saved: TaskSpec, *, reasons: bool) -> Reading:
    """A result's task is read as it was then. A user's metric gets the cells that it was written for."""
    is_new = not saved.outputs or bool(options.outputs and set(map(field_name, options.outputs)) - set(saved.outputs))
    if options.rationale and not reasons:
        raise InputError("--rationale needs a program that is one dspy.ChainOfThought. Leave it out.")
    wanted = options.rationale.lower() != "none" if options.rationale else is_new or bool(saved.rationale)
    return Reading(
        lists=dict.fromkeys(options.lists or ()) | ({} if is_new else saved.lists),
        finds_lists=is_new and not options.metric,
        splits_working=(reasons or options.metric in (None, EXACT)) if is_new else bool(saved.worked),
        reasons=reasons,
        keeps_reasoning=reasons and wanted,
        rationale=options.rationale if wanted else None,
        saved_rationale=saved.rationale if isinstance(saved.rationale, str) else None,
    )


def _default_metric(spec: TaskSpec, program: dspy.Module, *, exact: bool) -> FileMetric:
    def score_of(name: str) -> OutputScore:
        if name in spec.lists and not exact:
            return f1
        if closed_set(field_types(program).get(name)):
            return same_label
        return same_final_answer if name in spec.worked else same_answer

    return FileMetric({name: score_of(name) for name in spec.outputs})


def _how_it_is_read(task: FileTask) -> Iterator[str]:
    spec = task.spec
    if isinstance(task.metric, FileMetric) and f1 in task.metric.outputs.values():
        yield f"Scoring {', '.join(spec.lists)} by F1, in any order. Give --metric {EXACT} to compare whole cells."
    if spec.worked:
        advice = "" if REASONING in field_types(task.program) else " With --chain-of-thought, demos show the working."
        yield f"The answer is what follows ####.{advice}"
    if spec.rationale:
        source = "the working before it" if spec.rationale is True else f"the column {spec.rationale}"
        yield f"The demos' reasoning is {source}, which {sum(REASONING in row for row in task.rows):,} rows have."


def _refuse_long_answers(task: FileTask) -> None:
    types = field_types(task.program)
    for name in (name for name in task.spec.outputs if not closed_set(types.get(name))):
        texts = [row.get(name) for row in task.rows[:1000] if isinstance(row.get(name), str)]
        long = sum(len(text.split()) >= _LONG_WORDS or len(text) > _LONG_CHARACTERS for text in texts)
        if 2 * long > len(task.rows[:1000]):
            raise InputError(
                f"The answers in {name} are long free text. By default only an equal answer is right, so a model "
                f"would score 0 with any demos. Give your own --metric MODULE:NAME, or --metric {EXACT} if they must "
                "match word for word. If that column is not the answer, give --output."
            )


def _spec_of(data: Dataset, instructions: str | None, saved: TaskSpec, *, reasons: bool) -> TaskSpec:
    labels = {name: found for name, found in data.labels.items() if name not in saved.outputs}
    for name in saved.label_sets.keys() & data.outputs:  # the saved labels stay, though this file may lack some
        spellings = [*(str(row[name]) for row in data.rows), *saved.label_sets[name]]
        labels[name] = sorted({normalised(label): label for label in spellings}.values())
    given, wanted = (
        " and ".join(name.replace("_", " ").strip() for name in side) for side in (data.inputs, data.outputs)
    )
    fields = [*data.inputs, *data.outputs]
    if reasons and REASONING in fields:
        raise InputError("--chain-of-thought adds a field named reasoning, and so is a column. Rename the column.")
    return TaskSpec(
        inputs=data.inputs,
        outputs=data.outputs,
        label_sets=labels,
        structured=[name for name in fields if not all(isinstance(row[name], str) for row in data.rows)],
        lists=data.lists,
        instructions=instructions or data.instructions or f"Given the {given}, give the {wanted}.",
        chain_of_thought=reasons,
    )


def _describe(spec: TaskSpec, rows: int) -> list[str]:
    shapes = {name: f"one of {len(labels)} labels" for name, labels in spec.label_sets.items()} | spec.lists
    outputs = f"{', '.join(spec.outputs)} ({'; '.join(str(shapes.get(name, 'free text')) for name in spec.outputs)})"
    return [f"{rows:,} rows. Input: {', '.join(spec.inputs)}. Output: {outputs}.", f"Instructions: {spec.instructions}"]
