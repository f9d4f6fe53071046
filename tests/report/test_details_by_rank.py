"""Counter-examples and pictures on grids with edges and missing values."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import rankdata

import edcap_dist as ed
from edcap_dist.store.findings import REJECTED

RANDOM = np.random.default_rng(0)
ROWS = pd.DataFrame(
    {
        "income": RANDOM.lognormal(8, 2, 400).round(),
        "site": pd.Series(RANDOM.choice(["a", "b"], 400)).mask(RANDOM.random(400) < 0.1),
    }
)
# Debt follows income and is missing where that is lowest, so most combinations of the two are far from every row.
ROWS.insert(1, "debt", (ROWS.income * RANDOM.uniform(1, 1.2, 400)).round().mask(ROWS.income < 200))
MIDDLE = ROWS.income.median()


def lender(points):
    income, debt = points[:, :2].astype(float).T
    return np.where(pd.isna(points[:, 2]), "none", np.where(np.isnan(debt) | (income < MIDDLE), "no", "yes"))


@pytest.fixture(scope="module", params=["quantile", "equal"])
def report(request):
    grid = ed.Grid.from_data(ROWS, 400 if request.param == "quantile" else 40, spacing=request.param)
    labels = np.where(ROWS.income < MIDDLE, "no", "yes")
    return ed.scan(lender, ROWS, labels, grid=grid, reject_label="none")


def test_counterexamples_have_values_that_occur_and_distances_by_rank(report):
    examples = report.counterexamples(100)
    points = examples[list(ROWS)]
    assert lender(points.to_numpy()).tolist() == examples["class"].tolist() and points.debt.isna().any()
    squares = (points.site.to_numpy()[:, None] != ROWS.site.to_numpy()).astype(float)
    for name in ("income", "debt"):
        values = ROWS[name].dropna().sort_values()
        if report.grid.has_edges:
            assert points[name].dropna().isin(values).all()
        places = (rankdata(values) - 0.5) / len(values) if report.grid.has_edges else values / np.ptp(values)
        own, others = (np.interp(each[name], values, places) for each in (points, ROWS))
        apart = np.isnan(own)[:, None] != np.isnan(others)
        squares += np.nan_to_num(own[:, None] - others) ** 2 + apart
    np.testing.assert_allclose(examples.distance, np.sqrt(squares.min(axis=1)), atol=0.02)


def test_a_slice_gives_missing_values_the_last_step_and_spaces_the_others_by_rank(report):
    incomes, debts, sites = report.details.steps
    [planes] = (np.frombuffer(each.planes, np.uint8) for each in report.details.slices if each.label == 1)
    by_debt, by_site, _ = np.split(planes, [incomes * debts, incomes * (debts + sites)])
    by_debt, by_site = by_debt.reshape(incomes, debts), by_site.reshape(incomes, sites)
    assert not by_debt[:, -1].any() and (by_site[:, -1] == REJECTED).all() and (by_site[:, :-1] < 2).all()
    assert by_debt[:, :-1].mean() == pytest.approx(0.5 if report.grid.has_edges else 1, abs=0.04)


def test_a_volume_has_its_share_of_missing_values(report):
    debts, cells = report.details.steps[1], report.grid.axes[1].cells
    no, yes = (np.frombuffer(each.points, np.uint8).reshape(-1, 3)[:, 1] for each in report.details.volumes)
    missing = [np.mean(each >= 256 - 256 / debts) for each in (no, yes)]
    # Class "no" has every point without a debt, and of the others those with a low income.
    low = 0.5 if report.grid.has_edges else (MIDDLE - ROWS.income.min()) / np.ptp(ROWS.income)
    assert missing == [pytest.approx(1 / (1 + low * (cells - 1)), rel=0.4), 0]
