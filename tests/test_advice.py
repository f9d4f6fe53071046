import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer, load_iris, make_blobs
from sklearn.linear_model import RidgeClassifier

import edcap_dist as ed
from tests.report.models import LOW, ON_IRIS, REJECT, SPAN, X, Y, near_means


def leave_one_out(rows, labels, cells):
    located = [
        tuple(row)
        for row in np.minimum((rows - rows.min(0)) / np.ptp(rows, 0) * cells, cells - 1).astype(int)
    ]
    others = [
        [labels[j] for j, there in enumerate(located) if j != i and there == here]
        for i, here in enumerate(located)
    ]
    pairs = list(zip(labels, others, strict=True))
    return np.mean([own in rest for own, rest in pairs]), np.mean([set(rest) <= {own} for own, rest in pairs])


def test_the_advice_for_iris_is_the_finest_grid_with_enough_coverage():
    rows, labels = load_iris(return_X_y=True)
    advice = ed.advise(rows, labels)
    assert advice.cells == 7 and advice.table.coverage[7] >= 0.6 > advice.table.coverage.loc[8:].max()
    for cells, fit in advice.table.iterrows():
        assert tuple(fit) == pytest.approx(leave_one_out(rows, labels, cells))


def test_more_rows_bear_a_finer_grid():
    advised = [ed.advise(*make_blobs(rows, 3, random_state=0)).cells for rows in (100, 1000, 10_000)]
    assert advised[0] < advised[1] < advised[2]


def test_an_advised_grid_that_is_huge_is_sampled_and_says_so():
    rows, labels = load_breast_cancer(return_X_y=True)
    report = ed.scan(RidgeClassifier().fit(rows, labels), rows, labels, samples=5000, spacing="equal")
    assert report.cells == 2**30 and not report.exact and "only if its size is given" in repr(report)


def test_a_saved_grid_gives_the_same_scan(tmp_path):
    rows = pd.DataFrame(
        {"длина": X[:, 2], "site": np.array(["a", "b"])[Y % 2], "wet": X[:, 0] > 6, "one": 1.5}
    )

    def model(points):
        return (points[:, 0].astype(float) > 2.5) + (points[:, 1] == "a") * 1

    report = ed.scan(model, rows, Y)
    ed.save_grid(report.grid, file := tmp_path / "grid.json")
    assert ed.load_grid(file) == report.grid
    assert ed.Comparison({"a": report, "b": ed.scan(model, rows, Y, grid=file)}).table.excess.nunique() == 1


def test_a_sweep_shows_whether_a_ranking_holds():
    def with_a_sheet(points):
        """Also claims a slab that the centres of 4 cells miss, and that one in 5 lies in."""
        return np.where(abs((points[:, 1] - LOW[1]) / SPAN[1] - 0.9) < 0.02, 2, near_means(0.42)(points))

    models = {"small": near_means(0.35), "large": near_means(0.45), "all": near_means(9)}
    steady = ed.sweep(models, **ON_IRIS)
    assert list(steady) == [7, 10, 14, 21] and steady.holds is True
    assert steady.table.excess[10, "small"] == ed.scan(models["small"], **ON_IRIS, cells=10).excess
    shaky = ed.sweep({"large": models["large"], "sheet": with_a_sheet}, **ON_IRIS, cells=[4, 5])
    assert shaky.holds is False and "large is ahead of sheet at 5 cells an axis, and behind at 4" in repr(
        shaky
    )
    assert (
        ed.sweep({"a": near_means(9), "b": near_means(8)}, X, Y, steps=[0.5, 0.25], reject_label=REJECT).holds
        is None
    )
    with pytest.raises(ed.InputError, match="two or more"):
        ed.sweep(models, **ON_IRIS, cells=7)
