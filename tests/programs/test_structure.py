import functools
import threading
from types import SimpleNamespace

import dspy
import pytest
from contract import compile_with, model
from scripted import Colour

from shotsmith import Race, ShotsmithError
from shotsmith.programs.structure import all_predictors, clone


class Client:
    def __init__(self):
        self.lock = threading.Lock()

    def find(self, name: str) -> str:
        return name


class Holder(dspy.Module):
    def __init__(self, part, visible=True):
        super().__init__()
        self.part = part
        self.main = dspy.Predict(Colour) if visible else None

    def forward(self, question):
        return self.main(question=question)


@pytest.mark.parametrize(
    ("hold", "reach"),
    [
        (lambda client: client.find, lambda part: part.__self__),
        (lambda client: {"a": [(client,)]}, lambda part: part["a"][0][0]),
        (lambda client: {client: 1}, lambda part: next(iter(part))),
        (lambda client: {client}, lambda part: next(iter(part))),
        (lambda client: [functools.partial(client.find, "x")], lambda part: part[0].func.__self__),
        (lambda client: dspy.ReAct(Colour, tools=[client.find]), lambda part: part.tools["find"].func.__self__),
        (lambda client: SimpleNamespace(client=client, step=dspy.Predict(Colour)), lambda part: part.client),
    ],
)
def test_a_copy_shares_a_client_wherever_it_is_held(hold, reach):
    client = Client()
    program = Holder(hold(client))
    copy = clone(program)
    assert reach(copy.part) is client
    assert set(map(id, all_predictors(copy))).isdisjoint(map(id, all_predictors(program)))


def test_what_is_bound_to_the_program_is_bound_to_its_copy():
    program = Holder(None)
    program.part = [dspy.Tool(program.__call__, name="ask", args={}), functools.partial(program.__call__)]
    copy = clone(program)
    assert [each.func.__self__ is copy for each in copy.part] == [True, True]


@pytest.mark.parametrize(
    ("hide", "path"),
    [
        (lambda step: {"desk": [step]}, "part['desk'][0]"),
        (lambda step: [[step]], "part[0][0]"),
        (lambda step: SimpleNamespace(steps=[step]), "part.steps[0]"),
    ],
)
def test_a_predictor_that_dspy_does_not_list_is_named(hide, path):
    notes = " ".join(compile_with(Race, model(), Holder(hide(dspy.Predict(Colour)))).report.notes)
    with pytest.raises(ShotsmithError) as error:
        compile_with(Race, model(), Holder(hide(dspy.Predict(Colour)), visible=False))
    for message in (notes, str(error.value)):
        assert f"No demos for {path}: it is nested" in message
        assert "compiled" not in message


def test_a_predictor_on_the_class_is_named():
    class Shared(Holder):
        step = dspy.Predict(Colour)

    assert "No demos for Shared.step" in " ".join(compile_with(Race, model(), Shared(None)).report.notes)


def test_a_compiled_part_is_named_as_such():
    part = dspy.ChainOfThought(Colour)
    part._compiled = True
    with pytest.raises(ShotsmithError, match=r"part\.predict: it is inside a part marked as compiled"):
        compile_with(Race, model(), Holder(part, visible=False))
