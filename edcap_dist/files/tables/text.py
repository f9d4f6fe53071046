"""Delimited text: choose the separator on a sample, then split every line with it."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

import chardet

from edcap_dist.errors import InputError
from edcap_dist.files.tables.layout import Row, Shape, first_rows
from edcap_dist.files.tables.rows import sheet_from_rows
from edcap_dist.files.tables.table import Sheet

# In order of precedence: a comma also occurs inside the cells of files that use the others.
SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
_LONGEST_LINE = 2**22
_SAMPLE_LINES = 2000


def decode(data: bytes) -> tuple[str, str]:
    """The text, and the name of its encoding."""
    found = chardet.detect(data, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=max(1, len(data)))
    if (encoding := found["encoding"]) is None:
        raise InputError("this is not text in any known encoding")
    try:
        return data.decode(encoding), encoding
    except UnicodeError:
        raise InputError(f"the text is not valid {encoding}. Save it as UTF-8") from None


def read_text(data: bytes) -> tuple[Sheet, str]:
    """The sheet, and its format in words."""
    text, encoding = decode(data)
    data = text.encode()
    del text
    if re.match(rb'(?i)\s*(<(\?xml|!|html|table)|\{\s*"|\[\s*[\[{])', data):
        raise InputError("this is JSON, HTML or XML, not a table. Save it as CSV, Excel or Parquet")
    separator = _choose_separator(data)
    sheet = sheet_from_rows(_split(_lines(data), separator), separator)
    if not encoding.lower().startswith(("ascii", "utf")):
        guess = f"The text was decoded as {encoding}; if names look wrong, save the file as UTF-8."
        sheet = replace(sheet, notes=[guess, *sheet.notes])
    return sheet, f"separated by {SEPARATORS[separator]}" if len(sheet.columns) > 1 else "text"


def _lines(data: bytes) -> Iterator[str]:
    stream = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8")
    while lines := stream.readlines(2**16):
        if max(map(len, lines)) > _LONGEST_LINE:
            raise InputError(f"a line is longer than {_LONGEST_LINE:,} characters, which is the limit")
        yield from lines


def _split(lines: Iterable[str], separator: str) -> Iterator[Row]:
    if separator == " ":
        lines = (" ".join(line.split()) + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            following = reader.line_num + 1
            if following > line + 1 and _swallows_rows(cells, separator):
                raise csv.Error
            yield line, cells
            line = following
    except csv.Error:
        raise InputError(
            f"line {line} opens a quotation mark that is not closed, or has a huge cell"
        ) from None


def _swallows_rows(cells: list[str], separator: str) -> bool:
    """Whether a quoted cell of several lines holds what looks like a row of the table."""
    inner_lines = [line for cell in cells for line in cell.split("\n")[1:]]
    return any(
        line.count(separator) >= max(len(cells) - 1, 1) and re.search(r"\d", line) for line in inner_lines
    )


def _choose_separator(data: bytes) -> str:
    """The separator that splits the rows into the most columns of numbers."""
    samples = {separator: _sample(data, separator) for separator in SEPARATORS}
    shapes = {separator: Shape.of(sample) for separator, sample in samples.items() if sample}
    shapes = {separator: shape for separator, shape in shapes.items() if shape.filled > 1}
    spaces = shapes.pop(" ", None)
    if not shapes:
        # One column, unless the lines are faulty; commas name the fault best then.
        return " " if spaces else ","
    best = max(shapes, key=lambda separator: len(shapes[separator].numeric))
    if spaces is None:
        return best
    # Spaces also cut up "Class 1", so they must turn text into numbers, and leave the rival no part to play.
    gain, rival = len(spaces.numeric) - len(shapes[best].numeric), shapes[best]
    texts = [
        cells[index] for _, cells in samples[" "][-20:] for index in spaces.textual if index < len(cells)
    ]
    fewer_texts = len(spaces.textual) < len(rival.textual) or (
        gain > 1 and len(spaces.textual) == len(rival.textual)
    )
    return " " if gain >= 0 and fewer_texts and not any(best in text for text in texts) else best


def _sample(data: bytes, separator: str) -> list[Row]:
    def until_a_fault() -> Iterator[Row]:
        # A fault under a wrong separator means nothing; under the right one, the full reading reports it.
        try:
            yield from _split(islice(filter(str.strip, _lines(data)), _SAMPLE_LINES), separator)
        except InputError:
            return

    return first_rows(until_a_fault())
