"""The models of a comparison may differ in classes and columns, and their stored labels share one named coding."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression

import edcap_dist as ed

X, Y = load_iris(return_X_y=True, as_frame=True)
Y = pd.Series(np.array(["<=small", "mid size", ">small"])[Y])
FULL = LogisticRegression(max_iter=500).fit(X, Y)
PART = LogisticRegression().fit(X.iloc[50:, [3, 1]], Y[50:])


class Reordered:
    classes_, feature_names_in_ = FULL.classes_[::-1], FULL.feature_names_in_

    def predict(self, rows):
        return FULL.predict(rows)


def labels_of(store, name):
    return xr.open_zarr(store, group=name, consolidated=False).labels


def predicted(model, grid):
    points = pd.MultiIndex.from_product([axis.centres for axis in grid.axes], names=grid.names).to_frame()
    return model.predict(points[model.feature_names_in_]).tolist()


@pytest.mark.parametrize("one_by_one", [False, True])
def test_a_code_means_the_same_for_every_model(one_by_one, tmp_path):
    models, store = {"part": PART, "full": FULL, "reordered": Reordered()}, tmp_path / "s"
    if one_by_one:
        ed.compare({"part": PART}, X, grid=ed.Grid.from_data(X, 5), store=store, details=False)
    for _ in range(2):
        compared = ed.compare(models, X, None if one_by_one else Y, cells=5, store=store, details=False)
    assert labels_of(store, "full").equals(labels_of(store, "reordered"))
    meanings = labels_of(store, "full").attrs["classes"]
    for name, model in models.items():
        labels = labels_of(store, name)
        assert [meanings[code] for code in labels.values.ravel()] == predicted(model, compared[name].grid)
        assert labels.attrs["rejected"] == labels_of(store, "part").attrs["rejected"]
    assert not any(report.damaged_shards for report in ed.open_scan(store, verify=True).values())
    assert one_by_one or "lacks class '<=small'" in " ".join(compared["part"].notes)


def test_a_label_that_no_model_has_is_still_refused():
    with pytest.raises(ed.InputError, match="'huge', which is not one of the classes"):
        ed.compare({"part": PART, "full": FULL}, X, Y.replace("mid size", "huge"), cells=3)


def test_the_codes_are_named_by_the_cf_conventions(tmp_path):
    ed.scan(FULL, X, cells=3, store=tmp_path / "scan", details=False)
    ed.diff(PART, FULL, X, cells=3, store=tmp_path / "diff", details=False)
    scan, diff = (labels_of(tmp_path / name, None).attrs for name in ("scan", "diff"))
    assert scan["flag_values"] == [0, 1, 2, 3, 255]
    assert scan["flag_meanings"] == "lt_eq_small gt_small mid_size rejected not_scanned"
    assert diff["flag_meanings"].split()[:2] == ["gt_small_to_lt_eq_small", "gt_small_to_gt_small"]
