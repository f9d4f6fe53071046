"""Delimited text as rows. The csv module defines them, and Arrow splits runs of plain lines faster."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from edcap_dist.core.errors import InputError
from edcap_dist.files import limits
from edcap_dist.files.limits import LONGEST_LINE, check_shape
from edcap_dist.files.tables.layout import Row, RowPattern, first_rows
from edcap_dist.files.tables.rows import RowBlock, parse_rows
from edcap_dist.files.tables.table import ParsedTable

# In order of precedence: a comma also occurs inside the cells of files that use the others.
_SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
_MOST_SAMPLE_LINES, _FEWEST_SAMPLE_LINES, _SAMPLE_BYTES = 2000, 40, 2**20

_BLOCK_BYTES = 2**18


def read_text(data: bytes) -> tuple[ParsedTable, str]:
    """The text's columns, and its format in words. The separator is chosen on a sample."""
    if re.match(rb'(?i)\s*(<(\?xml|!|html|table)|\{\s*"|\[\s*[\[{])', data):
        raise InputError("this is JSON, HTML or XML, not a table. Save it as CSV, Excel or Parquet")
    separator = _choose_separator(_first_lines(data))
    text_rows = TextRows(data, separator)
    sheet = parse_rows(text_rows.rows(), separator, text_rows.rows_or_blocks)
    return sheet, f"separated by {_SEPARATORS[separator]}" if len(sheet.columns) > 1 else "text"


def _first_lines(data: bytes) -> bytes:
    """A sample of the first lines, without the empty ones."""
    lines = io.BytesIO()
    for count, line in enumerate(filter(bytes.strip, io.BytesIO(data)), 1):
        lines.write(line[: limits.LONGEST_LINE])
        if count >= (_MOST_SAMPLE_LINES if lines.tell() < _SAMPLE_BYTES else _FEWEST_SAMPLE_LINES):
            break
    return lines.getvalue()


def _choose_separator(data: bytes) -> str:
    """The separator that splits the rows into the most columns of numbers."""
    samples = {separator: _sample(data, separator) for separator in _SEPARATORS}
    patterns = {separator: RowPattern.of(sample) for separator, sample in samples.items() if sample}
    patterns = {separator: pattern for separator, pattern in patterns.items() if pattern.filled > 1}
    spaces = patterns.pop(" ", None)
    if not patterns:
        # One column, unless the lines are faulty; commas name the fault best then.
        return " " if spaces else ","
    best = max(patterns, key=lambda separator: len(patterns[separator].numeric))
    if spaces is None:
        return best
    # Spaces also cut up "Class 1", so they must turn text into numbers, and leave the rival no part to play.
    gain, rival = len(spaces.numeric) - len(patterns[best].numeric), patterns[best]
    texts = [cells[n] for _, cells in samples[" "][-20:] for n in spaces.textual if n < len(cells)]
    fewer_texts = len(spaces.textual) < len(rival.textual) or (
        gain > 1 and len(spaces.textual) == len(rival.textual)
    )
    return " " if gain >= 0 and fewer_texts and not any(best in text for text in texts) else best


def _sample(data: bytes, separator: str) -> list[Row]:
    def until_a_fault() -> Iterator[Row]:
        # A fault under a wrong separator means nothing; under the right one, the full reading reports it.
        with suppress(InputError):
            yield from TextRows(data, separator).rows()

    return first_rows(until_a_fault())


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

    def rows_or_blocks(self, length: int) -> Iterator[Row | RowBlock]:
        """The same rows, in blocks where they have this length and no quotation marks but around whole cells."""
        stream = self._stream
        check_shape(self._data.count(b"\n", stream.tell()), length)
        while text := stream.read(_BLOCK_BYTES) + stream.readline(LONGEST_LINE):
            if (cells := _plain_cells(text, self._separator, length)) is not None:
                first, self._line = self._line, self._line + len(cells) // length
                yield RowBlock(np.arange(first, self._line), cells)
                continue
            end = stream.tell()
            stream.seek(end - len(text))
            for row in self.rows():
                yield row
                if stream.tell() >= end:
                    break

    def _lines(self) -> Iterator[str]:
        while line := self._stream.readline(LONGEST_LINE):
            limits.check_line(self._line, len(line))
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
