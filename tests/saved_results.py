"""Results as the command writes them, made by hand so that no search is needed."""

from pathlib import Path

from scripted import LABELS, gold, in_format, items_in

from shotsmith import ExemplarSet

MODEL = "openai/gpt-4o-mini"
TASK = {
    "inputs": ["question"],
    "outputs": ["answer"],
    "label_sets": {"answer": sorted(LABELS)},
    "instructions": "Name the colour.",
    "split": {"test_size": 0, "seed": 0, "used": ""},
    "lm": {"model": MODEL, "temperature": 0.0},
}


def write_result(folder="shotsmith-out", demos=(900, 901), adapter="PlainAdapter", task=(), model=MODEL, **parts):
    rows = [each if isinstance(each, dict) else {"question": f"item {each}", "answer": gold(each)} for each in demos]
    origin = {"model": model, "task": TASK | dict(task)}
    ExemplarSet(demos={"self": rows}, adapter=adapter, origin=origin, **parts).save(Path(folder, "exemplars.json"))
    return folder


def knows_all(prompt):
    return in_format(prompt, gold(items_in(prompt)[1]))
