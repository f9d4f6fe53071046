"""Axes with edges and with a cell for missing values, and the advisor's choice between the kinds of grid."""

import json

import numpy as np
import pandas as pd
import pytest
import xarray
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_iris

import edcap_dist as ed

RANDOM = np.random.default_rng(0)
ROWS = pd.DataFrame(
    {
        "gain": np.where(RANDOM.random(400) < 0.9, 0, RANDOM.lognormal(8, 1, 400)),
        "age": RANDOM.integers(17, 160, 400),
        "band": pd.cut(RANDOM.random(400), 3),
    }
)
LABELS = (ROWS.gain > 0).astype(int)


class Rule:
    feature_names_in_, classes_ = np.array(ROWS.columns), np.array([0, 1])

    def predict(self, rows):
        return (~(rows.gain <= 0)).to_numpy().astype(int)


@given(
    st.lists(st.integers(-3, 3) | st.integers(-(10**6), 10**6), min_size=1, max_size=80), st.integers(1, 30)
)
def test_a_quantile_cell_is_labelled_at_the_median_of_its_rows(values, cells):
    column = np.array(values)[:, None] + 0.5
    grid = ed.Grid.from_data(column, cells, spacing="quantile")
    [axis], located = grid.axes, grid.locate(column)[:, 0]
    assert axis.cells <= max(cells, 2) and sorted(set(located)) == list(range(axis.cells))
    for cell, value in enumerate(axis.centres):
        held = sorted(column[located == cell, 0])
        assert value == held[(len(held) - 1) // 2]
    assert ed.Grid.from_records(grid.to_records()) == grid


def test_a_spike_has_its_own_cell_and_the_other_rows_share_the_rest():
    column = np.append(np.zeros(9000), RANDOM.normal(size=1000))[:, None]
    grid = ed.Grid.from_data(column, 12, spacing="quantile")
    located = grid.locate(column)[:, 0]
    rows = np.bincount(located)
    assert rows[located[0]] == 9000 and len(rows) >= 11 and np.sort(rows)[-2] <= 100


def test_a_mistyped_value_adds_a_cell_and_moves_no_other():
    typo = ROWS.assign(age=[4400, *ROWS.age.iloc[1:]])
    clean, dirty = (ed.advise(each, LABELS).grid.axes[1] for each in (ROWS, typo))
    assert dirty.values == (*clean.values, 4400)


def test_a_grid_takes_edges_and_missing_values(tmp_path):
    grid = ed.Grid({"a": None, "b": (0, 1)}, 2, edges={"a": [0, 1, 10, 100]}, missing=["a", 1])
    assert np.array_equal(grid.axes[0].centres, [0.5, 5.5, 55, np.nan], equal_nan=True)
    assert np.array_equal(grid.axes[1].centres, [0.25, 0.75, np.nan], equal_nan=True)
    rows = [[0, 1], [1, np.nan], [100, 0.5], [np.nan, 0.4], [101, -1]]
    assert grid.locate(rows).tolist() == [[0, 1], [1, 2], [2, 1], [3, 0], [-1, -1]]
    ed.save_grid(grid, file := tmp_path / "grid.json")
    assert ed.load_grid(file) == grid and json.loads(file.read_text())["format_version"] == 2


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"edges": {"a": [1, 1, 2]}}, "rising"),
        ({"edges": {"a": [1]}}, "rising"),
        ({"edges": {"a": [0, np.inf]}}, "finite"),
        ({"edges": {"a": "wide"}}, "finite"),
        ({"edges": {"c": [0, 1]}}, "edges names 'c'"),
        ({"missing": ["c"]}, "missing names 'c'"),
        ({"edges": {"a": [0, 1]}, "levels": {0: [1]}}, "both levels and edges"),
    ],
)
def test_wrong_edges_are_named(keywords, message):
    with pytest.raises(ed.InputError, match=message):
        ed.Grid({"a": (0, 1)}, 2, **keywords)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda x: np.where(x < 5.8, 0.5, x), "have 0.5 in x1"),
        (lambda x: np.round(x * 100), "x1 holds whole numbers"),
        (lambda x: np.exp(3 * x), "would share one of"),
    ],
)
def test_equal_cells_are_advised_only_where_they_describe_the_rows(change, reason):
    rows, labels = load_iris(return_X_y=True)
    assert ed.advise(rows, labels).grid == ed.Grid.from_data(rows, 7)
    rows[:, 0] = change(rows[:, 0])
    advice = ed.advise(rows, labels)
    assert advice.spacing == "quantile" and reason in repr(advice)
    assert all(
        set(axis.centres) == set(column) for axis, column in zip(advice.grid.axes, rows.T, strict=True)
    )


