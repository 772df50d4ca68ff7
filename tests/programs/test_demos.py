import dataclasses
import datetime
import decimal
import enum
import json
import re
from typing import Literal

import dspy
import pydantic
import pytest
from contract import always_right, compile_with, in_new_process, model, needs_a_demo
from dspy.adapters.baml_adapter import BAMLAdapter
from scripted import Colour, gold, in_format, items_in, make_rows

from shotsmith import ExemplarSet, Feeder, PlainAdapter, Pool, Race
from shotsmith.data.rows import read_rows
from shotsmith.programs.demos import restored, stored


class Mood(enum.Enum):
    GLAD = "glad"


class Slip(pydantic.BaseModel):
    text: str = pydantic.Field(alias="Text")
    day: datetime.date = datetime.date(2020, 2, 29)


class Bag(pydantic.BaseModel):
    marks: dict[str, frozenset[str]]


@dataclasses.dataclass
class Box:
    marks: set[int]


CALLS = dspy.ToolCalls.from_dict_list([{"name": "scan", "args": {"number": 1}}])
VALUES = [
    (Slip, Slip(Text="a")),
    (Slip, {"text": "a"}),
    (list[Slip] | None, [Slip(Text="a")]),
    (Bag, Bag(marks={"a": frozenset("uvwxyz")})),
    (Box, Box({10, 9, 8})),
    (set[str], set("uvwxyz")),
    (tuple[int, str], (1, "a")),
    (str, ("a", "b")),
    (float, 1),
    (int, "3"),
    (datetime.datetime, datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC)),
    (datetime.timedelta, datetime.timedelta(days=1)),
    (decimal.Decimal, decimal.Decimal("1.10")),
    (dict[int, Mood], {1: Mood.GLAD}),
    (dspy.Image, dspy.Image("data:image/png;base64,AAAA")),
    (dspy.History, dspy.History(messages=[{"question": "a", "calls": CALLS}])),
    (dspy.ToolCalls, CALLS),
    (dspy.Code, dspy.Code(code="x = 1")),
]
ADAPTERS = [dspy.XMLAdapter, dspy.ChatAdapter, dspy.JSONAdapter, BAMLAdapter, PlainAdapter]


def signature(answer=str, **inputs):
    fields = {name: (kind, dspy.InputField()) for name, kind in {**inputs, "question": str}.items()}
    return dspy.make_signature(fields | {"answer": (answer, dspy.OutputField())})


def guess(text):
    """Right on the even items, so that there are traces, and on all with demos, so that they are kept."""
    demos, number = items_in(text)
    return gold(number + (not demos and number % 2))


def learning():
    return model(lambda text: in_format(text, guess(text)))


def prompt(adapter, predictor, demos=None):
    return adapter().format(predictor.signature, demos or predictor.demos, {"question": "item 99"})


@pytest.mark.parametrize(("annotation", "value"), VALUES)
def test_a_loaded_demo_is_the_one_that_was_tested(annotation, value, tmp_path):
    program = dspy.Predict(signature(given=annotation))
    rows = [{**row, "given": value, "answer": "teal"} for row in make_rows(9)]
    lm = model(lambda text: in_format(text, "teal" if "teal" in text else "pink"))
    compiled = compile_with(Race, lm, program, rows, k=2, checks=12, retriever="random")
    ExemplarSet.from_program(compiled).save(tmp_path / "set.json")
    compiled.save(tmp_path / "program.json")
    for name in ("set.json", "program.json"):
        loaded = ExemplarSet.load(tmp_path / name).apply(program)
        assert loaded.retriever.spec.pool == compiled.retriever.spec.pool
        assert [prompt(each, loaded) for each in ADAPTERS] == [prompt(each, compiled) for each in ADAPTERS]
    again = ExemplarSet.from_program(ExemplarSet.load(tmp_path / "set.json").apply(program))
    assert again.runners_up == ExemplarSet.from_program(compiled).runners_up
    program.load(tmp_path / "program.json")
    assert prompt(dspy.XMLAdapter, program) == prompt(dspy.XMLAdapter, compiled)


def test_a_model_is_still_a_model():
    assert restored({"given": Slip(Text="a")}, signature(given=Slip)) == {"given": Slip(Text="a")}


def test_sets_have_one_order_in_every_process(tmp_path):
    code = """
        from shotsmith.programs.content import as_text
        print(as_text([{"k": set("uvwxyz")}, {frozenset("ba"), frozenset("dc")}, {10, 9}]))
    """
    assert json.loads(in_new_process(code, tmp_path)) == [{"k": list("uvwxyz")}, [["a", "b"], ["c", "d"]], [9, 10]]
    assert stored({"bag": VALUES[3][1]}) == {"bag": {"marks": {"a": list("uvwxyz")}}}


