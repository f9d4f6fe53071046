"""The worksheet of an Excel or OpenDocument workbook that holds the table."""

import io
import zipfile
from collections.abc import Iterator

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from edcap_dist.core.errors import InputError
from edcap_dist.core.values import listed, quoted
from edcap_dist.files import limits
from edcap_dist.files.contents import open_archive
from edcap_dist.files.tables.cells import cell_text, find_by_name, is_number
from edcap_dist.files.tables.layout import Row, first_rows
from edcap_dist.files.tables.rows import parse_rows
from edcap_dist.files.tables.table import ParsedTable


def read_workbook(data: bytes, wanted: str | None) -> tuple[ParsedTable, str]:
    try:
        if data.startswith(b"PK"):
            open_archive(io.BytesIO(data), limits.TEXT_BYTES).close()
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
        worksheet = _pick_worksheet(workbook, wanted)
        limits.check_shape(worksheet.height, worksheet.width)
    except (CalamineError, zipfile.BadZipFile, NotImplementedError, UnicodeError) as error:
        raise InputError(
            f"this cannot be opened as a workbook ({error}). If it is a zip archive, unpack it; "
            "if it has a password, save it without"
        ) from None
    sheet = parse_rows(_worksheet_rows(worksheet), separator=None)
    others = [quoted(name) for name in workbook.sheet_names if name != worksheet.name]
    if others and wanted is None:
        sheet.notes.insert(0, f"Left out the other sheets: {listed(others)}.")
    return sheet, f"sheet {quoted(worksheet.name)}"


def _pick_worksheet(workbook: CalamineWorkbook, wanted: str | None) -> CalamineSheet:
    if wanted is not None:
        index = find_by_name(wanted, workbook.sheet_names, "sheet")
        return workbook.get_sheet_by_index(index, load_merged_cells=False)
    worksheets = [
        workbook.get_sheet_by_name(entry.name, load_merged_cells=False)
        for entry in workbook.sheets_metadata
        if entry.typ == SheetTypeEnum.WorkSheet and entry.visible == SheetVisibleEnum.Visible
    ]
    if not worksheets:
        raise InputError("the workbook has no visible sheet. Name one with --sheet (sheet=)")
    if len(worksheets) == 1:
        return worksheets[0]
    samples = [first_rows(_worksheet_rows(worksheet)) for worksheet in worksheets]
    sizes = [sum(is_number(cell) for _, cells in sample for cell in cells) for sample in samples]
    if not any(sizes):
        sizes = [sum(len(cells) for _, cells in sample) for sample in samples]
    # Notes and summaries hold few numbers beside the data.
    tables = [sheet for sheet, size in zip(worksheets, sizes, strict=True) if 10 * size > max(sizes)]
    if len(tables) > 1:
        names = listed(quoted(table.name) for table in tables)
        raise InputError(f"sheets {names} each hold a table. Name one with --sheet (sheet=)")
    return (tables or worksheets)[0]


def _worksheet_rows(worksheet: CalamineSheet) -> Iterator[Row]:
    if worksheet.start is not None:
        for number, values in enumerate(worksheet.iter_rows(), 1):
            yield number, list(map(cell_text, values))
