"""Excel workbooks."""

import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

from shotsmith.data.readers import limits
from shotsmith.data.readers.table import Cells, NumberedRow
from shotsmith.data.readers.values import as_text
from shotsmith.data.wording import listed, rows_named, shown
from shotsmith.errors import InputError

_FILLED_CELL = re.compile(rb' r="([A-Z]{1,3})(\d{1,9})"[^>/]{0,200}>')
_ABOUT = re.compile(r"\W*(read ?_?me|notes?|about|info|instructions|cover|legend|guide(lines)?|codebook)\b.*", re.I)
_SAMPLE_ROWS = 30


def read_workbook(path: Path, notes: list[str], verbatim: bool) -> Cells:
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        _check_size(path)
        with CalamineWorkbook.from_path(path) as book:
            visible = [
                book.get_sheet_by_name(about.name, load_merged_cells=True)
                for about in book.sheets_metadata
                if about.visible == SheetVisibleEnum.Visible and about.typ == SheetTypeEnum.WorkSheet
            ]
    except (zipfile.BadZipFile, zlib.error, CalamineError) as error:
        raise InputError(
            f"it is damaged, has a password, or is not an xlsx workbook ({error}). "
            "Open it in Excel and save it as xlsx or CSV, with no password."
        ) from None
    sheets = [sheet for sheet in visible if sheet.height]
    tables = [sheet for sheet in sheets if _is_table(sheet)] or sheets
    tables = [sheet for sheet in tables if not _ABOUT.fullmatch(sheet.name)] or tables
    if len(tables) > 1:
        raise InputError(
            f"it has several sheets with data: {listed([shown(sheet.name) for sheet in tables])}. "
            "Hide or delete the others, or save the one that you want as CSV."
        )
    if len(sheets) > 1:
        notes.append(f"Read only the sheet {shown(tables[0].name)}.")
    return Cells(_rows(tables[0], notes, verbatim) if tables else [])


def _is_table(sheet: Any) -> bool:
    """Whether several of its first rows have more than one cell, as a page of prose does not."""
    return sum(sum(cell != "" for cell in cells) > 1 for cells in sheet.to_python(nrows=_SAMPLE_ROWS)) > 2


def _check_size(path: Path) -> None:
    """Refuse before a sheet is loaded whole, with its empty cells. The size that a sheet states may be wrong."""
    with zipfile.ZipFile(path) as archive:
        limits.check_bytes(sum(part.file_size for part in archive.infolist()), unpacked=True)
        for name in archive.namelist():
            if name.startswith("xl/worksheets/"):
                last_rows = {cell[1]: cell[2] for cell in _FILLED_CELL.finditer(archive.read(name))}
                letters = max(last_rows, key=lambda letters: (len(letters), letters), default=b"")
                columns = sum((letter - ord("A") + 1) * 26**i for i, letter in enumerate(reversed(letters)))
                limits.check_cells(max(map(int, last_rows.values()), default=0), columns)


def _rows(sheet: Any, notes: list[str], verbatim: bool) -> list[NumberedRow]:
    from python_calamine import CellError

    grid = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    # A cell merged down over several rows is the value of each.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for cells in grid[top + 1 : bottom + 1]:
            cells[left : left + 1] = grid[top][left : left + 1]
    rows: list[NumberedRow] = []
    broken = []
    for number, cells in enumerate(grid, start=1):
        if CellError in map(type, cells):
            broken.append(number)
            cells = [None if isinstance(cell, CellError) else cell for cell in cells]
        if verbatim:
            rows.append((number, tuple(map(_as_shown, cells))))
        elif any(texts := tuple(as_text(_as_shown(cell)) for cell in cells)):
            rows.append((number, texts))
    if broken:
        notes.append(f"Read formula errors, such as #N/A, as empty cells: {rows_named(broken)}.")
    return rows


def _as_shown(cell: Any) -> Any:
    # Excel shows 15 digits, so 0.1 + 0.2 is 0.3 to its user.
    return float(f"{cell:.15g}") if isinstance(cell, float) and not cell.is_integer() else cell
