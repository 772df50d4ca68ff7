"""Tasks beyond one label: each is compiled from a file, and then loaded, scored and run from its folder."""

import csv
import json
from pathlib import Path

import dspy
import pytest
from command import served_by, write_rows
from scripted import Server, gold, in_format, items_in

import shotsmith as library
from shotsmith import ExemplarSet, PlainAdapter
from shotsmith.cli.options import TaskOptions
from shotsmith.cli.task import load_task
from shotsmith.errors import InputError

SMALL = ("--k", 2, "--checks", 20, "--test-size", 12, "--json")


def write(name, rows):
    with Path(name).open("w", newline="") as file:
        if name.endswith(".csv"):
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    return name


def rows_of(count=42, start=0, **columns):
    numbers = range(start, start + count)
    return [{"question": f"What is item {n}?"} | {name: of(n) for name, of in columns.items()} for n in numbers]


def answering(**outputs):
    """In DSPy's default format or in PlainAdapter's."""

    def reply(prompt):
        values = {name: of(items_in(prompt)[1]) for name, of in outputs.items()}
        texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in values.items()}
        if "<question>" in prompt:
            return "\n".join(f"<{name}>\n{text}\n</{name}>" for name, text in texts.items())
        return "\n".join(f"{name.title()}: {text}" for name, text in texts.items())

    return reply


def score(report):
    return report.json.get("test", report.json)["programs"]["compiled"]["score"]


def demos():
    (only,) = ExemplarSet.load("shotsmith-out/exemplars.json").demos.values()
    return only


def colours(n):
    return [gold(n), gold(n + 1)]


def entities(n):
    return [{"text": f"Ada{n}", "type": "person"}, {"text": f"Oslo{n}", "type": "place"}]


@pytest.mark.parametrize("adapter", ["xml", "plain"])
@pytest.mark.parametrize(
    ("wanted", "given", "expected"),
    [
        (colours, lambda n: colours(n)[::-1], 1),
        (colours, lambda n: [gold(n)], 2 / 3),
        (entities, lambda n: [entities(n)[1], entities(n)[0] | {"type": "place"}], 0.5),
        (lambda n: [[f"Ada{n}", "person"]], lambda n: [[f"Ada{n}", "person"], ["person", f"Ada{n}"]], 2 / 3),
        (lambda n: {"people": [f"Ada{n}", "Bo"]}, lambda n: {"people": ["Bo", f"Ada{n}"]}, 1),
    ],
)
def test_lists_are_scored_by_f1_and_come_back_as_lists(shotsmith, adapter, wanted, given, expected):
    with Server(answering(found=given)) as server:
        model = *served_by(server), "--adapter", adapter
        compiled = shotsmith("compile", write("rows.jsonl", rows_of(found=wanted)), *model, *SMALL)
        assert score(compiled) == pytest.approx(expected)

        new = write("new.csv", rows_of(3, 100, found=wanted))
        assert score(shotsmith("eval", new, *served_by(server), "--json")) == pytest.approx(expected)
        tested = [body["messages"] for body in server.bodies]
        assert library.load("shotsmith-out")(question="What is item 100?", lm=server.lm()).found == given(100)
        assert server.bodies[-1]["messages"] in tested
        asked = write("asked.jsonl", rows_of(1, 100))
        assert shotsmith("predict", asked, *served_by(server), "--out", "out.jsonl", "--json").json["calls"] == 0
    exported = shotsmith("export", "shotsmith-out", "--format", "text")
    assert exported.status == 0 and "found" in exported.out.lower()
    assert json.loads(Path("out.jsonl").read_text())["found"] == given(100)


def test_several_outputs_are_scored_together_and_each_by_itself(shotsmith):
    def tags(n):
        return colours(n)[: n % 3]

    columns = {"team": gold, "order": "A-{}".format, "tags": lambda n: "; ".join(tags(n))}
    rows, new = rows_of(**columns), rows_of(6, 120, **columns)
    outputs = "--output", "team", "--output", "order", "--output", "tags"
    with Server(answering(team=gold, order=lambda n: f"A-{n}" if n % 2 else "none", tags=tags)) as server:
        assert shotsmith("compile", write("rows.csv", rows), *served_by(server), *outputs, *SMALL).status == 0
        ran = shotsmith("eval", write("new.csv", new), *served_by(server), "--json", "--out", "scores")
        answer = library.load("shotsmith-out")(question="item 101", lm=server.lm())
    assert score(ran) == 0.5
    assert "100.0%  team\n   50.0%  order\n  100.0%  tags" in ran.err
    assert "<div>order<b>50.0%</b></div>" in Path("scores/report.html").read_text()
    assert (answer.team, answer.order, answer.tags) == (gold(101), "A-101", colours(101))


