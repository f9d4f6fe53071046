import csv
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist, pdist
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import edcap_dist as ed
from tests.report.models import ON_IRIS, REJECT, SPAN, X, Y, near_means, near_rows

FOREST = RandomForestClassifier(10, random_state=0).fit(X, Y)


@pytest.mark.parametrize("predict", [FOREST.predict, near_means(0.45)], ids=["forest", "balls"])
def test_counterexamples_are_accepted_far_and_varied(predict):
    examples = ed.scan(predict, **ON_IRIS).counterexamples(12)
    points, nearest = examples.iloc[:, :4].to_numpy(), examples.iloc[:, -4:].to_numpy()
    distances = cdist(points / SPAN, X / SPAN)
    assert predict(points).tolist() == examples["class"].tolist() and set(examples["class"][:3]) == {0, 1, 2}
    np.testing.assert_array_equal(nearest, X[distances.argmin(axis=1)])
    np.testing.assert_array_equal(examples["nearest.class"], Y[distances.argmin(axis=1)])
    np.testing.assert_allclose(examples.distance, distances.min(axis=1), atol=1e-4)
    assert len(examples) == 12 and examples.distance.min() > 0.25
    assert all(pdist(points[examples["class"] == label] / SPAN).min() > 0.2 for label in range(3))


def test_a_model_that_stays_by_its_rows_has_no_counterexamples():
    assert ed.scan(near_rows(0.05), **ON_IRIS).counterexamples().empty


def shapes(points):
    """A ring of class 0, which no straight path crosses, with an island in a corner; and a bar of class 1."""
    x, y = points[:, 0], points[:, 1]
    ring, island = abs(np.hypot(x - 0.4, y - 0.4) - 0.25) < 0.06, (x > 0.85) & (y > 0.85)
    return np.where(ring | island, 0, np.where((x > 0.8) & (y < 0.7), 1, REJECT))