def test_a_loaded_pool_gives_the_same_demos(tmp_path):
    program = dspy.Predict(signature(given=Slip))
    rows = [{**row, "given": Slip(Text="a")} for row in make_rows(24)]
    pool = Feeder(lambda *_: True, lm=model(always_right), progress=False).mine(program, rows)
    pool.save(tmp_path / "pool.json")
    before, after = (
        compile_with(Race, model(needs_a_demo), program, each) for each in (pool, Pool.load(tmp_path / "pool.json"))
    )
    assert prompt(BAMLAdapter, after) == prompt(BAMLAdapter, before)


@pytest.mark.parametrize(
    ("annotation", "answer"),
    [(set[str], {"a"}), (set[str], ["a"]), (Slip, Slip(Text="a")), (decimal.Decimal, decimal.Decimal("1.10"))],
)
def test_the_metric_gets_a_loaded_pools_answers_in_the_types_that_were_saved(annotation, answer, tmp_path):
    Pool([dspy.Example(question="a", answer=answer).with_inputs("question")]).save(tmp_path / "pool.json")
    Pool.load(tmp_path / "pool.json").save(tmp_path / "pool.json")
    (row,) = read_rows([*Pool.load(tmp_path / "pool.json")], "rows", dspy.Predict(signature(annotation)), [])
    assert row.example.answer == answer


def test_an_agents_demos_show_each_turn():
    def scan(number: int) -> str:
        return gold(number)

    def reply(text):
        number, is_first = items_in(text)[1], re.findall(r"Turn (\d) of", text)[-1] == "1"
        answer = gold(number + (number % 2 and set(items_in(text)[0]) <= {number}))
        call = {"name": "scan", "args": {"number": number}}
        call = call if is_first else {"name": "submit", "args": {"answer": answer}}
        return f"<next_thought>Go on.</next_thought>\n<tool_calls>{json.dumps({'tool_calls': [call]})}</tool_calls>"

    agent = dspy.ReAct("question -> answer", tools=[scan], max_iters=3)
    pool = compile_with(Race, model(reply), agent, k=6, checks=20, retriever="random").react.retriever.spec.pool
    turns = {(d["tool_calls"].tool_calls[0].name, "question" in d, len(d["history"].messages)) for d in pool}
    assert turns == {("scan", True, 0), ("submit", False, 1)}


@pytest.mark.parametrize("annotation", [str | None, Literal["1"] | None, int | None])
@pytest.mark.parametrize("adapter", [dspy.XMLAdapter, dspy.JSONAdapter, PlainAdapter])
def test_a_model_that_copies_a_demo_of_none_answers_none(adapter, annotation):
    rows = [{"question": f"item {n}", "answer": None} for n in range(9)]
    lm = model(lambda text: "<answer />" if items_in(text)[0] else in_format(text, "1"))
    compiled = compile_with(Race, lm, dspy.Predict(signature(annotation)), rows, k=1)
    messages = prompt(adapter, compiled).messages
    shown = re.search("Answer: (.+)", messages[0].text)[1] if adapter is PlainAdapter else messages[1].text
    assert adapter().parse(compiled.signature, shown) == {"answer": None}


def test_a_demo_shows_the_first_of_several_accepted_answers():
    rows = [{**row, "answer": [row.answer, "other"]} for row in make_rows(15)]
    compiled = compile_with(Race, learning(), dspy.Predict(signature()), rows, metric=lambda e, p: p.answer in e.answer)
    assert len(compiled.demos) == 3
    assert {demo.answer for demo in compiled.demos} <= {row.answer for row in make_rows(3)}


def test_a_value_that_a_predictor_could_not_give_is_taken_from_a_trace():
    class Shouting(dspy.Module):
        def __init__(self):
            super().__init__()
            self.name = dspy.Predict(Colour)

        def forward(self, question):
            return dspy.Prediction(answer=self.name(question=question).answer + "!")

    rows = [{**row, "answer": row.answer + "!"} for row in make_rows(15)]
    demos = compile_with(Race, learning(), Shouting(), rows).name.demos
    assert len(demos) == 3
    assert not any("!" in demo.answer for demo in demos)


def test_a_draft_that_was_replaced_is_not_a_demo():
    class Revising(dspy.Module):
        def __init__(self):
            super().__init__()
            self.name = dspy.Predict("question, stage -> answer")

        def forward(self, question):
            self.name(question=question, stage="draft")
            return self.name(question=question, stage="final")

    def reply(text):
        return in_format(text, "pink" if re.findall("draft|final", text)[-1] == "draft" else guess(text))

    compiled = compile_with(Race, model(reply), Revising(), retriever="random")
    assert {demo["stage"] for demo in compiled.name.retriever.spec.pool} == {"final"}
