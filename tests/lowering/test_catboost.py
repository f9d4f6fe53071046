"""CatBoost's graph and files, against its own predictions."""

import json
import struct

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostClassifier, CatBoostRegressor
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline

import edcap_dist as ed
from edcap_dist.cli.main import main
from edcap_dist.core.options import ScanOptions
from edcap_dist.graph import reference
from edcap_dist.graph.forests import Forest
from edcap_dist.lowering.prepared import prepare
from edcap_dist.lowering.trees.cbm import Cbm
from tests import oracles

RANDOM, ROWS = np.random.default_rng(0), 400
X = pd.DataFrame(
    {
        "a": RANDOM.integers(40, size=ROWS) / 4,
        "town": RANDOM.choice(["Århus", "q", "r", "a longer name than sixteen letters", "t"], ROWS),
        "gaps": np.where(RANDOM.random(ROWS) < 0.15, np.nan, RANDOM.normal(size=ROWS)),
        "code": RANDOM.choice([-7, *range(100, 1200, 100)], ROWS),
        "flag": RANDOM.choice(["u", "v"], ROWS),
    }
)
TWO = (X.a > 5) ^ X.town.isin(["q", "r"]) ^ ((X.code > 500) & (X.flag == "u")) | X.gaps.isna()
THREE = np.array(list("xyz"))[TWO.astype(int) + (X.flag == "u") * (X.gaps > 0)]
CATEGORIES = ["town", "code", "flag"]
CTRS = ["Buckets", "BinarizedTargetMeanValue", "Counter", "Borders:Prior=0.3"]
CASES = {
    "combinations": (TWO, {"iterations": 200}),
    "every kind of CTR": (THREE, {"iterations": 200, "simple_ctr": CTRS, "combinations_ctr": CTRS}),
    "one-hot": (THREE, {"one_hot_max_size": 20, "nan_mode": "Max", "loss_function": "MultiClassOneVsAll"}),
    "depthwise": (THREE, {"grow_policy": "Depthwise", "min_data_in_leaf": 60}),
    "leafwise": (TWO, {"grow_policy": "Lossguide", "max_leaves": 6}),
}


def fitted(y, rows=X, kind=CatBoostClassifier, **settings):
    usual = {"iterations": 15, "depth": 4, "thread_count": 1, "verbose": 0, "allow_writing_files": False}
    usual |= {"cat_features": CATEGORIES} if rows is X else {}
    return kind(**usual | settings).fit(rows, y)


def grid_for(model):
    """With a level that it never saw, and with cells on its borders and just past them."""
    borders = np.array(model.get_borders()[0][:3], np.float32)
    near = np.r_[borders, np.nextafter(borders, np.float32(99)), borders.astype(float) + 1e-12, 2, 7, 9]
    levels = {name: [*X[name].unique(), new] for name, new in zip(CATEGORIES, ("new", 5, "w"), strict=True)}
    return ed.Grid(dict.fromkeys(X, (-2, 2)), 3, levels=levels | {"a": np.unique(near)}, missing=["gaps"])


def all_rows(grid):
    values = [axis.levels or axis.centres for axis in grid.axes]
    return pd.MultiIndex.from_product(values, names=grid.names).to_frame(index=False)


def counts(report):
    return report.per_class.region_cells.tolist()


@pytest.mark.parametrize("name", CASES)
def test_every_cell_has_its_sums_and_its_label(name, tmp_path):
    y, settings = CASES[name]
    model = fitted(y, **settings)
    grid = grid_for(model)
    rows, lowered = all_rows(grid), prepare(model, grid, None, y, ScanOptions())[0].lowered
    *lookups, forest = (node for node in lowered.graph.nodes if isinstance(node, Forest))
    assert bool(lookups) == ("iterations" in settings)
    points = lowered.features.at(np.indices(grid.shape).reshape(5, -1).T)
    sums = model.predict(rows, "RawFormulaVal").reshape(len(rows), -1)
    np.testing.assert_allclose(reference.evaluate(points, forest)[0], sums, atol=1e-12)
    report = ed.scan(model, grid=grid, store=tmp_path / "s", details=False)
    labels = np.array(report.classes)[oracles.stored_labels(tmp_path / "s")]
    assert report.engine == "compiled (cpu)" and (labels == model.predict(rows).ravel()).all()


