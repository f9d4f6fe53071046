"""ARFF, LIBSVM and compressed tables, whatever they are called. SciPy, scikit-learn and pandas are the oracles."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import dump_svmlight_file
from sklearn.linear_model import RidgeClassifier

import edcap_dist as ed
from benchmarks import real_tables
from edcap_dist.core.options import TableOptions
from edcap_dist.job.steps import read_rows
from tests.files.fuzzing import ARFF, saved
from tests.files.mutations import archive_of

CSV = b"mass,legs,kind\n0.5,2,hen\n60.5,4,pig\n0.75,2,hen\n"
ARFF_ROWS = pd.DataFrame(
    {
        "girth (m)": [0.5, np.nan, 1.5, 2.5, 0.0],
        "rings": [12, 30.5, 7, 9, 4],
        "soil": ["wet clay", "NA", np.nan, "wet clay", "NA"],
        "wild": [0, 1, 1, 0, 0],
    }
)
X = np.array([[0.5, 0, 3, 0], [0, 0, 4, 0], [0, 0, 0, 0], [1e-3, 2, 0, 0]] * 3)
Y = np.array([1, -1, -1, 1] * 3)


@pytest.fixture
def read(tmp_path):
    def read(contents, name="rows", **options):
        (tmp_path / name).write_bytes(contents)
        return ed.read_table(tmp_path / name, **options)

    return read


@pytest.mark.parametrize("name", ["trees.arff", "trees.csv", "trees"])
@pytest.mark.parametrize("form", [bytes, lambda text: text.replace(b"\n", b"\r\n"), gzip.compress])
def test_arff(read, name, form):
    table = read(form(ARFF), name)
    pd.testing.assert_frame_equal(table.X, ARFF_ROWS)
    assert table.y.tolist() == ["oak", "elm", "oak", "elm", "oak"]
    assert "(ARFF)" in table.notes[0] and "Left out column 'seen': it holds dates or times." in table.notes


@pytest.mark.timeout(20)
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"7,?", b"7,50%", "line 13 .* does not declare"),
        (b"30.5", b"many", "line 12 .* text where a number"),
        (b"30.5,", b"", "line 12 .* one value for each"),
        (b"30.5", b"inf", "line 12, column 'rings': 'inf' is not a finite"),
        (b"{oak, elm}", b"{" + b"a," * 200 + b"b c", "line 8 .* a {list}"),
        (b"integer", b"relational", "line 4 .* is numeric"),
        (b"@DATA", b"", "come in that order"),
    ],
)
def test_a_fault_in_arff_is_located(read, old, new, message):
    with pytest.raises(ed.InputError, match=message):
        read(ARFF.replace(old, new))


@pytest.mark.parametrize("zero_based", [True, False])
@pytest.mark.parametrize("extras", [{}, {"comment": "a, b", "query_id": range(12)}])
def test_libsvm(read, tmp_path, zero_based, extras):
    table = read(saved(lambda file: dump_svmlight_file(X, Y, file, zero_based=zero_based, **extras)), "a.csv")
    assert table.X.to_numpy().tolist() == X[:, :3].tolist() and table.y.tolist() == Y.tolist()
    assert not table.named
    for_model = read_rows(str(tmp_path / "a.csv"), TableOptions(), [RidgeClassifier().fit(X, Y)])
    np.testing.assert_array_equal(for_model.X, X)


@pytest.mark.parametrize("line", [b"1 3:1 2:1", b"oak 1:2", b"1,2 1:5", b"1 1:x", b"1 99999999999:1", b"1 7"])
def test_a_fault_in_libsvm_is_located(read, line):
    with pytest.raises(ed.InputError, match="line 6 is not valid LIBSVM"):
        read(b"1 1:0.5 4:2\n" * 5 + line + b"\n" + b"2 2:1\n" * 9)


def test_times_are_not_taken_for_libsvm(read):
    assert read(b"2024-01-31 12:30,0.5,oak\n2024-02-01 09:15,1.5,elm\n").X.shape == (2, 1)
    assert read(b"12:30 0.5 oak\n09:15 1.5 elm\n").X.shape == (2, 1)


@pytest.mark.parametrize(
    "contents",
    [
        bz2.compress(CSV),
        lzma.compress(CSV),
        archive_of(
            {"farm/a.csv": CSV, "farm/README.txt": b"Hens", "__MACOSX/._a.csv": b"x", "a.names": b"x"}
        ),
        archive_of({"a.csv.gz": gzip.compress(CSV)}),
        archive_of({"a.xlsx": saved(lambda file: pd.read_csv(io.BytesIO(CSV)).to_excel(file, index=False))}),
    ],
    ids=["bz2", "xz", "zip", "zip of gzip", "zip of a workbook"],
)
@pytest.mark.parametrize("name", ["a.zip", "a.csv"])
def test_a_compressed_table(tmp_path, contents, name):
    (tmp_path / name).write_bytes(contents)
    table = read_rows(str(tmp_path / name), TableOptions())
    pd.testing.assert_frame_equal(table.X.assign(kind=table.y), pd.read_csv(io.BytesIO(CSV)))


def tar(file):
    with tarfile.open(fileobj=file, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.csv"))


def bzip2_zip(file):
    with zipfile.ZipFile(file, "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("a.csv", CSV)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (bz2.compress(CSV)[:-9], "bz2 file is damaged"),
        (lzma.compress(CSV)[:-9], "xz file is damaged"),
        (archive_of({"a.csv": CSV})[:-9], "zip is damaged"),
        (archive_of({"train.csv": CSV, "test.csv": CSV}), "'train.csv' and 'test.csv', and not one table"),
        (saved(tar), "tar archive"),
        (saved(bzip2_zip), "other than Deflate"),
    ],
    ids=["bz2", "xz", "zip", "two tables", "tar", "method"],
)
def test_an_archive_that_cannot_be_read_says_why(read, contents, message):
    with pytest.raises(ed.InputError, match=message):
        read(contents)


def test_an_empty_column_keeps_the_positions_after_it(read, tmp_path):
    table = read(b"0.37,,0.11,b\n0.52,,0.23,a\n", target="4")
    assert table.X.to_dict("list") == {"x1": [0.37, 0.52], "x3": [0.11, 0.23]} and table.y.tolist() == [
        "b",
        "a",
    ]
    for width in (2, 3):
        model = RidgeClassifier().fit(np.eye(2, width), ["a", "b"])
        assert read_rows(str(tmp_path / "rows"), TableOptions(), [model]).X.shape == (2, width)
    numbered = b"".join(b",%d,0.%d5,%d,\n" % (n, n, n % 2) for n in range(1, 9))
    assert list(read(numbered, target="4").X) == ["x3"]


@pytest.mark.parametrize("name", real_tables.LABELS)
def test_a_real_table_needs_only_the_name_of_its_label(shared, name):
    options = TableOptions(target=None if name == "adult" else real_tables.LABELS[name])
    table, (X, y) = read_rows(str(real_tables.file_of(name)), options), real_tables.load(name)
    found = table.X.dropna(axis=1, how="all")
    assert name == "adult" or list(found) == list(X)
    expected = X.astype(dict.fromkeys(X.select_dtypes("category"), object))
    pd.testing.assert_frame_equal(found.set_axis(X.columns, axis=1), expected, check_dtype=False, rtol=1e-14)
    assert table.y.tolist() == y.tolist()
