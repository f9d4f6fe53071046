"""Which column is the target, which are features, and how the labels are spelt."""

import numpy as np
import pandas as pd
import pytest

from edcap_dist.core.errors import InputError
from edcap_dist.files.tables import read_table

N = 60
RNG = np.random.default_rng(1)
SIZE = RNG.normal(size=N).round(4)
UNIQUE = RNG.permutation(100_000)[:N]
KIND = ["ash", "elm", "oak"] * 20


@pytest.fixture
def read(tmp_path):
    def read(columns, header=True, **options):
        pd.DataFrame(columns).to_csv(tmp_path / "trees.csv", index=False, header=header)
        return read_table(tmp_path / "trees.csv", **options)

    return read


def test_columns_by_name_or_position_in_the_order_given(read):
    columns = {"kind": KIND, "Girth": SIZE, "height": SIZE * 2, "age": UNIQUE}
    table = read(columns, target=" KIND", features=["4", "girth"])
    assert table.X.to_dict("list") == {"age": list(UNIQUE), "Girth": list(SIZE)}
    assert list(table.X) == ["age", "Girth"]
    assert table.y.tolist() == KIND
    assert "Left out column 'height': not among the features asked for." in table.notes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "knd"}, "no column 'knd'.*1 to 3.*'ph', 'PH' and 'kind'"),
        ({"target": "0"}, "no column '0'"),
        ({"features": ["4"]}, "no column '4'"),
        ({"features": ["Ph"]}, "could mean the columns 'ph' and 'PH'"),
        ({"features": ["ph", "1"]}, "'ph' is given twice"),
        ({"features": ["kind"], "target": "3"}, "as the target and as a feature"),
        ({"features": []}, "no feature column"),
        ({"sheet": "1"}, "is for workbooks"),
        ({"target": "ph"}, "'ph' holds measurements"),
    ],
)
def test_bad_options(read, options, message):
    with pytest.raises(InputError, match=message):
        read({"ph": SIZE, "PH": SIZE, "kind": KIND}, **options)


@pytest.mark.parametrize(
    ("title", "values"),
    [
        ("id", UNIQUE),
        ("Patient_ID", np.repeat(UNIQUE[:30], 2)),
        ("Unnamed: 0", range(N)),
        ("No.", range(101, 101 + N)),
        ("X", range(1, N + 1)),
        ("sample", np.sort(UNIQUE)),
        ("tag", [f"T-{n}" for n in UNIQUE]),
        ("date", 20240100 + np.arange(N) % 28 + 1),
    ],
)
def test_identifiers_are_left_out_unless_asked_for(read, title, values):
    columns = {title: values, "size": SIZE, "kind": KIND}
    table = read(columns)
    assert list(table.X) == ["size"]
    assert table.notes[1].startswith(f"Left out column {title!r}")
    table = read(columns, features=[title, "size"])
    assert table.X[title].tolist() == list(values)
    assert table.notes[1].startswith(f"Kept column {title!r}")


