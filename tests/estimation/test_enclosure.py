"""The bound on a guard's Excess rests on these ellipsoids, so they are checked at every cell of small grids."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import chisquare
from sklearn.datasets import load_iris, load_wine
from sklearn.decomposition import PCA
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline

import edcap_dist as ed
from benchmarks import real_tables
from edcap_dist.core.options import ScanOptions
from edcap_dist.estimation.enclosure import Ellipsoid, enclosure_of
from edcap_dist.lowering.prepared import prepare

X, Y = load_iris(return_X_y=True)
WITH_TEXT = pd.DataFrame(X[:, 1:], columns=list("abc")).assign(d=np.array(list("pqr"))[np.arange(150) % 3])


class Opaque:
    """A model that does not compile."""

    classes_ = np.arange(3)

    def predict(self, rows):
        return np.digitize(np.asarray(rows)[:, 2].astype(float), [2.5, 4.9])


def every_cell(shape):
    return np.argwhere(np.ones(shape))


@pytest.mark.parametrize("seed", range(12))
def test_every_cell_of_an_ellipsoid_is_as_likely_as_promised(seed):
    rng = np.random.default_rng(seed)
    shape, width = (30, 9, 2, 1, 4), rng.integers(4, 8)
    tables = [np.outer(rng.permutation(n) ** rng.uniform(0.3, 2), rng.normal(size=width)) for n in shape[:-1]]
    tables.append(rng.normal(size=(4, width)))  # not a line
    cells = every_cell(shape)
    vectors = sum(table[column] for table, column in zip(tables, cells.T, strict=True))
    offset = rng.normal(size=width) - vectors[rng.integers(len(cells))]
    lengths = np.linalg.norm(vectors + offset, axis=1)
    radius = np.quantile(lengths, (0.002, 0.05, 0.5)[seed % 3])
    ellipsoid = Ellipsoid.around(tables, offset, radius)
    logs = ellipsoid.log_probability(cells.T.astype(float))
    assert logs[lengths <= radius].min() >= -ellipsoid.log_cells and np.exp(logs).sum() == pytest.approx(1)
    drawn = np.ravel_multi_index(ellipsoid.draw(20_000, rng).astype(int), shape)
    seen, expected = np.bincount(drawn, minlength=len(cells)), 20_000 * np.exp(logs)
    pooled = (np.append(n[expected > 5], 20_000.5 - n[expected > 5].sum()) for n in (seen, expected))
    assert chisquare(*pooled).pvalue > 1e-4


@pytest.mark.parametrize(
    ("model", "rows"),
    [
        (ed.Guard(RidgeClassifier()), X),
        (ed.Guard(RidgeClassifier(), gate="svm"), X),
        (ed.Guard(Opaque()), X),
        (ed.Guard(Opaque(), gate="gaussian"), WITH_TEXT),
        (make_pipeline(PCA(3), ed.Guard(RidgeClassifier(), log_scale=False)), X),
        (ed.EnAE(member="gaussian"), X),
    ],
    ids=["guard", "svm gates", "black box", "text", "behind PCA", "EnAE"],
)
def test_an_enclosure_holds_every_cell_that_the_model_accepts(model, rows):
    grid, table = ed.Grid.from_data(rows, 12), pd.DataFrame(rows)
    enclosure = enclosure_of(prepare(model.fit(rows, Y), grid, table, Y, ScanOptions())[0])
    cells = every_cell(grid.shape)
    points = pd.DataFrame({name: a.centres[i] for name, a, i in zip(table, grid.axes, cells.T, strict=True)})
    accepted = cells[model.predict(points if rows is WITH_TEXT else points.to_numpy()) != -1]
    assert enclosure.proposal.log_probability(accepted.T.astype(float)).min() >= -enclosure.log_cells


def test_an_ellipsoid_whose_cells_coincide_promises_nothing():
    # They differ, but not once they are measured from the centre.
    along = np.array([-1, 0, 1e-20, 1])
    assert Ellipsoid([0], [along], np.eye(1), np.array([0.5]), 2.0, np.array([[4.0]])).log_cells == np.inf


def test_gaussian_gates_are_estimated_on_a_table_with_missing_values(shared):
    rows, _, y, _ = real_tables.split("hypothyroid")
    model = ed.Guard(HistGradientBoostingClassifier(max_iter=2), gate="gaussian").fit(rows, y)
    report = ed.estimate(model, rows, y, samples=2000)
    assert 0 <= report.excess_low <= report.excess <= report.excess_bound


def test_a_model_that_may_accept_anywhere_has_no_enclosure():
    for model in (RidgeClassifier().fit(X, Y), Opaque()):
        assert (
            enclosure_of(prepare(model, ed.Grid.from_data(X, 5), pd.DataFrame(X), Y, ScanOptions())[0])
            is None
        )


def test_a_guard_in_a_wide_box_is_bounded_far_below_what_uniform_draws_allow(tmp_path):
    model, box = ed.Guard(RidgeClassifier()).fit(X[::2], Y[::2]), ed.Grid.from_data(X, 16)
    sides = [(axis.low, axis.high) for axis in box.axes]
    # The same cells, and 60 times as many beyond them on each axis.
    wide = ed.Grid([(low - 30 * (high - low), high + 30 * (high - low)) for low, high in sides], 61 * 16)
    near = ed.Grid([(low - (high - low) / 2, high + (high - low) / 2) for low, high in sides], 32)
    true = ed.scan(model, X[::2], Y[::2], grid=near).excess
    options = {"test": (X[1::2], Y[1::2]), "samples": 50_000, "details": False}
    report = ed.estimate(model, X[::2], Y[::2], grid=wide, store=tmp_path / "s", **options)
    assert true <= report.excess_bound < 1.25 * true < report.unseen_cells / 1000
    again = ed.estimate(model, X[::2], Y[::2], grid=wide, threads=3, **options)
    assert again.excess_bound == report.excess_bound
    assert ed.open_scan(tmp_path / "s").gate(max_excess=1.25 * true, min_recall=0.8)


def test_a_default_guard_on_wine_passes_a_ceiling_a_little_above_its_excess():
    rows, y = load_wine(return_X_y=True)
    test, train = np.arange(len(y)) % 4 == 0, np.arange(len(y)) % 4 > 0
    model = ed.Guard(RidgeClassifier()).fit(rows[train], y[train])
    report = ed.estimate(model, rows[train], y[train], test=(rows[test], y[test]), cells=12, samples=200_000)
    assert report.gate(max_excess=1.25 * report.excess, min_recall=0.8) and report.gate(baseline=report)
    assert not report.gate(max_excess=report.excess, min_recall=0.8)
