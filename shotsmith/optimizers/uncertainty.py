"""Ranking a pool by how unsure the model is of each row with no demos: FEEDER's ET and IP retrievers."""

import itertools
from collections.abc import Sequence

import numpy as np
from scipy import special, stats

from shotsmith.data.rows import Row
from shotsmith.errors import InputError
from shotsmith.optimizers.exemplar_pool import NO_DEMOS, Arena
from shotsmith.optimizers.problem import Job
from shotsmith.oracles.checks import Check, Variant
from shotsmith.programs.structure import clone

METHODS = ("entropy", "inter_prompt")
_WORDINGS = ("{}", "Read the input with care. {}", "You are an expert at this task. {} Give your best answer.")
_SAMPLES = 5  # where the model gives no probabilities


def require_labels(job: Job) -> None:
    if job.settings.retriever in METHODS and job.label_field is None:
        raise InputError(
            f"retriever={job.settings.retriever!r} needs a closed set of labels, and these answers are free text. "
            "Use 'similar' or 'diverse'."
        )


def most_checks(method: str | None, rows: int) -> int:
    return rows * (1 + _SAMPLES) * {"entropy": 1, "inter_prompt": len(_WORDINGS)}.get(method or "", 0)


def ranked(arena: Arena, ids: list[int]) -> list[int]:
    """The candidates, most uncertain first: by label entropy, or by how far rewording the task moves the labels."""
    method = arena.job.settings.retriever
    asked = {index: row for index in ids if (row := arena.candidates[index].row)}
    rowless = [index for index in ids if index not in asked]  # transferred demos, which have no row to ask
    if not asked:
        return rowless
    rows = list(asked.values())
    wordings = _WORDINGS if method == "inter_prompt" else _WORDINGS[:1]
    tables = [_distributions(arena, _reworded(arena, wording), rows) for wording in wordings]
    if method == "entropy":
        doubt = stats.entropy(tables[0], axis=1)
    else:
        doubt = sum(stats.entropy(p, q, axis=1) for p, q in itertools.permutations(tables, 2))
    return np.array(list(asked))[np.argsort(-doubt, kind="stable")].tolist() + rowless


def _reworded(arena: Arena, wording: str) -> Variant:
    program = clone(arena.job.student)
    for predictor in program.predictors():
        predictor.signature = predictor.signature.with_instructions(wording.format(predictor.signature.instructions))
    return arena.evaluator.admit(program).using(arena.demos(NO_DEMOS))


def _distributions(arena: Arena, variant: Variant, rows: Sequence[Row]) -> np.ndarray:
    """Each row's probability for each label, from log-probabilities if there are any and else from samples."""
    job, evaluator = arena.job, arena.evaluator
    table = np.full((len(rows), len(job.labels)), 1e-3)  # no zeros, which would make a divergence infinite
    unknown = []
    for index, outcome in enumerate(evaluator.outcomes([Check(variant, row) for row in rows])):
        if logprobs := job.label_logprobs(outcome.prediction):
            table[index] += special.softmax(list(logprobs.values()))
        else:
            unknown.append(index)
    draws = list(itertools.product(unknown, range(_SAMPLES)))
    for (index, _), outcome in zip(
        draws, evaluator.outcomes([Check(variant, rows[i], s) for i, s in draws]), strict=True
    ):
        if (label := job.label_id(outcome.prediction)) >= 0:
            table[index, label] += 1 / _SAMPLES
    return table / table.sum(axis=1, keepdims=True)
