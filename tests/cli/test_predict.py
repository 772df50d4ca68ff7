"""`shotsmith predict`"""

import csv
import datetime
import json
import random
from pathlib import Path

import dspy
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from command import served_by
from labelled import Labelled
from saved_results import knows_all, write_result
from scripted import Server, embed, gold, items_in, make_rows
from tiny_model import write_tiny_model

from shotsmith import ExemplarSet, load
from shotsmith.data.cells import safe_cell
from shotsmith.models import encoder
from shotsmith.oracles import predict
from shotsmith.oracles.evaluator import Access
from shotsmith.programs.plan import Votes
from shotsmith.programs.retrieval import Retrieval

AWKWARD = ["=1+1", "@me", "-5", " padded ", 'a "b", c;d', "two\r\nlines", "007", "né 語", "<r>x</r>", "Question", ""]


@pytest.fixture
def run(shotsmith):
    write_result()
    with Server(knows_all) as server:

        def predicted(file, *options):
            return shotsmith("predict", file, *served_by(server), "--json", *options)

        predicted.server = server
        yield predicted


def write_csv(rows, name="new.csv", **dialect):
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows(rows)
    return name


def read_csv(name="new-predictions.csv", **dialect):
    with Path(name).open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file, **dialect))


def questions(count):
    return write_csv([["Question"], *([f"item {number}"] for number in range(count))])


@pytest.mark.parametrize("separator", [",", ";"])
@pytest.mark.parametrize("seed", range(3))
def test_every_row_and_cell_comes_back_in_order(seed, separator, run, monkeypatch):
    monkeypatch.setattr(predict, "_WAVE", 4)
    rng = random.Random(seed)
    numbers = [rng.choice([None, *range(12)]) for _ in range(30)]
    rows = [[rng.choice(AWKWARD), "" if n is None else f" item {n}", *rng.choices(AWKWARD, k=2)] for n in numbers]

    ran = run(write_csv([["", "QUESTION", "=Notes", "Answer"], *rows], delimiter=separator))

    header, *written = read_csv(delimiter=separator)
    assert header == ["", "QUESTION", "'=Notes", "Answer", "predicted_answer", "unanswered"]
    assert [row[:4] for row in written] == [list(map(safe_cell, row)) for row in rows]
    assert [row[4:] for row in written] == [["", "no input"] if n is None else [gold(n), ""] for n in numbers]
    assert (ran.status, ran.json["rows"], run.server.count) == (0, 30, len(set(numbers) - {None}))


def test_it_sends_what_the_loaded_program_sends_even_for_a_demos_own_question(run):
    run(write_csv([["question"], ["item 900"]]))
    with dspy.context(lm=run.server.lm(cache=False)):
        load("shotsmith-out")(question="item 900")
    assert run.server.bodies[0] == run.server.bodies[1]


def test_a_lone_column_may_hold_separators_quotes_and_gaps(run):
    Path("new.txt").write_text('Question\nitem 1, or; so\n\n"Soon," said item 2\n\n')
    assert run("new.txt").status == 0
    assert read_csv()[1:] == [
        ["item 1, or; so", "green", ""],
        ["", "", "no input"],
        ['"Soon," said item 2', "blue", ""],
    ]


def test_a_workbook_keeps_its_types_and_gains_no_formula(run):
    rows = [[f"item {n}", text, n / 4, datetime.datetime(2026, 1, n + 1), n > 1] for n, text in enumerate(AWKWARD[:5])]
    rows += [["item 5", "<r>x</r>", 1, None, None], ["item 6", "007", 1, None, None]]
    book = openpyxl.Workbook()
    for row in [["A title"], ["Question", "Text", "Share", "Day", "Done"], *rows]:
        book.active.append(row)
    book.active["B3"].data_type = "s"
    book.save("new.xlsx")

    assert run("new.xlsx").status == 0

    sheet = openpyxl.load_workbook("new-predictions.xlsx").active
    assert [list(row) for row in sheet.values][1:] == [[*row, gold(n), None] for n, row in enumerate(rows)]
    assert "f" not in {cell.data_type for row in sheet for cell in row}


def test_json_and_parquet_keep_their_values(run):
    records = [{"id": 2**60 + n, "question": f"item {n}", "tags": ["=a"], "score": None} for n in range(2)]
    expected = [record | {"answer": gold(n), "unanswered": None} for n, record in enumerate(records)]
    Path("new.jsonl").write_text("\n".join(map(json.dumps, records)))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), "new.parquet")
    for source, out in (("new.jsonl", "a.jsonl"), ("new.parquet", "a.json"), ("new.parquet", "a.parquet")):
        assert run(source, "--out", out).status == 0
    assert [json.loads(line) for line in Path("a.jsonl").read_text().splitlines()] == expected
    assert json.loads(Path("a.json").read_text()) == pyarrow.parquet.read_table("a.parquet").to_pylist() == expected


def test_conversations_are_answered_from_their_last_turn(run):
    write_result(demos=[{"user": "item 900", "answer": "red"}], task={"inputs": ["user"]})
    Path("new.jsonl").write_text(2 * (json.dumps({"messages": [{"role": "user", "content": "item 2"}]}) + "\n"))
    assert run("new.jsonl", "--out", "a.json").status == 0
    assert [row["answer"] for row in json.loads(Path("a.json").read_text())] == ["blue"] * 2


