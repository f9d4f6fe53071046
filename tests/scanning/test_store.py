import json

import numpy as np
import pandas as pd
import pytest
import xarray
import zarr
from sklearn.datasets import load_iris, load_wine
from sklearn.linear_model import RidgeClassifier
from sklearn.svm import SVC

import edcap_dist as ed
from edcap_dist.store import labels as labels_module
from edcap_dist.store import ledger
from tests.oracles import files_in

X, Y = load_iris(return_X_y=True)
RIDGE = RidgeClassifier().fit(X, Y)


@pytest.mark.filterwarnings("error")
def test_xarray_sees_feature_names_and_the_users_units(tmp_path):
    table, y = load_wine(return_X_y=True, as_frame=True)
    table = table[["alcohol", "od280/od315_of_diluted_wines", "proline"]]
    model = RidgeClassifier().fit(table, y.map({0: "barolo", 1: "grignolino", 2: "barbera"}))
    ed.scan(model, table, model.predict(table), cells=[4, 5, 6], store=tmp_path / "s", shard_cells=7)
    store = xarray.open_zarr(tmp_path / "s")
    assert store.labels.dims == ("alcohol", "od280_od315_of_diluted_wines", "proline")
    assert [store[name].long_name for name in store.labels.dims] == list(table)
    np.testing.assert_allclose(store.alcohol, [11.505, 12.455, 13.405, 14.355])
    cells = store.labels.to_dataframe().reset_index()
    predicted = model.predict(cells.iloc[:, :3].set_axis(list(table), axis=1))
    assert [store.classes[label] for label in cells.labels] == predicted.tolist()
    assert store.format_version == 1
    labels = zarr.open_array(tmp_path / "s" / "labels", mode="r")
    assert labels.fill_value == 255 and [type(c).__name__ for c in labels.compressors] == [
        "ZstdCodec",
        "Crc32cCodec",
    ]


def test_awkward_names_stay_inside_the_store(tmp_path):
    names = ["../up", "labels", "a", "A", "zarr.json", "", "温度\n[red]", "x" * 400]
    models = dict.fromkeys(["../m", "m", "M"], lambda x: (x[:, 0] > 0.5) * 1)
    ed.compare(models, grid=ed.Grid([(0, 1)] * 8, 2, names=names), store=tmp_path / "s")
    assert [path.name for path in tmp_path.iterdir()] == ["s"]
    store = xarray.open_zarr(tmp_path / "s", group="M_3", consolidated=False)
    assert [store[name].long_name for name in store.labels.dims] == names
    assert list(ed.open_scan(tmp_path / "s")) == list(models)


def test_a_store_gives_the_report_back_without_model_or_data(tmp_path):
    report = ed.scan(RIDGE, X, Y, cells=7, test=(X, Y), store=tmp_path / "s")
    opened = ed.open_scan(tmp_path / "s")
    assert opened.to_dict() == report.to_dict() | {"seconds": None, "compile_seconds": None}
    results = pd.read_parquet(tmp_path / "s" / "records" / "results.parquet").set_index("class")
    pd.testing.assert_frame_equal(results, report.per_class)


def test_past_the_disk_budget_counts_alone_are_kept(tmp_path):
    report = ed.scan(RIDGE, X, Y, cells=7, store=tmp_path / "s", disk_budget_gb=1e-6)
    assert "disk budget" in report.notes[0] and not (tmp_path / "s" / "labels").exists()
    assert ed.open_scan(tmp_path / "s").excess == ed.scan(RIDGE, X, Y, cells=7).excess


def test_more_axes_than_zarr_can_store(tmp_path):
    grid = ed.Grid([(0, 1)] * 70, [4] + [1] * 69)
    report = ed.scan(lambda x: x[:, 0] > 0.3, grid=grid, store=tmp_path / "s")
    assert report.per_class.region_cells.tolist() == [1, 3]


def test_300_classes_are_stored_in_16_bits(tmp_path):
    ed.scan(
        lambda x: x[:, 0].astype(int), grid=ed.Grid([(0, 300)], 300), classes=range(300), store=tmp_path / "s"
    )
    assert xarray.open_zarr(tmp_path / "s").labels.values.tolist() == list(range(300))


