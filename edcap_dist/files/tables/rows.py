"""From the rows of a text file or a worksheet to typed columns, setting aside the rows that are not data."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from edcap_dist.core.errors import InputError
from edcap_dist.core.values import counted, listed, quoted
from edcap_dist.files import limits
from edcap_dist.files.tables.cells import ID_TITLE, SUMMARY, decimal_marks, is_number, is_titled, matches
from edcap_dist.files.tables.columns import from_cells, unique_names
from edcap_dist.files.tables.layout import Row, TableLayout, find_layout, first_rows, header_titles
from edcap_dist.files.tables.table import ParsedTable

_BATCH_CELLS = 10_000
_FOOTER_ROWS = 50


@dataclass(frozen=True)
class RowBlock:
    """Rows of one length, in bulk."""

    lines: np.ndarray
    # Row after row.
    cells: pa.Array


def parse_rows(
    rows: Iterator[Row],
    separator: str | None,
    in_blocks: Callable[[int], Iterator[Row | RowBlock]] | None = None,
) -> ParsedTable:
    """The typed columns of these rows.

    `separator` is None for a worksheet. `in_blocks` gives the rest of `rows` faster, once their length is known.
    """
    unit = "row" if separator is None else "line"
    sample = first_rows(rows)
    layout = find_layout(sample)
    data = sample[layout.start :]
    titles, notes = _titles(layout, data, separator)
    width = max(len(titles), layout.pattern.length)
    long_rows: list[Row] = []
    rest = in_blocks(width) if in_blocks and width == layout.pattern.length else rows
    blocks = _blocks(chain(data, rest), layout, width, long_rows, squeeze=separator == "\t")
    lines, cells = _columns(blocks, width)
    faults, cut = _check_long_rows(long_rows, cells[layout.pattern.end - 1], layout, width, separator)
    notes += cut

    blank, aside = _rows_without_data(cells, layout)
    faulty = np.isin(lines, list(faults))
    blank, aside = blank & ~faulty, aside & ~faulty
    skipped = [row[0] for row in sample[: layout.start] if row is not layout.header]
    for reason, numbers in (("above the data", skipped), ("as comments, totals or footnotes", lines[aside])):
        if len(numbers):
            where = listed(map(str, numbers[:6]), total=len(numbers))
            notes.append(f"Skipped {unit}{'s' * (len(numbers) > 1)} {where} {reason}.")
    keep = ~(blank | aside)
    if not keep.any():
        raise InputError("the table has no rows of data")
    if not keep.all():
        lines, cells = lines[keep], [column.filter(keep) for column in cells]

    # pandas writes 0, 1, 2 where a frame has no names.
    named = any(title and title != str(index - (not titles[0])) for index, title in enumerate(titles))
    titles = (titles if named else []) + [""] * width
    filled = [n for n in range(width) if titles[n] or pc.max(pc.binary_length(cells[n])).as_py()]
    # Empty columns count towards the positions of those after them.
    names = unique_names(titles[: filled[-1] + 1])
    marks = decimal_marks(cell for _, row in data for cell in row) or _presumed_marks(data, separator)
    if marks == ",":
        notes.append("Numbers are read with a decimal comma.")
    columns = [from_cells(cells[n], name, titles[n], n + 1, marks) for n, name in enumerate(names)]
    columns[filled[0]] = replace(columns[filled[0]], follows_blanks=True)
    shifted = {int(lines.searchsorted(line)): fault for line, fault in faults.items()}
    return ParsedTable(columns, named, lambda row: f"{unit} {lines[row]}", notes, shifted=shifted)


def _presumed_marks(data: list[Row], separator: str | None) -> str:
    """The decimal marks where no cell shows one. With semicolons, 1.400 beside 950 may well be a whole number."""
    if separator == ";":
        for column in zip(*(cells for _, cells in data), strict=False):
            if any(map(str.isdigit, column)) and any("." in cell and is_number(cell) for cell in column):
                return ".,"
    return ""


def _titles(layout: TableLayout, data: list[Row], separator: str | None) -> tuple[list[str], list[str]]:
    """One title for each column up to the last one named, or none; and notes."""
    if layout.header is None:
        return [], []
    line, cells = layout.header
    end = layout.pattern.end
    titles = header_titles(cells[1:] if separator == " " and cells[0] == "#" else cells)
    if len(titles) == end - 1 and titles and not is_titled(titles[0], ID_TITLE):
        first = [row[0] for _, row in data]
        has_measurements = any(is_number(cell) and not cell.isdigit() for cell in first)
        if len(set(first)) == len(first) and not has_measurements:
            return ["", *titles], [f"Line {line} is one name short, so column 1 is taken for row names."]
    if separator == " " and len(titles) != end:
        return [], [f"Line {line} is not used as a header: it has {len(titles)} words for {end} columns."]
    if len(titles) < end:
        raise InputError(
            f"line {line} names {counted(len(titles), 'column')}, but the rows below it have {end} values. "
            "Name every column, and quote any value that contains the separator, such as a decimal comma"
        )
    return titles, []


def _blocks(
    rows: Iterable[Row | RowBlock], layout: TableLayout, width: int, long_rows: list[Row], squeeze: bool
) -> Iterator[RowBlock]:
    """The rows in blocks. Short rows are padded; long ones are cut, and kept in `long_rows`."""
    pattern = layout.pattern

    def fitted(line: int, cells: list[str]) -> list[str]:
        if len(cells) > pattern.length:
            limits.check_shape(1, len(cells))
            filled = [cell for cell in cells if cell.strip()]
            # Tabs are doubled to line columns up.
            if squeeze and len(filled) == pattern.filled == pattern.end and _gaps(cells, pattern.length):
                cells = filled
            elif "".join(cells[pattern.end :]).strip():
                long_rows.append((line, cells))
        return cells if len(cells) == width else (cells + [""] * width)[:width]

    for kind, run in groupby(rows, type):
        if kind is RowBlock:
            yield from cast(Iterator[RowBlock], run)
            continue
        filled_rows = ((line, cells) for line, cells in cast(Iterator[Row], run) if cells)
        while batch := list(islice(filled_rows, 1 + _BATCH_CELLS // width)):
            cells = list(chain.from_iterable(fitted(*row) for row in batch))
            yield RowBlock(np.array([line for line, _ in batch]), pa.array(cells, pa.string()))


def _columns(blocks: Iterable[RowBlock], width: int) -> tuple[np.ndarray, list[pa.Array]]:
    """Line numbers and trimmed columns."""
    lines, parts, rows, size = [], [], 0, 0
    for block in blocks:
        lines.append(block.lines)
        parts.append(pc.utf8_trim_whitespace(block.cells))
        rows, size = rows + len(block.lines), size + pc.sum(pc.binary_length(block.cells)).as_py()
        limits.check_shape(rows, width)
        limits.check_bytes(size, limits.TEXT_BYTES)
    cells = pa.concat_arrays(parts)
    parts.clear()
    return np.concatenate(lines), [cells.take(np.arange(index, len(cells), width)) for index in range(width)]


def _gaps(cells: list[str], length: int) -> bool:
    return not all(cell.strip() for cell in cells[:length])


def _check_long_rows(
    long_rows: list[Row], last_column: pa.Array, layout: TableLayout, width: int, separator: str | None
) -> tuple[dict[int, str], list[str]]:
    """By line, the fault where a stray separator seems to have shifted the row; and notes on other extra cells."""
    end, faults = layout.pattern.end, {}
    extras = [
        (line, cells, extra)
        for line, cells in long_rows
        if not cells[0].startswith("#") and (extra := [cell.strip() for cell in cells[end:] if cell.strip()])
    ]
    last_values = set(last_column.unique().to_pylist()) if extras else set()
    for line, cells, extra in extras:
        displaced = is_number(cells[end - 1].strip()) and end - 1 in layout.pattern.textual
        split_value = separator == " " and not extra[0].startswith("#")
        if displaced or split_value or is_number(extra[0]) or extra[-1] in last_values:
            faults[line] = (
                f"has {len(cells)} values where the other rows have {layout.pattern.length} "
                f"(it ends in {quoted(extra[-1])})"
            )
    cut = [str(line) for line, cells, _ in extras if line not in faults and "".join(cells[width:]).strip()]
    if not cut:
        return faults, []
    return faults, [f"Left out the text after the last column on line{'s' * (len(cut) > 1)} {listed(cut)}."]


def _rows_without_data(cells: list[pa.Array], layout: TableLayout) -> tuple[np.ndarray, np.ndarray]:
    """Masks of the empty rows, and of comments and of the totals and footnotes at the end."""
    pattern = layout.pattern
    blank = np.ones(len(cells[0]), bool)
    for column in cells:
        if blank.any():
            blank &= pc.binary_length(column).to_numpy() == 0
    aside = matches(cells[0], r"^#(\s|$)")
    if aside.mean() > 0.5:
        aside[:] = False
    for row in np.flatnonzero(~blank & ~aside)[: -_FOOTER_ROWS - 1 : -1]:
        texts = [(column, text) for column in cells if (text := column[row].as_py())]
        column, text = texts[0]
        is_footnote = len(texts) == 1 < pattern.filled and not is_number(text)
        if not (is_footnote or is_titled(text, SUMMARY)) or pc.sum(pc.equal(column, text)).as_py() > 1:
            break
        aside[row] = True
    return blank, aside
