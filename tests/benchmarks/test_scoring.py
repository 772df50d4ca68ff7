import dspy
import pytest

from shotsmith.benchmarks.tasks import get_task

CASES = [
    ("sst5", {"sentiment": "positive"}, ["positive", "Positive."], ["very positive", "", None]),
    ("cola", {"grammar": "acceptable"}, ["acceptable"], ["unacceptable"]),
    (
        "gsm8k",
        {"question": "How many?", "answer": "1000"},
        ["1,000", "$1000.00", "1000 eggs", "1 thousand", 1000],
        ["-1000", "10000", "1000.5", "1000%", "1000 million", "1000 or 5", "999 + 1", None],
    ),
    ("gsm8k", {"question": "What percentage is left?", "answer": "25"}, ["25", "25%"], ["0.25", "2500%"]),
    (
        "aqua",
        {"options": "A) 1\nB) 2\nC) 2\nD) 4\nE) 10", "answer": "E"},
        ["E", "(e)", "E)10", "10"],
        ["A)10", "Either", "A, B, C, D or E", "100"],
    ),
    ("tabmwp", {"answer": "1/4"}, ["1/4", "2/8", "0.25"], ["1", "4", "0.3", "25"]),
    ("tabmwp", {"answer": "-3", "unit": "minutes per day"}, ["-3", "-3 min", "-3 minutes per day"], ["3", "-3 hours"]),
    ("tabmwp", {"answer": "8.20", "unit": "$"}, ["$8.2", "8.20 dollars"], ["8.20 cents", "820", "8"]),
    ("tabmwp", {"answer": "linear", "choices": ["linear", "nonlinear"]}, ["Linear."], ["nonlinear", "not linear"]),
    ("tabmwp", {"answer": "2:50 P.M.", "choices": ["2:50 A.M.", "2:50 P.M."]}, ["2:50 p.m."], ["2:50 A.M.", "2:50"]),
    ("tabmwp", {"answer": "A", "choices": ["B", "A"]}, ["A"], ["B"]),
    ("tabmwp", {"answer": "no", "choices": ["yes", "no"]}, ["No, she lacks $2."], ["yes", "not sure"]),
    (
        "finqa",
        {"answer": "0.41237"},
        ["0.41237", "0.412371134", "41.2%", "41%", "0.41"],
        ["41.2", "0.412%", "-41.2%", "41.3%", "0.4", "0"],
    ),
    ("finqa", {"answer": "41.237", "unit": "%"}, ["41.2%", "41.24"], ["0.41237%", "4123.7%"]),
    ("finqa", {"answer": "94", "table": "in millions"}, ["$94 million", "94.0"], ["94 billion", "94%", "95"]),
    ("finqa", {"answer": "no"}, ["No"], ["0", "yes"]),
    ("strategyqa", {"answer": "no"}, ["No.", "false"], ["I do not know", "Nobody can say", "yes", ""]),
    ("smcalflow", {"lispress": '(Find (Name "Al B"))'}, ['( Find\n(Name "Al B") )'], ['(Find (Name "AlB"))', "(Find"]),
]


@pytest.mark.parametrize(("name", "row", "right", "wrong"), CASES)
def test_only_the_right_answers_score(name, row, right, wrong):
    task = get_task(name)
    scores = [task.metric(dspy.Example(row), dspy.Prediction({task.answer_field: text})) for text in right + wrong]
    assert scores == [True] * len(right) + [False] * len(wrong)
