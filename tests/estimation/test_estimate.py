import json
import math
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import skops.io
import torch
from sklearn.datasets import load_digits, load_iris
from sklearn.linear_model import LogisticRegression, RidgeClassifier

import edcap_dist as ed
from edcap_dist.cli.main import main
from edcap_dist.runtime.cluster.pool import ActorPool
from tests import oracles

X, Y = load_iris(return_X_y=True)
RIDGE = RidgeClassifier().fit(X, Y)
MEANS = np.array([X[label == Y].mean(axis=0) for label in range(3)])
EXACT = ["training_cells", "covered_cells", "deficit", "coating", "pref"]


def near_a_mean(points):
    distances = np.linalg.norm(points[:, None] - MEANS, axis=2)
    return np.where(distances.min(axis=1) < 0.7, distances.argmin(axis=1), -1)


def estimate(model=near_a_mean, X=X, y=Y, **options):
    return ed.estimate(model, X, y, **{"cells": 18, "reject_label": -1, "samples": 20_000} | options)


def results(report):
    return {name: value for name, value in report.to_dict().items() if name != "seconds"}


@pytest.mark.parametrize("model", [near_a_mean, RIDGE], ids=["rejects", "never rejects"])
def test_an_estimate_agrees_with_brute_force(model):
    report = estimate(model, test=(X, Y))
    predict = getattr(model, "predict", model)
    truth, any_class = oracles.edcap(predict, X, Y, [18] * 4)
    for row, true in zip(
        [*report.per_class.to_dict("records"), report.any_class], [*truth.values(), any_class], strict=True
    ):
        assert all(row.get(name, 0) == true[name] for name in EXACT)
        for name, estimated in (("region", "region_cells"), ("excess", "excess"), ("approx", "approx")):
            # One true value in twenty lies outside its interval, but hardly any outside one twice as wide.
            low, high = row[f"{name}_low"], row[f"{name}_high"]
            assert low <= row[estimated] <= high < 1.3 * low
            assert abs(row[estimated] - true[estimated]) <= high - low
    assert report.excess_low <= sum(row["excess"] for row in truth.values()) <= report.excess_high
    assert report.approx_low <= min(row["approx"] for row in truth.values()) <= report.approx_high
    assert report.rejected_low <= 18**4 - any_class["region_cells"] <= report.rejected_high
    assert report.recall == pytest.approx(np.mean(predict(X) == Y))
    assert not report.exact and report.to_dict()["exact"] is False and "ESTIMATE" in repr(report)
    assert "Never rejects" not in repr(report)


def test_no_more_cells_are_evaluated_than_were_asked_for():
    asked = []

    def counting(points):
        asked.append(len(points))
        return near_a_mean(points)

    few = estimate(counting, samples=1000)
    for_checks = sum(asked) - few.scanned_cells
    asked.clear()
    assert estimate(counting).scanned_cells == sum(asked) - for_checks <= 20_000


def test_a_grid_within_the_budget_is_counted():
    report, scan = estimate(cells=7), ed.scan(near_a_mean, X, Y, cells=7, reject_label=-1)
    for name in ("region_low", "region_cells", "region_high"):
        assert report.per_class[name].tolist() == scan.per_class["region_cells"].tolist()
    assert report.scanned_cells == 7**4 and report.unseen_cells == 0
    assert report.excess_low == report.excess_high == pytest.approx(scan.excess)


def test_the_seed_alone_decides_the_result(cluster):
    model = LogisticRegression(C=0.002).fit(X[20:], Y[20:])
    options = {"cells": 500, "samples": 200_000, "random_state": 3}
    first = estimate(model, threads=1, **options)
    assert first.per_class["region_cells"].min() < 0.05 * first.cells
    assert results(estimate(model, threads=3, **options)) == results(first)
    assert results(estimate(model, cluster=cluster, **options)) == results(first)
    fresh = estimate(random_state=None)
    assert results(estimate(random_state=fresh.random_state)) == results(fresh) != results(estimate())


