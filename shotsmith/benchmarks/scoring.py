"""The tasks' metrics. Each compares a whole answer with the row's own, never a part of one."""

import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import dspy

from shotsmith.programs.answers import Number, plain, read_choice, read_number, read_yes_no

Metric = Callable[..., bool]

# Each pattern holds the spellings of one measure.
_MEASURES = [
    *("second|sec|s", "minute|min", "hour|hr|h", "day", "week", "month", "year|yr"),
    *("dollar|usd|[$]", "cent", "euro"),
    *("millimet(?:er|re)|mm", "centimet(?:er|re)|cm", "met(?:er|re)|m", "kilomet(?:er|re)|km"),
    *("inch|inches", "foot|feet|ft", "yard|yd", "mile|mi"),
    *("gram|g", "kilogram|kg", "ounce|oz", "pound|lb", "ton"),
    *("millilit(?:er|re)|ml", "lit(?:er|re)|l", "gallon", "cup"),
]
_FINQA_STEP = Fraction(1, 10**5)  # FinQA's results are rounded to five places
_FINQA_TOLERANCE = Fraction(2, 100)


def same_label(field: str) -> Metric:
    def metric(example: dspy.Example, prediction: dspy.Prediction, trace: Any = None) -> bool:
        return plain(_text(prediction, field)) == plain(example[field])

    return metric


def gsm8k(example: dspy.Example, prediction: dspy.Prediction, trace: Any = None) -> bool:
    in_percent = re.search(r"(?i)percent|probability|chance|(?:what|in|as a) %", example.get("question", ""))
    return _same_number(example, prediction, "%" if in_percent else "")


def aqua(example: dspy.Example, prediction: dspy.Prediction, trace: Any = None) -> bool:
    options = [option.partition(")")[2].strip() for option in example.options.split("\n")]
    return read_choice(_text(prediction), options) == "ABCDE".index(example.answer)


def tabmwp(example: dspy.Example, prediction: dspy.Prediction, trace: Any = None) -> bool:
    choices = example.get("choices")
    if not choices:
        return _same_number(example, prediction, example.get("unit", ""))
    if {plain(choice) for choice in choices} == {"yes", "no"}:
        return yes_or_no(example, prediction)
    if plain(_text(prediction)) in map(plain, choices):
        return plain(_text(prediction)) == plain(example.answer)
    chosen = read_choice(_text(prediction), choices)
    return chosen is not None and choices[chosen] == example.answer


def finqa(example: dspy.Example, prediction: dspy.Prediction, trace: Any = None) -> bool:
    if example.answer in ("yes", "no"):
        return yes_or_no(example, prediction)
    given, gold = read_number(_text(prediction)), Fraction(example.answer)
    if given is None:
        return False
    for multiplier in _multipliers(given, example, example.get("unit", "")):
        rounding = min(given.step * multiplier / 2, abs(gold) * _FINQA_TOLERANCE)
        if abs(given.digits * multiplier - gold) <= rounding + _FINQA_STEP / 2:
            return True
    return False


def yes_or_no(example: dspy.Example, prediction: dspy.Prediction, trace: Any = None) -> bool:
    return read_yes_no(_text(prediction)) == (example.answer == "yes")


def smcalflow(example: dspy.Example, prediction: dspy.Prediction, trace: Any = None) -> bool:
    tokens = re.compile(r'"(?:\\.|[^"\\])*"|[()"]|[^\s()"]+').findall
    return tokens(_text(prediction, "lispress")) == tokens(example.lispress)


def _text(prediction: dspy.Prediction, field: str = "answer") -> str:
    value = prediction.get(field)
    return "" if value is None else str(value)


def _same_number(example: dspy.Example, prediction: dspy.Prediction, unit: str) -> bool:
    given, gold = read_number(_text(prediction)), read_number(example.answer)
    if given is None or gold is None:
        return False
    named, wanted = _measure(given.unit), _measure(unit)
    if named and wanted and named != wanted:
        return False
    return any(given.digits * multiplier == gold.value for multiplier in _multipliers(given, example, unit))


def _multipliers(given: Number, example: dspy.Example, unit: str) -> list[Fraction]:
    """What "%" or "million" can mean here: its own factor, or 1 where the row already counts in that unit."""
    if given.suffix == "%":
        return [Fraction(1) if unit == "%" else given.multiplier]
    wording = " ".join(example.get(field, "") for field in ("question", "table", "report"))
    return [given.multiplier, Fraction(1)] if given.suffix in wording.lower() else [given.multiplier]


def _measure(unit: str) -> str | None:
    """The measure that a unit opens with, if we know it: "minutes per day" is in minutes."""
    return next((measure for measure in _MEASURES if re.match(rf"(?:{measure})s?(?!\w)", unit)), None)
