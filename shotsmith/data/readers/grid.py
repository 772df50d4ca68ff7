"""Finding the table in a grid of text cells, which is what CSV files and spreadsheets both are."""

import re
from collections import Counter
from collections.abc import Sequence

from shotsmith.data.closed_sets import MAX_LABELS, is_number
from shotsmith.data.readers import limits
from shotsmith.data.readers.table import NumberedRow, Table, build_table, is_named
from shotsmith.data.wording import rows_named, shown
from shotsmith.errors import InputError

MAX_TITLE_ROWS = 20
_SENTENCE_WORDS = 5
_DATE = re.compile(r"\d{4}-\d\d-\d\d")


def table_from_grid(rows: Sequence[NumberedRow], notes: list[str]) -> Table:
    """`rows` hold trimmed text, and none of them is empty."""
    if not rows:
        raise InputError("it is empty. It needs a header row, and one example on each row below.")
    start = _header_position(rows)
    if start:
        notes.append(f"Skipped a title above the header: {rows_named([number for number, _ in rows[:start]])}.")
    header_number, header = rows[start]
    body = [row for row in rows[start + 1 :] if row[1] != header]
    if repeats := [number for number, cells in rows[start + 1 :] if cells == header]:
        notes.append(f"Skipped repeats of the header: {rows_named(repeats)}.")
    limits.check_cells(len(body), len(header))
    body = squared(rows[start], body)
    if (cell := _data_in_header(header, body)) is not None:
        raise InputError(
            f"it seems to have no header: row {header_number} has {shown(cell)}, which looks like data. "
            "Put a row of column names, such as question and answer, at the very top. "
            "If this is the header, give that column a short name unlike its values."
        )
    return build_table(header, body, notes)


def _header_position(rows: Sequence[NumberedRow]) -> int:
    top = rows[: MAX_TITLE_ROWS + 1]
    filled = [sum(map(bool, cells)) for _, cells in top]
    for i, (number, cells) in enumerate(top):
        if filled[i] < 2:
            continue
        is_remark = cells[0].endswith(":") or cells[0].startswith("# ")
        set_apart = i + 1 < len(top) and top[i + 1][0] > number + 1 and filled[i + 1] > filled[i] + (not cells[0])
        if not is_remark and not set_apart:
            return i
    return 0


def squared(header_row: NumberedRow, body: Sequence[NumberedRow]) -> list[NumberedRow]:
    """The rows at the header's width. One of another width has a stray separator or line break, so it is refused."""
    header_number, header = header_row
    width = len(header)
    needed = max((i + 1 for i, name in enumerate(header) if name), default=0)
    usual = Counter(len(cells) for _, cells in body).most_common(1)
    even: list[NumberedRow] = []
    for number, cells in body:
        if len(cells) != width:
            # Some programs end every row but the header with a separator.
            too_long = len(cells) > width and (any(cells[width:]) or len(cells) != usual[0][0])
            if too_long or len(cells) < needed:
                raise InputError(
                    f"row {number}, which starts {shown(cells[0])}, has {len(cells)} cell(s), but the header "
                    f"(row {header_number}) has {width}. Give every row one cell for each column, "
                    "and put double quotes around text that holds a separator or a line break."
                )
            cells = [*cells, *[""] * width][:width]
        even.append((number, cells))
    return even


def _data_in_header(header: Sequence[str], body: Sequence[NumberedRow]) -> str | None:
    """A cell which shows that the supposed header is really the first example."""
    sentence, heads_a_column = None, False
    for i, name in enumerate(header):
        if not is_named(name):
            continue
        values = Counter(cells[i] for _, cells in body if cells[i])
        # As common as a label. A large column of free text may hold its own name by chance.
        if MAX_LABELS * values[name] >= max(values.total(), 1) or is_number(name) or _DATE.match(name):
            return name
        if len(name.split()) >= _SENTENCE_WORDS:
            sentence = name
        # Forms have whole questions for headers. They pass when a column of labels or numbers proves the row apart.
        if values and name not in values:
            heads_a_column |= 3 * len(values) <= values.total() or all(map(is_number, values))
    return None if heads_a_column else sentence
