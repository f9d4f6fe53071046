"""A missing feature is a value, from every source. pandas' reading is the oracle."""

import numpy as np
import pandas as pd
import pytest

from edcap_dist.core.errors import InputError
from edcap_dist.files.tables import as_table, read_table

N = 120
FRAME = pd.DataFrame(
    {
        "mass": [1.25, np.nan, 3.5, 0.75] * 30,
        "legs": [2, 4, np.nan] * 40,
        "soil": ["clay", "sand", "loam", "clay", np.nan] * 24,
        "shade": [True, False, False, True, True, np.nan] * 20,
        "deck": ["upper", np.nan, np.nan, np.nan] * 30,
        "dose": np.nan,
    }
)
KIND = pd.Series(["oak", "elm"] * 60, name="kind")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trees.csv"


@pytest.mark.parametrize("marker", ["", "?", "NA", "NaN", "#N/A"])
def test_a_file_keeps_its_missing_values_and_sparse_columns(path, marker):
    FRAME.assign(Remarks=None, kind=KIND).to_csv(path, index=False, na_rep=marker)
    table = read_table(path)
    pd.testing.assert_frame_equal(table.X, FRAME)
    assert table.dropped == 0
    assert "30 in column 'mass', 40 in column 'legs'" in table.notes[-1]


def test_dropping_leaves_sparse_columns_out_and_counts_the_rows(path):
    FRAME.assign(kind=KIND).to_csv(path, index=False)
    expected = FRAME.drop(columns=["deck", "dose"]).dropna().reset_index(drop=True)
    table = read_table(path, drop_missing=True)
    pd.testing.assert_frame_equal(table.X, expected, check_dtype=False)
    assert table.dropped == N - len(expected)
    assert as_table(FRAME.drop(columns="deck"), KIND, drop_missing=True).dropped == table.dropped


def test_parquet_and_frames_keep_theirs(path):
    FRAME.assign(kind=KIND).to_parquet(path)
    pd.testing.assert_frame_equal(read_table(path).X, FRAME)
    table = as_table(FRAME, KIND)
    pd.testing.assert_frame_equal(table.X, FRAME)
    assert table.notes == ()


def test_nullable_numbers_become_floats_and_categories_stay():
    numbers, soil = FRAME[["mass", "legs", "shade", "dose"]], FRAME["soil"].astype("category")
    nullable = numbers.astype({"mass": "Float64", "legs": "Int64", "shade": "boolean", "dose": "Int64"})
    table = as_table(nullable.assign(soil=soil), KIND)
    pd.testing.assert_frame_equal(table.X, numbers.astype(float).assign(soil=soil))


@pytest.mark.parametrize(
    "rows",
    [
        np.array([[1.5, np.nan], [2.5, 3.5]]),
        [[1.5, None], [2.5, 3.5]],
        [[1.5, pd.NA], [2.5, 3.5]],
        np.array([["1.5", "?"], ["2.5", "3.5"]]),
        np.ma.masked_equal([[1.5, 0], [2.5, 3.5]], 0),
    ],
)
def test_arrays_keep_theirs(rows):
    np.testing.assert_array_equal(as_table(rows).X.to_numpy(), [[1.5, np.nan], [2.5, 3.5]], strict=True)
    assert as_table(rows, drop_missing=True).X.to_numpy().tolist() == [[2.5, 3.5]]


def test_a_question_mark_among_a_frames_codes_is_what_the_model_saw():
    frame = pd.DataFrame({"grade": ["1", "2", "?"] * 4})
    pd.testing.assert_frame_equal(as_table(frame).X, frame)


def test_only_unreadable_values_count_as_faults(path):
    path.write_text("mass,kind\n?,oak\n1.5,elm\n,oak\ninf,elm\n2.5,oak\n")
    with pytest.raises(InputError, match=r"line 5, column 'mass': 'inf' is not a finite number\. Correct"):
        read_table(path)
