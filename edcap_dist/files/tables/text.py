"""Delimited text: choose the separator on a sample, then split every line with it."""

import io
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from edcap_dist.core.errors import InputError
from edcap_dist.files import limits
from edcap_dist.files.contents import decode
from edcap_dist.files.tables.layout import Row, Shape, first_rows
from edcap_dist.files.tables.rows import sheet_from_rows
from edcap_dist.files.tables.splitting import TextRows
from edcap_dist.files.tables.table import Sheet

# In order of precedence: a comma also occurs inside the cells of files that use the others.
SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
_MOST_SAMPLE_LINES, _FEWEST_SAMPLE_LINES, _SAMPLE_BYTES = 2000, 40, 2**20


def read_text(data: bytes) -> tuple[Sheet, str]:
    """The sheet, and its format in words."""
    text, encoding = decode(data)
    data = text.encode()
    del text
    limits.check_shape(data.count(b"\n"), 1)
    if re.match(rb'(?i)\s*(<(\?xml|!|html|table)|\{\s*"|\[\s*[\[{])', data):
        raise InputError("this is JSON, HTML or XML, not a table. Save it as CSV, Excel or Parquet")
    separator = _choose_separator(_first_lines(data))
    text_rows = TextRows(data, separator)
    sheet = sheet_from_rows(text_rows.rows(), separator, text_rows.rows_or_blocks)
    if not encoding.lower().startswith(("ascii", "utf")):
        guess = f"The text was decoded as {encoding}; if names look wrong, save the file as UTF-8."
        sheet = replace(sheet, notes=[guess, *sheet.notes])
    return sheet, f"separated by {SEPARATORS[separator]}" if len(sheet.columns) > 1 else "text"


def _first_lines(data: bytes) -> bytes:
    """Without the empty ones."""
    lines = io.BytesIO()
    for count, line in enumerate(filter(bytes.strip, io.BytesIO(data)), 1):
        lines.write(line[: limits.LONGEST_LINE])
        if count >= (_MOST_SAMPLE_LINES if lines.tell() < _SAMPLE_BYTES else _FEWEST_SAMPLE_LINES):
            break
    return lines.getvalue()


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
        with suppress(InputError):
            yield from TextRows(data, separator).rows()

    return first_rows(until_a_fault())
