"""`as_table` checks what a model was fitted on without changing it."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from edcap_dist.core.errors import InputError
from edcap_dist.files.tables import as_table

X = np.random.default_rng(2).normal(size=(6, 3))
Y = np.array([4, -1, 4, 7, 7, -1])


def changed(values, place, value, dtype=float):
    values = np.array(values, dtype)
    values[place] = value
    return values


@pytest.mark.parametrize(
    "form", [np.array, np.ndarray.tolist, scipy.sparse.csr_array, lambda X: X.astype(object)]
)
def test_arrays_lists_and_sparse_matrices(form):
    table = as_table(form(X), Y[:, None])
    np.testing.assert_array_equal(table.X.to_numpy(), X, strict=True)
    np.testing.assert_array_equal(table.y.to_numpy(), Y, strict=True)
    assert (table.named, table.notes) == (False, ())


def test_a_frame_keeps_its_labels_order_and_types():
    frame = pd.DataFrame(
        {
            "id": np.int32(range(6)),
            " Dose": np.float32(X[:, 0]),
            "region": ["NA", "EU", "eu "] * 2,
            "code": ["1", "2"] * 3,
            "engine": ["1.5L", "2.0L"] * 3,
            "slot": ["08:00", "12:30"] * 3,
            "soil": pd.Categorical([3, 5] * 3),
            "shade": [True, False] * 3,
        }
    )
    given = frame.set_axis([9, 8, 7, 6, 5, 4])
    table = as_table(given, pd.Series(["1", "NA", "x"] * 2))
    pd.testing.assert_frame_equal(table.X, frame)
    assert table.y.tolist() == ["1", "NA", "x"] * 2
    assert table.named
    assert table.notes == ("The model takes column 'id', so it is scanned, although it looks like an ID.",)
    assert list(given.index) == [9, 8, 7, 6, 5, 4]


def test_labels_that_are_not_all_strings_are_kept_but_are_no_names():
    table = as_table(pd.DataFrame(X, columns=[5, "b", 5]))
    assert (list(table.X), table.named, table.y) == ([5, "b", 5], False, None)


def test_a_list_of_numbers_and_words():
    table = as_table([[1.5, "red", 2], [2.5, "blue", 3]], ["a", "b"])
    assert table.X.to_dict("list") == {"x1": [1.5, 2.5], "x2": ["red", "blue"], "x3": [2, 3]}


@pytest.mark.parametrize(
    ("features", "labels", "message"),
    [
        (
            changed(X, (2, 0), -np.inf),
            Y,
            r"row 2 \(counting from 0\), column 0 .*'-inf' is not a finite number",
        ),
        (changed(X, (2, 2), "low", object), Y, "row 2 .*column 2 .*'low' is not a number"),
        (pd.DataFrame(changed(X, (2, 1), np.inf), list("uvwxyz"), list("abc")), Y, "index 'w', column 'b'"),
        (X, changed(Y, 2, np.nan), "row 2 .*y: the value is missing"),
        (X, changed(Y, 2, None, object), "row 2 .*y: the value is missing"),
        (X, changed(Y, 2, "seven", object).tolist(), "row 2 .*y: 'seven' is not a number"),
    ],
)
def test_an_unusable_value_is_located_or_dropped(features, labels, message):
    with pytest.raises(InputError, match=f"{message}.*drop_missing=True"):
        as_table(features, labels)
    table = as_table(features, labels, drop_missing=True)
    np.testing.assert_array_equal(table.X.to_numpy(), np.delete(X, 2, axis=0), strict=True)
    assert table.y.tolist() == np.delete(Y, 2).tolist()
    assert table.notes[-1].startswith("Dropped 1 row")


@pytest.mark.parametrize(
    ("features", "labels", "message"),
    [
        (X, Y[:5], "X has 6 rows but y has 5 labels"),
        (X[:, 0], Y, r"not \(6,\).*reshape\(-1, 1\)"),
        (X.reshape(6, 3, 1), Y, "flattens"),
        (X[:0], Y[:0], "no rows"),
        ([], [], "no rows"),
        (X[:, :0], Y, "no columns"),
        ([[1, 2], [3]], [0, 1], "row 1 .* has 1 value, but the first has 2"),
        ("trees.csv", None, "must be a plain array"),
        (X, "kind", "y must be a plain array"),
        (X, np.eye(6), "one-hot"),
        (X, X[:, 0], "measurements"),
        (X, ["a", "b", "a", 1, "a", "b"], "row 3 .*1 is not text"),
        (X * 1j, Y, "neither numbers nor text"),
        (np.full((6, 2), np.nan), Y, "no values"),
        (pd.DataFrame({"sown": pd.date_range("2024-01-01", periods=6, tz="UTC")}), Y, "'sown'.*dates"),
    ],
)
def test_faulty_input(features, labels, message):
    with pytest.raises(InputError, match=message):
        as_table(features, labels)
