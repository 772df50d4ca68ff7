import enum
import pickle
from typing import Literal

import dspy
import pytest
from dspy import lm15
from dspy.utils.exceptions import AdapterParseError

from shotsmith import PlainAdapter


class Mood(dspy.Signature):
    """Rate the review."""

    review: str = dspy.InputField()
    mood: Literal["positive", "very positive", "negative"] = dspy.OutputField()


class Colour(enum.Enum):
    RED = "red"
    TWO = 2


class Canned:
    def __init__(self, reply, supported_params=("stop",), supports_reasoning=False):
        self.reply, self.requests = reply, []
        self.supported_params, self.supports_reasoning = supported_params, supports_reasoning

    def complete(self, request):
        self.requests.append(request)
        return lm15.Response(None, request.model, lm15.Message.assistant(self.reply), "stop", lm15.Usage(1, 1, 2))


def run(program, engine, **inputs):
    with dspy.context(lm=dspy.LM("canned/model", engine=engine, cache=False), adapter=PlainAdapter()):
        return program(**inputs)


def test_the_prompt_is_the_papers():
    demos = [dspy.Example(review="Dull.", mood="negative"), {"review": "Fine.", "mood": "positive"}]
    assert PlainAdapter().prompt_text(Mood, demos, {"review": "Superb!"}) == (
        "Rate the review.\nMood is one of: positive, very positive, negative.\n\n"
        "Review: Dull.\nMood: negative\n\nReview: Fine.\nMood: positive\n\nReview: Superb!\nMood:"
    )


def test_incomplete_demos_keep_their_place():
    signature = dspy.ChainOfThought("question -> answer").predict.signature
    demos = [{"question": "a", "reasoning": "r", "answer": "1"}, {"question": "b", "answer": "2"}]
    assert (
        PlainAdapter()
        .prompt_text(signature, demos, {"question": "c"})
        .endswith("Question: a\nReasoning: r\nAnswer: 1\n\nQuestion: b\nAnswer: 2\n\nQuestion: c\nReasoning:")
    )


@pytest.mark.parametrize(
    "reply",
    [
        " very positive",
        "Very Positive.",
        "Mood: very positive",
        "**Mood:** very positive",
        "**Mood**: **very positive**.",
        '"very positive"',
        "Sure.\n\nmood: very positive",
        "very positive\n\nThe review is glowing.",
        "very positive\n\nReview: Awful.\nMood: negative",
        "Review: Superb!\nMood: very positive",
    ],
)
def test_a_label_is_read_through_a_chat_models_habits(reply):
    assert PlainAdapter().parse(Mood, reply) == {"mood": "very positive"}


@pytest.mark.parametrize("reply", ["not positive", "positive or negative", "positively", "", "Mood:"])
def test_a_label_is_never_found_inside_other_words(reply):
    with pytest.raises(AdapterParseError):
        PlainAdapter().parse(Mood, reply)


@pytest.mark.parametrize(
    ("annotation", "reply", "value"),
    [
        (int, " 1,200.", 1200),
        (int, "**-5**\nbecause", -5),
        (float, "0.25", 0.25),
        (bool, "false.", False),
        (Colour, "Red", Colour.RED),
        (Colour, "2", Colour.TWO),
        (Literal[1, 2], "2", 2),
        (Literal["us", "US"], "US", "US"),
        (Literal["C", "C*"], "C*", "C*"),
        (list[str], '["a", "b"]', ["a", "b"]),
        (str, " one\n\ntwo.\n\nQuestion: next\nAnswer: no", "one\n\ntwo."),
    ],
)
def test_typed_outputs(annotation, reply, value):
    signature = dspy.Signature("question -> answer").with_updated_fields("answer", type_=annotation)
    assert PlainAdapter().parse(signature, reply) == {"answer": value}


@pytest.mark.parametrize(
    "reply",
    [
        " Add them.\n\nThen halve.\nAnswer: 4",
        "**Reasoning:** Add them.\n\nThen halve.\n\n**Answer:** 4",
        "Add them.\n\nThen halve.\nAnswer: 4\n\nQuestion: more\nReasoning: no\nAnswer: 5",
    ],
)
def test_a_rationale_of_several_paragraphs_survives(reply):
    prediction = run(dspy.ChainOfThought("question -> answer: int"), Canned(reply), question="q")
    assert (prediction.reasoning, prediction.answer) == ("Add them.\n\nThen halve.", 4)


@pytest.mark.parametrize("reply", ["No idea.", "Hm.\nAnswer: four", "Hm.\n\nQuestion: other\nReasoning: r\nAnswer: 5"])
def test_a_failure_makes_no_second_request(reply):
    engine = Canned(reply)
    with pytest.raises(AdapterParseError):
        run(dspy.ChainOfThought("question -> answer: int"), engine, question="q")
    assert len(engine.requests) == 1


@pytest.mark.parametrize(
    ("engine", "stop"),
    [
        (Canned("positive"), ("END", "\n\nReview:")),
        (Canned("positive", supported_params=()), ("END",)),
        (Canned("positive", supports_reasoning=True), ("END",)),
    ],
)
def test_stop_is_added_only_where_supported(engine, stop):
    run(dspy.Predict(Mood, stop=["END"]), engine, review="r")
    assert engine.requests[0].config.stop == stop
    assert engine.requests[0].config.extensions is None


def test_images_pass_through_as_parts():
    engine = Canned("a cat")
    image = dspy.Image("data:image/png;base64,iVBORw0KGgo=")
    assert run(dspy.Predict("photo: dspy.Image -> caption"), engine, photo=image).caption == "a cat"
    assert [part.type for part in engine.requests[0].messages[0].parts] == ["text", "image", "text"]


def test_a_training_pair_is_the_inference_prompt_and_a_reply_that_parses():
    signature = dspy.Signature("context, question -> why, count: int")
    row = dspy.Example(context="c", question="q", why="one\n\ntwo", count=2)
    adapter = pickle.loads(pickle.dumps(PlainAdapter()))
    prompt, completion = adapter.training_pair(signature, row)
    engine = Canned(completion)
    assert run(dspy.Predict(signature), engine, context="c", question="q").toDict() == {"why": row.why, "count": 2}
    assert engine.requests[0].messages[0].text == prompt
    assert completion == " one\n\ntwo\nCount: 2"
