import pytest

from shotsmith.data.cells import safe_cell


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t1", "\r1", " \n=1+1", "\uff1d1+1", "- a list"])
def test_what_a_spreadsheet_would_run_becomes_text(text):
    assert safe_cell(text) == f"'{text}"


@pytest.mark.parametrize("text", ["", "a=b", "-5", "+1,000.50", "-1e-3", "-.5%", "'=1+1"])
def test_other_text_and_signed_numbers_stay(text):
    assert safe_cell(text) == text
