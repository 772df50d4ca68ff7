import datetime
import enum
import json

import dspy
import pydantic
import pytest
from contract import Pipeline, chosen, compile_with, model
from scripted import Colour, make_rows

from shotsmith import ExemplarSet, PlainAdapter, Race, SelfConsistency, ShotsmithError


class Mood(enum.Enum):
    GLAD = "glad"
    CROSS = "cross"


class Visit(pydantic.BaseModel):
    at: datetime.datetime
    moods: dict[str, Mood]


class Diary(dspy.Signature):
    picture: dspy.Image = dspy.InputField()
    visits: list[Visit] = dspy.InputField()
    lines: str = dspy.InputField()
    day: datetime.date = dspy.OutputField()
    mood: Mood = dspy.OutputField()


@pytest.mark.parametrize("adapter", [dspy.XMLAdapter, dspy.ChatAdapter, dspy.JSONAdapter])
def test_typed_demos_render_the_same_after_loading(adapter, tmp_path):
    inputs = {
        "picture": dspy.Image("data:image/png;base64,AAAA"),
        "visits": [Visit(at=datetime.datetime(2020, 2, 29, 8, 30), moods={"zoë": Mood.GLAD, "al": Mood.CROSS})],
        "lines": ["first", "second"],
    }
    outputs = {"reasoning": dspy.Reasoning(content="A smile."), "day": datetime.date(2020, 2, 29), "mood": Mood.GLAD}
    program = dspy.ChainOfThought(Diary)
    program.predict.demos = [dspy.Example(**inputs, **outputs)]
    ExemplarSet.from_program(program).save(tmp_path / "set.json")
    loaded = ExemplarSet.load(tmp_path / "set.json").apply(dspy.ChainOfThought(Diary))
    before, after = (adapter().format(each.predict.signature, each.predict.demos, inputs) for each in (program, loaded))
    assert after == before
    assert "A smile." in str(after)


def test_the_file_is_readable_and_keeps_runners_up_and_origin(tmp_path):
    exemplars = ExemplarSet.from_program(compile_with(Race, model(), seed=4))
    exemplars.save(tmp_path / "set.json")
    document = json.loads((tmp_path / "set.json").read_text())
    assert (document["format"], document["version"]) == ("shotsmith.exemplars", 2)
    assert (document["origin"]["model"], document["origin"]["settings"]["seed"]) == ("scripted/model", 4)
    assert exemplars.runners_up
    assert ExemplarSet.load(tmp_path / "set.json") == exemplars


def test_edited_demos_lose_the_record_of_where_they_came_from():
    compiled = compile_with(Race, model())
    compiled.demos = compiled.demos[:1]
    exemplars = ExemplarSet.from_program(compiled)
    assert (len(exemplars.demos["self"]), exemplars.origin, exemplars.runners_up) == (1, {}, [])


def test_a_set_warns_under_another_adapter(recwarn):
    exemplars = ExemplarSet.from_program(compile_with(Race, model()))
    exemplars.apply(dspy.Predict(Colour))
    assert not [each for each in recwarn if "chosen under" in str(each.message)]
    with dspy.context(adapter=PlainAdapter()), pytest.warns(UserWarning, match="XMLAdapter, and PlainAdapter"):
        exemplars.apply(dspy.Predict(Colour))


def test_apply_makes_a_copy_and_sees_through_wrappers():
    exemplars, program = ExemplarSet(demos={"self": list(map(dict, make_rows(2)))}), dspy.ChainOfThought(Colour)
    assert chosen(exemplars.apply(program)) == [0, 1]
    assert chosen(program) == []

    pipeline = Pipeline()
    pipeline.summarise.demos = [dspy.Example(question="item 1", summary="one")]
    voting = ExemplarSet.from_program(pipeline).apply(SelfConsistency(Pipeline()))
    assert voting.program.summarise.demos == pipeline.summarise.demos


@pytest.mark.parametrize(
    ("program", "message"),
    [(dspy.Predict("text -> tag"), "question.*text -> tag"), (Pipeline(), "self.*summarise"), (Pipeline, "instance")],
)
def test_a_set_refuses_a_program_that_it_does_not_fit(program, message):
    with pytest.raises(ShotsmithError, match=message):
        ExemplarSet(demos={"self": list(map(dict, make_rows(2)))}).apply(program)


@pytest.mark.parametrize(
    "content", ["[]", '{"metadata": {}, "self": 3}', '{"format": "shotsmith.exemplars", "version": 1, "demos": 3}']
)
def test_a_file_of_another_shape_is_explained(content, tmp_path):
    (tmp_path / "set.json").write_text(content)
    with pytest.raises(ShotsmithError, match=r"set\.json"):
        ExemplarSet.load(tmp_path / "set.json")
