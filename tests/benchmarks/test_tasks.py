"""The loaders and downloads, on made-up rows in the publishers' formats."""

import io
import json
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import dspy
import pytest

from shotsmith.benchmarks import downloads
from shotsmith.benchmarks.tasks import TASKS, get_task
from shotsmith.errors import InputError
from shotsmith.storage import cache_folder


def json_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def aqua(question):
    options = ["A)A)1", "B)2", "C)3", "D)4", "E) 5"]
    return json_lines({"question": question, "options": options, "rationale": "1+1=2\n\nAnswer: B", "correct": "B"})


def tabmwp(table, **fields):
    record = {"question": "How far?", "table": table, "table_title": None, "solution": "Read.\n\nAdd."}
    return json_lines({"7": {**record, "choices": None, "unit": None, **fields}})


def finqa(question, program, written, result):
    qa = {"question": question, "program": program, "answer": written, "exe_ans": result, "gold_inds": {"a": "leak"}}
    return json_lines(
        [{"pre_text": ["up .", "."], "post_text": ["end ."], "table": [["", "q1"], ["x", "5"]], "qa": qa}]
    )


def dialogue(number):
    turns = [
        {
            "user_utterance": {"original_text": f"ask {number} {turn}"},
            "agent_utterance": {"original_text": "Done."},
            "lispress": f"(Do {turn}L)",
            "skip": turn == 0,
        }
        for turn in range(3)
    ]
    return {"dialogue_id": f"d{number}", "turns": turns}


FILES = {
    "trec": {
        "train_5500.label": b"LOC:city Where is \xf0 ?\nHUM:ind Who won ?\nLOC:city Where is \xf0 ?\n",
        "TREC_10.label": b"HUM:ind who won ?\n",
    },
    "sst2": {"stsa.binary.train": "1 a naïve joy\n".encode(), "stsa.binary.test": b"0 dull\n"},
    "sst5": {"stsa.fine.train": b"4 a joy\n", "stsa.fine.test": b"0 dull\n"},
    "subj": {
        "quote.tok.gt9.5000": b"".join(b"so good \x85 part %d . \n" % number for number in range(20)),
        "plot.tok.gt9.5000": b"".join(b"he meets %d ducks . \n" % number for number in range(20)),
    },
    "cola": {
        "in_domain_train.tsv": b'x\t1\t\tMaybe so.\nx\t0\t*\t"Go ran she.\nx\t0\t?\tMaybe so.\n',
        "in_domain_dev.tsv": b"x\t1\t\tShe ran.\n",
        "out_of_domain_dev.tsv": b"y\t0\t*\tRan she the.\n",
    },
    "fpb": {"Sentences_50Agree.txt": b"".join(b"Caf\xe9 sold @ %d .@neutral\r\n" % number for number in range(20))},
    "clinc150": {
        "data_small.json": json_lines(
            {"train": [["wake me at six", "alarm"]], "test": [["cheers", "thank_you"]], "oos_train": [["hm", "oos"]]}
        )
    },
    "gsm8k": {
        "train.jsonl": json_lines({"question": "Loss?", "answer": "0-1200=<<0-1200=-1200>>-1200\n#### -1,200"}),
        "test.jsonl": json_lines({"question": "Gain?", "answer": "None.\n#### 0"}),
    },
    "aqua": {"dev.json": aqua("One and one?"), "test.json": aqua("Twice one?")},
    "tabmwp": {
        "problems_dev1k.json": tabmwp("a | 1", answer="1/2", unit="miles"),
        "problems_test1k.json": tabmwp("b | 2", answer="far", choices=["near", "far"]),
    },
    "finqa": {
        "train.json": finqa("growth?", "subtract(5, 4), divide(#0, 4), multiply(#1, const_100)", "25%", 25.0),
        "test.json": finqa("mean?", "table_average(sales, net (x), none)", "25%", 0.25),
    },
    "strategyqa": {
        "train.json": json_lines([{"question": "Do cod fly?", "answer": False, "facts": ["Cod swim", "Birds fly."]}]),
        "dev.json": json_lines([{"question": "Do owls fly?", "answer": True, "facts": ["Owls are birds."]}]),
    },
    "smcalflow": {"valid.dataflow_dialogues.jsonl": json_lines(*map(dialogue, range(20)))},
}