def test_the_rows_do_not_travel_with_each_task(cluster, monkeypatch):
    sizes, send = [], ActorPool.send

    def measuring(pool, actor, pending):
        sizes.append(len(pickle.dumps(pending.task)))
        send(pool, actor, pending)

    monkeypatch.setattr(ActorPool, "send", measuring)
    rows = np.random.default_rng(0).random((50_000, 4))
    report = ed.estimate(lambda x: x[:, 0] > 0.5, rows, rows[:, 0] > 0.5, cells=1000, cluster=cluster)
    assert report.per_class.training_cells.sum() == len(rows) and max(sizes) < 5000 and len(sizes) > 10


def test_level_axes_are_sampled_at_their_levels():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.random((200, 3)), columns=list("abc"))
    table = table.assign(colour=rng.choice(list("pqrstu"), 200), flag=rng.random(200) < 0.5, one=1.0)

    class Rule:
        def predict(self, rows):
            chosen = rows["colour"].isin(["p", "t"]) & rows["flag"] & (rows["a"] + rows["b"] < 0.4)
            return np.where(chosen, "rare", "usual")

    y = Rule().predict(table)
    true = ed.scan(Rule(), table, y, cells=25).per_class["region_cells"]
    rows = ed.estimate(Rule(), table, y, cells=25, samples=20_000).per_class
    np.testing.assert_allclose(rows["region_cells"], true, rtol=0.04)


def test_comparisons_mark_their_estimates():
    options = {"cells": 10**6, "reject_label": -1, "estimate": True, "samples": 10_000}
    both = ed.compare({"near": near_a_mean, "ridge": RIDGE}, X, Y, **options)
    assert not both.table["exact"].any() and "model (ESTIMATES)" in repr(both)
    assert both.table["excess_high"]["near"] < both.table["excess_low"]["ridge"]


@pytest.mark.parametrize("kind", ["module", "function", "flat estimator", "ours"])
def test_images_reach_a_model_in_the_shape_that_it_takes(kind):
    pixels, digits = load_digits(n_class=2, return_X_y=True)
    images, flat = pixels.reshape(-1, 1, 8, 8) / 16, RidgeClassifier().fit(pixels / 16, digits)
    convolution = torch.nn.Conv2d(1, 2, 8)
    convolution.weight.data = torch.tensor(np.outer([-1, 1], flat.coef_)).float().reshape(2, 1, 8, 8)
    convolution.bias.data = torch.tensor([-1, 1]) * flat.intercept_.item()
    model = {
        "module": lambda: torch.nn.Sequential(convolution, torch.nn.Flatten()),
        "function": lambda: lambda x: flat.predict(x[:, 0, :, :].reshape(-1, 64)),
        "flat estimator": lambda: flat,
        "ours": lambda: ed.Ensemble(network="mnist", n_members=1, epochs=2).fit(images, digits),
    }[kind]()
    report = ed.estimate(model, images, digits, cells=12, samples=4000, test=(images, digits))
    # Corner pixels are always black, yet they get the whole range.
    assert report.cells == 12**64 and report.recall > 0.9
    noise = (np.random.default_rng(0).integers(12, size=(4000, 64)) + 0.5) / 12
    share = np.mean((model if kind == "ours" else flat).predict(noise) == 1)
    assert report.per_class["region_cells"][1] / report.cells == pytest.approx(share, abs=0.04)


def test_figures_of_any_size_are_finite_and_survive_a_store(tmp_path):
    images = np.random.default_rng(0).random((4, 1, 40, 40))
    images[:, 0, 0, 0], images[0, 0, 1, :2] = [0.1, 0.2, 0.8, 0.9], [0, 1]
    options = {"cells": 1000, "samples": 2000, "store": tmp_path / "s"}
    report = ed.estimate(lambda x: x[:, 0, 0, 0] > 0.25, images, images[:, 0, 0, 0] > 0.5, **options)
    assert (report.cells, report.excess, report.approx) == (10**4800, math.inf, 0)
    assert report.log10_excess == pytest.approx(4800 - math.log10(2), abs=1e-3)
    assert report.log10_approx_low < math.log10(2 / 0.75) - 4800 < report.log10_approx_high
    plain = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert plain["cells"] == "1" + "0" * 4800 and plain["excess"] is None
    assert int(Decimal(plain["per_class"][0]["region_low"])) == report.per_class["region_low"].iloc[0]
    stored = ed.open_scan(tmp_path / "s")
    assert results(stored) == results(report) and repr(stored) == repr(report) and "e+4799" in repr(report)


