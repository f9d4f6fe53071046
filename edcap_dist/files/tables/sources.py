"""Open a file or a DataFrame as a sheet of typed columns. A file's content tells its format, not its name."""

import io
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from edcap_dist.errors import InputError
from edcap_dist.files.tables.columns import from_series, unique_names
from edcap_dist.files.tables.contents import check_unpacked_size, read_contents
from edcap_dist.files.tables.layout import Row, first_rows
from edcap_dist.files.tables.numbers import cell_text, is_number
from edcap_dist.files.tables.rows import sheet_from_rows
from edcap_dist.files.tables.table import RowNamer, Sheet, check_size, listed, quoted
from edcap_dist.files.tables.text import read_text
from edcap_dist.files.tables.words import folded, tidy

MAX_BYTES = 2**30
_ZIP, _OLD_EXCEL, _PARQUET = b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1\x15"


def open_file(path: Path, sheet: str | None) -> tuple[Sheet, str]:
    """The sheet, and its format in words."""
    data = read_contents(path, MAX_BYTES)
    if not data:
        raise InputError("the file is empty")
    if data.startswith((_ZIP, _OLD_EXCEL)):
        return _read_workbook(data, sheet)
    if sheet is not None:
        raise InputError("--sheet (sheet=) is for workbooks, and this is not one")
    if data.startswith(_PARQUET):
        return _read_parquet(data), "Parquet"
    return read_text(data)


def open_frame(frame: pd.DataFrame, row_name: RowNamer) -> Sheet:
    check_size(*frame.shape)
    if frame.empty:
        raise InputError(f"the table has no {'columns' if len(frame) else 'rows'}")
    named = not all(pd.api.types.is_integer(label) for label in frame.columns)
    titles = [tidy(str(label)) if named else "" for label in frame.columns]
    columns = [
        from_series(series, name, title, position)
        for position, ((_, series), name, title) in enumerate(
            zip(frame.items(), unique_names(titles), titles, strict=True), 1
        )
    ]
    index_names = [quoted(name) for name in frame.index.names if name is not None]
    notes = [f"Left out the index, {listed(index_names)}."] if index_names else []
    return Sheet(columns, named, row_name, notes)


def _read_parquet(data: bytes) -> Sheet:
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        metadata = file.metadata
        check_size(metadata.num_rows, metadata.num_columns)
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        check_unpacked_size(sum(group.total_byte_size for group in groups), 2 * MAX_BYTES)
        frame = file.read().to_pandas()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"the Parquet file is damaged or incomplete ({error})") from None
    return open_frame(frame, lambda row: f"row {row + 1}")


def _read_workbook(data: bytes, wanted: str | None) -> tuple[Sheet, str]:
    try:
        if data.startswith(_ZIP):
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                check_unpacked_size(sum(entry.file_size for entry in archive.infolist()), MAX_BYTES)
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
        worksheet = _pick_worksheet(workbook, wanted)
        check_size(worksheet.height, worksheet.width)
    except (CalamineError, zipfile.BadZipFile, NotImplementedError, UnicodeError) as error:
        raise InputError(
            f"this cannot be opened as a workbook ({error}). If it is a zip archive, unpack it; "
            "if it has a password, save it without"
        ) from None
    sheet = sheet_from_rows(_worksheet_rows(worksheet), separator=None)
    others = [quoted(name) for name in workbook.sheet_names if name != worksheet.name]
    if others and wanted is None:
        sheet = replace(sheet, notes=[f"Left out the other sheets: {listed(others)}.", *sheet.notes])
    return sheet, f"sheet {quoted(worksheet.name)}"


def _pick_worksheet(workbook: CalamineWorkbook, wanted: str | None) -> CalamineSheet:
    if wanted is not None:
        return workbook.get_sheet_by_index(
            find_by_name(wanted, workbook.sheet_names, "sheet"), load_merged_cells=False
        )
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


def find_by_name(wanted: str | int, names: Sequence[str], noun: str) -> int:
    """The index of a name, of the one name that differs in case or padding, or of a position from 1."""
    text = str(wanted)
    if isinstance(wanted, str):
        if text in names:
            return names.index(text)
        similar = [index for index, name in enumerate(names) if folded(name) == folded(text)]
        if len(similar) == 1:
            return similar[0]
        if similar:
            raise InputError(f"{text!r} could mean the {noun}s {listed(quoted(names[i]) for i in similar)}")
    if text.strip().isdecimal() and 1 <= float(text) <= len(names):
        return int(text) - 1
    raise InputError(
        f"there is no {noun} {quoted(text)}. Give a position from 1 to {len(names)}, "
        f"or one of the names {listed(map(quoted, names), most=30)}"
    )
