"""A file or a DataFrame as typed columns. The content tells a file's format, not its name."""

import io
import re
import zipfile
from dataclasses import replace
from pathlib import Path

import pandas as pd

from edcap_dist.core.errors import InputError
from edcap_dist.core.values import listed, quoted
from edcap_dist.files import limits
from edcap_dist.files.contents import DAMAGE, HIDDEN, ZIP, decode, open_archive, read_contents, unpacked
from edcap_dist.files.tables.arff_file import is_arff, read_arff
from edcap_dist.files.tables.cells import tidy
from edcap_dist.files.tables.columns import from_series, unique_names
from edcap_dist.files.tables.libsvm_file import is_libsvm, read_libsvm
from edcap_dist.files.tables.table import ParsedTable, RowNamer, index_namer
from edcap_dist.files.tables.text import read_text

_OLD_EXCEL, _PARQUET = b"\xd0\xcf\x11\xe0", b"PAR1\x15"
_WORKBOOK_PART = re.compile(r"xl/.*|content\.xml|\[Content_Types\]\.xml")
_DESCRIPTION = re.compile(
    r"(?i)(.*/)?((read.?me|licen[cs]e|citation|index)(\.txt)?|.*\.(names|info|md|rst|pdf|docx?|html?|json))"
)
_NO_TABLES = {
    rb"(?s).{257}ustar[\0 ]": "this is a tar archive. Unpack it",
    rb"\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a": "it is packed with zstd, 7-Zip or RAR. Unpack it",
}


def open_table(
    source: Path | pd.DataFrame, sheet: str | None, features: int | None = None, keep_shifted: bool = False
) -> ParsedTable:
    """`features` is how many a model takes, if that is known. A row with a value too many is an error, unless kept."""
    if isinstance(source, pd.DataFrame):
        return replace(_open_frame(source, index_namer(source.index)), origin="a DataFrame")
    data, name = read_contents(source, limits.TEXT_BYTES), source.name
    if member := _only_table(data):
        data, name = unpacked(member[1], limits.TEXT_BYTES), f"{member[0]} in {name}"
    table, form = _parse(data, sheet, features)
    for row, fault in () if keep_shifted else table.shifted.items():
        raise InputError(
            f"{table.row_name(row)} {fault}. Remove the extra value, or quote the one that holds a separator"
        )
    return replace(table, origin=f"{name} ({form}{'' if table.named or table.label else ', no header'})")


def _only_table(data: bytes) -> tuple[str, bytes] | None:
    """The name and contents of the table in a zip. None for a workbook, and for what is not a zip."""
    if not data.startswith(ZIP):
        return None
    try:
        with open_archive(io.BytesIO(data), limits.TEXT_BYTES) as archive:
            if any(map(_WORKBOOK_PART.fullmatch, archive.namelist())):
                return None
            files = [
                each for each in archive.infolist() if each.file_size and not HIDDEN.search(each.filename)
            ]
            tables = [each for each in files if not _DESCRIPTION.fullmatch(each.filename)] or files
            if len(tables) != 1:
                names = listed(quoted(each.filename) for each in tables) or "nothing"
                raise InputError(f"the zip holds {names}, and not one table. Unpack it, and name the table")
            # zipfile unpacks the other methods without regard to the stated size.
            if tables[0].compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise InputError("the zip is packed with a method other than Deflate. Unpack it")
            with archive.open(tables[0]) as file:
                return tables[0].filename, file.read(tables[0].file_size)
    except InputError:
        raise
    except (*DAMAGE, ValueError) as error:
        raise InputError(
            f"this cannot be opened as a workbook, or the zip is damaged or locked ({error})"
        ) from None


def _parse(data: bytes, sheet: str | None, features: int | None) -> tuple[ParsedTable, str]:
    """The columns, and the format in words."""
    if not data:
        raise InputError("the file is empty")
    if data.startswith((ZIP, _OLD_EXCEL)):
        from edcap_dist.files.tables.workbooks import read_workbook

        return read_workbook(data, sheet)
    if sheet is not None:
        raise InputError("--sheet (sheet=) is for workbooks, and this is not one")
    if data.startswith(_PARQUET):
        from edcap_dist.files.tables.parquet import read_parquet

        return _open_frame(read_parquet(data), lambda row: f"row {row + 1}"), "Parquet"
    for start, reason in _NO_TABLES.items():
        if re.match(start, data):
            raise InputError(reason)
    text, encoding = decode(data)
    data = text.encode()
    del text
    limits.check_shape(data.count(b"\n"), 1)
    if is_arff(data):
        table, form = read_arff(data), "ARFF"
    elif is_libsvm(data):
        table, form = read_libsvm(data, features), "LIBSVM"
    else:
        table, form = read_text(data)
    if not encoding.lower().startswith(("ascii", "utf")):
        table.notes.insert(
            0, f"The text was decoded as {encoding}; if names look wrong, save the file as UTF-8."
        )
    return table, form


def _open_frame(frame: pd.DataFrame, row_name: RowNamer) -> ParsedTable:
    limits.check_shape(*frame.shape)
    if frame.empty:
        raise InputError(f"the table has no {'columns' if len(frame) else 'rows'}")
    named = not all(pd.api.types.is_integer(label) for label in frame.columns)
    titles = [tidy(str(label)) if named else "" for label in frame.columns]
    names = unique_names(titles)
    columns = [from_series(series, names[n], titles[n], n + 1) for n, (_, series) in enumerate(frame.items())]
    index_names = [quoted(name) for name in frame.index.names if name is not None]
    notes = [f"Left out the index, {listed(index_names)}."] if index_names else []
    return ParsedTable(columns, named, row_name, notes)
