import json

import dspy
import pytest
from scripted import Colour, Engine, Server, make_rows

from shotsmith import PlainAdapter
from shotsmith.errors import InputError
from shotsmith.programs.chat_export import write_chat_jsonl


def exported(path, program, rows):
    write_chat_jsonl(path, program, rows)
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


@pytest.mark.parametrize("adapter", [None, PlainAdapter(), dspy.ChatAdapter()], ids=["default", "plain", "chat"])
@pytest.mark.parametrize(
    ("module", "extra"),
    [(dspy.Predict, {}), (dspy.ChainOfThought, {}), (dspy.ChainOfThought, {"reasoning": "It is\nlike blood."})],
)
def test_a_line_is_what_inference_sends_and_a_reply_that_it_reads(tmp_path, adapter, module, extra):
    row = dspy.Example(question='item 3 "é"\u2028', answer="red", **extra)
    program = module(Colour)
    program.predictors()[0].demos = make_rows(2)
    with dspy.context(adapter=adapter):
        (line,) = exported(tmp_path / "pool.jsonl", program, [row])
        *prompt, reply = line["messages"]
        with Server(lambda _: reply["content"]) as server, dspy.context(lm=server.lm(cache=False)):
            prediction = module(Colour)(question=row.question)
    assert list(line) == ["messages"]
    assert [body["messages"] for body in server.bodies] == [prompt]
    assert reply["role"] == "assistant"
    assert prediction.answer == "red"
    if extra:
        assert str(prediction.reasoning) == row.reasoning


def test_a_row_gives_a_line_for_each_predictor_that_it_fits(tmp_path):
    program = dspy.Module()
    program.first, program.second = dspy.Predict("question -> topic"), dspy.Predict("topic -> answer")
    engine = Engine()
    program.set_lm(dspy.LM("scripted/model", engine=engine))
    rows = [{"question": "q", "topic": "t", "answer": "a"}, {"topic": "u", "answer": "b"}]
    with dspy.context(adapter=PlainAdapter()):
        lines = exported(tmp_path / "pool.jsonl", program, rows)
    assert [line["messages"][-1]["content"] for line in lines] == ["t", "a", "b"]
    assert not engine.requests


def test_a_row_with_no_answer_is_refused_and_the_old_file_stays(tmp_path):
    path = tmp_path / "pool.jsonl"
    path.write_text("old")
    with pytest.raises(InputError, match="'question', 'answer'"):
        write_chat_jsonl(path, dspy.Predict(Colour), [*make_rows(2), {"question": "item 9", "answer": None}])
    assert path.read_text() == "old"
