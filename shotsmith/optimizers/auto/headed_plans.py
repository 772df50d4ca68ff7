"""Where Auto's heads meet a program: which predictor can take one, and how the user's metric values each label."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from shotsmith.data.rows import Row
from shotsmith.errors import InputError
from shotsmith.models.encoder import encode_cached
from shotsmith.optimizers.auto.heads import HeadKind, Heads, Reply
from shotsmith.optimizers.bootstrap import Exemplar
from shotsmith.optimizers.problem import Problem
from shotsmith.oracles.estimate import metric_is_free
from shotsmith.oracles.evaluator import Access
from shotsmith.oracles.metric import Metric, as_score
from shotsmith.oracles.trace import own_copy
from shotsmith.programs.content import text_of
from shotsmith.programs.headed_predict import answering
from shotsmith.programs.plan import Plan
from shotsmith.programs.self_consistency import SelfConsistency
from shotsmith.programs.structure import answer_fields, modules_of

_FEWEST_TYPICAL = 12  # rows of a label


class HeadedPlans:
    """Gives plans a head on the predictor `name`. Rows are known by their places in `rows`."""

    def __init__(
        self, problem: Problem, name: str, rows: list[Row], metric: Callable[..., Any], access: Access
    ) -> None:
        self.name, self._rows, self._labels = name, rows, problem.labels
        signature, predictor = problem.signatures[name], dict(problem.student.named_predictors())[name]
        (self.lm,) = access.models_of(predictor)
        self._inputs = tuple(key for key in signature.input_fields if key in rows[0].inputs)
        labels, call = list(problem.labels.spellings.values()), Metric(metric)

        def score(row: int, label: int) -> float:
            where = f"{rows[row].name} and the answer {labels[label]!r}"
            try:
                result = call(own_copy(rows[row]).example, answering(signature, labels[label]))
            except Exception as error:
                raise InputError(f"The metric raised {type(error).__name__} on {where}: {error}. Mend it.") from error
            if (value := as_score(result)) is None:
                raise InputError(f"The metric returned {result!r} for {where}. Return a number or a bool.")
            return value

        self.heads = Heads(
            labels,
            [text_of(row.inputs, self._inputs) for row in rows],
            [problem.labels.id_of(row.example) for row in rows],
            score,
            model=self.lm.model,
            embed=lambda texts: encode_cached(texts, problem.embedder, problem.cache_dir),
            embedder=problem.embedder,
            held_out=len(problem.validation) if problem.valset_given else 0,
        )

    @classmethod
    def of(cls, problem: Problem, rows: list[Row], metric: Callable[..., Any], access: Access) -> Self | None:
        """None where no head can be fitted. If there are labels all the same, the report says why."""
        labels = problem.labels
        if len(labels) < 2:
            return None
        names = [name for name, signature in problem.signatures.items() if answer_fields(signature) == [labels.field]]
        signature = problem.signatures[names[-1]] if names else None
        if signature is None or not signature.input_fields.keys() & rows[0].inputs:
            reason = "it needs a predictor that reads the row's inputs and whose only answer is the label"
        elif any(isinstance(module, SelfConsistency) for module in modules_of(problem.student)):
            reason = "the program votes"
        elif any(labels.id_of(row.example) < 0 for row in rows):
            reason = "some rows have no label"
        elif not all(
            metric_is_free(metric, rows[0], answering(signature, label), access)
            for label in [*labels.spellings.values()][:2]  # one of them is wrong, and may call on a judge
        ):
            reason = "the metric needs a model or more than the label, so it cannot value every answer for free"
        else:
            return cls(problem, names[-1], rows, metric, access)
        problem.notes.append(f"No head or light classifier was tried: {reason}.")
        return None

    def typical(self, exemplars: list[Exemplar]) -> list[Exemplar]:
        """Of each label, the half that the classifier finds easiest. As demos they tell labels apart better."""
        typicality = {self._rows[row].key: value for row, value in self.heads.typicality.items()}
        values = np.array([typicality.get(each.row.key, -np.inf) if each.row else np.inf for each in exemplars])
        labels, kept = np.array([self._labels.id_of(each.values) for each in exemplars]), list[int]()
        for label in np.unique(labels):
            own = np.flatnonzero(labels == label)
            count = max(_FEWEST_TYPICAL, np.isfinite(values[own]).sum() // 2)
            kept += own[np.argsort(-values[own], kind="stable")[:count]].tolist()
        return [exemplars[index] for index in sorted(kept)]

    def without_replies(self) -> dict[int, Reply]:
        """What the classifier alone is judged on."""
        return dict.fromkeys(self.heads.items, Reply(0.0))

    def fitted(self, plan: Plan, kind: HeadKind, replies: Mapping[int, Reply]) -> tuple[Plan, dict[str, float]]:
        """The plan with a head of this kind, and its cross-validated score on each row, by the row's key."""
        head = self.heads.fit(kind, replies)
        scores = self.heads.judge(replies)[kind].scores.tolist()
        heads = {self.name: head.model_copy(update={"inputs": self._inputs})} if head else {}
        return plan.replace(heads=heads), {
            self._rows[row].key: score for row, score in zip(replies, scores, strict=True)
        }
