"""Which columns become the inputs and the outputs."""

import json
import random

import pyarrow
import pyarrow.parquet
import pytest

from shotsmith.data.readers import read_dataset
from shotsmith.errors import InputError

ROWS = 24
MOODS = ["calm", "angry", "glad"]
KINDS = {
    "prose": lambda i: f"The parcel number {i} came on a rainy day",
    "prose2": lambda i: f"Another line about order {i}",
    "repeated prose": lambda i: f"The parcel number {i // 4} came on a rainy day",
    "mood": lambda i: MOODS[i % 3],
    "other mood": lambda i: MOODS[i // 3 % 3],
    "mood number": lambda i: str(i % 3),
    "channel": lambda i: ["mail", "phone"][i // 5 % 2],
    "aspect": lambda i: ["size", "cost", "speed", "looks"][i % 4],
    "count": lambda i: str(i + 1),
    "number": lambda i: str(i * 37 % 101),
    "code": lambda i: f"T-{i * 37 % 101:04}",
    "uuid": lambda i: f"{random.Random(i).getrandbits(128):032x}",
    "time": lambda i: f"2024-05-{i + 1:02}T08:00:00Z",
    "date": lambda i: f"{i + 1}/05/2024",
    "same": lambda i: "ok",
    "passage": lambda i: "One passage that every question is about",
    "rare": lambda i: "" if i % 8 else f"look at {i} again",
}


def read(tmp_path, columns, **options):
    path = tmp_path / "rows.jsonl"
    rows = ({header: KINDS[kind](i) for header, kind in columns.items()} for i in range(ROWS))
    path.write_text("\n".join(map(json.dumps, rows)))
    return read_dataset(path, **options)


@pytest.mark.parametrize(
    ("columns", "chosen"),
    [
        ({"id": "number", "t": "prose", "m": "mood"}, "t -> m"),
        ({"ticketId": "number", "t": "prose", "m": "mood"}, "t -> m"),
        ({"Nr": "count", "ref": "code", "t": "prose", "m": "mood", "k": "uuid"}, "t -> m"),
        ({"t": "prose", "m": "mood", "when": "date"}, "t -> m"),
        ({"annotator": "channel", "m": "mood", "t": "prose", "updated_at": "time"}, "t -> m"),
        ({"t": "prose", "m": "mood", "x": "same"}, "t -> m"),
        ({"t": "prose", "m": "mood", "x": "rare"}, "t -> m"),
        ({"t": "prose", "m": "mood", "Comments": "prose2"}, "t -> m"),
        ({"t": "prose", "m": "mood", "explanation": "prose2"}, "t -> m"),
        ({"t": "prose", "answer": "number", "x": "rare"}, "t -> answer"),
        ({"m": "mood", "comment": "prose"}, "comment -> m"),
        ({"answer": "number", "question": "prose"}, "question -> answer"),
        ({"m": "mood", "title": "prose2", "body": "prose"}, "title body -> m"),
        ({"t": "prose", "n": "other mood", "m": "mood"}, "t -> m"),
        ({"t": "prose", "n": "mood number", "m": "mood"}, "t -> m"),
        ({"t": "prose", "label": "mood number", "label_text": "mood"}, "t -> label_text"),
        ({"t": "prose", "sentiment": "channel", "m": "mood"}, "t -> m"),
        ({"t": "prose", "rationale": "prose2", "answer": "number"}, "t -> answer"),
        ({"label": "mood", "sentence1": "prose", "sentence2": "prose2"}, "sentence1 sentence2 -> label"),
        # Columns that only look like those stay.
        ({"style": "mood", "text": "prose", "new text": "prose2"}, "style text -> new_text"),
        ({"t": "prose", "via": "channel", "m": "mood"}, "t via -> m"),
        ({"t": "repeated prose", "category": "aspect", "m": "mood"}, "t category -> m"),
        ({"a": "count", "b": "number", "c": "code"}, "a b -> c"),
        ({"t": "prose", "due": "date"}, "t -> due"),
        ({"id": "count", "t": "prose", "part": "code"}, "t -> part"),
        ({"t": "prose", "label_id": "mood number"}, "t -> label_id"),
        ({"context": "passage", "t": "prose", "answer": "date"}, "context t -> answer"),
        ({"t": "prose", "answer": "prose2", "m": "mood"}, "t answer -> m"),
    ],
)
def test_columns_go_by_content(tmp_path, columns, chosen):
    data = read(tmp_path, columns)
    assert " ".join([*data.inputs, "->", *data.outputs]) == chosen


@pytest.mark.parametrize(
    "columns",
    [
        {"t": "prose", "id": "number"},
        {"t": "prose", "u": "prose2", "due": "date"},
        {"m": "mood", "via": "channel", "t": "prose"},
    ],
)
def test_an_unclear_answer_is_refused(tmp_path, columns):
    with pytest.raises(InputError, match=r"not clear .* --output"):
        read(tmp_path, columns)


def test_named_columns_are_used_whatever_they_hold(tmp_path):
    columns = {"ID": "code", "id": "count", "t": "prose", "n": "other mood", "m": "mood"}
    assert read(tmp_path, columns, inputs=["id", "n"]).rows[0] == {"id_2": "1", "n": "calm", "m": "calm"}
    both = read(tmp_path, columns, outputs=["n", "m"])
    assert (both.inputs, both.labels) == (["t"], {"n": sorted(MOODS), "m": sorted(MOODS)})
    assert "id (an identifier)" in both.notes[0]


def turns(i, roles=("system", "user", "assistant"), role="role", text=lambda words: {"content": words}):
    words = ["Name the mood.", KINDS["prose"](i), MOODS[i % 3]][-len(roles) :]
    return [{role: name, **text(each)} for name, each in zip(roles, words, strict=True)]


CHATS = {
    "openai": lambda i: {"messages": turns(i)},
    "beside metadata": lambda i: {"id": i, "messages": turns(i), "source": "ab"[i % 2]},
    "bare": turns,
    "sharegpt": lambda i: {"conversations": turns(i, ("system", "human", "gpt"), "from", lambda t: {"value": t})},
    "anthropic": lambda i: {
        "system": "Name the mood.",
        "messages": turns(i, ("user", "assistant"), text=lambda t: {"content": [{"type": "text", "text": t}]}),
    },
    "gemini": lambda i: {
        "systemInstruction": {"parts": [{"text": "Name the mood."}]},
        "contents": turns(i, ("user", "model"), text=lambda t: {"parts": [{"text": t}]}),
    },
    "trl": lambda i: {"prompt": turns(i)[:2], "completion": turns(i)[2:]},
}


@pytest.mark.parametrize("form", CHATS)
def test_conversations_give_their_last_exchange(tmp_path, form):
    records = [CHATS[form](i) for i in range(ROWS)]
    (path := tmp_path / "chat.jsonl").write_text("\n".join(map(json.dumps, records)))
    data = read_dataset(path)

    assert data.rows == [{"user": KINDS["prose"](i), "assistant": MOODS[i % 3]} for i in range(ROWS)]
    assert data.instructions == "Name the mood."
    assert read_dataset(path, inputs=data.inputs, outputs=data.outputs) == data
    if form != "bare":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path := tmp_path / "chat.parquet")
        assert read_dataset(path) == data


def test_earlier_turns_are_an_input_and_media_are_refused(tmp_path):
    path = tmp_path / "chat.json"
    path.write_text(json.dumps([{"messages": turns(i + 1) + turns(i)[1:]} for i in range(ROWS)]))
    assert read_dataset(path).rows[0]["history"] == f"user: {KINDS['prose'](1)}\nassistant: angry"

    path.write_text(json.dumps([{"messages": turns(i), "label": "ab"[i % 2]} for i in range(ROWS)]))
    assert read_dataset(path).inputs == ["messages"]

    picture = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}
    path.write_text(json.dumps([{"messages": turns(0)}, {"messages": [picture, turns(1)[2]]}]))
    with pytest.raises(InputError, match=r"row 2 .* only turns of text"):
        read_dataset(path)
