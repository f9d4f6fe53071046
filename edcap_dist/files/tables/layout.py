"""Find the header and the first row of data among the first rows of a text file or a worksheet."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import mode

import numpy as np

from edcap_dist.core.errors import InputError
from edcap_dist.files.limits import check_shape
from edcap_dist.files.tables.cells import (
    ID_TITLE,
    LABEL_TITLE,
    LIKELY_LABEL_TITLE,
    MISSING,
    MISSING_NUMBER,
    UNIT,
    is_number,
    is_titled,
    tidy,
)

# A row's line number, and its cells.
Row = tuple[int, list[str]]

_SAMPLE_ROWS = 1000
_SAMPLE_CELLS = 50_000


def first_rows(rows: Iterable[Row]) -> list[Row]:
    """Enough rows to choose a reading on, trimmed, without the empty ones."""
    sample: list[Row] = []
    size = 0
    for line, cells in rows:
        if "".join(cells).strip():
            check_shape(1, len(cells))
            sample.append((line, [cell.strip() for cell in cells]))
            size += len(cells)
            if len(sample) >= _SAMPLE_ROWS or (size > _SAMPLE_CELLS and len(sample) >= 20):
                break
    return sample


@dataclass(frozen=True)
class RowPattern:
    """What the rows of data look like, judged by the later half of a sample, which titles do not reach."""

    # The usual number of cells in a row, empty ones included.
    length: int
    # Indices of the columns that are mostly filled.
    numeric: list[int]
    textual: list[int]

    @classmethod
    def of(cls, sample: Sequence[Row]) -> "RowPattern":
        later = [cells for _, cells in sample[len(sample) // 2 :]]
        several = [cells for cells in later if sum(map(bool, cells)) > 1]
        later = several if 2 * len(several) >= len(later) else later
        length = mode(map(len, later))
        later = [cells for cells in later if len(cells) == length]
        numeric: list[int] = []
        textual: list[int] = []
        for index, column in enumerate(zip(*later, strict=True)):
            if 2 * sum(map(bool, column)) >= len(later):
                values = [cell for cell in column if cell not in MISSING_NUMBER]
                numbers = sum(map(is_number, values))
                (numeric if numbers and 2 * numbers >= len(values) else textual).append(index)
        return cls(length, numeric, textual)

    @property
    def filled(self) -> int:
        return len(self.numeric) + len(self.textual)

    @property
    def end(self) -> int:
        return max(self.numeric + self.textual, default=0) + 1


@dataclass(frozen=True)
class TableLayout:
    """Where the header and the data begin, and what the rows of data look like."""

    pattern: RowPattern
    header: Row | None
    # Index in the sample of the first row of data.
    start: int


@dataclass(frozen=True)
class _RowComparison:
    """How one row compares with the rows of data."""

    # In numeric columns.
    numbers: int
    words: int
    # In text columns: cells that other rows repeat, and cells that none does.
    familiar: int
    novel: int
    filled: int
    wide: bool
    has_numeric_titles: bool

    @property
    def is_data(self) -> bool:
        if self.has_numeric_titles:
            return False
        if self.numbers:
            return self.numbers + self.familiar >= self.words
        return self.familiar >= max(self.novel + self.words, 1)


def find_layout(sample: Sequence[Row]) -> TableLayout:
    if not sample:
        raise InputError("the table is empty")
    pattern = RowPattern.of(sample)
    padded = [cells + [""] * (pattern.length - len(cells)) for _, cells in sample]
    seen = {index: Counter(cells[index] for cells in padded) for index in pattern.textual}
    above: list[_RowComparison] = []
    for index, cells in enumerate(padded):
        first = not any(row.wide and row.has_numeric_titles for row in above[-1:])
        row = _compare_row(cells, pattern, seen, padded[index + 1 :] if first else [])
        if row.is_data and row.wide and not row.words:
            break
        above.append(row)
    else:
        # No row is flawless: the header can only be above the first row that is wide enough.
        wide = next((index for index, row in enumerate(above) if row.wide), 0)
        del above[wide + 1 :]
    candidates = [index for index, row in enumerate(above) if row.wide and not row.is_data]
    ranks = {index: _rank_as_header(sample[index][1], pattern) for index in candidates}
    # Of equals the last wins, being nearest to the data.
    header = max(reversed(candidates), key=ranks.__getitem__, default=None)
    if header is not None and not ranks[header][0]:
        header = None
    start = 0 if header is None else header + 1
    while start < len(above) and not (above[start].is_data and (header is not None or _is_row(above[start]))):
        start += 1
    if start == len(sample):
        raise InputError("the table has no rows of data below its header")
    return TableLayout(pattern, None if header is None else sample[header], start)


def _is_row(row: _RowComparison) -> bool:
    """Whether this is a row of the table, and not a title such as "Year, 2024"."""
    return row.wide or (row.filled > 1 and not row.words)


def _compare_row(
    cells: list[str], pattern: RowPattern, seen: dict[int, Counter[str]], below: list[list[str]]
) -> _RowComparison:
    numbers = [index for index in pattern.numeric if is_number(cells[index])]
    words = [cells[i] for i in pattern.numeric if cells[i] not in MISSING_NUMBER and not is_number(cells[i])]
    texts = [index for index in pattern.textual if cells[index] not in MISSING]
    novel = [cells[index] for index in texts if seen[index][cells[index]] == 1]
    filled = sum(map(bool, cells))
    wide = 2 * filled > pattern.filled or (not cells[0] and filled == pattern.filled - 1)
    numeric_titles = bool(numbers and below) and (
        any(map(_is_common_title, words + novel))
        or _counts_columns(cells, numbers, bool(words + novel), below)
    )
    familiar = len(texts) - len(novel)
    return _RowComparison(len(numbers), len(words), familiar, len(novel), filled, wide, numeric_titles)


def _is_common_title(cell: str) -> bool:
    """Whether a cell is a usual name for a column. Labels such as "Y" and "class 1" are not."""
    return bool(re.fullmatch(r"\D{2,}", cell)) and is_titled(cell, LABEL_TITLE, LIKELY_LABEL_TITLE, ID_TITLE)


def _counts_columns(cells: list[str], numbers: list[int], has_words: bool, below: list[list[str]]) -> bool:
    """Whether the numbers are titles: 0, 1, 2 as pandas writes them, or evenly spaced wavelengths."""
    if len(numbers) < 2 or not all(re.fullmatch("[0-9]{1,9}", cells[index]) for index in numbers):
        return False
    values = [int(cells[index]) for index in numbers]
    steps = set(np.diff(values))
    if len(steps) > 1 or min(steps) <= 0 or any(cells[numbers[0] :] == row[numbers[0] :] for row in below):
        return False
    from_start = values[0] <= 1 and steps == {1}
    if len(values) >= 5 or (has_words and (from_start or len(values) >= 3)):
        return from_start or has_words
    return from_start and any(not any(row[index].isdigit() for row in below) for index in numbers)


def _rank_as_header(cells: list[str], pattern: RowPattern) -> tuple[bool, bool, int]:
    """A sort key for possible headers. Many distinct names beat a title, a row of units or of group names."""
    names = {cell for cell in cells if cell not in MISSING_NUMBER and cell.strip("-=:_")}
    length = len(header_titles(cells))
    units = sum(bool(UNIT.fullmatch(name)) for name in names)
    return (
        bool(names),
        pattern.end - 1 <= length <= pattern.length + 1,
        min(len(names), pattern.length) * 2 - units,
    )


def header_titles(cells: list[str]) -> list[str]:
    """The titles in a header's cells, without the "# " that numpy writes before them."""
    return [tidy(re.sub(r"^#\s+" if index == 0 else "^$", "", cell)) for index, cell in enumerate(cells)]
