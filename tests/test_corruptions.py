"""Each kind of corruption makes the change that it is named for, and no other."""

import numpy as np
import pandas as pd
import pytest

from edcap_dist.core.corruptions import KINDS, Corruptions


@pytest.fixture(scope="module")
def rows():
    """Any two of the first three columns identify a row, and their ranges are apart."""
    random, count = np.random.default_rng(0), 60
    return pd.DataFrame(
        {
            "age": 20 + random.permutation(count),
            "income": random.uniform(1000, 2000, count),
            "score": random.uniform(0.1, 0.2, count),
            "children": random.integers(0, 3, count),
            "city": pd.Categorical(random.choice(["Ayr", "Bath", "Cork"], count)),
            "job": random.choice(np.array(["cook", "nurse", None]), count),
            "member": random.random(count) < 0.5,
        }
    )


def changes(rows, made):
    """For each corrupted row, the values before and after in the columns where it differs from the nearest row."""
    real = rows.astype(object).fillna("none").to_numpy()
    for row in made.astype(object).fillna("none").to_numpy():
        source = real[((real != row) * [5, 5, 5, 1, 1, 1, 1]).sum(axis=1).argmin()]
        yield {name: pair for name, *pair in zip(rows, source, row, strict=True) if pair[0] != pair[1]}


def test_each_kind_makes_its_own_change(rows):
    made = Corruptions(rows).by_kind()
    assert tuple(made) == KINDS
    numeric = {"age", "income", "score"}
    single = {}
    for kind in ("one cell", "unit", "sentinel", "missing", "unseen level"):
        found = list(changes(rows, made[kind]))
        assert {len(each) for each in found} == {1}
        single[kind] = [(name, *pair) for each in found for name, pair in each.items()]
    assert {(name, round(new / old, 6)) for name, old, new in single["unit"]} == {
        (name, factor) for name in numeric for factor in (100, 0.01)
    }
    assert {(name, new) for name, _, new in single["sentinel"]} == {
        (name, value) for name in numeric for value in (-1, -999, 9999)
    }
    assert {(name, new) for name, _, new in single["missing"]} == {(n, "none") for n in rows if n != "job"}
    assert {name for name, _, new in single["unseen level"] if new not in set(rows[name])} == {"city", "job"}
    for name, _, new in single["one cell"]:
        assert rows[name].min() <= new <= rows[name].max() if name in numeric else new in set(rows[name])
    swapped = made["swap"][sorted(numeric)].to_numpy()
    assert {tuple(sorted(row)) for row in swapped} <= {tuple(sorted(r)) for r in rows[sorted(numeric)].values}
    assert not ((swapped[:, 0] > 1) & (swapped[:, 0] < 100) & (swapped[:, 1] > 100)).any()
    for kind in ("shuffled", "bad join"):
        assert all(made[kind][name].isin(rows[name]).all() for name in numeric)
        assert np.mean([bool(each) for each in changes(rows, made[kind])]) > 0.9


def test_columns_keep_their_types_where_the_values_allow(rows):
    made = Corruptions(rows).by_kind()
    for kind in ("shuffled", "bad join", "one cell", "sentinel"):
        assert made[kind].dtypes.equals(rows.dtypes)


def test_the_same_values_give_the_same_rows_and_another_seed_does_not(rows):
    numbers = rows[["age", "income", "children"]]
    first, bare = (Corruptions(each).by_kind() for each in (numbers, pd.DataFrame(numbers.to_numpy())))
    assert all(np.array_equal(first[kind], bare[kind], equal_nan=True) for kind in first)
    assert not first["shuffled"].equals(Corruptions(numbers, seed=1).by_kind()["shuffled"])


def test_a_row_that_did_not_change_is_left_out():
    zeros = pd.DataFrame({"a": np.zeros(5), "b": np.zeros(5)})
    assert list(Corruptions(zeros).by_kind()) == ["missing"]