@pytest.mark.parametrize("classes", [254, 255])
def test_rejected_is_never_taken_for_not_scanned(classes, tmp_path):
    grid = ed.Grid([(0, classes + 1)], classes + 1)
    options = {"classes": range(classes), "reject_label": classes, "store": tmp_path}
    ed.scan(lambda x: x[:, 0].astype(int), grid=grid, **options)
    labels = zarr.open_array(tmp_path / "labels", mode="r")
    assert labels[:].tolist() == list(range(classes + 1)) and labels.fill_value > classes
    assert ed.open_scan(tmp_path, verify=True).damaged_shards == 0


NUDGED = X.copy()
NUDGED[5, 0] += 1e-6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": RidgeClassifier(alpha=1.001).fit(X, Y)}, "another model"),
        ({"model": SVC().fit(X, Y)}, "another model"),
        ({"X": NUDGED}, "other data"),
        ({"y": np.roll(Y, 1)}, "other data"),
        ({"cells": 8}, r"another grid \(7\^4 = 2,401 cells there, 8\^4"),
        ({"X": X * [1, 2, 1, 1]}, "x2 from 2.0 to 4.4 there, x2 from 4.0 to 8.8 here"),
        ({"reject_label": 2}, "other classes"),
    ],
)
def test_a_store_of_something_else_is_refused_and_untouched(change, message, tmp_path):
    arguments = {"model": RIDGE, "X": X, "y": Y, "cells": 7, "store": tmp_path / "s"}
    ed.scan(**arguments)
    before = files_in(tmp_path)
    with pytest.raises(ed.InputError, match=message):
        ed.scan(**arguments | change)
    assert files_in(tmp_path) == before


def test_black_boxes_that_agree_on_every_probe_differ_by_their_parameters(tmp_path):
    ed.scan(SVC(C=1).fit(X, Y), X, Y, cells=2, store=tmp_path / "s")
    ed.scan(SVC(C=1).fit(X, Y), X, Y, cells=2, store=tmp_path / "s")
    with pytest.raises(ed.InputError, match="another model"):
        ed.scan(SVC(C=1.0001).fit(X, Y), X, Y, cells=2, store=tmp_path / "s")


@pytest.mark.parametrize("budget", [0, 1])
def test_a_function_that_changed_in_one_cell_is_caught_by_labelling_again(budget, tmp_path):
    def island(size):
        return lambda x: (x.max(axis=1) < size) * 1

    options = {"grid": ed.Grid([(0, 1)] * 3, 100), "classes": [0, 1], "store": tmp_path / "s"}
    ed.scan(island(0.01), **options, disk_budget_gb=budget, shard_cells=500_000)
    before = files_in(tmp_path)
    with pytest.raises(ed.InputError, match="other labels"):
        ed.scan(island(0), **options)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("kind", ["folder", "file", "zarr", "newer", "comparison"])
def test_what_is_not_this_store_is_left_alone(kind, tmp_path):
    path = tmp_path / "s"
    if kind == "folder":
        path.mkdir()
        (path / "thesis.tex").write_text("years of work")
    elif kind == "file":
        path.write_text("years of work")
    elif kind == "zarr":
        zarr.create_group(path, attributes={"format_version": 1})
    elif kind == "comparison":
        ed.compare({"ridge": RIDGE}, X, Y, cells=3, store=path)
    else:
        ed.scan(RIDGE, X, Y, cells=3, store=path)
        metadata = json.loads((path / "zarr.json").read_text())
        metadata["attributes"]["format_version"] = 3
        (path / "zarr.json").write_text(json.dumps(metadata))
    before = files_in(tmp_path)
    with pytest.raises(ed.InputError, match=r"not an edcap-dist store|newer edcap-dist|several models"):
        ed.scan(RIDGE, X, Y, cells=3, store=path)
    assert files_in(tmp_path) == before


def test_opening_a_mistyped_path_makes_nothing(tmp_path):
    with pytest.raises(ed.InputError, match="no scan"):
        ed.open_scan(tmp_path / "typo")
    assert not list(tmp_path.iterdir())


def test_a_comparison_can_gain_a_model(tmp_path):
    first = ed.compare({"ridge": RIDGE}, X, Y, cells=5, store=tmp_path / "s")
    ed.compare({"svm": SVC().fit(X, Y)}, X, Y, cells=5, store=tmp_path / "s")
    table = ed.open_scan(tmp_path / "s").table
    assert table.index.tolist() == ["ridge", "svm"] and table.excess["ridge"] == first["ridge"].excess


