"""CSV and TSV."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable
from itertools import islice

from shotsmith.data.readers import limits
from shotsmith.data.readers.table import Cells, NumberedRow
from shotsmith.data.readers.values import unix_lines
from shotsmith.errors import InputError

_SEPARATORS = "\t,;|"
_EXCEL_HINT = re.compile(r'"?sep=([^"\n])"?[,;\t ]*(?=[\r\n])', re.IGNORECASE)
_NO_SEPARATOR = "\0"  # which no text file holds
_FIRST_LINE = re.compile(r'\s*("[^"\r\n]*"|[^\t,;|\r\n]*)[\r\n]')
_SAMPLE_ROWS = 200
_SPARE_ROWS = 100  # for titles and the header, which do not count towards the limit


def read_delimited(text: str, notes: list[str], is_header: Callable[[str], bool] | None = None) -> Cells:
    """With `is_header`, cells are kept as written, and a file whose first line is a header has one column."""
    csv.field_size_limit(limits.MAX_FIELD_CHARACTERS)
    verbatim = is_header is not None
    text = text.replace("\r\r\n", "\r\n") if verbatim else unix_lines(text)
    if hint := _EXCEL_HINT.match(text):
        separator, text = hint[1], text[hint.end() :]
    elif is_header and (line := _FIRST_LINE.match(text)) and is_header(line[1]):
        separator, text = _NO_SEPARATOR, text.rstrip("\r\n")
    else:
        sample = text[: limits.MAX_FIELD_CHARACTERS]  # too short to hold a cell that the parser would refuse
        separator = max(_SEPARATORS, key=lambda each: _fit(sample, each))
    try:
        rows = _parse(text, separator, quoted=True, verbatim=verbatim)
    except _QuoteError:
        if separator not in ("\t", _NO_SEPARATOR):
            raise
        # Spreadsheets quote the cells of a TSV file, but most programs write them raw, quotes and all.
        rows = _parse(text, separator, quoted=False, verbatim=verbatim)
        notes.append("Kept double quotes as part of the text, because they do not enclose whole cells.")
    return Cells(rows, separator=None if separator == _NO_SEPARATOR else separator)


class _QuoteError(InputError):
    pass


def _fit(sample: str, separator: str) -> tuple[int, int]:
    """How many rows a separator splits, and how many to one width. (csv.Sniffer is misled by prose and by titles.)"""
    reader = csv.reader(io.StringIO(sample, newline=""), delimiter=separator, skipinitialspace=True)
    widths = Counter(len(cells) for cells in islice(reader, _SAMPLE_ROWS) if len(cells) > 1)
    return widths.total(), max(widths.values(), default=0)


def _parse(text: str, separator: str, *, quoted: bool, verbatim: bool) -> list[NumberedRow]:
    reader = csv.reader(
        io.StringIO(text, newline=""),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=not verbatim or f"{separator} " in text.partition("\n")[0],
        strict=True,
    )
    rows: list[NumberedRow] = []
    number = line = 0
    try:
        for number, raw in enumerate(reader, start=1):
            line = reader.line_num
            if verbatim and (raw or separator == _NO_SEPARATOR):
                rows.append((number, raw or [""]))
            elif any(cells := tuple(map(str.strip, raw))):
                rows.append((number, cells))
            limits.check_rows(len(rows) - _SPARE_ROWS)
    except csv.Error as error:
        where = f"row {number + 1}" + (f" (line {line + 1})" if line != number else "")
        if "field limit" in str(error):
            raise InputError(
                f"{where} has a cell of more than the limit of {limits.MAX_FIELD_CHARACTERS:,} characters. "
                "Look for an unclosed quote there, or shorten the cell."
            ) from None
        raise _QuoteError(
            f"{where} has an unclosed quote, or text after a closing quote. "
            'Put double quotes around the whole cell, and write each one inside it twice ("").'
        ) from None
    return rows
