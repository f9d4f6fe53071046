"""Delimited text as rows. Python's csv module defines them, and Arrow splits runs of plain lines faster."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from edcap_dist.core.errors import InputError
from edcap_dist.files.limits import LONGEST_LINE, check_shape
from edcap_dist.files.tables.layout import Row

_BLOCK_BYTES = 2**18


@dataclass(frozen=True)
class Block:
    """Rows of one length."""

    lines: np.ndarray
    # Row after row.
    cells: pa.Array


class TextRows:
    """Reads UTF-8 whose lines end in line feeds. Each call goes on from the last row that any gave."""

    def __init__(self, data: bytes, separator: str) -> None:
        self._data, self._separator = data, separator
        self._stream, self._line = io.BytesIO(data), 1

    def rows(self) -> Iterator[Row]:
        reader = csv.reader(self._lines(), delimiter=self._separator, skipinitialspace=True)
        first = self._line
        try:
            for cells in reader:
                line, following = self._line, first + reader.line_num
                if following > line + 1 and _swallows_rows(cells, self._separator):
                    raise csv.Error
                self._line = following
                yield line, cells
        except csv.Error:
            raise InputError(
                f"line {self._line} opens a quotation mark that is not closed, or has a huge cell"
            ) from None

    def rows_or_blocks(self, length: int) -> Iterator[Row | Block]:
        """The same rows, in blocks where they have this length and no quotation marks but around whole cells."""
        stream = self._stream
        check_shape(self._data.count(b"\n", stream.tell()), length)
        while text := stream.read(_BLOCK_BYTES) + stream.readline(LONGEST_LINE):
            if (cells := _plain_cells(text, self._separator, length)) is not None:
                first, self._line = self._line, self._line + len(cells) // length
                yield Block(np.arange(first, self._line), cells)
                continue
            end = stream.tell()
            stream.seek(end - len(text))
            for row in self.rows():
                yield row
                if stream.tell() >= end:
                    break

    def _lines(self) -> Iterator[str]:
        while line := self._stream.readline(LONGEST_LINE):
            if len(line) == LONGEST_LINE:
                raise InputError(
                    f"line {self._line} takes {LONGEST_LINE >> 20} MiB or more, which is the limit"
                )
            yield " ".join(line.decode().split()) + "\n" if self._separator == " " else line.decode()


def _plain_cells(text: bytes, separator: str, length: int) -> pa.Array | None:
    if len(text) >= LONGEST_LINE:
        return None
    lines = pc.split_pattern(pa.array([text.removesuffix(b"\n")], pa.string()), "\n").flatten()
    if separator == " ":
        rows = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(lines))
    else:
        rows = pc.split_pattern(lines, separator)
    if (rows.value_lengths().to_numpy() != length).any():
        return None
    cells = rows.flatten()
    sizes = pc.binary_length(cells)
    if pc.max(sizes).as_py() > csv.field_size_limit():
        return None
    if b'"' not in text:
        return cells
    quoted = pc.and_(pc.and_(pc.starts_with(cells, '"'), pc.ends_with(cells, '"')), pc.greater(sizes, 1))
    return pc.ascii_trim(cells, '"') if 2 * quoted.true_count == text.count(b'"') else None


def _swallows_rows(cells: list[str], separator: str) -> bool:
    """Whether a quoted cell of several lines holds what looks like a row of the table."""
    inner_lines = [line for cell in cells for line in cell.split("\n")[1:]]
    return any(
        line.count(separator) >= max(len(cells) - 1, 1) and re.search(r"\d", line) for line in inner_lines
    )
