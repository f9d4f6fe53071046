"""One table, saved in many ways, reads back as the values that were written."""

import gzip
import io

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edcap_dist.files.tables import read_table

RNG = np.random.default_rng(0)
FEATURES = pd.DataFrame(
    {
        "length": RNG.normal(5, 2, 30).round(2),
        "width": RNG.normal(0, 2, 30).round(3),
        "mass": RNG.integers(500, 5000, 30),
    }
)
LABELS = ["setosa", "virginica", "versicolor"] * 10
FRAME = FEATURES.assign(species=LABELS)
CSV = FRAME.to_csv(index=False, lineterminator="\n")
HEADER, *ROWS = CSV.splitlines()


def text(*lines):
    return "\n".join(lines) + "\n"


def grouped(thousands, decimal, separator):
    swap = str.maketrans({",": thousands, ".": decimal})
    return (
        FEATURES.map(lambda value: f"{value:,}".translate(swap))
        .assign(species=LABELS)
        .to_csv(index=False, sep=separator)
    )


def savetxt(**options):
    stream = io.StringIO()
    np.savetxt(stream, FRAME.to_numpy(), fmt=["%.18e", "%.18e", "%d", "%s"], **options)
    return stream.getvalue()


def with_last_column(title, cells):
    return text(f"{HEADER},{title}", *(f"{row},{cell}" for row, cell in zip(ROWS, cells, strict=True)))


WITH_HEADER = {
    "plain": CSV,
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "tabs": CSV.replace(",", "\t"),
    "bars": CSV.replace(",", " | "),
    "padded": CSV.replace(",", " ,  "),
    "aligned": FRAME.to_string(index=False),
    "printed with its index": FRAME.to_string(),
    "markdown": text(
        "| length | width | mass | species |", "|---|---|---|---|", *(f"|{r}|" for r in ROWS)
    ).replace(",", "|"),
    "all quoted": FRAME.to_csv(index=False, quoting=1),
    "decimal commas": FRAME.to_csv(index=False, sep=";", decimal=","),
    "decimal commas, tabs": FRAME.to_csv(index=False, sep="\t", decimal=","),
    "decimal commas, spaces": FRAME.to_csv(index=False, sep=" ", decimal=","),
    "decimal commas, quoted": FRAME.to_csv(index=False, decimal=","),
    "thousands commas": grouped(",", ".", ","),
    "thousands points": grouped(".", ",", ";"),
    "thousands spaces": grouped("\u00a0", ",", ";"),
    "thousands apostrophes": grouped("'", ".", ";"),
    "typographic minus": CSV.replace("-", "\u2212"),
    "pandas index": FRAME.to_csv(),
    "shuffled pandas index": FRAME.set_axis(RNG.permutation(90)[:30]).to_csv(),
    "R write.csv": FRAME.set_axis([f"plant {n}" for n in range(30)]).to_csv(quoting=2),
    "R write.table": FRAME.set_axis(map(str, range(1, 31))).to_csv(sep=" ", quoting=2, index_label=False),
    "numpy, commas": savetxt(header=HEADER, delimiter=","),
    "numpy, spaces": savetxt(header=HEADER.replace(",", " ")),
    "title": "Plants of 2024, plot 7\n\n" + CSV,
    "padded title": "Plants,,,\nYear,2024,,\n,,,\n" + CSV,
    "separator line": "sep=;\n" + CSV.replace(",", ";"),
    "comments": text("# made by hand", HEADER, *ROWS[:5], "# second day, 2, 3, 4, 5", *ROWS[5:]),
    "group names": "Size,,Weight,Kind\n" + CSV,
    "units": text(HEADER, "cm,mm,g,", *ROWS),
    "bracketed units": text(HEADER, "[cm],[mm],[g],[name]", *ROWS),
    "empty rows": text("", HEADER, "", *ROWS[:9], ",,,", "  ", *ROWS[9:], ",,,", ""),
    "trailing separators": CSV.replace("\n", ",\n"),
    "trailing separators in the data": text(HEADER, *(row + "," for row in ROWS)),
    "totals and a footnote": CSV + "Total,12.5,80000,\n\nSource: our survey\n",
    "code fence": f"```csv\n{CSV}```\n",
    "remark on one row": text(HEADER, ROWS[0], ROWS[1] + ",check this", *ROWS[2:]),
    "unnamed remarks": with_last_column("", ["", "odd", *[""] * 28]),
    "remarks": with_last_column("Remarks", ["checked"] * 30),
    "remark of two lines": with_last_column("Notes", ['"wet,\nweighed twice"', *[""] * 29]),
    "timestamps": with_last_column("when", pd.date_range("2024-01-30 08:00", periods=30, freq="7h")),
    "day-first dates": with_last_column("seen", ["31.01.2024", "01.02.2024"] * 15),
    "Unix times": with_last_column("timestamp", range(1_700_000_000, 1_700_000_300, 10)),
    "ID last": with_last_column("PlantID", RNG.permutation(9000)[:30]),
    "file names": with_last_column("photo", [f"img_{n}.png" for n in range(30)]),
    "one label in capitals": CSV.replace("setosa", "SETOSA", 1),
}
BARE = text(*ROWS)
WITHOUT_HEADER = {
    "plain": BARE,
    "spaces": savetxt(),
    "tabs and spaces": text(*(row.replace(",", "  ", 2).replace(",", "\t") for row in ROWS)),
    "doubled tabs": text(*(row.replace(",", "\t\t", n % 7 == 0) for n, row in enumerate(ROWS))).replace(
        ",", "\t"
    ),
    "decimal commas": FRAME.to_csv(index=False, header=False, sep=";", decimal=","),
    "title": "Plants\n" + BARE,
    "title over spaces": "Plants that we measured in May\n" + savetxt(),
    "pandas' column numbers": FRAME.set_axis(range(4), axis=1).to_csv(index=False),
    "pandas' row and column numbers": FRAME.set_axis(range(4), axis=1).to_csv(),
    "row numbers": FRAME.to_csv(header=False),
}