def worked(n):
    return f"It is {n}*1000 = <<{n}*1000={n * 1000}>>{n * 1000} in all.\nSo there.\n#### {n * 1000:,}"


@pytest.mark.parametrize("reasons", [True, False])
def test_gsm8k_as_published(shotsmith, reasons):
    outputs = {"reasoning": lambda n: "Mine."} if reasons else {}
    with Server(answering(**outputs, answer=lambda n: f"{n * 1000} eggs")) as server:
        options = *served_by(server), *["--chain-of-thought"] * reasons
        ran = shotsmith(
            "compile", write("train.jsonl", rows_of(answer=worked)), *options, *SMALL, "--optimizer", "explora"
        )
        assert score(ran) == 1 and "bootstrapped" not in ran.json["search"]["details"]
        assert (
            score(shotsmith("eval", write("test.jsonl", rows_of(2, 100, answer=worked)), *options[:4], "--json")) == 1
        )
        assert library.load("shotsmith-out")(question="item 7", lm=server.lm()).answer == "7000 eggs"
    prompts = [json.dumps(body) for body in server.bodies]
    assert not any("####" in prompt or "<<" in prompt for prompt in prompts)
    assert any("in all.\\nSo there." in prompt for prompt in prompts) == reasons
    assert not any(f"It is {items_in(prompt)[1]}*" in prompt for prompt in prompts)


@pytest.mark.parametrize(
    ("column", "options"),
    [
        ("Rationale", {"chain_of_thought": True}),
        ("reasoning", {"chain_of_thought": True}),
        ("solution", {"chain_of_thought": True}),
        ("Why", {"rationale": "why"}),
        ("explanation", {"program": "app:program"}),
    ],
)
def test_a_column_of_rationales_is_the_demos_reasoning_and_never_an_input(shotsmith, column, options):
    Path("app.py").write_text("import dspy\nprogram = dspy.ChainOfThought('question -> answer')\n")
    rows = rows_of(6, answer=gold, **{column: lambda n: f"Because of {n}." if n else ""})
    path = Path(write("rows.csv", rows))
    task = load_task(path, TaskOptions(**options))
    assert [row.get("reasoning") for row in task.rows] == [None, *(f"Because of {n}." for n in range(1, 6))]
    assert (task.spec.inputs, task.spec.outputs) == (["question"], ["answer"])
    assert load_task(path, TaskOptions(program=options.get("program")), task.spec).rows == task.rows
    without = load_task(path, TaskOptions(**options | {"rationale": "none", "inputs": ["question"]}))
    assert not any("reasoning" in row for row in without.rows)


def test_a_rationale_that_cannot_be_one_is_refused(shotsmith):
    path = Path(write("rows.csv", rows_of(6, answer=gold, why=str)))
    with pytest.raises(InputError, match="no column"):
        load_task(path, TaskOptions(rationale="because"))
    with pytest.raises(InputError, match="Name it once"):
        load_task(path, TaskOptions(rationale="why", outputs=["Why"]))


TYPED = """
import datetime, enum, dspy, pydantic

class Size(enum.Enum):
    SMALL = "small"

class Person(pydantic.BaseModel):
    name: str

class Order(dspy.Signature):
    question: str = dspy.InputField()
    paid: bool = dspy.InputField()
    weight: float | None = dspy.InputField()
    count: int = dspy.OutputField()
    day: datetime.date = dspy.OutputField()
    size: Size = dspy.OutputField()
    buyer: Person = dspy.OutputField()
    parts: set[str] = dspy.OutputField()

class App(dspy.Module):
    def __init__(self):
        self.read = dspy.Predict(Order)

    def forward(self, question, paid, weight):
        return self.read(question=question, paid=paid, weight=weight)

def metric(example, prediction):
    fields = ("count", "day", "size", "buyer", "parts")
    return example.paid is True and example.weight is None and all(example[f] == prediction[f] for f in fields)
"""


@pytest.mark.parametrize("program", ["Order", "App"])
@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl"])
def test_a_users_metric_gets_the_types_of_their_signature(shotsmith, name, program):
    Path("typed_order.py").write_text(TYPED)
    answers = {"count": 1000, "day": "2027-01-31", "size": "small", "buyer": {"name": "Ada"}, "parts": ["a", "b"]}
    cells = answers | {"paid": True, "weight": None}
    if name.endswith(".csv"):
        cells |= {"count": "1,000", "size": "Small ", "paid": "TRUE", "parts": "b; a"}
    own = "--program", f"typed_order:{program}", "--metric", "typed_order:metric"
    with Server(answering(**{field: lambda n, value=value: value for field, value in answers.items()})) as server:
        ran = shotsmith("compile", write(name, [row | cells for row in rows_of()]), *served_by(server), *own, *SMALL)
    assert ran.status == 0, ran.err
    assert score(ran) == 1


