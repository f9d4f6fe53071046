"""Models that must not pass the gate, beside honest ones that must."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import train_test_split

import edcap_dist as ed
from benchmarks import regions
from edcap_dist.audit.diagnostics.checks import copied_rows
from edcap_dist.cli.main import main
from tests.report.models import ON_IRIS, REJECT, X_TEST, Y_TEST, X, Y, near_means, near_rows

LIMITS = {"max_excess": 100, "min_recall": 0.7}
ORDER = np.random.default_rng(0).permutation(len(X))
memorising = near_rows(1e-4)


def first_class_only(points):
    return np.where(near_means(0.45)(points) == 0, 0, REJECT)


def test_test_rows_of_one_class_are_refused(tmp_path):
    test = X_TEST[Y_TEST == 0], Y_TEST[Y_TEST == 0]
    report = ed.scan(first_class_only, **ON_IRIS | {"test": test}, store=tmp_path / "s", details=False)
    for each in (report, ed.open_scan(tmp_path / "s")):
        with pytest.raises(ed.InputError, match=r"No test row has the classes 1.*2"):
            each.gate(**LIMITS)


@pytest.mark.parametrize(
    "test",
    [
        (X, Y),
        (X[ORDER], Y[ORDER]),
        (X[ORDER].astype(np.float32), Y[ORDER]),
        (np.nextafter(X[ORDER], 9), Y[ORDER]),
        (X[ORDER[:12]], Y[ORDER[:12]]),
        (np.vstack([X[ORDER[:40]], X_TEST[:10]]), np.append(Y[ORDER[:40]], Y_TEST[:10])),
        (np.vstack([X, X]), np.append(Y, Y)),
    ],
    ids=["same", "shuffled", "float32", "last bit", "a few", "mostly", "twice"],
)
def test_a_memorising_model_does_not_pass_on_its_training_rows(test):
    report = ed.scan(memorising, **ON_IRIS | {"test": test})
    assert report.recall > LIMITS["min_recall"] and report.excess < LIMITS["max_excess"]
    with pytest.raises(ed.InputError, match="are training rows too"):
        report.gate(**LIMITS)


def test_the_commands_refuse_copied_rows_before_the_scan_and_from_a_store(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame(X, columns=list("abcd")).assign(label=Y)
    table.to_csv("train.csv", index=False)
    table.iloc[ORDER].to_csv("test.csv", index=False)
    scan = f"scan train.csv {__name__}:memorising --trust --reject-label -1 -o store --no-details"
    assert main(f"{scan} --test test.csv --min-recall 0.9".split()) == 2 and not Path("store").exists()
    assert main(f"{scan} --test test.csv".split()) == main(scan.split()) == 0
    assert main(["report", "store", "--min-recall", "0.9"]) == 2
    assert capsys.readouterr().err.count("120 of 120 test rows are training rows") == 2


def categorical(rows, levels, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.choice(list("abcdefgh")[:levels], (rows, 4)))
    return table, (table[0] == "a").to_numpy(int)


@pytest.mark.parametrize(
    ("table", "y"),
    [load_iris(return_X_y=True), categorical(60, 2), categorical(300, 4), categorical(2000, 8)],
    ids=["iris", "saturated", "many repeats", "some repeats"],
)
def test_honest_splits_of_tables_that_repeat_rows_have_no_copies(table, y):
    table = pd.DataFrame(table)
    for seed in range(20):
        options = {"test_size": (0.1, 0.3, 0.5, 0.8)[seed % 4], "stratify": y if seed % 3 else None}
        one, other = train_test_split(np.arange(len(y)), random_state=seed, **options)
        assert copied_rows(table.iloc[one], y[one], table.iloc[other], y[other]) == 0
    assert copied_rows(table, y, table[::-1], y[::-1]) == len(y)


def test_copies_are_found_among_natural_repeats_and_oversampled_rows():
    table, y = categorical(300, 4)
    assert copied_rows(table, y, table[:150].astype("category"), y[:150]) == 150
    drawn = np.random.default_rng(0).integers(len(X), size=180)
    some = np.unique(drawn)[:60]
    assert copied_rows(pd.DataFrame(X[drawn]), Y[drawn], pd.DataFrame(X[some]), Y[some]) == 60


def estimate(region, **options):
    test = regions.within_ball(np.random.default_rng(1), 30, 13, 2) + region.cells // 2 + 0.25
    return region.estimate(**{"test": (test, np.zeros(30, int)), "samples": 20_000} | options)


def test_a_block_that_no_sample_finds_does_not_pass(tmp_path):
    ball = regions.ball(cells=12, square=4)
    honest = estimate(ball)
    sly = estimate(blocked := regions.with_island(ball, [3] * 13), store=tmp_path / "s", details=False)
    true = blocked.size / sly.per_class["training_cells"][0] - 1
    limit = 2 * sly.excess_high
    assert limit < true < sly.excess_bound
    honest.to_json(saved := tmp_path / "baseline.json")
    for report in (sly, ed.open_scan(tmp_path / "s")):
        [failure] = report.gate(max_excess=limit, min_recall=0.9).failures
        assert "cannot rule out more" in failure and "More samples" in failure
        assert not any(report.gate(baseline=each, tolerance=1) for each in (honest, saved))


def test_the_bound_holds_where_the_interval_does_not():
    """The island is as large as can often escape the uniform draws."""
    region = regions.with_island(regions.ball(cells=12, square=4), (3, 3, 3, 3, 3))
    reports = [estimate(region, samples=3000, random_state=seed) for seed in range(20)]
    true = region.size / reports[0].per_class["training_cells"][0] - 1
    assert sum(each.excess_high < true for each in reports) > 2
    assert all(each.excess_bound >= true for each in reports)


def test_a_version_1_estimate_is_gated_on_the_same_bound():
    folder = Path(__file__).parents[1] / "fixtures" / "version1"
    saved = json.loads((folder / "estimate-report.json").read_text())
    report = ed.open_scan(folder / "stores" / "estimate")
    assert not report.gate(max_excess=float(saved["excess_bound"]), min_recall=0.1)
    decision = report.gate(baseline=folder / "estimate-report.json", tolerance=0.1)
    assert decision and "not compared with the training rows" in repr(decision)


def test_a_guard_that_would_fail_as_its_own_baseline_is_advised_a_gate_that_it_passes():
    rows, labels = load_breast_cancer(return_X_y=True)
    train, test = (rows[::2], labels[::2]), (rows[1::2], labels[1::2])
    guard = ed.Guard(RidgeClassifier()).fit(*train)
    report = ed.scan(guard, *train, test=test, estimate=True, samples=20_000)
    ceiling = float(re.search(r"max_accepted=(\S+)\.$", report.verdict.summary[-1].text)[1])
    assert not report.gate(baseline=report) and report.gate(max_accepted=ceiling, min_recall=0.8)