@pytest.mark.parametrize("features", [2, 5])
def test_an_island_is_found_and_a_bend_is_none(features):
    random = np.random.default_rng(0)
    plane = random.normal([(0.15, 0.4)] * 30 + [(0.9, 0.1)] * 30, 0.02)
    rows = np.column_stack([plane, random.random((60, features - 2))])
    grid = ed.Grid([(0, 1)] * features, 5)
    report = ed.scan(shapes, rows, np.arange(60) // 30, grid=grid, reject_label=REJECT)
    [island] = report.details.islands
    assert island.label == 0 and island.share == pytest.approx(0.15**2 / (0.15**2 + np.pi * 0.06), abs=0.05)
    [found] = report.counterexamples(3).query("kind == 'island'").itertuples()
    assert found.x1 > 0.85 and found.x2 > 0.85


def test_an_island_of_a_quarter_percent_shows_if_it_is_remote():
    def with_a_speck(points):
        return np.where((points[:, 0] < 0.4) | (points > 0.9).all(axis=1), 0, REJECT)

    rows = np.random.default_rng(0).random((50, 3)) * [0.4, 1, 1]
    report = ed.scan(with_a_speck, rows, [0] * 50, grid=ed.Grid([(0, 1)] * 3, 3), reject_label=REJECT)
    [island] = report.details.islands
    assert island.share < 0.01 and report.counterexamples(2).kind.tolist() == ["far", "island"]


def test_a_region_that_no_uniform_point_hits_is_filled_evenly():
    def small_box(points):
        return np.where((abs(points - 0.5) < [0.3, *[0.03] * 5]).all(axis=1), 0, REJECT)

    rows = 0.5 + np.random.default_rng(0).uniform(-0.01, 0.01, (40, 6))
    report = ed.scan(small_box, rows, [0] * 40, grid=ed.Grid([(0, 1)] * 6, 3), reject_label=REJECT)
    [volume] = report.details.volumes
    along = (np.frombuffer(volume.points, np.uint8).reshape(-1, 6)[:, 0] + 0.5) / 256
    assert volume.walked and not report.details.islands
    np.testing.assert_allclose(
        np.quantile(along, [0.1, 0.3, 0.5, 0.7, 0.9]), [0.26, 0.38, 0.5, 0.62, 0.74], atol=0.05
    )
    assert report.counterexamples(1).distance[0] > 0.25


def test_levels_whole_numbers_and_text_keep_their_kind_and_no_cell_is_a_formula(tmp_path):
    random = np.random.default_rng(0)
    rows = pd.DataFrame(
        {
            "=1+1": X[:, 2] - 4,
            "class": (100 * X[:, 3] + random.integers(10, size=len(X))).astype(int),
            "site": pd.Categorical(np.array(["@north", "юг", "-east"])[Y]),
            "wet": X[:, 0] > 6,
            "beds": random.choice([1, 2, 8], len(X)),
        }
    )
    columns = make_column_transformer((OneHotEncoder(), ["site", "beds"]), remainder=StandardScaler())
    model = make_pipeline(columns, LogisticRegression()).fit(rows, labels := np.array(["=a", "+b", "c"])[Y])
    examples = ed.scan(model, rows, labels).counterexamples(100, save=tmp_path / "found.csv")
    assert model.predict(examples[list(rows)]).tolist() == examples["class_"].tolist()
    assert (
        set(examples.beds) <= {1, 2, 8} and examples.wet.dtype == bool and (examples["class"] % 1 == 0).all()
    )
    with open(tmp_path / "found.csv", encoding="utf-8-sig", newline="") as file:
        header, *lines = csv.reader(file)
    assert header[0] == "'=1+1" and [float(line[0]) for line in lines] == examples["=1+1"].tolist()
    assert {line[2] for line in lines} == {"'@north", "юг", "'-east"}
    assert {line[5] for line in lines} == {"'=a", "'+b", "c"}


@pytest.mark.parametrize(
    "options", [{}, {"disk_budget_gb": 0}, {"estimate": True, "cells": 50, "samples": 5000}]
)
def test_a_store_has_the_verdict_and_the_details_without_the_model(options, tmp_path):
    report = ed.scan(near_means(0.45), **ON_IRIS, store=tmp_path / "store", **options)
    stored = ed.open_scan(tmp_path / "store")
    assert stored.verdict == report.verdict and stored.details == report.details and stored.details.examples


def test_without_details_a_store_quotes_no_row_and_a_later_scan_adds_or_mends_them(tmp_path):
    def scan(**options):
        return ed.scan(FOREST, **ON_IRIS, store=tmp_path / "store", **options)

    expected, file = scan(details=False).counterexamples(), tmp_path / "store" / "audit" / "details.json"
    assert not file.exists()
    with pytest.raises(ed.InputError, match="running the scan again adds them"):
        ed.open_scan(tmp_path / "store").counterexamples()
    scan()
    file.write_text(file.read_text().replace('"label": 1', '"label": 2'))
    with pytest.raises(ed.InputError, match="damaged"):
        ed.open_scan(tmp_path / "store").counterexamples()
    scan()
    pd.testing.assert_frame_equal(ed.open_scan(tmp_path / "store").counterexamples(), expected)


def test_details_never_describe_a_model_that_has_changed_since():
    model = LogisticRegression(max_iter=300).fit(X, Y)
    report = ed.scan(model, X, Y)
    shown = repr(report)
    model.fit(X, Y[::-1])
    assert repr(report) == shown
    with pytest.raises(ed.InputError, match="changed since"):
        report.counterexamples()


def test_a_slow_model_is_asked_about_far_fewer_points(monkeypatch):
    asked = []

    def counting(points):
        asked.append(len(points))
        return near_means(0.45)(points)

    totals = []
    for patience in (20, 1e-9):
        monkeypatch.setattr("edcap_dist.audit.diagnostics.details._PATIENCE_SECONDS", patience)
        monkeypatch.setattr(
            "edcap_dist.audit.diagnostics.details.timeit", lambda work, number: len(work.args[0]) * 1e-6
        )
        report = ed.scan(counting, **ON_IRIS)
        asked.clear()
        assert len(report.counterexamples(6)) == 6
        totals.append(sum(asked))
    assert totals[1] < totals[0] / 5


def test_a_report_of_a_local_function_can_be_pickled():
    report = ed.scan(near_means(0.45), **ON_IRIS)
    assert pickle.loads(pickle.dumps(report)).to_dict() == report.to_dict()


def test_no_output_replaces_a_file_of_another_kind(tmp_path):
    report, mine = ed.scan(FOREST, X, Y), tmp_path / "data.csv"
    mine.write_text("a,b\n1,2\n")
    writers = [report.to_html, report.to_json, lambda path: report.counterexamples(save=path)]
    for number, write in enumerate([*writers, lambda path: ed.save_grid(report.grid, path)]):
        with pytest.raises(ed.InputError, match="exists, and is not"):
            write(mine)
        write(tmp_path / str(number))
        write(tmp_path / str(number))
    assert mine.read_text() == "a,b\n1,2\n"


def test_what_cannot_be_given_is_named():
    with pytest.raises(ed.InputError, match="up to 100"):
        ed.scan(FOREST, X, Y).counterexamples(101)
    with pytest.raises(ed.InputError, match="had no rows"):
        ed.scan(FOREST, grid=ed.Grid([(0, 8)] * 4, 3)).counterexamples()