def test_a_threshold_a_scale_and_a_confidence_count():
    model = fitted(TWO)
    model.set_scale_and_bias(3, 0.2)
    model.set_probability_threshold(0.8)
    rows, report = all_rows(grid := grid_for(model)), ed.scan(model, grid=grid_for(model), confidence=0.6)
    accepted = model.predict(rows)[model.predict_proba(rows).max(axis=1) >= 0.6]
    assert report.engine == "compiled (cpu)" and 0 < report.rejected_cells < grid.cells
    assert counts(report) == np.bincount(accepted).tolist()


def test_it_compiles_on_arrays_and_behind_a_step_that_mixes_columns():
    rows = RANDOM.normal(size=(ROWS, 3))
    plain = fitted(rows.argmax(axis=1), rows)
    for model in (plain, make_pipeline(PCA(), plain.copy()).fit(rows, rows.argmax(axis=1))):
        ours, own = (ed.scan(model, rows, cells=15, engine=each) for each in ("auto", "black-box"))
        assert ours.engine == "compiled (cpu)" and counts(ours) == counts(own)


@pytest.mark.parametrize("form", ["cbm", "json"])
def test_a_file_is_scanned_on_a_table_whose_categories_are_numbers(form, tmp_path, capsys):
    model = fitted(THREE, one_hot_max_size=20 if form == "json" else 2)
    model.save_model(file := str(tmp_path / f"model.{form}"), form)
    X.iloc[:, ::-1].assign(label=THREE).to_csv(tmp_path / "rows.csv", index=False)
    report = ed.scan(model, X, THREE, cells=4)
    assert report.grid.shape == (4, 5, 5, 12, 2) and report.engine == "compiled (cpu)"
    assert counts(report) == np.unique(model.predict(all_rows(report.grid)), return_counts=True)[1].tolist()
    assert main(["scan", str(tmp_path / "rows.csv"), file, "--cells", "4", "--json"]) == 0
    assert [row["region_cells"] for row in json.loads(capsys.readouterr().out)["per_class"]] == counts(report)


def test_what_it_cannot_take_is_refused_with_the_cause(tmp_path):
    model = fitted(TWO)
    with pytest.raises(ed.InputError, match="no missing categories, but town"):
        ed.scan(model, X.assign(town=X.town.where(X.a > 1)), TWO)
    with pytest.raises(ed.InputError, match="reads code as categories"):
        ed.scan(model, grid=ed.Grid.from_data(X, 4))
    model.save_model(str(tmp_path / "m.json"), "json")
    with pytest.raises(ed.InputError, match=r"left some categories out.*\.cbm"):
        ed.load_model(str(tmp_path / "m.json"))
    fitted(X.a, kind=CatBoostRegressor).save_model(str(tmp_path / "r.cbm"))
    with pytest.raises(ed.InputError, match="not a classifier: its loss is RMSE"):
        ed.load_model(str(tmp_path / "r.cbm"))


@pytest.mark.parametrize("part", ["splits", "sizes", "starts", "bytes_read", "steps", "slots", "end"])
def test_a_damaged_file_is_refused(part, tmp_path):
    contents = bytearray(fitted(THREE, grow_policy="Depthwise")._serialize_model())
    parts = Cbm(contents)
    if part == "slots":
        parts.ctrs[0].slots["row"] = 10**6
    elif part == "end":
        contents = contents[: 8 + struct.unpack_from("<I", contents, 4)[0] + 30]
    else:
        getattr(parts, part)[1] = 60_000
    (tmp_path / "m.cbm").write_bytes(contents)
    with pytest.raises(ed.InputError, match=r"is damaged|end is missing"):
        ed.load_model(str(tmp_path / "m.cbm"))
