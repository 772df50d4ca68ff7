"""Reading numbers, choices and yes or no out of a model's text. Scoring and voting both read through here.

A reader returns None for text that commits to no single answer. Nothing is ever evaluated: "2 + 3" is not 5.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import takewhile
from string import ascii_uppercase

_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}

# Runs of digits are bounded, because a model can loop on one digit until int() refuses the result.
_NUMBER = re.compile(
    r"""
    (?<![\w.])(?<!\d[,:/])
    (?P<sign>-\ ?|\+|minus\ |negative\ )?(?:[$€£]\ ?|rs\.\ ?)?(?P<late_sign>-)?
    (?:
        (?:(?P<whole>\d{1,60})\ )?(?P<top>\d{1,60}(?:,\d{3})*)\ ?/\ ?(?P<bottom>[1-9]\d{0,60}(?:,\d{3})*)
      | (?P<decimal>(?:\d{1,3}(?:,\d{3}){1,20}|\d{1,60})(?:\.\d{1,60})?|\.\d{1,60})(?:e(?P<exponent>[-+]?\d{1,2}))?
    )
    (?!\d|[.,:/]\d)
    (?:\ ?(?P<suffix>%|(?:per\ ?cent|thousand|million|billion|trillion)\b))?
    """,
    re.VERBOSE | re.IGNORECASE,
)
_LIST_OR_SUM = re.compile(r"\s*(?:[-+*/x\u00d7\u00f7^,;]|\*\*|to|and)?\s*|.*\bor\b.*", re.IGNORECASE)
_INVENTED_QUESTION = re.compile(r"\n(?:Test Question|Question|Q):")
_ANSWER_MARK = re.compile(r"####|\banswer(?: is\b ?:?| ?[:=])", re.IGNORECASE)
_CHOICE_MARK = re.compile(r"(?<![\w(\[/^*+-])(?<!\w [-+*/] )[(\[]?([A-J])[)\]]|\b(?i:option|choice):? [(\[]?([A-J])\b")
_LEADING_CHOICE = re.compile(r"(?ai)(?:option |choice )?[(\[]?([a-j])(?:[)\]]|\.?$|[.:] ?(?=[-$\d]))")
_LEADING_CAPITAL = re.compile(r"([A-J])[.:,] |([B-H]) |(A) (?=[-$\d]|is\b|because\b)")
_LISTED_CHOICES = re.compile(r"\b[A-H]\)?(?:,| or| and|/) ?\(?[A-H]\b")


@dataclass(frozen=True)
class Number:
    """A number as it was written: "-1.50 million euros" has digits -3/2, step 1/100, a suffix and a unit."""

    digits: Fraction
    step: Fraction  # the size of its last decimal place, or 0 for a fraction
    suffix: str  # "%", a word such as "million", or ""
    unit: str  # the words that follow it

    @property
    def multiplier(self) -> Fraction:
        return Fraction(1, 100) if self.suffix == "%" else Fraction(_SCALES.get(self.suffix, 1))

    @property
    def value(self) -> Fraction:
        return self.digits * self.multiplier


def plain(text: str) -> str:
    """Text without the differences that change no answer: case, spacing, quotes and a closing full stop."""
    return " ".join(text.casefold().split()).strip("\"'`* ").rstrip(".!").strip("\"'`* ")


def conclusion(text: str) -> str:
    """The line that states the answer: the one after the last "Answer:" or the like, or else the last line."""
    *before, after = _ANSWER_MARK.split(_without_markup(_INVENTED_QUESTION.split(text.strip())[0]))
    lines = [line.strip() for line in after.splitlines() if line.strip()] or [""]
    # A reply may also open with its answer, and explain it below.
    if not before and not _is_bare(lines[0]):
        lines.reverse()
    # Options listed one a line stay together, so that none of them passes for the answer.
    listed = list(takewhile(_LEADING_CHOICE.match, lines))
    return ", ".join(listed) or lines[0]


def without_preamble(text: str) -> str:
    """The whole text, less its markup and an opening such as "The answer is"."""
    return re.sub(r"(?i)^(?:(?:####|(?:the )?(?:final |correct )?answer(?: is\b:?|:))\s*)+", "", _without_markup(text))


def whole_number(text: str) -> Number | None:
    """The number that the text consists of, with at most some words of unit after it."""
    match = _NUMBER.match(text)
    return _number(match) if match and re.fullmatch(r"(?:[^\W\d]| )*\.?", text[match.end() :]) else None


def read_number(text: str) -> Number | None:
    """The number that opens the conclusion, or else the one that ends it, unless it is part of a list or a sum."""
    line = conclusion(text).rpartition("=")[2].strip()
    found = list(_NUMBER.finditer(line))
    if not found:
        return None
    opens = found[0].start() == 0
    if len(found) > 1:
        left, right = found[:2] if opens else found[-2:]
        if _LIST_OR_SUM.fullmatch(line[left.end() : right.start()]):
            return None
    return _number(found[0 if opens else -1])


def leading_choice(text: str) -> str | None:
    """The capital letter of text such as "E", "(e)" or "E)10", which opens with one choice and marks no other."""
    match = _LEADING_CHOICE.match(text)
    if not match or _LISTED_CHOICES.match(text.lstrip("(")):
        return None
    letter = match[1].upper()
    others = {other.upper() for other in re.findall(r"(?i)(?:[,;\n] ?|\bor |\band | (?=\())\(?([a-j])(?:\)|\. )", text)}
    return letter if others | _marked_choices(text) <= {letter} else None


def read_choice(text: str, options: Sequence[str]) -> int | None:
    """The index of the one option that the text names, by its wording or by its letter."""
    line = conclusion(text)
    if (worded := _option_worded(line, options)) is not None and not re.fullmatch(r"[A-J]\.?", line):
        return worded
    letters = _marked_choices(line)
    if _LEADING_CHOICE.match(line):
        letters = set(leading_choice(line) or "")
    elif capital := _LEADING_CAPITAL.match(line):
        letters.add("".join(capital.groups("")))
    if len(letters) != 1 or (_LISTED_CHOICES.search(line) and not leading_choice(line)):
        return None
    index = ascii_uppercase.index(letters.pop())
    return index if index < len(options) else None


def read_yes_no(text: str) -> bool | None:
    """A yes or no that stands by itself at the start of the conclusion. "No one knows" is neither."""
    line = plain(conclusion(text))
    match = re.match(r"(yes|no|true|false)(?:$|[.,;:!]| [-(]| because\b)", line)
    if not match or re.fullmatch(r"\W*(?:or )?(?:yes|no|true|false)", line[match.end() :]):
        return None
    return match[1] in ("yes", "true")


def _without_markup(text: str) -> str:
    text = re.sub(r"(?<=\d)(?=\\[dt]?frac)", " ", text)
    text = re.sub(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2", text)
    text = re.sub(r"\\text\{([^{}]*)\}", r"\1", text.replace("{,}", ","))
    text = re.sub(r"\$?\\boxed\{([^{}]*)\}\$?", r"Answer: \1", text)
    text = re.sub(r"(?<!\d)\*\*|\*\*(?!\d)|\\[()\[\]]|\\(?=[$%])", "", text)
    return text.replace("\N{MINUS SIGN}", "-").replace("\N{EN DASH}", "-").strip()


def _is_bare(line: str) -> bool:
    return bool(_NUMBER.fullmatch(line.rstrip(".")) or leading_choice(line) or plain(line) in ("yes", "no"))


def _number(match: re.Match[str]) -> Number:
    part = {name: text.replace(",", "").lower() for name, text in match.groupdict("").items()}
    if part["decimal"]:
        power = Fraction(10) ** int(part["exponent"] or 0)
        digits, step = Fraction(part["decimal"]) * power, power / 10 ** len(part["decimal"].partition(".")[2])
    else:
        digits, step = int(part["whole"] or 0) + Fraction(int(part["top"]), int(part["bottom"])), Fraction(0)
    negative = part["sign"] not in ("", "+") or part["late_sign"]
    suffix = "%" if part["suffix"].startswith("per") else part["suffix"]
    unit = re.split(r"[^\w ]|\d", match.string[match.end() :])[0]
    return Number(-digits if negative else digits, step, suffix, plain(unit))


def _marked_choices(text: str) -> set[str]:
    return {bracketed or named for bracketed, named in _CHOICE_MARK.findall(text)}


def _option_worded(line: str, options: Sequence[str]) -> int | None:
    """The option with the same words as the line or, failing that, the one that is the same number."""
    same = [index for index, option in enumerate(options) if plain(option) == plain(line)]
    if not same and (number := whole_number(line)):
        same = [
            index
            for index, other in enumerate(map(whole_number, options))
            if other and (other.digits, other.suffix) == (number.digits, number.suffix)
            if number.unit in ("", other.unit) or not other.unit
        ]
    return same[0] if len(same) == 1 else None
