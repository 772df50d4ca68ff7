"""`shotsmith.export`: a result's static prompt, with the score that was measured for it."""

from pathlib import Path
from typing import Any

import dspy

from shotsmith.cli.models import served_name
from shotsmith.cli.outputs import REPORT_FILE, STATIC_PART
from shotsmith.cli.result import EXEMPLARS_FILE, SavedResult
from shotsmith.errors import InputError
from shotsmith.models.local import PREFIX
from shotsmith.optimizers.plan_words import demos_in_words, in_words
from shotsmith.optimizers.report import STATIC, Report
from shotsmith.programs.as_tested import AsTestedPredict, ModelSettings, adapter_of
from shotsmith.programs.export import ExportedPrompt, Format
from shotsmith.programs.plan import Plan
from shotsmith.programs.self_consistency import SelfConsistency
from shotsmith.programs.structure import sole_predictor
from shotsmith.storage import PathLike, read_document

_TO_SCORE = "Score it with `shotsmith eval FILE --exemplars DIR --static{}`"


def export(
    result: PathLike | dspy.Module,
    format: Format = "openai",
    *,
    program: dspy.Module | None = None,
    predictor: str | None = None,
    model: str | None = None,
) -> ExportedPrompt:
    """The prompt that was tested, as a request for a provider's own client. Nothing is sent.

    A request cannot retrieve demos or run a head, so of such a plan it holds the static part, with that part's score.

    Args:
        result: The command's folder, or a program. A program is exported under the configured LM and adapter.
        format: "openai" for Chat Completions, "anthropic" for Messages, or "text".
        program: Your own program, for a folder that was made with `--program`.
        predictor: Which one's prompt, if the program has several.
        model: The model that the request names, if it is not the tested one.
    """
    if isinstance(result, dspy.Module):
        plan, adapter = Plan.of(result), adapter_of(result)
        static, score = plan.static().apply(result), _score_in_report(result, plan)
        chosen = _chosen(static, predictor)
        settings = chosen.model_settings if isinstance(chosen, AsTestedPredict) else None
        lm = chosen.lm or dspy.settings.lm
        tested = getattr(getattr(result, "report", None), "model", None) or (settings and settings.model)
    else:
        saved = SavedResult.read(result)
        plan, static, score = saved.plan, saved.static().apply(program), _held_out_score(saved)
        chosen, adapter = _chosen(static, predictor), saved.adapter or adapter_of(static)
        lm, tested, settings = None, saved.model, saved.settings
    if not (name := model or (lm.model if lm else tested)):
        raise InputError("This result does not name its model. Give one with --model, or in Python with model=.")
    own = ModelSettings.of(lm) if lm else None
    if lm is None or model or name.startswith(PREFIX):
        lm = dspy.LM(served_name(name, "anthropic" if format == "anthropic" else "openai"), model_type="chat")
        settings = own or settings
    if settings:  # a local model goes by another name on a server
        same = settings.model_copy(update={"model": lm.model}) if settings.model == name else settings
        chosen.config = same.lacking_in(lm) | chosen.config
    prompt = ExportedPrompt(chosen, adapter, lm, format, plan.votes)
    if tested and tested not in (name, lm.model):
        score = None
        prompt.notes.append(f"It was tested on {tested}, not on {name}. {_TO_SCORE.format(f' --model {name}')}.")
    else:
        prompt.notes += [_score_in_words(score), *_serving_notes(name, lm, format)]
    if plan != plan.static():
        prompt.notes.insert(
            0, f"The plan is {in_words(plan, plan)}. This is only its static part: {demos_in_words(plan.static())}."
        )
    if not _is_one_call(static):
        prompt.notes.append("This is one predictor's prompt. A score is the whole program's, with your own code.")
    prompt.score = score
    return prompt


def _chosen(program: dspy.Module, name: str | None) -> dspy.Predict:
    predictors = dict(_unvoted(program).named_predictors())
    if name is None and len(predictors) == 1:
        return next(iter(predictors.values()))
    if name not in predictors:
        raise InputError(f"The program's predictors are {[*predictors]}. Name one with --predictor, or predictor=.")
    return predictors[name]


def _unvoted(program: dspy.Module) -> dspy.Module:
    return program.program if isinstance(program, SelfConsistency) else program


def _is_one_call(program: dspy.Module) -> bool:
    program = _unvoted(program)
    return sole_predictor(program) is not None or getattr(program, "plain_class", None) is dspy.Predict


def _held_out_score(saved: SavedResult) -> dict[str, Any] | None:
    """In a report the result comes last, and its static part is there if that is not all of it."""
    path = Path(saved.path).with_name(REPORT_FILE)
    if saved.path.name != EXEMPLARS_FILE or not path.exists():
        return None
    test = read_document(path, "report", 1).get("test") or {}
    if not (programs := test.get("programs")):
        return None
    whole = [*programs.values()][-1]
    if not (part := whole if saved.plan == saved.plan.static() else programs.get(STATIC_PART)):
        return None
    found = {"score": part["score"], "interval": part["interval"], "rows": test["rows"], "held_out": True}
    return found if part is whole else found | {"whole_plan": whole["score"]}


def _score_in_report(program: dspy.Module, plan: Plan) -> dict[str, Any] | None:
    if not isinstance(report := getattr(program, "report", None), Report):
        return None
    if plan == plan.static():
        score, rows = report.score, report.items
    else:
        score, rows = report.baselines.get(STATIC), report.baseline_rows.get(STATIC, 0)
    return None if score is None else {"score": score, "rows": rows, "held_out": False}


def _score_in_words(score: dict[str, Any] | None) -> str:
    if score is None:
        return f"No score was measured for this prompt. {_TO_SCORE.format('')}, or with shotsmith.compare."

    def figure(value: float) -> str:
        return f"{value:.1%}" if 0 <= score["score"] <= 1 else f"{value:.3f}"

    start = f"This prompt scored {figure(score['score'])}"
    if not score["held_out"]:
        return f"{start} on {score['rows']:,} rows of the compile. For a held-out score, use shotsmith.compare."
    low, high = map(figure, score["interval"])
    whole = f" The whole plan scored {figure(score['whole_plan'])}." if "whole_plan" in score else ""
    return f"{start} ({low} to {high}) on {score['rows']:,} held-out rows.{whole}"


def _serving_notes(tested: str, lm: dspy.BaseLM, format: Format) -> list[str]:
    if tested.startswith(PREFIX):
        return [
            "The model ran in this process, where it could only choose among the labels. A server writes freely, in "
            f"its own chat template, and may score less. {_TO_SCORE.format(' --model NAME --api-base URL')}."
        ]
    if format == "anthropic" and "claude" not in lm.model.lower():
        return [f"The request names the tested model, {tested}. For Claude give --model, and score it there."]
    return []
