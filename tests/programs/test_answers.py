from fractions import Fraction

import pytest

from shotsmith.programs.answers import read_choice, read_number, read_yes_no


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1,234,567.50", "1234567.5"),
        ("-$5", "-5"),
        ("$-5.", "-5"),
        ("\N{MINUS SIGN}5", "-5"),
        ("negative 5", "-5"),
        (".5", "1/2"),
        ("3/4", "3/4"),
        ("-1 1/2", "-3/2"),
        (r"$\boxed{\frac{3}{4}}$", "3/4"),
        ("12.5 percent", "1/8"),
        ("$1.2 million", "1200000"),
        ("1e-05", "1/100000"),
        ("**18** eggs", "18"),
        ("18 eggs in 2 days", "18"),
        ("In 2 days she sells 18.", "18"),
        ("9 * 2 = 18", "18"),
        ("18\nShe sells 9 at 2 each.", "18"),
        ("She has 9.\n#### 18", "18"),
        ("The answer is 18.\n\nQuestion: And 3 more?\nAnswer: 21", "18"),
    ],
)
def test_numbers(text, value):
    assert read_number(text).value == Fraction(value)


@pytest.mark.parametrize(
    "text",
    ["", "none", "3 or 4", "3 eggs or 4", "3, 4, 5", "3-4", "2 + 3", "2**3", "1/0", "1,23", "2:30", "B12", "9" * 5000],
)
def test_text_with_no_single_number(text):
    assert read_number(text) is None


@pytest.mark.parametrize(
    ("text", "index"),
    [
        ("E", 4),
        ("(e)", 4),
        ("E)10", 4),
        ("[B] 20", 1),
        ("B. 20 m", 1),
        ("A", 0),
        ("A is correct", 0),
        ("C) when A covers it", 2),
        ("That gives 20, which is option B.", 1),
        ("A) is too low.\nThe correct answer is (D).", 3),
        ("B\n\nQuestion: Next?\nA) 1 B) 2", 1),
        ("20.0", 1),
        ("none of these", 3),
        ("20 km", None),
        ("A train is faster", None),
        ("Rationale: we add", None),
        ("A or B", None),
        ("A, B, C, D, E", None),
        ("A) 5 B) 20 C) 30", None),
        ("(a) or (b)", None),
        ("A) 5\nB) 20\nC) 30\nD) none\nE) 10", None),
        ("Answer:\nA. 5\nB. 20", None),
        ("So we need (S - D) first", None),
        ("F", None),
        ("İ)", None),
        ("", None),
    ],
)
def test_choices(text, index):
    assert read_choice(text, ["5 m", "20 m", "30 m", "None of these", "10 m"]) == index


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("Yes.", True),
        ("yes, but no more", True),
        ("False", False),
        ("Cats nod. So the answer is no.", False),
        ("No one knows", None),
        ("I do not know", None),
        ("yes or no", None),
        ("Yes, no", None),
    ],
)
def test_yes_or_no(text, verdict):
    assert read_yes_no(text) is verdict
