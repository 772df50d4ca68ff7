"""Files as people save them give the clean file's result, or an error that names the cause."""

import csv
import datetime
import io
import json
import random
import subprocess
import sys
from dataclasses import replace
from importlib.resources import files

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from shotsmith.data.readers import Dataset, field_name, limits, read_dataset, read_table
from shotsmith.errors import InputError

HEADER = ["Ticket text", "Team"]
BODY = [
    ["Charged £5 twice, “why”?", "billing"],
    ['He said "soon"\nand left; where is it', "shipping"],
    ["My café invoice is wrong", "billing"],
    ["No parcel yet", "shipping"],
    ["Card declined", "billing"],
    ["Box went next door", "shipping"],
]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in BODY]
CLEAN = Dataset(
    [{"ticket_text": text, "team": team} for text, team in BODY],
    ["ticket_text"],
    ["team"],
    {"team": ["billing", "shipping"]},
    [],
)


def delimited(rows=(HEADER, *BODY), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def workbook(*sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    return book


@pytest.fixture
def save(tmp_path):
    def save(content, name="data.csv"):
        path = tmp_path / name
        if isinstance(content, openpyxl.Workbook):
            content.save(path)
        elif isinstance(content, pyarrow.Table):
            pyarrow.parquet.write_table(content, path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


SAME = {
    "plain.csv": delimited(),
    "bom.CSV": delimited().encode("utf-8-sig"),
    "windows.csv": delimited().replace("\n", "\r\n").encode("cp1252"),
    "mac.csv": delimited().replace("\n", "\r"),
    "doubled-return.csv": delimited(lineterminator="\r\r\n"),
    "unicode.txt": delimited(delimiter="\t").encode("utf-16"),
    "tabs.tsv": delimited(delimiter="\t"),
    "semicolons.csv": delimited(delimiter=";"),
    "hint.csv": "sep=;\r\n" + delimited(delimiter=";"),
    "title.csv": "Tickets, March\nExported:;today\n\n" + delimited(delimiter=";"),
    "padded.csv": delimited([["Tickets", "", ""], ["", "", ""], *([*row, ""] for row in [HEADER, *BODY])]),
    "trailing-separator.csv": delimited([HEADER, *([*row, ""] for row in BODY)]),
    "empty-rows.csv": delimited([HEADER, [], *BODY[:2], ["", " "], *BODY[2:], []]),
    "index.csv": delimited([["", *HEADER], *([i, *row] for i, row in enumerate(BODY))]),
    "joined.csv": delimited([HEADER, *BODY[:3]]) + "\ufeff" + delimited([HEADER, *BODY[3:]]),
    "sloppy.csv": delimited([[" TICKET  Text", "team "], *BODY[:4], ["Card\xa0declined ", " Billing."], BODY[5]]),
    "array.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "tags": ["a"], "data": RECORDS}),
    "lines.jsonl": "\r\n\r\n".join(map(json.dumps, RECORDS)).encode("utf-16"),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "keys.json": json.dumps([{"TEAM": "billing", "ticket text ": BODY[0][0]}, *RECORDS[1:]]),
    "plain.xlsx": workbook([HEADER, *BODY], []),
    "read-me.xlsx": workbook([["About these tickets"], ["Exported in March."]], [HEADER, *BODY]),
    "no-bom.csv": delimited().encode("utf-16-le"),
    "swapped.csv": delimited([row[::-1] for row in [HEADER, *BODY]]),
    "remarks.csv": delimited([[*HEADER, "Remarks"], *([*row, "checked by hand"] for row in BODY)]),
    "title.xlsx": workbook([[], [None, "Tickets"], [], *([None, *row] for row in [HEADER, *BODY])]),
    "pandas.parquet": pyarrow.Table.from_pylist([{**row, "__index_level_0__": "x"} for row in RECORDS]),
}


@pytest.mark.parametrize("name", SAME)
def test_every_form_gives_the_clean_result(save, name):
    assert replace(read_dataset(save(SAME[name], name)), notes=[]) == CLEAN


REFUSED = {
    "long.csv": ("q,a\none,x\ntwo, too,y\n", "row 3, which starts 'two', has 3 cell"),
    "long-no-answer.csv": ("q,a\none,x\ntwo, too,\nthree,y\n", "row 3"),
    "short.csv": ("q,a\none,x\ntwo\nlines,y\n", "row 3, which starts 'two', has 1 cell"),
    "quote.csv": ('q,a\n"o\nne",x\n"two,y\nthree,z\n', r"row 3 \(line 4\) has an unclosed quote"),
    "quote-closed-later.csv": ('q,a\n"one,x\n"two",y\n', "row 2 has an unclosed quote"),
    "no-header.csv": (delimited(BODY), "no header: row 1 has 'billing'"),
    "no-header-sums.csv": ("1+1,2\n2+3,5\n", "no header"),
    "no-header-prose.csv": ("Who wrote the novel Emma?,Austen\nWhere is Lima?,Peru\n", "no header"),
    "twice.csv": ("q,a, a\n1,2,3\n", "two columns have the header 'a'"),
    "twice-by-case.csv": ("q,A, a\n1,2,3\n", "two columns have the header 'A'"),
    "unnamed.csv": ("q,a,\none,x,\ntwo, too,y\n", "column 3 has no header, but row 3"),
    "one.csv": ("q\none\ntwo\n", "only one column"),
    "header-only.csv": ("q,a\n", "no rows"),
    "empty.csv": ("", "empty"),
    "blank.csv": ("\n ,\n", "empty"),
    "no-answers.csv": ("q,a\none,\n", "a is empty"),
    "no-whole-row.csv": ("q,a\none,\n,x\n", "no row is usable"),
    "sparse.csv": ("q,a,b\none,x,\ntwo,y,odd\nthree,z,\n", "filled in only 1 of 3 rows"),
    "undefined-bytes.csv": (b"q,a\n\x81\x8d,x\n", "--encoding"),
    "old.xls": (b"\xd0\xcf\x11\xe0", "save it as .xlsx"),
    "data.pdf": ("q,a", "known format"),
    "text.xlsx": ("q,a", "not an xlsx"),
    "text.parquet": ("q,a", "not a Parquet"),
    "sheets.xlsx": (workbook([HEADER, *BODY], [HEADER, *BODY]), "several sheets.*'Sheet1'"),
    "binary.parquet": (pyarrow.table({"image": [{"bytes": b"\x89"}], "a": ["x"]}), "row 1 has binary data in image"),
    "cut.jsonl": ('{"q": "one", "a": "x"}\n{"q": "tw', "line 2"),
    "scalars.json": ("[1, 2]", "row 1 is '1', not an object"),
    "splits.json": (json.dumps({"train": RECORDS, "test": RECORDS}), "several arrays"),
    "columns.json": ('{"q": {"0": "one"}, "a": {"0": "x"}}', "no array of objects"),
    "twice.json": ('[{"q": 1, "a": 2, "a": 3}]', "key 'a' twice"),
    "case.json": ('[{"q": 1, "a": 2, "A": 3}]', "two columns have the header 'a'"),
    "deep.json": ("[" * 100_000, "limit of 32 deep"),
    "deep-value.jsonl": ('{"q": ' + "[" * 33 + "]" * 33 + ', "a": "x"}\n{}', "row 1, in q, .* limit of 32 deep"),
    "deep-row.json": ("[" * 900 + "]" * 900, "limit of 32 deep"),
    "deep.parquet": (pyarrow.table({"q": [json.loads('{"a":' * 33 + "1" + "}" * 33)], "a": ["x"]}), "32 deep"),
    "wide.json": (json.dumps([{f"c{i}": i for i in range(101)}]), "limit of 100"),
    "surrogate.json": ('[{"q": "\\ud83d", "a": "x"}]', "row 1 has half a character"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_is_refused_with_its_cause(save, name):
    content, cause = REFUSED[name]
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        read_dataset(save(content, name))


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        read_table(tmp_path / "absent.csv")
    with pytest.raises(InputError, match="folder"):
        read_table(tmp_path)


def test_a_named_encoding_overrides(save):
    path = save(delimited([["q", "a"], ["привет", "да"]]).encode("cp1251"))
    assert "--encoding" in read_table(path).notes[0]
    assert read_table(path, encoding="cp1251").rows == [{"q": "привет", "a": "да"}]
    for encoding, cause in [("utf-8", "not utf-8 text"), ("klingon", "no text encoding")]:
        with pytest.raises(InputError, match=cause):
            read_table(path, encoding=encoding)


def test_random_tables_survive_any_separator_and_encoding(save):
    rng = random.Random(0)
    for _ in range(200):
        body = [
            ["x" + "".join(rng.choices('ab é€,;|\t"\n', k=8)) + "y" for _ in "qa"] for _ in range(rng.randint(1, 6))
        ]
        text = delimited([["q", "a"], *body], delimiter=rng.choice(",;\t"), quoting=csv.QUOTE_ALL)
        path = save(text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])))
        assert [list(row.values()) for row in read_table(path).rows] == body, text


def test_raw_quotes_in_tsv_are_text(save):
    table = read_table(save('q\ta\n"Jaws" is good\tx\n"unclosed\ty\n', "data.tsv"))
    assert [row["q"] for row in table.rows] == ['"Jaws" is good', '"unclosed']


def test_a_form_may_have_questions_for_headers(save):
    data = read_dataset(save(delimited([["What can we help you with?", "Team"], *BODY])))
    assert (data.inputs, len(data.rows)) == (["what_can_we_help_you_with"], 6)


def test_spreadsheet_cells_read_as_they_show(save):
    cells = [3, 0.1 + 0.2, datetime.date(2024, 1, 31), datetime.datetime(2024, 1, 31, 9, 30), True, "007", "#N/A"]
    table = read_table(save(workbook([[], list("abcdefg"), cells]), "data.xlsx"))
    assert list(table.rows[0].values()) == ["3", "0.3", "2024-01-31", "2024-01-31T09:30:00", "true", "007", ""]
    assert table.numbers == [3]
    assert "row 3" in table.notes[0]


def test_merged_cells_fill_down_and_hidden_sheets_are_ignored(save):
    book = workbook([["q", "a"], ["one", "x"], ["two"]], [["lookup"]])
    book.worksheets[0].merge_cells("B2:B3")
    book.worksheets[1].sheet_state = "hidden"
    assert [row["a"] for row in read_table(save(book, "data.xlsx")).rows] == ["x", "x"]


def test_typed_values_stay_in_a_table_and_scalars_become_text_in_a_dataset(save):
    records = [{"choices": ["a", "b"], "n": 3.0, "ok": True}]
    for path in save(json.dumps(records), "data.json"), save(pyarrow.Table.from_pylist(records), "data.parquet"):
        assert read_table(path).rows == records
        assert read_dataset(path).rows == [{"choices": ["a", "b"], "n": "3", "ok": "true"}]


def test_columns_are_chosen_in_any_case_or_spacing(save):
    path = save("Price $,Price %,Ticket Text,Class,id\n1,2,help,x,9\n")
    data = read_dataset(path, inputs=["tickettext", "price %"], outputs=[" CLASS"])
    assert data.rows == [{"ticket_text": "help", "price_2": "2", "class_": "x"}]
    with pytest.raises(InputError, match=r"no column 'txt'.*'Ticket Text'"):
        read_dataset(path, inputs=["txt"])
    with pytest.raises(InputError, match="both an input and the output"):
        read_dataset(path, inputs=["id"], outputs=["ID"])


def test_rows_left_out_are_reported_by_number(save):
    data = read_dataset(save('q,a\n"o\nne",x\ntwo,\n,y\n\nsix,x\nsix,X\neight,x\neight,y\nten,y\n'))
    assert [row["q"] for row in data.rows] == ["o\nne", "six", "ten"]
    assert data.notes == [
        "Left out for having no answer: row 3.",
        "Left out for having no input: row 4.",
        "Merged spellings of one label, reading 'X' as 'x': row 7.",
        "Left out for repeating an earlier row: row 7.",
        "Left out for giving the same input conflicting answers: (rows 8, 9).",
    ]


def test_notes_stay_short(save):
    (note,) = read_dataset(save("q,a\n" + "one,x\n" * 1000)).notes
    assert note.endswith("11, 12 and 989 more.")


@pytest.mark.parametrize(
    ("column", "answers", "closed"),
    [
        ("a", ["NA", "None", "null", "007", "7"] * 2, True),
        ("stars", [str(i % 5) for i in range(20)], True),
        ("label", [str(i % 40) for i in range(200)], True),
        ("sum", [str(a + b) for a in range(10) for b in range(10)], False),
        ("a", [f"city {i}" for i in range(20)], False),
        ("a", ["yes"] * 10 + [f"city {i}" for i in range(10)], False),
        ("a", ["long " * 30 + "reply"] * 10, False),
        ("a", [f"c{i % 501}" for i in range(1503)], False),
    ],
)
def test_closed_sets(save, column, answers, closed):
    data = read_dataset(save(delimited([["q", column], *([f"q{i}", a] for i, a in enumerate(answers))])))
    assert data.labels == ({column: sorted(set(answers))} if closed else {})
    assert [row[column] for row in data.rows] == answers


@pytest.mark.parametrize("name", ["plain.csv", "lines.jsonl", "array.json", "plain.xlsx", "pandas.parquet"])
@pytest.mark.parametrize("limit", ["MAX_ROWS", "MAX_BYTES", "MAX_FIELD_CHARACTERS", "MAX_CELLS"])
def test_limits(save, monkeypatch, name, limit):
    before = csv.field_size_limit()
    monkeypatch.setattr(limits, limit, 5)
    with pytest.raises(InputError, match="more than the limit"):
        read_table(save(SAME[name], name))
    csv.field_size_limit(before)


def test_small_files_that_unpack_to_huge_ones_are_refused(save, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 100_000)
    repeated = pyarrow.table({"q": ["x" * 1000] * 200, "a": ["y"] * 200})
    for path in save(repeated, "data.parquet"), save(workbook([["q", "a"]] * 3000), "data.xlsx"):
        with pytest.raises(InputError, match="unpacks to"):
            read_table(path)
    book = workbook([HEADER, *BODY])
    book.worksheets[0]["XFD4000"] = "stray"
    with pytest.raises(InputError, match="16,384 columns"):
        read_table(save(book, "stray.xlsx"))


@pytest.mark.filterwarnings("error::UserWarning")
def test_field_names_are_safe_in_dspy():
    import dspy

    taken = {*dir(dspy.Signature), *dir(type(dspy.Signature)), *dir(dspy.Example()), *dir(dspy.Prediction())}
    for header in [*taken, "Class", "self", "base", "lm", "demos", "2024", "?", "Größe (m²)", "問題", "model name"]:
        name = field_name(header)
        assert name.isidentifier() and name == name.lower() == field_name(name) and name not in taken
        signature = dspy.Signature({name: (str, dspy.InputField()), "out": (str, dspy.OutputField())})
        assert list(signature.input_fields) == [name]
        assert getattr(dspy.Example(**{name: "x"}), name) == "x"


def test_importing_loads_no_heavy_library():
    heavy = "{'dspy', 'torch', 'pyarrow', 'python_calamine'}"
    subprocess.run(
        [sys.executable, "-c", f"import sys, shotsmith.data.readers; assert not {heavy} & set(sys.modules)"], check=True
    )


def test_the_demo_sample_is_clean():
    data = read_dataset(files("shotsmith.cli") / "tickets.csv")
    assert (len(data.rows), data.notes) == (300, [])
    assert data.labels["team"] == ["account", "billing", "returns", "shipping", "technical"]
