"""Points of the box and their distances, on axes with edges and with missing values."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import chisquare

import edcap_dist as ed
from edcap_dist.audit.diagnostics.points import DistanceMetric
from edcap_dist.core.space import Space


@pytest.fixture(scope="module")
def table():
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "income": np.round(np.exp(random.normal(8, 2, 300))),
            "age": pd.array(random.integers(18, 60, 300), "Int64"),
            "rooms": random.choice([1.0, 2.0, 5.0], 300),
            "job": random.choice(["cook", "nurse", "pilot"], 300),
        }
    )
    return table.mask(random.random(table.shape) < 0.1).assign(empty=np.nan)


@pytest.mark.parametrize("spacing", ["equal", "quantile"])
def test_every_cell_is_drawn_equally_often(table, spacing):
    grid = ed.Grid.from_data(table, 12, spacing=spacing)
    space = Space(grid, table)
    points = space.draw(np.random.default_rng(0), 4000)
    assert not space.outside(points).any()
    for column, axis in enumerate(grid.axes[:4]):
        cells = axis.locate(points[:, column]) if space.free[column] else points[:, column].astype(int)
        assert chisquare(np.bincount(cells, minlength=axis.cells)).pvalue > 1e-3
    occurs = np.isin(points[:, 0], table["income"]) | np.isnan(points[:, 0])
    assert occurs.all() == (spacing == "quantile")


def test_a_missing_value_is_outside_an_axis_without_a_cell_for_it():
    space = Space(ed.Grid([(0, 1)], 4), None)
    assert space.outside(np.array([[np.nan], [0.5], [2]]))[:, 0].tolist() == [True, False, True]


def test_distances_go_by_rank_and_a_missing_value_is_one_from_any_other(table):
    space = Space(ed.Grid.from_data(table, 1000, spacing="quantile"), table)
    places = table[["income", "age"]].astype(float).rank(method="dense") / table.nunique()[["income", "age"]]
    places = places.assign(rooms=table["rooms"] / 4).to_numpy()
    gaps, jobs = np.isnan(places), pd.factorize(table["job"])[0]
    apart = np.where(gaps[:, None] != gaps, 1, np.nan_to_num(places[:, None] - places))
    expected = np.sqrt((apart**2).sum(axis=2) + (jobs[:, None] != jobs))
    points, metric = space.points(table), DistanceMetric(space)
    np.testing.assert_allclose(metric.between(points, points), expected, atol=1e-6)
    np.testing.assert_allclose(
        metric.nearest(points[:50], points[50:])[1], expected[:50, 50:].min(axis=1), atol=1e-6
    )
    np.testing.assert_array_equal(space.at(space.unit(points)), points)
