"""Faulty tables are refused with the place and the cause."""

import gzip

import numpy as np
import pandas as pd
import pytest

from edcap_dist.core.errors import InputError
from edcap_dist.files.tables import read_table

HEADER = "length,mass,kind"
ROWS = [f"{n % 17}.25,{n * 37 % 900},{('oak', 'elm')[n % 2]}" for n in range(40)]


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "trees.csv").write_bytes(
            content if isinstance(content, bytes) else "\n".join(content).encode()
        )
        return read_table(tmp_path / "trees.csv", **options)

    return read


@pytest.mark.parametrize("position", [0, 7, 40])
@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize(
    ("row", "column", "problem"),
    [
        ("1.5,3,NA", 3, r"the value is missing \('NA'\)"),
        ("about 1.5,3,oak", 1, "'about 1.5' is not a number"),
        ("1.5,0x1F,oak", 2, "'0x1F' is not a number"),
        ("-inf,3,oak", 1, "'-inf' is not a finite number"),
        ("1.5,3,", 3, "the value is missing"),
        ("1.5,3", 3, "the value is missing"),
    ],
)
def test_an_unusable_value_is_located_or_dropped(read, row, column, problem, header, position):
    lines = ["Trees", "", *[HEADER] * header, *ROWS[:position], row, *ROWS[position:]]
    name = repr(HEADER.split(",")[column - 1]) if header else column
    line = lines.index(row) + 1
    with pytest.raises(InputError, match=f"trees.csv: line {line}, column {name}: {problem}.*--drop-missing"):
        read(lines)
    result = read(lines, drop_missing=True)
    np.testing.assert_array_equal(result.X.iloc[:, 1], np.arange(40) * 37 % 900, strict=True)
    assert result.notes[-1].endswith(f"line {line}.")


def test_line_numbers_hold_far_below_the_sample(read):
    lines = [
        HEADER + ",notes",
        ROWS[0] + ',"two\nlines"',
        "",
        *(row + "," for row in ROWS * 100),
        "1.5,x,oak,",
    ]
    with pytest.raises(InputError, match="line 4005, column 'mass'"):
        read(lines)


def test_a_fault_in_a_column_that_is_not_used_does_no_harm(read):
    assert len(read([HEADER, *ROWS, "1.5,x,oak"], features=["length"]).X) == 41


def test_a_missing_value_between_tabs_is_not_closed_up(read):
    table = read([row.replace(",", "\t") for row in [HEADER, *ROWS, "1.5,,oak"]])
    np.testing.assert_array_equal(table.X.iloc[-1], [1.5, np.nan])
    assert table.y.iloc[-1] == "oak"


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (b"", "the file is empty"),
        (b"\n ,\n", "empty|no rows"),
        ([HEADER], "no rows of data"),
        (["1.5", "2.5", "3.5"], "only one column"),
        ([HEADER, *ROWS[:9], "1.5,1,400,oak", *ROWS], "line 11 has 4 values where the other rows have 3"),
        ([HEADER, *(row.replace(".", ",") for row in ROWS)], "line 1 names 3 columns.*have 4 values"),
        ([HEADER, *ROWS[:9], '1.5,3,"oak', *ROWS], "line 11 opens a quotation mark"),
        ([HEADER, *ROWS, HEADER, *ROWS], "line 42, column 'length': 'length' is not a number"),
        ([HEADER, *(row.replace(".25", ".25 cm") for row in ROWS)], "line 2, column 'length': '0.25 cm'"),
        (["mass,kind", '"1,400",oak', "950,elm"], "line 2, column 'mass': '1,400' could be 1.400 or 1400"),
        (["mass;kind", "950;elm", "1.400;oak"], "line 3, column 'mass': '1.400' could be 1.400 or 1400"),
        (["mass,kind", "1.25,oak", '"1,375",elm'], "line 3, column 'mass': '1,375' could be"),
        (["id,mass,kind", "1,2,5,oak", "2,3,5,elm"], "line 1 names 3 columns"),
        (["1.5 oak", "2.5 red elm", "3.5 oak", "4.5 elm"], "line 2 has 3 values"),
        (["legs,class", *["2,a", "4,b"] * 20, *["n.d.,a"] * 4], "line 42, column 'legs': 'n.d.' is not"),
        (['[{"a": 1, "b": 2},', '{"a": 3, "b": 4}]'], "JSON"),
        (np.random.default_rng(0).bytes(4000), "not text"),
        (gzip.compress("\n".join(ROWS).encode())[:-20], "gzip file is damaged"),
        (b"PAR1\x15 and no more", "Parquet file is damaged"),
        (b"PK\x03\x04 and no more", "cannot be opened as a workbook"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faulty_files(read, lines, message):
    with pytest.raises(InputError, match=message):
        read(lines)


def test_paths_that_are_no_file(tmp_path):
    with pytest.raises(InputError, match=r"absent\.csv: there is no such file"):
        read_table(tmp_path / "absent.csv")
    with pytest.raises(InputError, match="there is no such file"):
        read_table("~$trees.xlsx")
    with pytest.raises(InputError, match="folder"):
        read_table(tmp_path)


def test_workbooks_name_the_row_and_ask_for_the_sheet(tmp_path):
    frame = pd.DataFrame({"mass": [1.5, 2.5, "heavy", 4.5], "kind": ["oak", "elm"] * 2})
    with pd.ExcelWriter(tmp_path / "trees.xlsx") as writer:
        frame.to_excel(writer, sheet_name="May", index=False, startrow=3, startcol=2)
        frame.drop(2).to_excel(writer, sheet_name="June", index=False)
    with pytest.raises(InputError, match=r"'May' and 'June' each hold a table.*--sheet"):
        read_table(tmp_path / "trees.xlsx")
    with pytest.raises(InputError, match="row 7, column 'mass': 'heavy' is not a number"):
        read_table(tmp_path / "trees.xlsx", sheet="May")
    assert read_table(tmp_path / "trees.xlsx", sheet="2").X["mass"].tolist() == [1.5, 2.5, 4.5]


def test_frames_name_the_row_by_its_index():
    frame = pd.DataFrame({"mass": [1.5, 2.5, 3.5], "class": [1, None, 2]}, index=["a", "b", "c"])
    with pytest.raises(InputError, match="the row with index 'b', column 'class': the value is missing"):
        read_table(frame)
    np.testing.assert_array_equal(read_table(frame, drop_missing=True).y, np.array([1, 2]), strict=True)