@pytest.mark.parametrize(
    ("title", "values", "doubtful"),
    [
        ("age", range(1, N + 1), True),
        ("income", np.sort(UNIQUE), True),
        ("price", UNIQUE, True),
        ("store_id", [1, 2, 3, 4] * 15, True),
        ("index", np.sort(SIZE), False),
        ("acid", SIZE, False),
        ("time", np.arange(N) // 2, False),
    ],
)
def test_sorted_or_unique_features_are_kept(read, title, values, doubtful):
    table = read({title: values, "size": SIZE, "kind": KIND})
    assert table.X[title].tolist() == list(values)
    assert any(note.startswith("Kept column") for note in table.notes) == doubtful


def test_without_a_header_only_row_numbers_are_left_out(read):
    assert list(read({"a": RNG.permutation(N) + 1, "b": SIZE, "c": KIND}, header=False).X) == ["x2"]
    assert list(read({"a": range(1950, 1950 + N), "b": SIZE, "c": KIND}, header=False).X) == ["x1", "x2"]


@pytest.mark.parametrize(
    ("columns", "header", "message"),
    [
        ({"kind": KIND, "size": SIZE}, True, "does not look like labels.*may be in column 'kind'"),
        ({"size": SIZE, "price": UNIQUE}, True, "does not look like labels: it has 60 different values"),
        ({"size": SIZE, "age": np.arange(N) % 25 + 30}, True, "does not look like labels: it has 25"),
        ({"kind": KIND, "size": SIZE, "year": [2007, 2008, 2009] * 20}, True, "'year'.*or in column 'kind'"),
        ({"class": [0, 1] * 30, "size": SIZE, "soil": KIND}, True, "'soil'.*or in column 'class'"),
        ({"a": [1, 2] * 30, "b": SIZE, "c": [1, 2, 3, 4, 5] * 12}, False, "or in column 1"),
        ({"size": SIZE, "legs": [2, 4] * 30, "animal": [None] * N}, True, "'animal'.*no values"),
        ({"size": SIZE, "legs": [2, 4] * 30, "site": ["north"] * N}, True, "'site'.*or in column 'legs'"),
    ],
)
def test_a_doubtful_target_is_asked_for(read, columns, header, message):
    with pytest.raises(InputError, match=f"{message}.*--target"):
        read(columns, header)


@pytest.mark.parametrize(
    "columns",
    [
        {"soil": KIND, "size": SIZE, "died": [0, 1] * 30},
        {"soil": KIND, "size": SIZE, "Class": [1, 2, 3, 4] * 15},
        {"type": KIND, "size": SIZE, "label_id": [10, 200, 3000] * 20},
        {"size": SIZE, "kind": ["oak"] * N},
        {"x": SIZE, "y": [0, 1, 2] * 20, "colour": KIND},
        {"size": SIZE, "digit": ["1", "2", "3"] * 19 + ["other"] * 3},
        {"size": SIZE, "healthy": [True, False] * 30},
    ],
)
def test_a_plain_last_column_is_the_target(read, columns):
    *features, target = columns
    table = read(columns)
    assert list(table.X) == features
    pd.testing.assert_series_equal(table.y, pd.Series(columns[target], name=target))


@pytest.mark.parametrize(
    ("written", "classes", "expected"),
    [
        ([1, 2], ["1", "2"], ["1", "2"]),
        (["1.0", "2.0"], np.array([1, 2, 3]), [1, 2]),
        ([1, 0], [0.0, 1.0], [1.0, 0.0]),
        ([1, 0], [False, True], [True, False]),
        (["TRUE", "FALSE"], ["False", "True"], ["True", "False"]),
        (["01", "1"], ["1", "01"], ["01", "1"]),
        (["OAK", "elm "], [" Oak", "Elm"], [" Oak", "Elm"]),
        (["a", "A"], ["A", "a"], ["a", "A"]),
        (["NA", "EU"], ["EU", "NA"], ["NA", "EU"]),
        (["7", "other"], ["7", "other"], ["7", "other"]),
    ],
)
def test_labels_take_the_spelling_of_the_classes(read, written, classes, expected):
    labels = read({"size": SIZE, "out": written * 30}, classes=classes).y.tolist()
    assert [(type(label), label) for label in labels] == [(type(label), label) for label in expected * 30]


def test_classes_settle_or_question_the_target(read):
    columns = {"kind": KIND, "size": SIZE, "zone": [7, 8, 9] * 20}
    assert read(columns, classes=[7, 8, 9]).y.name == "zone"
    with pytest.raises(InputError, match=r"'zone', does not match.*line 2 has.*may be in column 'kind'"):
        read(columns, classes=["ash", "elm", "oak"])
    with pytest.raises(InputError, match=r"does not match the model's classes.*line 4 has 'oak'"):
        read(columns, target="kind", classes=["ash", "elm"])
    with pytest.raises(InputError, match="line 2 has 'ash'"):
        read(columns, target="kind", classes=["Ash", "ASH", "elm", "oak"])


def test_without_labels(read):
    columns = {"id": range(N), "size": SIZE, "legs": [2, 4] * 30}
    table = read(columns, labelled=False)
    assert (list(table.X), table.y) == (["size", "legs"], None)
    assert list(read(columns, labelled=False, target="legs").X) == ["size"]


def test_a_label_with_one_row_gets_a_note(read):
    assert "'oka'" in read({"size": SIZE, "kind": [*KIND[:-1], "oka"]}).notes[-1]


def test_penguins(shared):
    path = shared / "tables" / "penguins.csv"
    with pytest.raises(InputError, match=r"'year'.*'species'.*--target"):
        read_table(path)
    whole = pd.read_csv(path).drop(columns="species")
    pd.testing.assert_frame_equal(read_table(path, target="species").X, whole)
    expected = pd.read_csv(path).dropna().reset_index(drop=True)
    table = read_table(path, target="species", drop_missing=True)
    assert table.y.tolist() == expected.pop("species").tolist()
    pd.testing.assert_frame_equal(table.X, expected, check_dtype=False)
