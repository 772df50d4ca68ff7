"""Choosing the input and output columns, by their headers and their content."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from shotsmith.data.closed_sets import is_closed_set
from shotsmith.data.readers import limits
from shotsmith.data.readers.names import place_of
from shotsmith.data.readers.table import Table
from shotsmith.data.readers.values import as_text, folded
from shotsmith.data.wording import listed, shown
from shotsmith.errors import InputError

_SAMPLE_ROWS = 5000
_MAX_COLUMNS_LISTED = 50
_FEWEST_ROWS = 4  # in fewer, values are equal or all different by chance

# Headers, as lower-case words with one space between.
_ANSWER = re.compile(
    r"((gold|correct|expected|true|final) )?(answer|label|output|target|class|completion|response|gold|ground truth)s?"
    r"( (id|idx|index|name|text|\d+))?"
)
_QUESTION = re.compile(
    r"(.* )?(text|question|input|prompt|query|sentence|body|content|message|review|problem|hypothesis)( \d)?"
)
_ANNOTATION = re.compile(
    r"(.* )?(label|class|category|sentiment|intent|emotion|polarity|rating|stars|tag)s?( .*)?|(is|has) .*"
)
_RATIONALE = re.compile(
    r"(.* )?(explanation|rationale|reasoning|justification)( \d)?|answer (start|end)|worked solution"
)
_IDENTIFIER = re.compile(
    r"(.* )?(id|uuid|guid|idx)( \d+)?|[qu]id|index|row|no|(row|ticket|case|order|serial) (no|number)"
)
_TIMESTAMP = re.compile(r".*ed (at|on)|(.* )?timestamp|created|updated|(last )?modified|lead time")
_PROVENANCE = re.compile(r"(annotator|labell?er|rater|reviewer|author|user ?name|split|fold|confidence)( \d+)?|.*ed by")
_REMARK = re.compile(r"(.* )?(remark|note|comment)s?")
_INSTRUCTIONS = re.compile(r"instructions?|system( prompt| message)?")

# Values.
_DATE = re.compile(r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d){1,2})([T ]\d\d?:\d\d.{0,20})?")
_CODE = re.compile(r"[A-Za-z#]{1,12}[-_]?\d[\d_-]*|[0-9a-fA-F-]{16,}|\d{6,}")
_WORDS = re.compile(r"[^\W\d]{2}\W+[^\W\d]|[^\x00-\u0dff]{4}")  # some scripts have no spaces


@dataclass(eq=False)
class _Column:
    name: str
    header: str
    cells: list[str]
    """The text of each sampled row."""

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(filter(None, self.cells))

    @cached_property
    def is_labels(self) -> bool:
        counts = Counter(map(folded, self.counts.elements()))
        return len(counts) > 1 and is_closed_set(counts, self.name)

    @cached_property
    def is_prose(self) -> bool:
        return len(self.counts) > 1 and not self.is_labels and self.mostly(_WORDS.search, 0.5)

    @property
    def is_constant(self) -> bool:
        return len(self.counts) == 1 and self.counts.total() == len(self.cells) >= _FEWEST_ROWS

    @property
    def is_sparse(self) -> bool:
        return 2 * self.counts.total() < len(self.cells)

    @property
    def is_named_as_metadata(self) -> bool:
        return any(map(self.named, (_IDENTIFIER, _TIMESTAMP, _PROVENANCE, _REMARK)))

    def mostly(self, test: Callable[[str], object], share: float = 0.9) -> bool:
        return sum(count for text, count in self.counts.items() if test(text)) > share * self.counts.total()

    def named(self, pattern: re.Pattern[str]) -> bool:
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z\d])", " ", self.header)
        return pattern.fullmatch(" ".join(re.findall(r"[^\W_]+", spaced.lower()))) is not None


@dataclass(frozen=True)
class Columns:
    inputs: list[str]
    outputs: list[str]
    instructions: str | None = None
    """The text of a column that gives every row the same instructions."""


def choose_columns(table: Table, inputs: Sequence[str], outputs: Sequence[str], notes: list[str]) -> Columns:
    """The columns that were named, and for a side that was not, those that the file suggests."""
    sample = table.rows[:: len(table.rows) // _SAMPLE_ROWS + 1]
    columns = [
        _Column(name, header, [as_text(row[name]) for row in sample])
        for name, header in zip(table.columns, table.headers, strict=True)
    ]
    given, answers = ([*dict.fromkeys(_find(columns, name) for name in names)] for names in (inputs, outputs))
    if both := [column.name for column in given if column in answers]:
        raise InputError(f"the column {both[0]} is both an input and the output. Name another with --output.")
    if not (others := [column for column in columns if column not in answers]):
        raise InputError("no column is left to be an input. Name fewer with --output.")
    wordings = (c for c in others if c.is_constant and c.named(_INSTRUCTIONS) and c not in given)
    worded = next(wordings, None) if len(others) > 1 else None
    usable = [column for column in others if column is not worded]
    unused = _metadata(usable)
    guessed = [] if answers else [_output(usable, given, unused)]
    answers = answers or guessed
    if guessed and guessed[0] is not columns[-1]:
        notes.append(f"The output is {guessed[0].name}, not the last column. Give --output to choose another.")
    elif guessed and not guessed[0].is_labels and (named := [c.name for c in others[:-1] if c.named(_ANSWER)]):
        notes.append(f"The output is {guessed[0].name}, the last column. If it is {listed(named)}, give --output.")
    if not given:
        given = _inputs([column for column in usable if column not in answers], answers, unused, notes)
        guessed = [*guessed, *given]
    headers = Counter(folded(column.header) for column in columns)
    if twice := [column.header for column in guessed if headers[folded(column.header)] > 1]:
        raise InputError(f"two columns have the header {shown(twice[-1])}. Rename one, or give --input and --output.")
    limits.check_fields(len(given) + len(answers))
    return Columns([c.name for c in given], [c.name for c in answers], worded.cells[0] if worded else None)


def find_column(table: Table, wanted: str) -> str:
    return _find([_Column(*names, []) for names in zip(table.columns, table.headers, strict=True)], wanted).name


def has_answer_column(table: Table) -> bool:
    return any(_Column(name, name, []).named(_ANSWER) for name in table.columns)


def _find(columns: list[_Column], wanted: str) -> _Column:
    if (place := place_of(wanted, [c.header for c in columns], [c.name for c in columns])) is not None:
        return columns[place]
    raise InputError(f"it has no column {shown(wanted)}. Choose from {_choices(columns)}.")


def _choices(columns: list[_Column]) -> str:
    return listed([shown(column.header) for column in columns], _MAX_COLUMNS_LISTED)


def _metadata(columns: list[_Column]) -> dict[_Column, str]:
    """The columns that describe a row and are no part of its task, each with what it is."""
    prose = [column for column in columns if column.is_prose]
    # Text, then an answer, then a remark. With no text before it, a "comment" is the input.
    *rest, last = columns
    is_remark = last.named(_REMARK) or len(last.counts) == 1 or (last.is_sparse and not last.is_labels)
    is_whole = any(c.is_prose for c in rest) and any(c.is_labels or c.named(_ANSWER) for c in rest)
    remarks = last if is_remark and is_whole else None
    found = {}
    for column in columns:
        # Numbers, codes and dates may be the task itself, unless there is text beside them.
        beside_text = any(other is not column for other in prose)
        if not column.counts:
            found[column] = "empty"
        elif column.named(_ANSWER):
            continue
        elif column is remarks or (column.is_constant and column.named(_REMARK)):
            found[column] = "remarks"
        elif column.is_constant and not (column.mostly(_WORDS.search) and column is not columns[-1]):
            found[column] = "the same in every row"
        elif column.is_prose:
            continue
        elif column.named(_IDENTIFIER) or (beside_text and _holds_identifiers(column)):
            found[column] = "an identifier"
        elif column.named(_TIMESTAMP) or (beside_text and column.mostly(_DATE.fullmatch)):
            found[column] = "a timestamp"
        elif column.named(_PROVENANCE):
            found[column] = "about the labelling"
    return found


def _holds_identifiers(column: _Column) -> bool:
    if len(column.counts) < max(_FEWEST_ROWS, 0.9 * len(column.cells)):
        return False
    if column.mostly(_CODE.fullmatch):
        return True
    numbers = [int(text) for text in column.cells if text.isdecimal() and len(text) < 19]
    return len(numbers) == len(column.cells) and numbers == sorted(numbers)


def _output(columns: list[_Column], given: list[_Column], unused: dict[_Column, str]) -> _Column:
    """The last column where it can be the answer, else the one that plainly is."""
    free = [column for column in columns if column not in given]
    content = [column for column in free if column not in unused]
    if not free:
        raise InputError(f"the column {columns[-1].name} is both an input and the output. Leave one out of --input.")
    if len(content) < (1 if given else 2):  # nothing else is left to be the answer
        spare = [c for c in free if c in content or (c.counts and not (c.named(_IDENTIFIER) or c.named(_TIMESTAMP)))]
        if len(spare) >= (1 if given else 2):
            return spare[-1]
        column = next(reversed(unused), free[-1])
        raise _unclear(columns, column, unused.get(column, "the only one"))
    *rest, last = content
    plain = [c for c in rest if c.named(_ANSWER)] or [c for c in rest if c.is_labels]
    if last.named(_ANSWER):
        return last
    if last.is_sparse and len(given) + len(rest) > 1:
        raise _unclear(columns, last, f"filled in only {last.counts.total():,} of {len(last.cells):,} rows")
    if plain and not last.is_labels and (last.named(_RATIONALE) or _is_named_as_input(last, rest)):
        problem = "named as an input or an explanation"
    elif plain and last.is_prose and not _decides([*given, *rest], last, 0.5):
        problem = "the only one that tells the rows apart"
    elif last is free[-1] or last.is_labels or len(free[-1].counts) <= 1 or free[-1].is_named_as_metadata:
        return last
    else:  # dates and codes can be answers
        raise _unclear(columns, free[-1], f"perhaps {unused[free[-1]]}")
    if len(plain) != 1:
        raise _unclear(columns, last, problem)
    return plain[0]


def _is_named_as_input(last: _Column, rest: list[_Column]) -> bool:
    """After an "input text", a "rewritten text" may well be the answer, unless another column is named as that."""
    return last.named(_QUESTION) and (any(c.named(_ANSWER) for c in rest) or not any(c.named(_QUESTION) for c in rest))


def _unclear(columns: list[_Column], column: _Column, problem: str) -> InputError:
    return InputError(
        f"it is not clear which column is the answer: {column.name} is {problem}. "
        f"Choose with --input and --output from {_choices(columns)}."
    )


def _inputs(
    columns: list[_Column], outputs: list[_Column], unused: dict[_Column, str], notes: list[str]
) -> list[_Column]:
    kept = [column for column in columns if column not in unused] or [column for column in columns if column.counts]
    gold = [column for column in kept if any(_is_gold(column, output) for output in outputs)]
    rest = [column for column in kept if column not in gold]
    # A column that the answer depends on, as a review's aspect, is an input whatever it looks like.
    if any(column.is_prose for column in rest) and all(_decides(rest, output, 0.9) for output in outputs):
        kept, unused = rest, unused | dict.fromkeys(gold, "another answer")
    if not kept:
        raise InputError("every column but the output is empty. Add an input.")
    if left_out := [f"{c.name} ({unused[c]})" for c in columns if c not in kept and c.counts]:
        notes.append(f"Not used as input: {listed(left_out)}. Give --input to choose the inputs.")
    if any(c.is_prose for c in kept) and (labels := [column.name for column in kept if column.is_labels]):
        notes.append(f"The inputs include {listed(labels)}. If that is an answer too, give --input or --output.")
    return kept


def _is_gold(column: _Column, output: _Column) -> bool:
    """Whether a column is a further answer, which would not be there at inference and may give this one away."""
    if column.named(_RATIONALE) or (column.name == "solution" and output.name.endswith("answer")):
        return True
    if not (column.is_labels or (len(column.counts) == 1 and output.is_labels)):
        return False
    same_labels = output.is_labels and 2 * len(column.counts.keys() & output.counts) > len(column.counts)
    named = column.named(_ANNOTATION) or column.named(_ANSWER)
    return same_labels or named or (output.is_labels and _decides([column], output, 0.99))


def _decides(inputs: list[_Column], output: _Column, share: float) -> bool:
    """Whether at least this share of the rows agree with the first row that has the same inputs."""
    first: dict[tuple[str, ...], str] = {}
    rows = zip(zip(*(column.cells for column in inputs), strict=True), map(folded, output.cells), strict=True)
    return sum(first.setdefault(asked, answer) == answer for asked, answer in rows) >= share * len(output.cells)
