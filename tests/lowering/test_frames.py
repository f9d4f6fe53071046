"""Models and frames as people have them: ignored columns, functions of frames and numbered classes."""

import json

import numpy as np
import pandas as pd
import pytest
import skops.io
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import VotingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import edcap_dist as ed
from edcap_dist.cli.main import main
from tests import oracles
from tests.lowering.tree_zoo import lgbm, xgb

RANDOM, ROWS = np.random.default_rng(0), 300
X = pd.DataFrame(
    {
        "id": np.arange(ROWS),
        "age": RANDOM.random(ROWS),
        "when": pd.date_range("2020-01-01", periods=ROWS),
        "pay": RANDOM.random(ROWS),
        "remark": [f"the caller asked about order {row} again" for row in range(ROWS)],
        "plan": RANDOM.choice(["free", "paid"], ROWS),
    }
)
USED, NUMBERS = ["age", "pay", "plan"], ["age", "pay"]
Y = (X.age > X.pay).astype(int) + (X.plan == "paid")
NAMES = ["low", "middle", "high"]
TEXT = Y.map(dict(enumerate(NAMES))).rename("risk")


def pipeline(numbers="passthrough"):
    """Its columns are given by position, which must go on meaning those that it was fitted on."""
    return make_pipeline(
        make_column_transformer((numbers, [1, 3]), (OneHotEncoder(), [5])), LogisticRegression()
    )


def cells_of(grid):
    return pd.MultiIndex.from_product([axis.centres for axis in grid.axes], names=grid.names).to_frame(
        index=False
    )


@pytest.mark.parametrize(
    "model",
    [
        pipeline(),
        pipeline(PCA()),
        VotingClassifier([("a", pipeline()), ("b", pipeline(PCA()))], voting="soft"),
    ],
    ids=["tabulated", "mixing", "vote"],
)
def test_columns_that_a_pipeline_drops_get_no_axis(model, tmp_path):
    report = ed.scan(model.fit(X, Y), X, Y, test=(X[:50], Y[:50]), outliers=X[:5], store=tmp_path / "store")
    assert report.grid.names == USED and report.engine.startswith("compiled")
    assert "Left out 'id', 'when' and 'remark', which no model reads." in report.notes
    whole = cells_of(report.grid).assign(id=0, when=X.when[0], remark="")[X.columns]
    assert np.array_equal(oracles.stored_labels(tmp_path / "store"), model.predict(whole))
    assert ed.scan(model, X, Y, store=tmp_path / "store").excess == report.excess
    assert ed.scan(model, X, Y, grid=report.grid).excess == report.excess


def test_columns_that_a_model_never_saw_get_no_axis():
    model = LogisticRegression().fit(X[NUMBERS], Y)
    assert ed.scan(model, X, Y).excess == ed.scan(model, X[NUMBERS], Y).excess
    with pytest.raises(ed.InputError, match=r"missing pay; unexpected id"):
        ed.scan(model, X[["id", "age"]], Y)


def test_a_sized_grid_and_its_store_keep_a_dropped_column(tmp_path):
    rows = X[["id", *NUMBERS]]
    model = make_pipeline(make_column_transformer(("passthrough", NUMBERS)), LogisticRegression()).fit(
        rows, Y
    )
    sized = ed.scan(model, rows, Y, cells=5, store=tmp_path / "store")
    assert sized.grid.shape == (5, 5, 5)
    assert ed.scan(model, rows, Y, store=tmp_path / "store").grid == sized.grid
    assert ed.scan(model, rows, Y, grid=sized.grid).excess == sized.excess


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pd.concat([X, TEXT], axis=1).to_csv("rows.csv", index=False)

    def run(line):
        assert main(line.split()) == 0, capsys.readouterr().err
        return capsys.readouterr().out

    return run


def test_commands_and_jobs_leave_columns_out_and_name_classes(run, tmp_path):
    skops.io.dump(pipeline().fit(X, Y), "model.skops")
    found = json.loads(run("scan rows.csv model.skops --classes low,middle,high --json"))
    assert [axis["name"] for axis in found["grid"]] == USED
    job = f'data = "rows.csv"\noutput = "out"\n[models.m]\nfile = "model.skops"\n[scan]\nclasses = {NAMES}\n'
    (tmp_path / "job.toml").write_text(job)
    run("run job.toml")
    [report] = ed.open_scan("out/scan.zarr").values()
    assert report.grid.names == USED and list(report.classes) == NAMES


