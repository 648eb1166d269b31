"""Sheets as an Excel workbook or as CSV files. No cell is a formula, and equal sheets give equal bytes."""

import csv
import datetime
import io
import math
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from tracelens_mcp.engine.files import Destination
from tracelens_mcp.engine.outputs.exporting import gzip_suffix, output_file
from tracelens_mcp.engine.outputs.workbook.sheet import Sheet
from tracelens_mcp.engine.progress import check_cancelled, report_progress
from tracelens_mcp.engine.text import shorten, spreadsheet_text

Cell = str | int | float | bool | None

EXCEL_ROWS = 2**20 - 1  # below the headings
_CELL_UNITS = 32_767  # of UTF-16
_NOT_IN_XML = str.maketrans("\ufffe\uffff", "  ")
_ROWS_MEASURED = 40
_WIDTHS = (9, 48)
_LAST_WIDTH = 140
_NO_DATE = datetime.datetime(1980, 1, 1)  # the first that a zip file can hold


def cell(value: object) -> Cell:
    """Lists and objects become Python literals, as in TraceLens's sheets."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or (isinstance(value, int) and abs(value) < 2**1000):
        return value
    text = spreadsheet_text(value if isinstance(value, str) else repr(value)).translate(_NOT_IN_XML)
    fits = len(text.encode("utf-16-le")) <= 2 * _CELL_UNITS
    return (text if fits else shorten(text, _CELL_UNITS // 2)) or None


def save_csv(sheets: Sequence[Sheet], folder: Path, destination: Destination) -> list[Path]:
    """With a byte-order mark, without which Excel misreads the µ in headings."""
    paths = [destination.check(folder / f"{sheet.name}.csv{gzip_suffix(folder)}") for sheet in sheets]
    for sheet, path in zip(_with_progress(sheets), paths, strict=True):
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(_lines(sheet))
        with output_file(destination, path) as file:
            file.write(text.getvalue().encode("utf-8-sig"))
    return paths


def save_xlsx(sheets: Sequence[Sheet], path: Path, destination: Destination) -> Path:
    from openpyxl import Workbook
    from openpyxl.writer.excel import ExcelWriter

    book = Workbook(write_only=True)
    book.properties.creator = "tracelens-mcp"
    book.properties.created = book.properties.modified = _NO_DATE
    with output_file(destination, path) as file, tempfile.TemporaryFile() as dated:
        try:
            for sheet in _with_progress(sheets):
                _fill(book.create_sheet(sheet.name), sheet)
        finally:  # saving is also what removes openpyxl's temporary files
            ExcelWriter(book, zipfile.ZipFile(dated, "w")).save()
        file.write(_without_dates(dated))
    return path


def _fill(page: Any, sheet: Sheet) -> None:
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.styles import Font
    from openpyxl.utils import get_column_letter

    def as_text(text: Cell, font: Font | None = None) -> Any:
        made = WriteOnlyCell(page, text)
        made.data_type = "s"  # openpyxl would take "#N/A" for an error
        if font:
            made.font = font
        return made

    columns = sheet.columns
    for number, name in enumerate(columns, 1):
        widest = _LAST_WIDTH if number == len(columns) else _WIDTHS[1]
        page.column_dimensions[get_column_letter(number)].width = min(_width(sheet, name), widest)
    page.freeze_panes = "B2"
    page.auto_filter.ref = f"A1:{get_column_letter(len(columns))}{len(sheet.rows) + 1}"
    lines = _lines(sheet)
    page.append([as_text(heading, Font(bold=True)) for heading in next(lines)])
    for line in lines:
        page.append([as_text(value) if isinstance(value, str) and value[0] == "#" else value for value in line])


def _width(sheet: Sheet, column: str) -> int:
    values = [row.get(column) for row in sheet.rows[:_ROWS_MEASURED]]
    longest = max((len(f"{value:.8g}" if isinstance(value, float) else str(value)) for value in values), default=0)
    return max(_WIDTHS[0], longest + 2, len(column) + 4)


def _lines(sheet: Sheet) -> Iterator[list[Cell]]:
    columns = sheet.columns
    yield list(map(cell, columns))
    for row in sheet.rows:
        check_cancelled()
        yield [cell(row.get(column)) for column in columns]


def _with_progress(sheets: Sequence[Sheet]) -> Iterator[Sheet]:
    for done, sheet in enumerate(sheets):
        report_progress(0.5 + done / len(sheets) / 2, f"Writing {sheet.name}")
        yield sheet


def _without_dates(dated: IO[bytes]) -> bytes:
    packed = io.BytesIO()
    with zipfile.ZipFile(dated) as source, zipfile.ZipFile(packed, "w") as target:
        for part in source.infolist():
            entry = zipfile.ZipInfo(part.filename)
            entry.compress_type, entry.file_size = zipfile.ZIP_DEFLATED, part.file_size
            with source.open(part) as content, target.open(entry, "w") as copy:
                shutil.copyfileobj(content, copy)
    return packed.getvalue()
