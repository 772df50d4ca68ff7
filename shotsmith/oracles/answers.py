"""What a program answered on each row of a comparison."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import dspy

from shotsmith.oracles.checks import Outcome
from shotsmith.programs.vote import answer_of


class Answer(NamedTuple):
    values: dict[str, Any]
    """The program's outputs, less its working. Empty if it had no answer."""
    reply: str
    """What the model wrote, in all the calls that the program made."""
    unanswerable: str | None

    @classmethod
    def of(cls, outcome: Outcome) -> Self:
        made = outcome.prediction
        values = answer_of(made) if isinstance(made, dspy.Example) else {} if made is None else {"output": made}
        reply = "\n\n".join(each.response.text or "" for each in outcome.replies if each.response)
        return cls(values, reply, outcome.unanswerable)


def columns(name: str, answers: Sequence[Answer], scores: Sequence[float]) -> Iterator[dict[str, Any]]:
    """One program's cells for each row, all under the same keys."""
    outputs = dict.fromkeys(field for answer in answers for field in answer.values)
    for answer, score in zip(answers, scores, strict=True):
        cells = {f"predicted_{field}": answer.values.get(field) for field in outputs}
        cells |= {"score": score, "reply": answer.reply, "unanswerable": answer.unanswerable}
        yield {f"{name}.{column}": value for column, value in cells.items()}