@pytest.mark.parametrize("engine", ["auto", "black-box"])
@pytest.mark.parametrize("file", ["model.json", "model.txt", "model.onnx"])
def test_classes_names_the_numbered_classes_of_a_file(file, engine, tmp_path):
    rows, path = X[NUMBERS].to_numpy(), tmp_path / file
    if file == "model.json":
        xgb().fit(rows, Y).save_model(path)
    elif file == "model.txt":
        lgbm().fit(rows, Y).booster_.save_model(path)
    else:
        path.write_bytes(to_onnx(LogisticRegression().fit(rows, Y), rows.astype("f")).SerializeToString())
    options = {"cells": 9, "engine": engine, "confidence": 0.45}
    numbered = ed.scan(path, rows, Y, test=(rows, Y), **options)
    for labels in (TEXT, Y):
        named = ed.scan(path, rows, labels, test=(rows, labels), classes=NAMES, **options)
        assert list(named.classes) == NAMES and named.recall == numbered.recall
        assert named.per_class.region_cells.tolist() == numbered.per_class.region_cells.tolist()
    shifted = ed.scan(path, rows, Y + 1, test=(rows, Y + 1), classes=[1, 2, 3], **options)
    assert (shifted.recall, shifted.deficit) == (numbered.recall, numbered.deficit)
    with pytest.raises(ed.InputError, match="to name numbered ones, give classes"):
        ed.scan(path, rows, TEXT, **options)
    with pytest.raises(ed.InputError, match="2 labels, but the model has 3"):
        ed.scan(path, rows, TEXT, classes=NAMES[:2], **options)


def test_a_function_gets_a_frame_only_if_it_needs_one():
    def of_frames(rows):
        return (rows.age > rows.pay).astype(int) + (rows.plan == "paid")

    def of_arrays(rows):
        return (rows[:, 0] > rows[:, 1]).astype(int) + (rows[:, 2] == "paid")

    reports = [
        ed.scan(function, X[USED], Y, test=(X[USED], Y), cells=7) for function in (of_frames, of_arrays)
    ]
    assert [each.per_class.region_cells.tolist() for each in reports] == [[28, 49, 21]] * 2
    assert [each.recall for each in reports] == [1, 1]


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_a_function_keeps_the_categories_that_an_array_would_lose():
    rows = pd.DataFrame({"code": pd.Categorical(np.array([10, 20, 30])[Y])})
    model = lgbm().fit(rows, Y)
    assert ed.scan(lambda given: model.predict(given), rows, Y).deficit == 0


def test_a_function_of_frames_works_behind_a_guard_and_in_polars():
    polars = pytest.importorskip("polars")
    rows, y = X[NUMBERS], (X.age > X.pay).astype(int)

    def of_polars(frame):
        return frame.select((polars.col("age") > polars.col("pay")).cast(int)).to_series()

    report = ed.scan(of_polars, polars.from_pandas(rows), y, test=(rows, y), cells=7)
    assert report.per_class.region_cells.tolist() == [28, 21] and report.recall == 1
    guard = ed.Guard(lambda frame: (frame.age > frame.pay).astype(int)).fit(rows, y)
    assert ed.scan(guard, rows, y, test=(rows, y), cells=7).recall > 0.9
    with pytest.raises(ed.InputError, match="'DataFrame' object has no attribute 'wage'"):
        ed.scan(lambda frame: frame.wage, rows, y)


@pytest.mark.parametrize("engine", ["auto", "black-box"])
@pytest.mark.parametrize("columns", [NUMBERS, USED])
def test_compared_models_may_read_different_columns(columns, engine):
    narrow = LogisticRegression().fit(X[["age"]], Y)
    wide = pipeline().fit(X, Y) if columns == USED else LogisticRegression().fit(X[columns], Y)
    report = ed.compare({"narrow": narrow, "wide": wide}, X, Y, engine=engine)["narrow"]
    expected = np.bincount(narrow.predict(cells_of(report.grid)[["age"]]), minlength=3)
    assert report.grid.names == columns and any("does not read 'pay'" in note for note in report.notes)
    assert report.per_class.region_cells.tolist() == expected.tolist()
