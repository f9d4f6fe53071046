import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_iris
from sklearn.linear_model import RidgeClassifier
from sklearn.svm import OneClassSVM

import edcap_dist as ed
from edcap_dist.core.box import Box
from edcap_dist.core.shards import FinishedShard, Reducer
from edcap_dist.report.report import Report
from edcap_dist.store.inputs import ReportInputs
from edcap_dist.store.results import ScanResult

X, Y = load_iris(return_X_y=True)
RIDGE = RidgeClassifier().fit(X, Y)
WITH_NAN = X.copy()
WITH_NAN[3, 2] = np.nan


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "no-such-file.skops"}, "Cannot read the model"),
        ({"model": 5}, "not a int"),
        ({"model": RidgeClassifier()}, "NotFittedError"),
        ({"model": ed.EnAE()}, "not fitted"),
        ({"model": lambda x: np.full(len(x), 7)}, "predicted 7, which is not one of the classes"),
        ({"model": lambda x: np.zeros(3)}, "returned shape"),
        ({"model": lambda x: np.full((len(x), 3), np.nan)}, "NaN"),
        ({"model": lambda x: np.random.default_rng().integers(3, size=len(x))}, "asked twice"),
        ({"model": RidgeClassifier().fit(X, np.eye(3)[Y])}, "several targets"),
        ({"X": X[:, :3]}, "takes 4 features, but there are 3"),
        ({"X": WITH_NAN}, "missing"),
        ({"y": Y + 1}, "label 3"),
        ({"y": Y[1:]}, "149"),
        ({"X": None}, "without X"),
        ({"X": None, "y": None}, "needs grid"),
        ({"step": 0.1}, "either cells"),
        (
            {
                "model": lambda x: x[:, 0] > 0.5,
                "X": None,
                "y": None,
                "cells": None,
                "grid": ed.Grid([(0, 1)] * 5, 10**5),
            },
            "cannot be scanned",
        ),
        ({"cells": 40_000, "prune": False}, "would take about .* days"),
        ({"grid": ed.Grid([(0, 1)] * 4, 2)}, "in place of cells"),
        ({"threshold": 0.9}, "this one predicts labels"),
        ({"model": OneClassSVM().fit(X), "reject_label": 1}, "the model's own is -1"),
        ({"cell": 3}, "unknown field `cell`"),
        ({"device": "gpu"}, "device"),
        ({"threshold": np.nan}, "at `threshold`"),
        ({"threads": 0}, "threads"),
        ({"test": X}, "a pair"),
        ({"test": (X[:, :2], Y)}, "2 features"),
        ({"cluster": "local"}, "ed.Cluster"),
        ({"store": "gs://bucket/scan.zarr"}, "A store is a folder, or"),
    ],
)
def test_bad_input_is_named_and_leaves_no_store(change, message, tmp_path):
    with pytest.raises(ed.InputError, match=message):
        ed.scan(**{"model": RIDGE, "X": X, "y": Y, "cells": 3, "store": tmp_path / "s"} | change)
    assert not list(tmp_path.iterdir())


def test_lists_frames_and_numpy_options_give_one_result():
    expected = ed.scan(RIDGE, X, Y, cells=7).per_class
    for rows, labels, size in [
        (X.tolist(), Y.tolist(), {"step": 0.14}),
        (pd.DataFrame(X), pd.Series(Y * 1.0), {"cells": np.full(4, 7)}),
        (np.vstack([X, WITH_NAN[3]]), [*Y, 0], {"cells": np.int64(7), "drop_missing": True}),
        (X, Y, {"cells": 7.0, "shard_cells": 1e3}),
    ]:
        pd.testing.assert_frame_equal(ed.scan(RIDGE, rows, labels, **size).per_class, expected)


def test_a_model_cannot_change_the_grid_by_writing_to_its_input():
    def meddling(points):
        points -= 5
        return RIDGE.predict(points + 5)

    rows = X.copy()
    assert ed.scan(meddling, rows, Y, cells=7, test=(rows, Y)).excess == ed.scan(RIDGE, X, Y, cells=7).excess
    np.testing.assert_array_equal(rows, X)


def test_counts_past_2_to_the_53_are_decimal_strings():
    grid = ed.Grid([(0, 1)] * 9, 100)
    done = Reducer(grid.shape, 2)
    done.add(FinishedShard(Box.whole(grid.shape), (10**18 - 8, 3, 5), "test", 0))
    report = Report("huge", ScanResult(ReportInputs(grid, ("a", "b"), None, None, None, ()), done))
    assert report.to_dict()["cells"] == "1" + "0" * 18 and report.to_dict()["rejected_cells"] == 5
    assert report.columns()["region_cells"] == ["999999999999999992", "3"]


def test_names_are_shown_as_text():
    labels = np.array(["[bold]a[/bold]", "\x1b[31mb", ":smile:"])[Y]
    shown = repr(
        ed.compare(
            {"[red]m": RidgeClassifier().fit(X, labels), "n": lambda x: labels[:1].repeat(len(x))},
            X,
            labels,
            cells=3,
        )
    )
    assert (
        all(name in shown for name in ("[bold]a[/bold]", "\\x1b[31mb", ":smile:", "[red]m"))
        and "\x1b" not in shown
    )


@pytest.mark.parametrize(
    ("code", "unloaded"),
    [
        (
            "from edcap_dist.cli.main import build_parser; build_parser()",
            "numpy pandas torch ray zarr sklearn",
        ),
        ("import edcap_dist.cli.commands", "torch ray zarr sklearn"),
        ("ed.scan(lambda x: x[:, 0] > 0.5, grid=ed.Grid([(0, 1)], 4))", "torch ray zarr sklearn"),
    ],
)
def test_heavy_libraries_load_only_when_needed(code, unloaded):
    script = f"import sys, edcap_dist as ed; {code}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not set(unloaded.split()) & set(loaded)
