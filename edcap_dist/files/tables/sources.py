"""Open a file or a DataFrame as a sheet of typed columns. A file's content tells its format, not its name."""

from pathlib import Path

import pandas as pd

from edcap_dist.core.errors import InputError
from edcap_dist.core.values import listed, quoted
from edcap_dist.files import limits
from edcap_dist.files.contents import read_contents
from edcap_dist.files.tables.columns import from_series, unique_names
from edcap_dist.files.tables.table import RowNamer, Sheet
from edcap_dist.files.tables.text import read_text
from edcap_dist.files.tables.words import tidy

_ZIP, _OLD_EXCEL, _PARQUET = b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1\x15"


def open_file(path: Path, sheet: str | None) -> tuple[Sheet, str]:
    """The sheet, and its format in words."""
    data = read_contents(path, limits.TEXT_BYTES)
    if not data:
        raise InputError("the file is empty")
    if data.startswith((_ZIP, _OLD_EXCEL)):
        from edcap_dist.files.tables.workbooks import read_workbook

        return read_workbook(data, sheet)
    if sheet is not None:
        raise InputError("--sheet (sheet=) is for workbooks, and this is not one")
    if data.startswith(_PARQUET):
        from edcap_dist.files.tables.parquet import read_parquet

        return open_frame(read_parquet(data), lambda row: f"row {row + 1}"), "Parquet"
    return read_text(data)


def open_frame(frame: pd.DataFrame, row_name: RowNamer) -> Sheet:
    limits.check_shape(*frame.shape)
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
