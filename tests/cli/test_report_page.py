"""What compile, eval and transfer show: the page, the file of predictions and the terminal."""

import csv
import json
from collections import Counter
from pathlib import Path

import pytest
from browser import MARKUP, in_browser, needs_chromium, table
from bs4 import BeautifulSoup
from command import served_by, write_rows
from scripted import Server, gold, in_format, items_in

QUICK = ("--optimizer", "race", "--k", 2, "--checks", 30)


@pytest.fixture
def server():
    with Server() as running:
        yield running


def page_in(path):
    return BeautifulSoup(Path(path).read_bytes(), "html.parser")


def predictions_in(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def prompt_on(page):
    return [block.text for block in page.select(".prompt .text")]


def prompts_sent(server):
    return [[message["content"] for message in body["messages"]] for body in server.bodies]


def test_the_page_the_file_and_the_terminal_tell_of_the_same_rows(shotsmith, server):
    command = ("compile", write_rows(Path("rows.csv"), 45), *served_by(server), *QUICK)
    ran = shotsmith(*command)
    page, rows = page_in("shotsmith-out/report.html"), predictions_in("shotsmith-out/held-out-predictions.csv")
    report = json.loads(Path("shotsmith-out/report.json").read_text())
    result = report["test"]["programs"]["compiled"]

    wrong = [row for row in rows if row["answer"] != row["compiled.predicted_answer"]]
    assert len(rows) == 15 and wrong and result["score"] == pytest.approx(1 - len(wrong) / 15)
    assert [row for row in rows if row["compiled.score"] == "0"] == wrong
    assert (
        "{:+.1f} to {:+.1f}".format(*(100 * end for end in result["gain_interval"]))
        in page.select_one(".headline").text
    )
    for row, (question, expected, answered, reply) in zip(wrong, table(page, ".wrong-rows"), strict=True):
        assert (question, expected, reply) == (row["question"], row["answer"], " ".join(row["compiled.reply"].split()))
        assert reply == f"<answer> {answered.split()[0]} </answer>"
    for (label, answer), count in Counter((row["answer"], row["compiled.predicted_answer"]) for row in wrong).items():
        assert f"{count}  {label} -> {answer}" in ran.out
    assert sum(int(cell or 0) for _, *cells in table(page, ".matrix") for cell in cells) == 15

    demos = json.loads(Path("shotsmith-out/exemplars.json").read_text())["demos"]["self"]
    assert table(page, ".demos") == [[demo["question"], demo["answer"]] for demo in demos]
    assert all(f"  {demo['question']}\n" in ran.out for demo in demos)
    assert prompt_on(page) in prompts_sent(server) and all(
        demo["question"] in prompt_on(page)[1 + 2 * i] for i, demo in enumerate(demos)
    )
    assert len(page.select(".progress circle")) == len(report["search"]["progress"]) > 0
    assert len(table(page, ".plans")) == len(report["search"]["plans"]) > 2
    assert not page.select("script, link, [src], [href]:not([href^='#'])")
    assert all(page.select(link["href"]) for link in page.select("nav a"))

    assert shotsmith(*command, "--json").json["calls"] == 0
    assert predictions_in("shotsmith-out/held-out-predictions.csv") == rows
    assert prompt_on(page_in("shotsmith-out/report.html")) == prompt_on(page)


def test_eval_and_transfer_write_theirs_and_leave_the_compiled_one(shotsmith, server):
    shotsmith("compile", write_rows(Path("rows.csv"), 24), *served_by(server), *QUICK, "--out", "o")
    compiled, new = Path("o/report.html").read_bytes(), write_rows(Path("new.csv"), 9, start=100)
    for out, prefix in (("o", "eval-"), ("e", "")):
        ran = shotsmith("eval", new, *served_by(server), "--exemplars", "o", "--out", out)
        assert "Worst confusions in answer" in ran.out
        assert len(predictions_in(f"{out}/{prefix}held-out-predictions.csv")) == 9
        assert prompt_on(page_in(f"{out}/{prefix}report.html")) in prompts_sent(server)
    assert Path("o/report.html").read_bytes() == compiled

    shotsmith("transfer", "o", "rows.csv", *served_by(server, "openai/gpt-4o"), "--checks", 20, "--out", "t")
    assert "over copied" in page_in("t/report.html").select_one(".headline").text
    assert "verified.reply" in predictions_in("t/held-out-predictions.csv")[0]


@pytest.mark.parametrize("other", ["<h1>The user's own</h1>", "<title>shotsmith bench: trec</title>"])
def test_a_page_of_another_kind_is_never_replaced(other, shotsmith, server):
    Path("report.html").write_text(other)
    for _ in range(2):
        ran = shotsmith("compile", write_rows(Path("rows.csv"), 24), *served_by(server), *QUICK, "--out", ".")
    assert Path("report.html").read_text() == other and "result-report.html" in ran.out
    assert page_in("result-report.html").select_one("#wrong + p code").text == "result-held-out-predictions.csv"
    assert len(predictions_in("result-held-out-predictions.csv")) == 8


def test_with_no_test_the_page_claims_nothing_and_earlier_predictions_go(shotsmith, server):
    for test_size in (6, 0):
        shotsmith("compile", write_rows(Path("rows.csv"), 24), *served_by(server), *QUICK, "--test-size", test_size)
    page = page_in("shotsmith-out/report.html")
    assert "no gain is claimed" in page.select_one(".cut").text and not page.select(".headline")
    assert prompt_on(page) and not Path("shotsmith-out/held-out-predictions.csv").exists()


OWN = """
import dspy
from scripted import Colour

class Shouting(dspy.Module):
    def __init__(self):
        self.pick = dspy.Predict(Colour)

    def forward(self, question):
        return self.pick(question=question + ", quickly!")
"""


def test_the_prompt_is_what_a_module_of_the_users_own_sends(shotsmith, server):
    Path("shouting.py").write_text(OWN)
    rows = write_rows(Path("rows.csv"), 18)
    shotsmith("compile", rows, *served_by(server), *QUICK, "--program", "shouting:Shouting", "--votes", 2)
    prompt = prompt_on(page_in("shotsmith-out/report.html"))
    assert ", quickly!" in prompt[-1] and prompt in prompts_sent(server)


@needs_chromium
def test_users_text_stays_text_in_a_browser_a_spreadsheet_and_a_terminal(shotsmith, tmp_path):
    labels = ["=1+1", "<b>bold"]
    with Path("rows.csv").open("w", newline="") as file:
        lines = [(f"@x \x1b[2J item {n} {MARKUP} {'long ' * 1000}end", labels[n % 2]) for n in range(18)]
        csv.writer(file).writerows([("question", "answer"), *lines])

    with Server(lambda p: f"+{MARKUP}" if items_in(p)[1] % 2 else in_format(p, labels[0])) as server:
        ran = shotsmith("compile", "rows.csv", *served_by(server), *QUICK)
    page = in_browser(tmp_path / "shotsmith-out/report.html")
    rows = predictions_in("shotsmith-out/held-out-predictions.csv")

    assert page.title.text.startswith("shotsmith result") and not page.select("script, img, .text b, .label b")
    question, expected, answered, reply = table(page, ".wrong-rows")[0]
    assert MARKUP in question and r"\x1b[2J" in question and "more characters" in question and question.endswith("end")
    assert (expected, answered) == ("<b>bold", "No answer: unparsable") and reply.startswith(f"+{MARKUP}")
    assert not any(cell.startswith(("=", "+", "@")) for row in rows for cell in row.values())
    assert {row["question"] for row in rows} < {f"'{question}" for question, _ in lines}
    assert "\x1b[2J" not in ran.out and "<b>bold -> (no answer)" in ran.out


def test_rewritten_instructions_are_shown_as_part_of_the_plan(shotsmith):
    rule = "Count in <b>threes</b>."

    def needs_the_rule(prompt):
        if "write a new instruction" in prompt:
            return f"```\n{rule}\n```"
        return in_format(prompt, gold(items_in(prompt)[1] + (rule not in prompt)))

    with Server(needs_the_rule) as server:
        options = ("--static", "--checks", 150, "--test-size", 4, "--adapter", "plain", "--proposer", "openai/gpt-4o")
        ran = shotsmith("compile", write_rows(Path("rows.csv"), 100), *served_by(server), *options)
    page = page_in("shotsmith-out/report.html")
    plans = json.loads(Path("shotsmith-out/report.json").read_text())["search"]["plans"]
    assert "The plan: rewritten instructions and" in ran.out and f"New instructions: {rule}" in ran.out
    assert page.select_one(".instructions .text").text == rule and prompt_on(page) in prompts_sent(server)
    assert plans[0]["instructions"] == {"self": rule} and {} in [entry["instructions"] for entry in plans]
