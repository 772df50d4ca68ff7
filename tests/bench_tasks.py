"""Made-up rows in the publishers' formats, a scripted model that answers them, and a way to run `shotsmith bench`."""

import json
import re
from types import SimpleNamespace

import scripted
from typer.testing import CliRunner

from shotsmith.cli.main import app
from shotsmith.models import encoder

TYPES = {"HUM": "human", "LOC": "location", "NUM": "number"}


def write_tasks(folder, train=60, test=12):
    """TREC and GSM8K, with "item N" for each question."""

    def trec(n):
        return f"{list(TYPES)[n % 3]}:other What is item {n} ?"

    def gsm8k(n):
        return json.dumps({"question": f"What is item {n}?", "answer": f"Count{' on' * (n % 9)}.\n#### {n % 3}"})

    training, testing = range(train), range(5000, 5000 + test)
    for name, line, numbers in (
        ("trec/train_5500.label", trec, training),
        ("trec/TREC_10.label", trec, testing),
        ("gsm8k/train.jsonl", gsm8k, training),
        ("gsm8k/test.jsonl", gsm8k, testing),
    ):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("".join(line(n) + "\n" for n in numbers))
    return folder


def reply(prompt):
    """`scripted.learner`'s skill, in the fields of these tasks."""
    if "proposed_instruction" in prompt:
        return "<proposed_instruction>\nAnswer with care.\n</proposed_instruction>"
    if "new_instruction" in prompt:
        return json.dumps({"new_instruction": "Answer with care."})
    if "module_advice" in prompt:
        return '<discussion>\nHasty.\n</discussion>\n<module_advice>\n{"self": "Answer with care."}\n</module_advice>'
    label = scripted.LABELS.index(scripted.learner(" ".join(re.findall(r"item \d+", prompt))))
    field, value = ("type", list(TYPES.values())[label]) if "location" in prompt else ("answer", label)
    if f"<{field}>" not in prompt:
        return f"Count.\n{field.title()}: {value}" if prompt.endswith("Reasoning:") else str(value)
    working = "".join(f"<{name}>\nCount.\n</{name}>\n" for name in ("reasoning", "plan") if f"<{name}>" in prompt)
    return f"{working}<{field}>\n{value}\n</{field}>"


def use_scripted_encoder(monkeypatch):
    monkeypatch.setattr(encoder, "_load", lambda name: SimpleNamespace(encode=lambda texts, **_: scripted.embed(texts)))


def bench(*arguments):
    """The command's result, in this process. Its errors are raised."""
    return CliRunner().invoke(app, ["bench", *map(str, arguments)], catch_exceptions=False)