FIRST_ROWS = {
    "trec": {"question": "Where is ð ?", "type": "location"},
    "sst2": {"review": "a naïve joy", "sentiment": "positive"},
    "sst5": {"review": "a joy", "sentiment": "very positive"},
    "subj": {"sentence": "so good … part 0 .", "type": "subjective"},
    "cola": {"sentence": '"Go ran she.', "grammar": "unacceptable"},
    "fpb": {"news": "Café sold @ 0 .", "sentiment": "neutral"},
    "clinc150": {"request": "wake me at six", "intent": "alarm"},
    "gsm8k": {"question": "Loss?", "reasoning": "0-1200=-1200", "answer": "-1200"},
    "aqua": {"options": "A) 1\nB) 2\nC) 3\nD) 4\nE) 5", "reasoning": "1+1=2", "answer": "B"},
    "tabmwp": {"table": "a | 1", "question": "How far? (Unit: miles)", "reasoning": "Read.\nAdd.", "answer": "1/2"},
    "finqa": {"report": "up . end .", "reasoning": "Work out ((5 - 4) / 4) * 100.", "answer": "25", "unit": "%"},
    "strategyqa": {"question": "Do cod fly?", "reasoning": "Cod swim. Birds fly.", "answer": "no"},
    "smcalflow": {"context": "User: ask 0 0 Agent: Done.", "request": "ask 0 1", "lispress": "(Do 1L)"},
}


@pytest.fixture
def data_dir(tmp_path):
    for task, files in FILES.items():
        (tmp_path / task).mkdir()
        for name, content in files.items():
            (tmp_path / task / name).write_bytes(content)
    return tmp_path


@pytest.fixture(autouse=True)
def no_real_addresses(monkeypatch):
    sources = downloads.SOURCES
    monkeypatch.setattr(downloads, "SOURCES", {})
    return sources


@pytest.fixture
def published(no_real_addresses, monkeypatch):
    """Serves every source from loopback. Maps a path to the body sent and the length promised."""
    pages = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path not in pages:
                return self.send_error(404)
            body, length = pages[self.path]
            self.send_response(200)
            self.send_header("Content-Length", str(length))
            self.end_headers()
            return self.wfile.write(body)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        for task, files in no_real_addresses.items():
            downloads.SOURCES[task] = {}
            for name, url in files.items():
                path, body = f"/{task}/{url.rpartition('/')[2]}", FILES[task][name]
                if url.endswith(".zip"):
                    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
                        archive.writestr(name, body)
                    body = packed.getvalue()
                pages[path] = body, len(body)
                downloads.SOURCES[task][name] = f"http://127.0.0.1:{server.server_port}{path}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield pages
        server.shutdown()


@pytest.mark.parametrize("name", TASKS)
def test_rows_are_read_as_published_and_are_whole_demos(name, data_dir):
    task = TASKS[name]
    train, test = task.load(data_dir)
    (predictor,) = task.program().predictors()
    assert any(FIRST_ROWS[name].items() <= row.toDict().items() for row in (train[0], test[0]))
    for row in train + test:
        assert set(row.inputs().keys()) == set(predictor.signature.input_fields)
        assert all(row[field] for field in predictor.signature.output_fields)
        assert task.metric(row, dspy.Prediction(**row.labels())) is True


@pytest.mark.parametrize("name", ["trec", "cola"])
def test_repeats_conflicts_and_test_questions_leave_the_training_rows(name, data_dir):
    assert len(TASKS[name].load(data_dir).train) == 1


def test_a_dialogue_stays_on_one_side_without_its_skipped_turns(data_dir):
    train, test = TASKS["smcalflow"].load(data_dir)
    assert len(train + test) == 40
    assert not {row.request.split()[1] for row in train} & {row.request.split()[1] for row in test}


def test_a_finqa_ratio_is_not_marked_as_percent(data_dir):
    (row,) = TASKS["finqa"].load(data_dir).test
    assert (row.unit, row.reasoning) == ("", 'Work out the average of the row "sales, net (x)".')


def test_a_full_training_file_is_preferred(data_dir):
    (data_dir / "aqua/train.json").write_bytes(aqua("Half of four?"))
    assert [row.question for row in TASKS["aqua"].load(data_dir).train] == ["Half of four?"]


def test_names_take_any_case():
    assert get_task("GSM8K") is TASKS["gsm8k"]
    with pytest.raises(InputError, match="trec, sst2"):
        get_task("mnist")


@pytest.mark.parametrize(("content", "cause"), [(None, "TREC_10.label"), (b"<html>", "format"), (b"", "no rows")])
def test_missing_or_damaged_files_are_named(data_dir, content, cause):
    path = data_dir / "trec/TREC_10.label"
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(InputError, match=cause):
        TASKS["trec"].load(data_dir)


def test_every_task_downloads_once(published, data_dir):
    expected = [task.load(data_dir) for task in TASKS.values()]
    assert [task.load(None) for task in TASKS.values()] == expected
    published.clear()
    assert [task.load(None) for task in TASKS.values()] == expected


@pytest.mark.parametrize("fault", ["missing", "cut short"])
def test_a_failed_download_leaves_no_file(published, fault):
    body, length = published.pop("/gsm8k/test.jsonl")
    if fault == "cut short":
        published["/gsm8k/test.jsonl"] = body[:5], length
    with pytest.raises(InputError, match="--data-dir"):
        TASKS["gsm8k"].load(None)
    assert [path.name for path in (cache_folder() / "data/gsm8k").iterdir()] == ["train.jsonl"]
