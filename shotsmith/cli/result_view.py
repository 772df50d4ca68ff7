"""A result as the user reads it: its demos and mistakes in the terminal, a page, and a file of predictions."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import dspy
from rich.cells import cell_len, set_cell_size

from shotsmith.cli.metric import FileMetric
from shotsmith.cli.task import FileTask
from shotsmith.data.writers import write_table
from shotsmith.optimizers.plan_words import in_words, rewritten, static_demos
from shotsmith.optimizers.report import Report
from shotsmith.oracles.compare import Comparison
from shotsmith.oracles.evaluator import Access
from shotsmith.oracles.progress import dollars
from shotsmith.pages import render
from shotsmith.programs.chat_export import prompt_messages
from shotsmith.programs.content import as_text
from shotsmith.programs.plan import Plan
from shotsmith.programs.retrieval import demos_for
from shotsmith.programs.structure import answer_fields, sole_predictor
from shotsmith.storage import write_text
from shotsmith.text import one_line

_MOST_DEMOS, _MOST_CONFUSIONS = 12, 5
_INPUT_WIDTH, _LABEL_WIDTH, _INSTRUCTIONS_WIDTH = 80, 30, 400


class ResultView:
    """Of `program`, the last one in `test`. Make it while the adapter is in force. `warnings` head the page."""

    def __init__(
        self,
        program: dspy.Module,
        task: FileTask,
        access: Access,
        test: Comparison | None,
        search: Report | None = None,
        warnings: Sequence[str] = (),
    ) -> None:
        self._task, self._search, self._warnings = task, search, warnings
        self._test = test if test and test.rows else None
        self._name = [*self._test][-1] if self._test else ""
        self._plan, self._lm = Plan.of(program), access.models_of(program)[0]
        self._original = Plan.of(task.program)
        self._signatures = {name: predictor.signature for name, predictor in program.named_predictors()}
        self._prompts = {name: self._prompt(program, name, each) for name, each in program.named_predictors()}

    def _prompt(self, program: dspy.Module, name: str, predictor: dspy.Predict) -> list[dict[str, Any]] | None:
        """The messages for one row. None if the model is not asked, or the predictor's inputs were never seen."""
        if (head := self._plan.heads.get(name)) and head.evidence == "input":
            return None
        seen = self._test[self._name].predictor_inputs.get(name, {}) if self._test else {}
        row = self._test.scored[0].example if self._test else self._task.rows[0]
        # A module of the user's own may change a row's inputs before its predictor gets them.
        for inputs in (dict(row.inputs()), seen) if sole_predictor(program) else (seen,):
            if inputs.keys() >= predictor.signature.input_fields.keys():
                return prompt_messages(predictor.signature, demos_for(predictor, inputs), inputs, self._lm)
        return None

    def __str__(self) -> str:
        return f"{self.demos()}\n{self.confusions()}".rstrip()

    def demos(self) -> str:
        lines = [f"\nThe plan: {in_words(self._plan, self._original)}."]
        for text in rewritten(self._plan, self._original).values():
            lines.append(f"New instructions: {one_line(text, _INSTRUCTIONS_WIDTH)}")
        for name, demos in static_demos(self._plan).items():
            signature = self._signatures[name]
            lines += [f"For {name}:"] * (len(self._signatures) > 1)
            sides = [(_cells(demo, signature.input_fields), _cells(demo, answer_fields(signature))) for demo in demos]
            shown = [(one_line(answer, _LABEL_WIDTH), one_line(text, _INPUT_WIDTH)) for text, answer in sides]
            width = max(cell_len(answer) for answer, _ in shown[:_MOST_DEMOS])
            lines += [f"  {set_cell_size(answer, width)}  {text}" for answer, text in shown[:_MOST_DEMOS]]
            lines += [f"  and {len(demos) - _MOST_DEMOS:,} more"] * (len(demos) > _MOST_DEMOS)
        return "\n".join(lines)

    def confusions(self) -> str:
        lines = [f"  {score:>6.1%}  {name}" for name, score in self._by_output().items()]
        lines[:0] = ["\nEach output by itself:"] * bool(lines)
        for confusion in self._test.confusions(self._name) if self._test else ():
            if mistakes := confusion.mistakes()[:_MOST_CONFUSIONS]:
                lines.append(f"\nWorst confusions in {confusion.field} (rows, expected -> answered):")
            for *pair, count in mistakes:
                lines.append(f"  {count:>4,}  {' -> '.join(one_line(label, _LABEL_WIDTH) for label in pair)}")
        return "\n".join(lines)

    def _by_output(self) -> dict[str, float]:
        metric, test = self._task.metric, self._test
        if not (test and isinstance(metric, FileMetric) and len(metric.outputs) > 1):
            return {}
        answered = [(row.example, each.values) for row, each in zip(test.scored, test[self._name].answers, strict=True)]
        return {
            name: sum(score(row, name, given[name]) for row, given in answered if name in given) / test.rows
            for name, score in metric.outputs.items()
        }

    def write(self, folder: Path, names: Sequence[str]) -> None:
        page_name, predictions_name = names
        page = render(
            "report.html",
            model=self._lm.model,
            description=self._task.description,
            warnings=self._warnings,
            test=self._test,
            by_output=self._by_output(),
            search=self._search,
            plan=in_words(self._plan, self._original),
            rewritten=rewritten(self._plan, self._original),
            has_head=bool(self._plan.heads),
            retrieves=bool(self._plan.retrieval),
            signatures=self._signatures,
            demos=static_demos(self._plan),
            prompts=self._prompts,
            predictions_file=predictions_name,
            dollars=dollars,
        )
        write_text(folder / page_name, page)
        if self._test:
            _write_predictions(self._test, folder / predictions_name)


def _cells(demo: Any, fields: Iterable[str]) -> str:
    return " | ".join(as_text(demo[name]) for name in fields if demo.get(name) is not None)


def _write_predictions(test: Comparison, path: Path) -> None:
    """The result's columns come before its baselines'."""
    records = list(test.predictions(*reversed([*test])))
    write_table(path, list(records[0]), [list(record.values()) for record in records])
