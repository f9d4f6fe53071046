"""Corrupted rows, the user's outliers and the rejected groups, against what the model itself says of them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier

import edcap_dist as ed
from edcap_dist.cli.main import main
from edcap_dist.core.corruptions import Corruptions
from tests.report.models import LOW, ON_IRIS, REJECT, SPAN, X_TEST, Y_TEST, X, Y, near_means

honest = near_means(0.45)
REPORT = ed.scan(honest, **ON_IRIS)
OUTLIERS = np.vstack([X_TEST[:6] * 50, X_TEST[:2]])
VERSION_1 = Path(__file__).parents[1] / "fixtures" / "version1"


def test_each_kind_has_the_share_that_the_model_answers():
    made = Corruptions(pd.DataFrame(X_TEST), pd.DataFrame(X)).by_kind()
    expected = {kind: np.mean(honest(rows.to_numpy()) != REJECT) for kind, rows in made.items()}
    assert REPORT.corruptions["accepted"].to_dict() == pytest.approx(expected) and len(expected) == 7
    assert REPORT.corrupted_share == pytest.approx(np.mean(list(expected.values())))
    assert ed.estimate(honest, **ON_IRIS, cells=30, samples=1000).corruptions.equals(REPORT.corruptions)
    assert list(ed.scan(honest, X, Y, reject_label=REJECT).corruptions.index) == list(expected)
    assert ed.scan(honest, grid=REPORT.grid, reject_label=REJECT).corruptions.empty


def test_a_row_on_which_the_model_raises_gets_no_answer_and_costs_no_other_row():
    def fussy(points):
        if not (points > -100).all():
            raise ValueError(f"secret {points}")
        return near_means(np.inf)(points)

    bad = np.vstack([X_TEST, np.full((10, 4), -999)])
    report = ed.scan(fussy, **ON_IRIS, outliers=bad)
    table = report.corruptions
    assert table.loc["outliers"].tolist() == [40, 0.75, 0.25] and table.loc["missing", "raised"] == 1
    assert table.loc["sentinel", "raised"] == pytest.approx(1 / 3, abs=0.15)
    assert np.allclose(table["accepted"] + table["raised"], 1) and table.loc["swap", "accepted"] == 1
    assert "(ValueError)" in repr(report) and "secret" not in json.dumps(report.to_dict())


def test_corrupted_rows_are_asked_about_together():
    batches = []
    report = ed.scan(lambda points: batches.append(points) or honest(points), **ON_IRIS)
    bad = [each for each in batches if not ((each >= 0) & (each < 10)).all()]
    assert len(bad) == 2 and sum(map(len, bad)) == report.corruptions["rows"].sum()


def test_outliers_come_as_an_array_a_frame_a_file_a_flag_and_a_job_key(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table, bad = (pd.DataFrame(each, columns=list("abcd")) for each in (X, OUTLIERS))
    table.assign(label=Y).to_csv("train.csv", index=False)
    bad[list("dcba")].assign(why="typo").to_csv("bad.csv", index=False)
    for given in (OUTLIERS, OUTLIERS.tolist(), bad[list("dcba")].assign(why="typo"), "bad.csv"):
        report = ed.scan(honest, table, Y, reject_label=REJECT, outliers=given, cells=3)
        assert report.corruptions.loc["outliers", "accepted"] == 0.25 and "25% of your 8" in repr(report)
    with pytest.raises(ed.InputError, match="outliers has 3 features"):
        ed.scan(honest, **ON_IRIS, outliers=OUTLIERS[:, :3])
    Path("job.toml").write_text(
        f'data = "train.csv"\noutput = "out"\noutliers = "bad.csv"\n[models.m]\nfile = "{__name__}:honest"\n'
        "[scan]\nreject_label = -1\ndetails = false\n[gate]\nmin_recall = 0.5\nmax_corrupted = 0.2\n"
    )
    scan = f"scan train.csv {__name__}:honest --reject-label -1 --outliers bad.csv"
    for line, code in ((scan, 0), ("run job.toml", 1)):
        assert main([*line.split(), "--trust", "--json"]) == code
        shown = capsys.readouterr()
        assert json.loads(shown.out)["checks"]["given_outliers"]["accepted"] == 2
    assert "outliers that get an answer is 0.25, above" in shown.err


def test_the_ceilings_hold_exactly_at_the_figures():
    for name, figure in (("max_corrupted", REPORT.corrupted_share), ("max_accepted", REPORT.accepted_share)):
        assert REPORT.gate(min_recall=0.5, **{name: figure})
        assert "above the ceiling" in REPORT.gate(min_recall=0.5, **{name: figure - 0.001}).failures[0]
        with pytest.raises(ed.InputError, match="needs min_recall"):
            REPORT.gate(**{name: 1})
    estimate = ed.estimate(honest, **ON_IRIS, cells=30, samples=5000)
    assert not estimate.gate(min_recall=0.5, max_accepted=estimate.accepted_share)
    assert estimate.gate(min_recall=0.5, max_accepted=1.3 * estimate.accepted_share)


def test_a_baseline_fails_a_model_that_accepts_everything_outside_the_box(tmp_path):
    def leaky(points):
        outside = ((points < LOW - 1) | (points > LOW + SPAN + 1)).any(axis=1)
        return np.where(outside, 0, honest(points))

    REPORT.to_json(saved := tmp_path / "baseline.json")
    report = ed.scan(leaky, **ON_IRIS)
    assert (report.excess, report.recall) == (REPORT.excess, REPORT.recall)
    [failure] = report.gate(baseline=saved).failures
    assert "more corrupted rows" in failure and "corruptions" in report.verdict.warnings
    assert REPORT.gate(baseline=report)


def test_a_baseline_that_only_checks_ranges_fails_a_model_without_that_check():
    def checked(points):
        return np.where(((points > 0) & (points < 10)).all(axis=1), near_means(np.inf)(points), REJECT)

    baseline = ed.scan(checked, **ON_IRIS)
    assert baseline.never_rejects and "Never rejects" not in repr(baseline)
    assert "sentinel" in ed.scan(near_means(np.inf), **ON_IRIS).gate(baseline=baseline).failures[0]


def test_a_baseline_fails_a_guard_that_was_refitted_on_sentinels():
    random = np.random.default_rng(0)
    rows = pd.DataFrame(random.normal(50, 5, (1500, 12))).add_prefix("c")
    labels = (rows["c0"] > 50).to_numpy(int)
    model = DecisionTreeClassifier(max_depth=1).fit(rows, labels)

    def audited(training):
        guard = ed.Guard(model).fit(training, labels[:1000])
        test = rows[1000:], labels[1000:]
        return ed.estimate(guard, rows[:1000], labels[:1000], test=test, spacing="quantile", samples=1000)

    dirty = rows[:1000].copy()
    dirty.loc[::10, "c7"] = -999
    baseline = audited(rows[:1000])
    assert "-999 in c7" in repr(audited(dirty).gate(baseline=baseline))
    assert "corrupted" not in "".join(audited(rows[:1000] + 0.1).gate(baseline=baseline).failures)


def test_a_baseline_with_outliers_needs_the_same_ones():
    tried = ed.scan(honest, **ON_IRIS, outliers=OUTLIERS)
    assert tried.gate(baseline=tried) and tried.gate(baseline=REPORT)
    assert "Give the same outliers" in REPORT.gate(baseline=tried).failures[0]


def test_rejections_are_told_from_errors_and_named_by_group():
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {"x": random.random(2000), "town": random.choice(list("abc"), 2000, p=[0.6, 0.35, 0.05])}
    )
    table.loc[::20, "x"] = np.nan
    labels = np.where(random.random(2000) < 0.5, 1, table["x"] > 0.5)

    class Model:
        def predict(self, rows):
            return np.where((rows["town"] == "c") & (rows["x"] < 0.6), REJECT, rows["x"] > 0.5)

    test, truth = table[1000:], labels[1000:]
    report = ed.scan(Model(), table[:1000], labels[:1000], test=(test, truth), reject_label=REJECT, cells=10)
    answers = Model().predict(test)
    answered = answers != REJECT
    assert report.test_accepted == answered.mean()
    assert report.accepted_accuracy == np.mean(answers[answered] == truth[answered])
    expected = pd.Series(~answered).groupby(test["town"].to_numpy()).agg(rows="size", rejected="mean")
    assert report.rejections.loc["town"].to_dict() == expected.to_dict()
    assert (
        report.rejections.index[0] == ("town", "c")
        and report.rejections.loc[("x", "(missing)"), "rows"] == 50
    )
    text = repr(report.verdict)
    assert "with town = 'c'" in text and "mostly from wrong answers" in text and "buy any Excess" not in text
    assert "buy any Excess" in repr(ed.scan(near_means(0.15), **ON_IRIS).verdict)


@pytest.mark.parametrize("measure", [ed.scan, ed.estimate])
def test_a_store_keeps_the_findings_and_no_value_of_a_row(measure, tmp_path):
    table, test = (pd.DataFrame(each).add_prefix("c").assign(kind="usual") for each in (X, X_TEST))
    test.loc[:14, "kind"] = "private"

    class Model:
        def predict(self, rows):
            return honest(rows.iloc[:, :4].to_numpy())

    arguments = {"reject_label": REJECT, "store": tmp_path / "s", "details": False, "cells": 7}
    report = measure(Model(), table, Y, test=(test, Y_TEST), outliers=test * 1, **arguments)
    resumed = [ed.scan(Model(), table, Y, **arguments)] if report.exact else []
    for each in (ed.open_scan(tmp_path / "s"), *resumed):
        assert each.corruptions.equals(report.corruptions) and each.rejections.equals(report.rejections)
        assert each.verdict == report.verdict and each.rejections.loc[("kind", "(unseen)"), "rows"] == 15
    assert not any(b"private" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


def test_a_model_that_never_rejects_gets_its_confidence_and_its_largest_class():
    model = LogisticRegression(max_iter=500).fit(X, Y)
    report = ed.scan(model, X, Y, test=(X_TEST, Y_TEST))
    sure, regions = report.inputs.checks.confidence, report.per_class["region_cells"]
    points = LOW + SPAN * np.random.default_rng(1).random((5000, 4))
    assert sure.random_points == pytest.approx(np.median(model.predict_proba(points).max(axis=1)), abs=0.03)
    assert sure.real_rows == pytest.approx(np.median(model.predict_proba(X).max(axis=1)))
    first, *_, last = report.verdict.summary
    assert f"to class {regions.idxmax()}; its median confidence" in first.text and "guard" in last.text
    assert [each.topic for each in report.verdict.summary] == ["never-rejects", "corruptions", "cost", "next"]


def test_version_1_has_none_of_these_figures_and_holds_a_new_report():
    old = ed.open_scan(VERSION_1 / "stores" / "single")
    assert old.test_accepted is old.agreement is None and old.corruptions.empty and old.rejections.empty
    with pytest.raises(ed.InputError, match="needs corrupted rows"):
        old.gate(min_recall=0.1, max_corrupted=0.5)
    assert REPORT.to_dict()["format_version"] == 1
    assert ed.scan(honest, **ON_IRIS, spacing="quantile", cells=5).to_dict()["format_version"] == 2