def test_estimates_and_scans_never_share_a_store(tmp_path):
    scanned, estimated = tmp_path / "scan", tmp_path / "estimate"
    scan = {"cells": 18, "reject_label": -1}
    ed.scan(near_a_mean, X, Y, store=scanned, **scan)
    estimate(store=estimated)
    before = oracles.files_in(tmp_path)
    with pytest.raises(ed.InputError, match="holds an estimate"):
        ed.scan(near_a_mean, X, Y, store=estimated, **scan)
    for change, message in [
        ({"store": scanned}, "holds an exact scan"),
        ({"store": tmp_path}, "not an edcap-dist store"),
        ({"model": RIDGE}, "another model"),
        ({"cells": 19}, "another grid"),
        ({"y": Y[::-1]}, "other data"),
        ({"samples": 5000}, "more samples"),
    ]:
        with pytest.raises(ed.InputError, match=message):
            estimate(**{"store": estimated} | change)
    assert oracles.files_in(tmp_path) == before
    finer = estimate(store=estimated, samples=30_000)
    assert results(ed.open_scan(estimated)) == results(finer)
    file = estimated / "estimate.json"
    file.write_text(file.read_text().replace("30000", "40000"))
    with pytest.raises(ed.InputError, match="damaged or was edited"):
        ed.open_scan(estimated)


def test_the_command_estimates_an_image_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pixels, digits = load_digits(n_class=2, return_X_y=True)
    np.savez("digits.npz", images=pixels.reshape(-1, 8, 8) / 16, labels=digits)
    skops.io.dump(RidgeClassifier().fit(pixels / 16, digits), "ridge.skops")
    command = ["scan", "digits.npz", "ridge.skops", "--cells", "12", "--json", "-o", "out"]
    assert main(command) == 2 and "--estimate" in capsys.readouterr().err
    assert main([*command, "--estimate", "--dry-run"]) == 0 and not (tmp_path / "out").exists()
    assert main([*command, "--estimate", "--samples", "2000", "--random-state", "4"]) == 0
    expected = ed.estimate(
        "ridge.skops", *ed.load_images("digits.npz"), cells=12, samples=2000, random_state=4
    )
    printed = json.loads(capsys.readouterr().out)
    assert (printed["exact"], printed["cells"]) == (False, str(12**64))
    assert printed["per_class"] == expected.to_dict()["per_class"]
    assert main(["report", "out"]) == 0 and "ESTIMATE" in capsys.readouterr().out


def test_a_stored_comparison_gains_models(store):
    options = {"cells": 18, "reject_label": -1, "estimate": True, "samples": 5000, "store": store}
    first = ed.compare({"near": near_a_mean}, X, Y, **options)
    ed.compare({"ridge": RIDGE}, X, Y, **options)
    stored = ed.open_scan(store)
    assert list(stored) == ["near", "ridge"] and results(stored["near"]) == results(first["near"])
    with pytest.raises(ed.InputError, match="several models"):
        estimate(store=store)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"samples": 10}, "samples"),
        ({"random_state": -1}, "random_state"),
        ({"X": np.where(X == 0.1, np.nan, X).reshape(-1, 2, 2)}, "Image 9 .* missing"),
        ({"X": X.reshape(-1, 2, 2), "y": Y[1:]}, "149 labels"),
        ({"X": X.reshape(-1, 2, 2).astype(str)}, "no images"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ed.InputError, match=message):
        estimate(**change)


def test_samples_never_turn_a_scan_into_an_estimate():
    with pytest.raises(ed.InputError, match="samples is for an estimate"):
        ed.scan(RIDGE, X, Y, cells=7, samples=5000)
