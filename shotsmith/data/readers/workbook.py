"""Excel workbooks."""

import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

from shotsmith.data.readers import limits
from shotsmith.data.readers.grid import table_from_grid
from shotsmith.data.readers.table import Row, Table
from shotsmith.data.readers.values import as_text
from shotsmith.data.readers.wording import listed, rows_named, shown
from shotsmith.errors import InputError

_LAST_CELL = re.compile(rb'dimension ref="\w+:([A-Z]{1,3})(\d{1,9})"')


def read_workbook(path: Path, notes: list[str]) -> Table:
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
    if len(sheets) > 1:
        raise InputError(
            f"it has several sheets with data: {listed([shown(sheet.name) for sheet in sheets])}. "
            "Hide or delete the others, or save the one that you want as CSV."
        )
    return table_from_grid(_rows(sheets[0], notes) if sheets else [], notes)


def _check_size(path: Path) -> None:
    """Refuse from the archive's own records, because a sheet is loaded whole, with its empty cells."""
    with zipfile.ZipFile(path) as archive:
        limits.check_bytes(sum(part.file_size for part in archive.infolist()), unpacked=True)
        for name in archive.namelist():
            if name.startswith("xl/worksheets/"):
                with archive.open(name) as part:
                    last = _LAST_CELL.search(part.read(4096))
                if last:
                    columns = sum((letter - ord("A") + 1) * 26**i for i, letter in enumerate(reversed(last[1])))
                    limits.check_cells(int(last[2]), columns)


def _rows(sheet: Any, notes: list[str]) -> list[Row]:
    from python_calamine import CellError

    grid = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    # A cell merged down over several rows is the value of each.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for cells in grid[top + 1 : bottom + 1]:
            cells[left : left + 1] = grid[top][left : left + 1]
    rows: list[Row] = []
    broken = []
    for number, cells in enumerate(grid, start=1):
        if CellError in map(type, cells):
            broken.append(number)
            cells = [None if isinstance(cell, CellError) else cell for cell in cells]
        if any(texts := tuple(map(_cell_text, cells))):
            rows.append((number, texts))
    if broken:
        notes.append(f"Read formula errors, such as #N/A, as empty cells: {rows_named(broken)}.")
    return rows


def _cell_text(cell: Any) -> str:
    # Excel shows 15 digits, so 0.1 + 0.2 is 0.3 to its user.
    return as_text(float(f"{cell:.15g}") if isinstance(cell, float) and not cell.is_integer() else cell)
