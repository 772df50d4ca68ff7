"""Ranking a pool by how unsure the model is of each row with no demos: FEEDER's ET and IP retrievers."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from scipy import special, stats

from shotsmith.data.rows import Row
from shotsmith.optimizers.problem import Problem
from shotsmith.optimizers.scorer import Scorer

METHODS = ("entropy", "inter_prompt")
_WORDINGS = ("{}", "Read the input with care. {}", "You are an expert at this task. {} Give your best answer.")
_SAMPLES = 5  # where the model gives no probabilities


def ranking_checks(problem: Problem, rows: int) -> int:
    """The most that it takes to rank so many of the training rows."""
    wordings = {"entropy": 1, "inter_prompt": len(_WORDINGS)}.get(problem.retriever or "", 0)
    return min(rows, len(problem.train)) * (1 + _SAMPLES) * wordings


def ranked(problem: Problem, evaluate: Scorer, rows: Mapping[int, Row | None]) -> list[int]:
    """The ids, most uncertain first: by label entropy, or by how far rewording the task moves the labels."""
    asked = {index: row for index, row in rows.items() if row}
    wordings = _WORDINGS if problem.retriever == "inter_prompt" else _WORDINGS[:1]
    tables = [_distributions(problem, evaluate, wording, list(asked.values())) for wording in wordings]
    if problem.retriever == "entropy":
        doubt = stats.entropy(tables[0], axis=1)
    else:
        doubt = sum(stats.entropy(p, q, axis=1) for p, q in itertools.permutations(tables, 2))
    transferred = [index for index in rows if index not in asked]  # they have no row to ask
    return np.array(list(asked))[np.argsort(-doubt, kind="stable")].tolist() + transferred


def _distributions(problem: Problem, evaluate: Scorer, wording: str, rows: Sequence[Row]) -> np.ndarray:
    """Each row's probability for each label, from log-probabilities if there are any and else from samples."""
    own = {name: predictor.signature.instructions for name, predictor in problem.student.named_predictors()}
    plan = problem.blank.replace(instructions={name: wording.format(text) for name, text in own.items()})
    evaluate([(plan, row) for row in rows])
    table = np.full((len(rows), len(problem.labels)), 1e-3)  # no zeros, which would make a divergence infinite
    unknown = []
    for index, row in enumerate(rows):
        if (logprobs := evaluate.logprobs(plan, row)) is not None:
            table[index] += special.softmax(logprobs)
        else:
            unknown.append(index)
    samples = evaluate.sample(plan, [rows[index] for index in unknown], _SAMPLES)
    table[unknown] += (samples[..., None] == np.arange(table.shape[1])).mean(axis=1)
    return table / table.sum(axis=1, keepdims=True)