def test_a_signatures_list_is_scored_by_f1_unless_it_is_a_sequence(shotsmith):
    Path("lists_app.py").write_text(
        "import dspy\nprogram = dspy.Predict('question -> tags: list[str], steps: list[int]')"
    )
    path = Path(write("rows.csv", rows_of(3, tags=lambda n: "a; b", steps=lambda n: "[1, 2]")))
    task = load_task(path, TaskOptions(program="lists_app:program"))
    scores = [task.metric(task.rows[0], dspy.Prediction(tags=["b"], steps=steps)) for steps in ([1, 2], [2, 1])]
    assert scores == [pytest.approx(2 / 3), 0]


def test_numbers_as_people_write_them_and_a_row_that_lacks_one(shotsmith):
    Path("number_app.py").write_text("import dspy\nprogram = dspy.Predict('question -> team, stars: int')")
    options, cells = TaskOptions(program="number_app:program"), ["1,000", "3.0", "3.5", "", "many"]
    task = load_task(Path(write("rows.csv", rows_of(4, team=gold, stars=cells.__getitem__))), options)
    assert repr([row.stars for row in task.rows]) == "[1000, 3, 3.5]"
    assert "Left out for having no answer: row 5." in task.description
    with pytest.raises(InputError, match="Row 6 has stars"):
        load_task(Path(write("rows.csv", rows_of(5, team=gold, stars=cells.__getitem__))), options)


def teaching(prompt):
    return f"The teacher says so.\nAnswer: {gold(items_in(prompt)[1])}"


def test_a_teacher_writes_the_reasoning_within_the_caps_and_answers_no_test(shotsmith):
    def student(prompt):
        return in_format(prompt, gold(items_in(prompt)[1] + ("The teacher" not in prompt)))

    write_rows(Path("rows.csv"), 60)
    with Server(student) as server, Server(teaching) as teacher:
        options = "compile", "rows.csv", *served_by(server), *SMALL, "--adapter", "plain", "--max-usd", 1
        options += "--teacher", "big", "--teacher-api-base", teacher.url
        assert "--teacher-price" in shotsmith(*options, "--chain-of-thought").err
        options += "--teacher-price", "10,30"
        assert "the teacher is not asked" in shotsmith(*options, "--dry-run").err
        upper = shotsmith(*options, "--chain-of-thought", "--dry-run").json["estimate"]["upper"]
        assert server.count == teacher.count == 0

        report = shotsmith(*options, "--chain-of-thought").json
        assert report["calls"] == server.count + teacher.count <= upper["calls"] and report["usd"] <= upper["usd"]
        assert [each["score"] for each in report["test"]["programs"].values()][:2] == [0, 1]
        assert {demo["reasoning"] for demo in demos()} == {"The teacher says so."}
        with Path("shotsmith-out/held-out-predictions.csv").open(encoding="utf-8-sig") as file:
            held_out = {items_in(row["question"])[1] for row in csv.DictReader(file)}
        assert not held_out & {items_in(json.dumps(body))[1] for body in teacher.bodies}

        asked = teacher.count
        with dspy.context(lm=server.lm(), adapter=PlainAdapter()):
            assert library.load("shotsmith-out")(question="item 500").answer == gold(500)
        assert teacher.count == asked
    assert ExemplarSet.load("shotsmith-out/exemplars.json").origin["task"]["teacher"] == "openai/big"


@pytest.mark.parametrize("command", [["mine"], ["transfer", "shotsmith-out", "--checks", 30]])
def test_a_teacher_is_at_the_models_address_unless_it_has_its_own(shotsmith, command):
    write_rows(Path("rows.csv"), 24)
    with Server() as server:
        options = "rows.csv", *served_by(server), "--chain-of-thought", "--adapter", "plain"
        shotsmith("compile", *options, *SMALL, "--test-size", 4)
        assert shotsmith(*command, *options, "--teacher", "big", "--out", "other").status == 0
    assert {body["model"] for body in server.bodies} == {"gpt-4o-mini", "big"}


def test_version(shotsmith):
    assert shotsmith("--version") == (0, f"shotsmith {library.__version__}\n", "")
