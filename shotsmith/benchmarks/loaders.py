"""One loader a data set, from a folder of its publishers' files to rows that fit the task's signature."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import dspy

from shotsmith.benchmarks.splits import Splits, is_held_out, split_by
from shotsmith.data.readers.rationales import split_working
from shotsmith.programs.answers import whole_number
from shotsmith.storage import read_json

_TREC_TYPES = {
    "ABBR": "abbreviation",
    "DESC": "description",
    "ENTY": "entity",
    "HUM": "human",
    "LOC": "location",
    "NUM": "number",
}
_FINQA_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "exp": "^", "greater": ">"}
_AQUA_CLOSING = re.compile(
    r"(?:^|(?<=[\n.]))(?i:[\s,.:;=-]|\b(?:so|hence|thus|therefore|the|correct|final|answer|ans|option|choice|is)\b)*"
    r"\(?\b[A-E]\b[).\s]*\Z"
    r"|\s+(?i:(?:the )?(?:correct )?(?:answer|ans)(?: is)?)[\s:.=-]*\(?[A-E]\b.*\s*\Z"
)


def trec(folder: Path) -> Splits:
    def rows(name: str) -> list[dspy.Example]:
        pairs = (line.split(" ", 1) for line in _lines(folder / name, "latin-1"))
        return [_row({"question": text}, type=_TREC_TYPES[tag.partition(":")[0]]) for tag, text in pairs]

    return Splits(rows("train_5500.label"), rows("TREC_10.label"))


def sst2(folder: Path) -> Splits:
    return _sst(folder, "binary", ["negative", "positive"])


def sst5(folder: Path) -> Splits:
    return _sst(folder, "fine", ["very negative", "negative", "neutral", "positive", "very positive"])


def subj(folder: Path) -> Splits:
    files = {"subjective": "quote.tok.gt9.5000", "objective": "plot.tok.gt9.5000"}
    rows = [
        _row({"sentence": line}, type=label)
        for label, name in files.items()
        for line in _lines(folder / name, "cp1252")
    ]
    return split_by(rows, lambda row: row.sentence)


def cola(folder: Path) -> Splits:
    labels = {"0": "unacceptable", "1": "acceptable"}

    def rows(name: str) -> list[dspy.Example]:
        records = (line.split("\t") for line in _lines(folder / name))
        return [_row({"sentence": text}, grammar=labels[label]) for _source, label, _mark, text in records]

    return Splits(rows("in_domain_train.tsv"), rows("in_domain_dev.tsv") + rows("out_of_domain_dev.tsv"))


def fpb(folder: Path) -> Splits:
    pairs = (line.rsplit("@", 1) for line in _lines(folder / "Sentences_50Agree.txt", "latin-1"))
    return split_by((_row({"news": text}, sentiment=label) for text, label in pairs), lambda row: row.news)


def clinc150(folder: Path) -> Splits:
    parts = read_json(folder / "data_small.json")
    return Splits(*([_row({"request": text}, intent=label) for text, label in parts[key]] for key in ("train", "test")))


def gsm8k(folder: Path) -> Splits:
    def row(record: dict[str, Any]) -> dspy.Example:
        working, answer = split_working(record["answer"])
        return _row(
            {"question": record["question"]},
            reasoning=_one_paragraph(working),
            answer=answer.replace(",", ""),
        )

    return Splits(*([row(record) for record in _json_lines(folder / name)] for name in ("train.jsonl", "test.jsonl")))


def aqua(folder: Path) -> Splits:
    def row(record: dict[str, Any]) -> dspy.Example:
        options = (re.sub(r"^([A-E]\))\s*(?:\1)?\s*", r"\1 ", option) for option in record["options"])
        return _row(
            {"question": record["question"], "options": "\n".join(" ".join(option.split()) for option in options)},
            # A closing "Answer: B" would teach the model to answer inside its rationale.
            reasoning=_one_paragraph(_AQUA_CLOSING.sub("", record["rationale"]) or record["rationale"]),
            answer=record["correct"],
        )

    paths = _first_present(folder, "train.json", "dev.json"), folder / "test.json"
    return Splits(*([row(record) for record in _json_lines(path)] for path in paths))


def tabmwp(folder: Path) -> Splits:
    def row(record: dict[str, Any]) -> dspy.Example:
        question, unit, choices = record["question"], record["unit"] or "", record["choices"] or []
        if unit:
            question += f" (Unit: {unit})"
        if choices:
            question += f" (Options: {' | '.join(choices)})"
        return _row(
            {"table": f"{record['table_title'] or ''}\n{record['table']}", "question": question},
            reasoning=_one_paragraph(record["solution"]),
            answer=record["answer"],
            unit=unit,
            choices=choices,
        )

    paths = (
        _first_present(folder, "problems_train.json", "problems_dev1k.json"),
        _first_present(folder, "problems_test.json", "problems_test1k.json"),
    )
    return Splits(*([row(record) for record in read_json(path).values()] for path in paths))


def finqa(folder: Path) -> Splits:
    def row(record: dict[str, Any]) -> dspy.Example:
        qa = record["qa"]
        return _row(
            {
                "report": " ".join(text for text in record["pre_text"] + record["post_text"] if text != "."),
                "table": "\n".join(" | ".join(cells) for cells in record["table"]),
                "question": qa["question"],
            },
            reasoning=_finqa_working(qa["program"]),
            answer=str(qa["exe_ans"]).removesuffix(".0"),
            unit="%" if _is_in_percent(qa["exe_ans"], qa["answer"]) else "",
        )

    paths = folder / "train.json", _first_present(folder, "test.json", "dev.json")
    return Splits(*([row(record) for record in read_json(path)] for path in paths))


def strategyqa(folder: Path) -> Splits:
    def row(record: dict[str, Any]) -> dspy.Example:
        facts = (fact.strip() for fact in record["facts"])
        return _row(
            {"question": record["question"]},
            reasoning=" ".join(fact if fact.endswith((".", "!", "?")) else f"{fact}." for fact in facts),
            answer="yes" if record["answer"] else "no",
        )

    return Splits(*([row(record) for record in read_json(folder / name)] for name in ("train.json", "dev.json")))


def smcalflow(folder: Path) -> Splits:
    splits = Splits([], [])
    for dialogue in _json_lines(folder / "valid.dataflow_dialogues.jsonl"):
        rows = splits.test if is_held_out(dialogue["dialogue_id"]) else splits.train
        context = "none"
        for turn in dialogue["turns"]:
            request = turn["user_utterance"]["original_text"]
            if not turn["skip"]:
                rows.append(_row({"context": context, "request": request}, lispress=turn["lispress"]))
            context = " ".join(f"User: {request} Agent: {turn['agent_utterance']['original_text']}".split())
    return splits


def _sst(folder: Path, grain: str, labels: list[str]) -> Splits:
    def rows(part: str) -> list[dspy.Example]:
        pairs = (line.split(" ", 1) for line in _lines(folder / f"stsa.{grain}.{part}"))
        return [_row({"review": text}, sentiment=labels[int(digit)]) for digit, text in pairs]

    return Splits(rows("train"), rows("test"))


def _finqa_working(program: str) -> str:
    """The annotated program, such as "subtract(5, 4), divide(#0, 4)", as one formula: "(5 - 4) / 4"."""
    steps: list[str] = []

    def operand(text: str) -> str:
        return (
            f"({steps[int(text[1:])]})" if text.startswith("#") else text.replace("const_m", "-").replace("const_", "")
        )

    for name, left, right in re.findall(r"(\w+)\((.*?), ([^,()]*)\)(?:, |$)", program):
        if name in _FINQA_OPERATORS:
            steps.append(f"{operand(left)} {_FINQA_OPERATORS[name]} {operand(right)}")
        else:
            steps.append(f'the {name.removeprefix("table_")} of the row "{left}"')
    return f"Work out {steps[-1]}."


def _is_in_percent(result: float | str, written: str) -> bool:
    """Whether a FinQA result is already in percent. Most percentages there are left as ratios."""
    number = whole_number(written)
    if isinstance(result, str) or number is None or number.suffix != "%":
        return False
    return result != 0 and math.isclose(abs(number.digits), abs(result), rel_tol=0.5)


def _row(inputs: dict[str, str], **labels: Any) -> dspy.Example:
    return dspy.Example(**{name: text.strip() for name, text in inputs.items()}, **labels).with_inputs(*inputs)


def _one_paragraph(text: str) -> str:
    """Text with no blank line, which in a plain prompt would end the example."""
    return "\n".join(line.strip() for line in text.splitlines() if line.strip())


def _first_present(folder: Path, full: str, subset: str) -> Path:
    return folder / (full if (folder / full).exists() else subset)


def _lines(path: Path, encoding: str = "utf-8") -> list[str]:
    # Not splitlines(), which also breaks at characters that occur inside these sets' sentences.
    return [line for line in path.read_text(encoding).split("\n") if line.strip()]


def _json_lines(path: Path) -> Iterator[Any]:
    return map(json.loads, _lines(path))