def test_a_cap_leaves_rows_marked_and_the_same_command_goes_on(run):
    file, marks = questions(10), []
    for _ in range(3):
        ran = run(file, "--max-calls", 4)
        marks.append((ran.status, ran.json["cut_short"], [row[2] for row in read_csv()].count("not tried")))
    assert (marks, run.server.count) == ([(0, True, 6), (0, True, 2), (0, False, 0)], 10)


def test_rows_that_get_no_answer_say_why_and_hold_up_no_other(run):
    def fault(_, handler):
        match items_in(handler.prompt)[1]:
            case 0:
                return handler.fail(400, "Invalid character.")
            case 1:
                return handler.fail(400, "Too long.", "context_length_exceeded")
        return None

    run.server.fault = fault
    run.server.reply = lambda prompt: "mauve" if "item 2" in prompt else knows_all(prompt)
    ran = run(questions(4), "--threads", 1)
    assert [row[1:] for row in read_csv()[1:]] == [["", "failed"], ["", "too long"], ["", "unparsable"], ["red", ""]]
    assert (ran.status, "Invalid character" in ran.err) == (3, True)

    run.server.fault = None
    assert run("new.csv").json["calls"] == 2


@pytest.mark.parametrize(("status", "requests"), [(401, 4), (400, 9)])
def test_a_server_that_stops_answering_ends_the_run_and_the_answers_are_written(status, requests, run):
    run.server.fault = lambda number, handler: number > 3 and handler.fail(status)
    assert (run(questions(50), "--threads", 1).status, run.server.count) == (3, requests)
    assert [bool(row[1]) for row in read_csv()[1:]] == [True] * 3 + [False] * 47


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        (("--out", "new.csv"), 2, "would replace"),
        (("--out", "shotsmith-out/exemplars.json"), 2, "would replace"),
        (("--out", "a.docx"), 2, ".xlsx"),
        (("--out", "new.csv/a.csv"), 4, "Cannot write"),
        (("--input", "text"), 2, "no column 'text'"),
        (("--input", "a", "--input", "b"), 2, "takes question"),
        (("--max-calls", 0), 2, "cap is too small"),
        (("--dry-run",), 0, "3 calls"),
    ],
)
def test_nothing_is_sent_or_written_for_a_mistake_or_a_dry_run(options, status, cause, run):
    ran = run(questions(3), *options)
    assert (ran.status, cause in ran.err, run.server.count, list(Path().glob("*predictions*"))) == (status, True, 0, [])


def test_a_large_file_needs_a_cap(run):
    assert ("--max-calls 10001" in run(questions(10_001)).err, run.server.count) == (True, 0)


def test_a_head_that_reads_only_the_input_is_expected_to_make_no_calls(run):
    head = Labelled().heads.fit("classifier", {})
    program = ExemplarSet(demos={"self": []}, heads={"self": head}).apply(dspy.Predict("question -> answer"))
    predictions = predict.Predictions(program, [{"question": "row 1"}], ["row 2"])
    assert predictions.estimate(Access(run.server.lm())).calls == 0


def test_a_resumed_run_encodes_no_query_twice(run, monkeypatch):
    encoded = []
    monkeypatch.setattr(encoder, "encode", lambda texts, _: encoded.extend(texts) or embed(texts).astype("float32"))
    pool = [dict(row) for row in make_rows(5, 900)]
    write_result(retrieval={"self": Retrieval(method="similar", k=2, inputs=["question"], embedder="e", pool=pool)})
    assert [run(questions(10), "--max-calls", 6).json["answered"] for _ in range(2)] == [6, 10]
    assert (len(encoded), run.server.count) == (15, 10)


def test_the_reasoning_follows_the_answer(run):
    write_result(task={"chain_of_thought": True})
    run(questions(1))
    assert read_csv() == [["Question", "answer", "reasoning", "unanswered"], ["item 0", "red", "It looks red.", ""]]


def test_a_users_own_program_gets_typed_inputs(run):
    Path("counting.py").write_text(
        "import dspy\n"
        "class App(dspy.Module):\n"
        "    def __init__(self):\n"
        "        self.ask = dspy.Predict('question, times: int -> answer')\n"
        "    def forward(self, question, times, hint=None):\n"
        "        return dspy.Prediction(answers=[self.ask(question=question, times=times).answer] * times)\n"
    )
    write_result(task={"program": "counting:App", "inputs": []})
    assert "--program counting:App" in run(write_csv([["n", "Text", "x"], [2, "item 1", ""]])).err
    assert run("new.csv", "--program", "counting:App", *["--input", "text", "--input", "n", "--input", "x"]).status == 0
    assert read_csv()[1][3] == '["green", "green"]'


def test_confidence_is_the_share_of_the_votes(run):
    replies = iter(["red", "blue", "red"])
    run.server.reply = lambda _: next(replies)
    write_result(votes=Votes(n=3))
    run(questions(1))
    assert read_csv() == [["Question", "answer", "confidence", "unanswered"], ["item 0", "red", "0.6667", ""]]


def test_a_local_model_gives_its_labels_probability_from_the_cache_too(shotsmith):
    write_tiny_model(Path("tiny"))
    write_result(model="local/tiny")
    runs = [(shotsmith("predict", questions(2), "--json").json["calls"], read_csv()) for _ in range(2)]
    assert (runs[0][0], runs[1]) == (2, (0, runs[0][1]))
    assert all(1 / 3 <= float(row[2]) <= 1 for row in runs[0][1][1:])
