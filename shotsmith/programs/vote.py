"""Which answers are the same, who leads, and when counting can stop."""

import enum
import math
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any, get_args

import dspy
import pydantic

from shotsmith.programs.answers import whole_number, without_preamble
from shotsmith.programs.content import as_text
from shotsmith.programs.labels import closed_set

# One entry a sample, in the order drawn. None abstains.
Ballots = Sequence[Hashable | None]

_WORKING = {"reasoning", "rationale", "trajectory"}
_NO_UNIT = ("", False, "")
_CODE = re.compile(
    r"""
      [-+]?0[\de]           # 02134
    | \+\d{7}               # a telephone number
    | [1-9]\d?\.[1-4]0$     # 3.10 is likelier a version than a way to write 3.1
    | \d{2,}e[-+]?\d        # 12E3
    """,
    re.VERBOSE | re.IGNORECASE,
)
_OPTION = re.compile(r"(?i)(?:option |choice )?([(\[])?([a-j])(?(1)[)\]]|\)?)")
_CASED_UNIT = re.compile(r"(?<=[\d ])(?:[mM](?:W|Wh|V|Hz|J|Pa|m|g)?|[KMGT]?[bB](?:ps)?)$")  # mW is not MW, nor Mb MB
_CLOSING_STOP = re.compile(r"(?:(?<=[^.])\.|(?<=[^\W\d]{2})!+)$")


def answer_of(prediction: dspy.Example) -> dict[str, Any]:
    """The fields that are voted on: all but the model's working, unless there is nothing else."""
    ignored = {"logprobs", *getattr(prediction, "_extra_fields", ())}
    fields = {name: value for name, value in prediction.items() if name not in ignored}
    answer = {
        name: value for name, value in fields.items() if name not in _WORKING and not isinstance(value, dspy.Reasoning)
    }
    return answer or fields


def attach_extras(prediction: dspy.Prediction, **extras: Any) -> None:
    """Add fields about an answer beside the program's own, marked so that an enclosing vote ignores them."""
    prediction._extra_fields = []
    for name, value in extras.items():
        while name in prediction:
            name = f"vote_{name}"
        prediction[name] = value
        prediction._extra_fields.append(name)


def extras_of(prediction: dspy.Prediction) -> dict[str, Any]:
    """What `attach_extras` added, under the names that it was given."""
    return {name.replace("vote_", ""): prediction[name] for name in getattr(prediction, "_extra_fields", ())}


def lookalike_labels(signatures: Iterable[type[dspy.Signature]]) -> frozenset[str]:
    """Labels of closed sets, such as "1.0" and "1", that would be one vote if they were read as free text."""
    lookalikes: set[str] = set()
    for labels in _closed_sets(signatures, set()):
        texts = [label for label in labels if isinstance(label, str)]
        readings = Counter(map(_read_text, texts))
        lookalikes.update(text for text in texts if readings[_read_text(text)] > 1)
    return frozenset(lookalikes)


def ballot(value: Any, verbatim: frozenset[str] = frozenset()) -> Hashable:
    """Equal only for the same text or the same number. Text in `verbatim` equals only itself."""
    match value:
        case bool() | enum.Enum() | None:
            return "exactly", value
        case str():
            return ("exactly", value) if value in verbatim else _read_text(value)
        case int() | float() | Decimal() | Fraction() if value == value and abs(value) != math.inf:
            return "number", Fraction(str(value) if isinstance(value, float) else value), _NO_UNIT
        case dspy.Example():
            return ballot(answer_of(value), verbatim)
        case pydantic.BaseModel():
            return type(value), ballot(dict(value), verbatim)
        case Mapping():
            return "fields", frozenset((key, _field_ballot(key, item, verbatim)) for key, item in value.items())
        case list() | tuple():
            return "list", tuple(ballot(item, verbatim) for item in value)
        case set() | frozenset():
            return "set", frozenset(ballot(item, verbatim) for item in value)
    return "exactly", as_text(value)


def standings(ballots: Ballots) -> list[list[int]]:
    """The samples behind each answer, the winner's first. A tie goes to the answer that was given earliest."""
    supporters: dict[Hashable, list[int]] = {}
    for index, cast in enumerate(ballots):
        if cast is not None:
            supporters.setdefault(cast, []).append(index)
    return sorted(supporters.values(), key=len, reverse=True)


def next_wave(ballots: Ballots, n: int) -> int:
    """How many more samples are needed whatever they say, out of `n` in all. At 0 the winner cannot be overtaken."""
    remaining = n - len(ballots)
    leader, *rivals = standings(ballots) or [[]]
    # An answer that is yet to appear has no votes and would lose a tie. A rival that came earlier would win one.
    to_match = max((len(rival) + (rival[0] < leader[0]) for rival in rivals), default=0)
    # The soonest end is that all go to the leader, and each then both adds to its lead and leaves one fewer to come.
    return max(0, math.ceil((to_match + remaining - len(leader)) / 2))


def _field_ballot(name: Any, value: Any, verbatim: frozenset[str]) -> Hashable:
    if isinstance(value, str) and value not in verbatim and re.search(r"(?i)(?<![a-z])version", str(name)):
        return "text", _unwrapped(without_preamble(value)).casefold()
    return ballot(value, verbatim)


def _read_text(text: str) -> Hashable:
    # Between two operands, or with no partner, "**" is code and not bold type.
    is_code = text.count("**") % 2 or re.search(r"[\w)]\*\*[\w(]", text)
    answer = _unwrapped(text if is_code else without_preamble(text))
    number = whole_number(answer)
    if number is None or _CODE.match(answer) or _is_unreduced_fraction(answer):
        option = _OPTION.fullmatch(answer)
        return "text", (option[2] if option else answer).casefold() or text.strip()
    currency = "".join(re.findall(r"(?i)[€£]|rs\.", answer)).casefold()
    unit = "" if number.unit in ("dollar", "dollars") else number.unit
    return "number", number.value, (currency, number.suffix == "%", unit, *_CASED_UNIT.findall(answer))


def _unwrapped(text: str) -> str:
    """Text less its spacing, a closing stop, and quotes or stars around the whole. "A*" and "n!" keep their marks."""
    text = _CLOSING_STOP.sub("", " ".join(text.split()))
    while len(text) > 2 and text[0] == text[-1] and text[0] in "\"'`*":
        text = _CLOSING_STOP.sub("", text[1:-1].strip())
    return text


def _is_unreduced_fraction(text: str) -> bool:
    """Such as 10/20 or 5/1, which are likelier dates or marks than ways to write 1/2 and 5."""
    found = re.search(r"(\d+) ?/ ?(\d+)", text.replace(",", ""))
    return found is not None and (found[2] == "1" or math.gcd(int(found[1]), int(found[2])) > 1)


def _closed_sets(annotations: Iterable[Any], seen: set[type]) -> Iterator[list[Any]]:
    for annotation in annotations:
        if labels := closed_set(annotation):
            yield labels
        elif not isinstance(annotation, type(pydantic.BaseModel)):
            yield from _closed_sets(get_args(annotation), seen)
        elif annotation not in seen:
            seen.add(annotation)
            yield from _closed_sets((field.annotation for field in annotation.model_fields.values()), seen)