def test_either_kind_can_be_asked_for():
    advised = ed.advise(ROWS, LABELS)
    assert ed.scan(Rule(), ROWS, LABELS).grid == advised.grid
    assert ed.scan(Rule(), ROWS, LABELS, spacing="equal").grid == ed.Grid.from_data(ROWS, advised.cells)
    assert not ed.scan(Rule(), ROWS, LABELS, cells=5).grid.has_edges
    coarse = ed.scan(Rule(), ROWS, LABELS, cells=5, spacing="quantile")
    assert coarse.grid.is_quantile and coarse.grid.shape == (5, 5, 3) and coarse.deficit == 0


@pytest.mark.parametrize("estimate", [False, True])
def test_a_store_supplies_its_grid(tmp_path, estimate):
    store = tmp_path / "store"
    first = ed.scan(Rule(), ROWS, LABELS, cells=4, store=store, estimate=estimate)
    again = ed.scan(Rule(), ROWS, LABELS, store=store, estimate=estimate)
    assert again.grid == first.grid and again.excess == first.excess and "that of the store" in repr(again)
    with pytest.raises(ed.InputError, match="other data"):
        ed.scan(Rule(), ROWS[1:], LABELS[1:], store=store, estimate=estimate)


def test_a_store_with_edges_and_missing_values_opens_in_xarray(tmp_path):
    rows = ROWS.assign(gain=ROWS.gain.mask(ROWS.age < 20), band=ROWS.band.astype(str).mask(ROWS.age > 150))
    report = ed.scan(Rule(), rows, Rule().predict(rows), store=tmp_path / "store")
    stored = xarray.open_zarr(tmp_path / "store")
    assert stored.format_version == 2 and stored.gain.edges == list(report.grid.axes[0].edges)
    assert np.isnan(stored.gain[-1]) and stored.band[-1] == "(missing)"
    cells = stored.labels.to_dataframe().reset_index()
    assert len(cells) == report.cells and np.array_equal(cells.labels, Rule().predict(cells))
    assert ed.open_scan(tmp_path / "store").grid == report.grid


def test_advised_equal_cells_give_way_to_quantiles_for_a_model_that_they_cannot_carry():
    rows, labels = load_iris(return_X_y=True)

    def needs_whole_millimetres(points):
        return np.where(np.isclose(points, points.round(1)).all(axis=1), points[:, 2] > 2.5, -1)

    arguments = needs_whole_millimetres, rows, (labels > 0).astype(int)
    report = ed.scan(*arguments, reject_label=-1)
    assert report.grid.is_quantile and report.agreement == 1 and "only 0% of the rows" in repr(report)
    assert not ed.scan(*arguments, reject_label=-1, spacing="equal").is_carried


def test_the_advised_quantile_grid_gets_finer_for_a_model_that_knows_an_exact_relation():
    minutes = np.random.default_rng(0).permutation(3000)
    rows = np.c_[minutes, minutes + np.arange(3000) % 2 * 10_000]

    def related(points):
        return np.where((points[:, 1] - points[:, 0]) % 10_000 == 0, 0, -1)

    report = ed.scan(related, rows, [0] * 3000, reject_label=-1)
    assert report.grid.shape == (3000, 3000) and report.agreement == 1 and "With fewer, only" in repr(report)
