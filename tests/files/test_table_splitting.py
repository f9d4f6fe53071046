"""Arrow's ways of splitting lines and reading numbers give what Python's do."""

import csv
import random
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import edcap_dist as ed
from edcap_dist.files.tables import text as text_files
from edcap_dist.files.tables.cells import parse_numbers
from edcap_dist.files.tables.rows import RowBlock
from edcap_dist.files.tables.text import TextRows

USUAL = ["1.5", "oak", '"elm"', "é"]
ODD = [
    "",
    '""',
    '"',
    '"a,b"',
    '"a b"',
    '"a""b"',
    ' "a"',
    '"a" ',
    'a"b',
    '"a\nb"',
    "\n",
    "\x1f",
    "\u2028",
    "a\u00a0b",
    "\0",
]


def trimmed_rows(items):
    rows = []
    try:
        for item in items:
            is_block = isinstance(item, RowBlock)
            rows += (
                zip(item.lines, np.array(item.cells, object).reshape(-1, 3), strict=True)
                if is_block
                else [item]
            )
    except ed.InputError as error:
        return str(error)
    return [(line, [cell.strip() for cell in cells]) for line, cells in rows]


@pytest.mark.parametrize("separator", ",;\t| ")
def test_blocks_hold_the_rows_of_the_csv_module(separator, monkeypatch):
    monkeypatch.setattr(text_files, "_BLOCK_BYTES", 20)
    generator, blocks = random.Random(0), 0
    for _ in range(30):
        cells = [generator.choices(ODD if generator.random() < 0.15 else USUAL, k=3) for _ in range(12)]
        data = "\n".join(map(separator.join, cells)).encode()
        expected = trimmed_rows(TextRows(data, separator).rows())
        assert trimmed_rows(TextRows(data, separator).rows_or_blocks(3)) == expected
        if not isinstance(expected, str):
            blocks += sum(isinstance(item, RowBlock) for item in TextRows(data, separator).rows_or_blocks(3))
    assert blocks > 30


def test_a_long_table_reads_back_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "_BLOCK_BYTES", 2000)
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"length": generator.normal(size=3000), "mass": generator.integers(9999, size=3000)})
    labels = generator.choice(["oak", "elm", 'ash, "white"'], 3000, p=[0.5, 0.497, 0.003])
    text = frame.assign(kind=labels).to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\r\n")
    (tmp_path / "a.csv").write_bytes(f"{text}\r\nSource: our survey\r\n".encode())
    table = ed.read_table(tmp_path / "a.csv")
    pd.testing.assert_frame_equal(table.X, frame, check_exact=True)
    assert table.y.tolist() == labels.tolist() and "Skipped line 3003" in table.notes[1]


def test_arrow_takes_no_other_text_for_a_number():
    generator = random.Random(0)
    for _ in range(600):
        cell = "".join(generator.choices([*"0019+-..eExdf_", "inf", "nan", "٣"], k=generator.randint(1, 4)))
        numbers = parse_numbers(pa.array([cell]), "")
        assert numbers.valid[0] == bool(
            re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", cell)
        ), cell
        assert not numbers.valid[0] or numbers.values[0] == float(cell)