def check(table, named=True):
    assert table.named == named
    pd.testing.assert_frame_equal(
        table.X if named else table.X.set_axis(FEATURES.columns, axis=1), FEATURES, check_exact=True
    )
    assert table.y.tolist() == LABELS


@pytest.fixture
def path(tmp_path):
    return tmp_path / "plants.csv"


@pytest.mark.parametrize("form", WITH_HEADER)
def test_text_with_a_header(path, form):
    path.write_bytes(WITH_HEADER[form].encode())
    check(read_table(path))


@pytest.mark.parametrize("form", WITHOUT_HEADER)
def test_text_without_a_header(path, form):
    path.write_bytes(WITHOUT_HEADER[form].encode())
    check(read_table(path), named=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_encodings(path, encoding):
    path.write_bytes(CSV.replace("setosa", "été").encode(encoding))
    table = read_table(path)
    assert list(table.X) == list(FEATURES)
    assert table.y[0] == "été"


@pytest.mark.parametrize("label", ["Ruë Döbî-Soçdüsô", "醇磊娟趁", "Сорт", "ok ✅"])
def test_utf8_is_never_taken_for_another_encoding(path, label):
    path.write_bytes(CSV.replace("setosa", label).encode())
    assert read_table(path).y[0] == label


def test_the_content_tells_the_format(path):
    path.write_bytes(gzip.compress(CSV.encode()))
    check(read_table(path))
    FRAME.to_parquet(path)
    check(read_table(str(path)))
    with path.open("wb") as file:
        FRAME.to_excel(file, engine="openpyxl")
    check(read_table(path))


def test_notes_say_what_was_read_and_left_out(path):
    path.write_text("Plants\n" + FRAME.assign(Remarks="ok").rename_axis("id").to_csv(sep=";"))
    assert read_table(path).notes == (
        "Read 30 rows and 3 features from plants.csv (separated by semicolons); "
        "the labels are in column 'species' (3 classes).",
        "Skipped line 1 above the data.",
        "Left out column 'id': it looks like an ID.",
        "Left out column 'Remarks': it looks like notes.",
    )


def test_a_worksheet_with_a_title_margins_and_side_notes(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Measured by the field team in", 2024])
    sheet = workbook.create_sheet("Plants")
    sheet["B2"] = "Plants of plot 7"
    for row, values in enumerate([FRAME.columns, *FRAME.to_numpy()], 4):
        for column, value in enumerate(values, 2):
            sheet.cell(row, column, value)
    sheet["G6"], sheet["H6"] = "mean", 5.2
    # A number typed as text with a decimal comma must not turn the true number 1.234 into 1234.
    sheet["B5"] = str(FEATURES.length[0]).replace(".", ",")
    workbook.save(tmp_path / "plants.xlsx")
    table = read_table(tmp_path / "plants.xlsx")
    check(table)
    assert "Skipped row 2 above the data." in table.notes
    check(read_table(tmp_path / "plants.xlsx", sheet="plants"))


@pytest.mark.parametrize("backend", ["numpy_nullable", "pyarrow"])
def test_frames_with_nullable_types(backend):
    frame = pd.DataFrame({"legs": [2, None, 4], "tame": [True, False, None], "class": list("abc")})
    table = read_table(pd.concat([frame] * 2).convert_dtypes(dtype_backend=backend), drop_missing=True)
    pd.testing.assert_frame_equal(table.X, pd.DataFrame({"legs": [2, 2], "tame": [True, True]}))


def test_frames_keep_categories_booleans_and_text_labels():
    frame = pd.DataFrame(
        {
            "size": pd.array([1, 2, 2, 7], "Int32"),
            "dose": np.float32([0.5, 1.5, 2, 4]),
            "soil": pd.Categorical(["wet", "dry", "wet", "dry"], ["wet", "dry"], ordered=True),
            "shade": [True, False, False, True],
            "sown": pd.date_range("2024-01-01", periods=4),
            "grade": ["01", "02", "01", "02"],
        }
    )
    table = read_table(frame)
    expected = frame.iloc[:, :4].astype({"size": "int64", "dose": "float64"})
    pd.testing.assert_frame_equal(table.X, expected)
    assert table.y.tolist() == ["01", "02", "01", "02"]


def test_text_features_and_booleans(path):
    path.write_text(
        text("doors,abs,trim,class", *["2,TRUE,None,+", "4,false,full,-", "5more,True,None,-"] * 4)
    )
    table = read_table(path)
    assert table.X.head(3).to_dict("list") == {
        "doors": ["2", "4", "5more"],
        "abs": [True, False, True],
        "trim": ["None", "full", "None"],
    }
    assert table.y.head(3).tolist() == ["+", "-", "-"]


@pytest.mark.parametrize("header", [[], ["cap,odor,edible"]])
def test_a_table_of_words_only(path, header):
    path.write_text(text(*header, *["flat,none,yes", "bell shaped,foul,no"] * 5))
    table = read_table(path)
    assert (table.named, table.y.tolist()) == (bool(header), ["yes", "no"] * 5)


@pytest.mark.parametrize("header", ["400,410,420,kind", "0,1,2,kind", "401.5,405.2,411.9,Class"])
def test_numbers_as_column_names(path, header):
    path.write_text(text(header, *ROWS))
    table = read_table(path)
    assert (list(table.X), table.y.tolist()) == (header.split(",")[:3], LABELS)


def test_a_first_row_that_happens_to_count_is_data(path):
    path.write_text(text("1,2,3", "4,1,2", "2,2,3", "7,5,2"))
    assert read_table(path).X.to_numpy().tolist() == [[1, 2], [4, 1], [2, 2], [7, 5]]


def test_repeated_names_are_numbered_as_pandas_does(path):
    path.write_text(text("a,a,a,species", *ROWS))
    assert list(read_table(path).X) == list(pd.read_csv(path))[:3]


@given(
    st.lists(st.tuples(*[st.floats(allow_nan=False, allow_infinity=False)] * 2), min_size=1, max_size=4),
    st.sampled_from([(",", "."), (";", ","), ("\t", "."), (" ", ".")]),
)
def test_floats_round_trip(tmp_path_factory, rows, style):
    separator, decimal = style
    rows = [(0.1 + 0.2, 1 / 3), *rows]
    path = tmp_path_factory.mktemp("floats") / "floats.txt"
    path.write_text(
        text(*(separator.join(repr(value).replace(".", decimal) for value in row) for row in rows))
    )
    assert read_table(path, labelled=False).X.to_numpy().tolist() == [list(row) for row in rows]


def test_large_integers_are_exact(path):
    path.write_text(text("big,class", f"{2**62 + 1},a", f"{-(2**53) - 1},b"))
    assert read_table(path).X["big"].tolist() == [2**62 + 1, -(2**53) - 1]


@pytest.mark.parametrize(
    ("name", "options", "first"),
    [
        ("seeds_dataset.txt", {}, 0),
        ("banknote_authentication.csv", {"delimiter": ","}, 0),
        ("pima-indians-diabetes.csv", {"delimiter": ","}, 0),
        ("haberman.csv", {"delimiter": ","}, 0),
        ("glass.data", {"delimiter": ","}, 1),
        ("winequality-red.csv", {"delimiter": ";", "skiprows": 1}, 0),
        ("pendigits.tra", {"delimiter": ",", "skiprows": 1}, 0),
        ("pendigits.tes", {"delimiter": ",", "skiprows": 1}, 0),
    ],
)
def test_published_tables(shared, name, options, first):
    expected = np.loadtxt(shared / "tables" / name, **options)
    table = read_table(shared / "tables" / name)
    np.testing.assert_array_equal(table.X, expected[:, first:-1])
    np.testing.assert_array_equal(table.y, expected[:, -1].astype(np.int64), strict=True)
    assert table.named == ("skiprows" in options)


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.string_view()], ids=str)
def test_parquet_with_each_type_of_text(path, kind):
    pq.write_table(
        pa.table(FEATURES).append_column("species", pa.array(LABELS, kind)), path, row_group_size=7
    )
    check(read_table(path))


def test_a_frame_of_big_endian_numbers():
    check(read_table(FRAME.astype({"length": ">f8", "mass": ">i4"})))