def test_labels_that_json_lacks_keep_the_attributes_checksum(tmp_path):
    options = {
        "grid": ed.Grid([(0, 3)], 3),
        "classes": [0.1, np.inf],
        "reject_label": -np.inf,
        "store": tmp_path,
    }
    ed.scan(lambda x: np.array([0.1, np.inf, -np.inf])[x[:, 0].astype(int)], **options)
    assert ed.open_scan(tmp_path).per_class.region_cells.to_dict() == {0.1: 1, np.inf: 1}


def test_attributes_that_users_add_do_no_harm(tmp_path):
    report = ed.scan(RIDGE, X, Y, cells=3, store=tmp_path)
    zarr.open_group(tmp_path).attrs["owner"] = "the lab"
    assert (
        ed.scan(RIDGE, X, Y, cells=3, store=tmp_path).excess == ed.open_scan(tmp_path).excess == report.excess
    )
    assert zarr.open_group(tmp_path).attrs["owner"] == "the lab"


def test_uniform_chunks_are_encoded_once_and_all_stored_in_one_folder(tmp_path, monkeypatch):
    encodings, encode = [], labels_module._encoded
    monkeypatch.setattr(labels_module, "_encoded", lambda *given: encodings.append(1) or encode(*given))
    labels_module._encoded_uniform.cache_clear()
    grid = ed.Grid([(0, 41), (0, 999)], [41, 999])
    ed.scan(
        lambda x: (x == [6.5, 7.5]).all(1) * 1, grid=grid, classes=[0, 1], store=tmp_path, shard_cells=1998
    )
    expected = np.zeros(grid.shape)
    expected[6, 7] = 1
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "labels", mode="r"), expected)
    # The usual chunk, the one with the odd cell, and the one cut off at the edge.
    assert len(encodings) == 3 and len(list(tmp_path.glob("labels/c.*"))) == 21


def test_a_ledger_of_many_pages_is_read_back_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(ledger, "_PAGE_LINES", 16)
    monkeypatch.setattr(ledger, "_COMMIT_SECONDS", 0.002)
    report = ed.scan(RIDGE, X, Y, cells=7, store=tmp_path, shard_cells=7)
    opened = ed.open_scan(tmp_path)
    assert opened.shards == 343 and opened.per_class.equals(report.per_class)
    pages = [page.read_bytes().count(b"\n") for page in sorted(tmp_path.glob("records/ledger/*"))]
    assert pages == [16] * 21 + [7]


@pytest.mark.parametrize("first_name", ["RidgeClassifier", "old"])
def test_a_store_of_one_model_takes_a_second(first_name, tmp_path):
    store, second = tmp_path / "s", SVC().fit(X, Y)
    alone = ed.scan(RIDGE, X, Y, cells=6, store=store)
    zarr.open_group(store, mode="r+", use_consolidated=False).attrs["mine"] = 1
    chunks = {file: file.stat().st_mtime_ns for file in store.glob("labels/c.*")}
    with pytest.raises(ed.InputError, match="scan both together"):
        ed.scan(second, X, Y, cells=6, store=store)
    with pytest.raises(ed.InputError, match="another grid"):
        ed.compare({first_name: RIDGE, "x1": second}, X, Y, cells=5, store=store)
    with pytest.raises(ed.InputError, match="another model"):
        ed.compare({"RidgeClassifier": second, "other": RIDGE}, X, Y, cells=6, store=store)

    # The second is named like the array of an axis.
    ed.compare({first_name: RIDGE, "x1": second}, X, Y, cells=6, store=store)
    opened = ed.open_scan(store, verify=True)
    assert list(opened) == [first_name, "x1"] and opened[first_name].per_class.equals(alone.per_class)
    assert opened["x1"].per_class.equals(ed.scan(second, X, Y, cells=6).per_class)
    assert chunks == {file: file.stat().st_mtime_ns for file in store.glob("labels/c.*")}
    assert zarr.open_group(store, mode="r", use_consolidated=False).attrs["mine"] == 1
    assert xarray.open_zarr(store / "x1_2").labels.shape == (6,) * 4

    ed.scan(RIDGE, X, Y, cells=6, store=store, details=False)
    assert not list(store.rglob("details.json"))


def test_a_store_of_one_estimate_takes_a_second(tmp_path):
    options = {"cells": 6, "samples": 2000, "store": tmp_path / "s", "details": False}
    ed.estimate(RIDGE, X, Y, **options)
    ed.compare({"RidgeClassifier": RIDGE, "svm": SVC().fit(X, Y)}, X, Y, estimate=True, **options)
    assert list(ed.open_scan(tmp_path / "s")) == ["RidgeClassifier", "svm"]
