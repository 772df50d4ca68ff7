"""Which labels a program takes for which, and how it does on each."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, get_args, get_origin

import dspy

from shotsmith.data.labels import Labels
from shotsmith.data.rows import Row
from shotsmith.oracles.answers import Answer
from shotsmith.programs.content import normalised
from shotsmith.programs.labels import alternatives, closed_set, label_text
from shotsmith.programs.structure import answers_of, field_types

NO_ANSWER, LEFT_OUT, NOT_EXPECTED = "(no answer)", "(left out)", "(not expected)"


class LabelScore(NamedTuple):
    label: str
    rows: int
    recall: float
    precision: float | None
    """None for a label that was never the answer."""
    f1: float


class Confusion:
    """For one output, which is a label or, if `many`, a list of labels."""

    def __init__(self, field: str, many: bool, rows: Sequence[Row], answers: Sequence[Answer]) -> None:
        self.field, self.many = field, many
        self._spellings: dict[str, str] = {}
        labelled = [(row.example[field], each) for row, each in zip(rows, answers, strict=True) if field in row.example]
        expected = [self._labels(value) for value, _ in labelled]  # first, so that the user's spellings are shown
        given = [self._labels(each.values[field]) if field in each.values else [] for _, each in labelled]
        self.counts = Counter(pair for row in zip(expected, given, strict=True) for pair in self._pairs(*row))
        """Rows, by the expected label and the answer."""
        self.rows, self._answered = Counter[str](), Counter[str]()
        for (label, answer), count in self.counts.items():
            self.rows[label] += count
            self._answered[answer] += count
        del self.rows[NOT_EXPECTED]

    def _labels(self, value: Any) -> list[str]:
        texts = map(label_text, value if isinstance(value, list | tuple | set | frozenset) else [value])
        return list(dict.fromkeys(self._spellings.setdefault(normalised(text), text) for text in texts))

    def _pairs(self, expected: list[str], given: list[str]) -> Iterator[tuple[str, str]]:
        if self.many:
            yield from ((label, label if label in given else LEFT_OUT) for label in expected)
            yield from ((NOT_EXPECTED, label) for label in given if label not in expected)
        elif expected:  # a row may accept several answers
            answer = given[0] if given else NO_ANSWER
            yield answer if answer in expected else expected[0], answer

    def mistakes(self) -> list[tuple[str, str, int]]:
        """The expected label, the answer and the count, the commonest first."""
        return [(label, answer, count) for (label, answer), count in self.counts.most_common() if label != answer]

    def scores(self) -> list[LabelScore]:
        """Of the labels that the rows have, the worst first."""
        scores = []
        for label, rows in self.rows.items():
            right, given = self.counts[label, label], self._answered[label]
            precision = right / given if given else None
            scores.append(LabelScore(label, rows, right / rows, precision, 2 * right / (rows + given)))
        return sorted(scores, key=lambda each: (each.f1, -each.rows, each.label))

    def matrix(self, most: int) -> tuple[list[str], list[list[int]]]:
        """Up to `most` labels, from the commonest mistakes, and each one's answers. The last count is the rest."""
        wanted = [*(each for *pair, _ in self.mistakes() for each in pair), *self.rows]
        labels = sorted([label for label in dict.fromkeys(wanted) if label != NO_ANSWER][:most], key=str.casefold)
        counts = [[self.counts[label, answer] for answer in labels] for label in labels]
        return labels, [[*line, self.rows[label] - sum(line)] for label, line in zip(labels, counts, strict=True)]


def label_outputs(program: dspy.Module, rows: Sequence[Row]) -> dict[str, bool]:
    """The outputs that come from a closed set of labels, and whether each is a list of them."""
    types, repeating = field_types(program), Labels.of(program, [row.example for row in rows]).field
    lists = {name for name, annotation in types.items() if any(map(_is_label_list, alternatives(annotation)))}
    names = [name for name in answers_of(program) if name == repeating or name in lists or closed_set(types[name])]
    return {name: name in lists for name in names if name in rows[0].example}


def _is_label_list(annotation: Any) -> bool:
    return get_origin(annotation) in (list, set) and any(map(closed_set, get_args(annotation)))
