"""Estimates of the default guard's region, against exact scans."""

import numpy as np
import pytest
from sklearn.linear_model import RidgeClassifier

import edcap_dist as ed
from edcap_dist.estimation import sampler
from tests.estimation.test_estimate import results

RNG = np.random.default_rng(0)
CAUSES = RNG.normal(size=(600, 2))
# Five columns on a bent sheet.
X = np.column_stack([CAUSES, CAUSES.sum(axis=1), CAUSES[:, 0] - CAUSES[:, 1], np.tanh(CAUSES[:, 0])])
X += RNG.normal(scale=0.05, size=X.shape)
Y = np.digitize(CAUSES[:, 0], [-0.3, 1.2])
GRID = ed.Grid.from_data(X, 24)


@pytest.fixture(scope="module")
def guard():
    return ed.Guard(RidgeClassifier()).fit(X, Y)


@pytest.fixture(scope="module")
def true(guard):
    return ed.scan(guard, X, Y, grid=GRID)


def test_annealing_sizes_each_class_and_its_intervals_cover(guard, true, monkeypatch):
    runs, anneal = [], sampler._annealed_hits
    monkeypatch.setattr(sampler, "_annealed_hits", lambda *given: runs.append(1) or anneal(*given))
    reports = [ed.estimate(guard, X, Y, grid=GRID, samples=50_000, random_state=seed) for seed in range(8)]
    low, size, high = (
        np.array(
            [each.per_class[f"region_{end}"] / true.per_class["region_cells"] for each in reports], float
        )
        for end in ("low", "cells", "high")
    )
    assert len(runs) == 8 and all(each.scanned_cells <= 50_000 for each in reports)
    assert np.mean((low <= 1) & (high >= 1)) >= 0.875 and np.median(high / low) < 2.5
    assert abs(size.mean() - 1) < 0.05
    assert all(
        true.excess <= each.excess_bound and true.acceptance.share <= each.accepted_bound for each in reports
    )


def test_the_score_leads_to_the_region_without_any_rows(guard):
    sides = [(axis.low, axis.high) for axis in GRID.axes]
    near = ed.Grid([(low - (high - low) / 4, high + (high - low) / 4) for low, high in sides], 30)
    # The same cells, in a box that is 60 times as long on each axis.
    wide = ed.Grid([(low - 29.5 * (high - low), high + 29.5 * (high - low)) for low, high in sides], 1200)
    size, report = (
        near.cells - ed.scan(guard, grid=near).rejected_cells,
        ed.estimate(guard, grid=wide, samples=300_000),
    )
    assert size < report.unseen_cells / 1e6
    assert (
        size / 10 < wide.cells - report.rejected_high <= size <= wide.cells - report.rejected_low < 10 * size
    )


def test_it_gives_the_same_figures_on_any_workers_and_from_a_store(guard, cluster, tmp_path):
    options = {"grid": GRID, "samples": 30_000}
    first = results(ed.estimate(guard, X, Y, threads=1, store=tmp_path / "s", **options))
    assert results(ed.estimate(guard, X, Y, cluster=cluster, **options)) == first
    assert results(ed.estimate(guard, X, Y, threads=3, store=tmp_path / "s", **options)) == first
