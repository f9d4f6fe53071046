import json
import pickle

import numpy as np
import pandas as pd
import pytest

import edcap_dist as ed
from edcap_dist.cli.main import main
from tests.report.models import ON_IRIS, REJECT, X_TEST, Y_TEST, X, Y, near_means

tight, loose, looser = near_means(0.2), near_means(0.45), near_means(0.47)
REPORT = ed.scan(loose, **ON_IRIS)


def test_limits_hold_exactly_at_the_figures():
    assert REPORT.gate(max_excess=REPORT.excess, min_recall=REPORT.recall)
    [failure] = REPORT.gate(max_excess=REPORT.excess - 0.001, min_recall=REPORT.recall).failures
    assert "above the ceiling" in failure
    [failure] = REPORT.gate(max_excess=REPORT.excess, min_recall=REPORT.recall + 0.001).failures
    assert "below the floor" in failure


def test_an_estimate_is_gated_on_its_upper_bound():
    estimate = ed.estimate(loose, **ON_IRIS, cells=40, samples=5000)
    between = (estimate.excess + estimate.excess_high) / 2
    assert "upper bound" in estimate.gate(max_excess=between, min_recall=0.5).failures[0]
    assert not estimate.gate(max_excess=estimate.excess_high, min_recall=0.5)
    assert estimate.gate(max_excess=1.3 * estimate.excess, min_recall=0.5) and estimate.gate(
        baseline=estimate
    )


def test_an_excess_past_the_range_of_a_float_is_gated(tmp_path):
    rows = np.random.default_rng(0).random((40, 400))

    def estimate(cut):
        labels, test = [0] * 40, (rows[:5] / 10, [0] * 5)
        model = lambda points: np.where(points[:, 0] < cut, 0, REJECT)  # noqa: E731
        return ed.estimate(model, rows, labels, test=test, cells=10, samples=2000, reject_label=REJECT)

    narrow, wide = estimate(0.3), estimate(0.8)
    wide.to_json(tmp_path / "wide.json")
    assert (
        narrow.excess == np.inf
        and narrow.gate(baseline=tmp_path / "wide.json")
        and not wide.gate(baseline=narrow)
    )


def test_a_regression_of_either_figure_fails(tmp_path):
    REPORT.to_json(saved := tmp_path / "baseline.json")
    assert REPORT.gate(baseline=saved)
    assert "recall" in ed.scan(tight, **ON_IRIS).gate(baseline=saved).failures[0]
    worse = ed.scan(looser, **ON_IRIS)
    assert "Excess" in worse.gate(baseline=saved).failures[0]
    growth = worse.excess / REPORT.excess - 1
    assert worse.gate(baseline=saved, tolerance=1.01 * growth) and not worse.gate(
        baseline=saved, tolerance=0.99 * growth
    )
    assert "never rejects" in ed.scan(near_means(9), **ON_IRIS).gate(baseline=saved, tolerance=1).failures[0]


def test_a_baseline_may_be_reformatted(tmp_path):
    (saved := tmp_path / "baseline.json").write_text(
        json.dumps([REPORT.to_dict()], indent=4), encoding="utf-16"
    )
    assert REPORT.gate(baseline=saved) and not ed.scan(looser, **ON_IRIS).gate(baseline=saved)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cells": 8}, "another grid"),
        ({"test": (X_TEST + 9, [REJECT] * 30)}, "needs held-out recall"),
        ({"test": None}, "needs held-out recall"),
    ],
)
def test_what_is_not_comparable_is_refused(change, message):
    other = ed.scan(loose, **ON_IRIS | change)
    with pytest.raises(ed.InputError, match=message):
        other.gate(baseline=REPORT)
    if "test" not in change:
        with pytest.raises(ed.InputError, match=message):
            ed.Comparison({"before": REPORT, "after": other})


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("stretch", [1, 1.2], ids=["same box", "wider box"])
def test_a_baseline_survives_new_rows(stretch, version, tmp_path):
    saved = REPORT.to_dict()
    (baseline := tmp_path / "a.json").write_text(
        json.dumps(saved | {"accepted_ceiling": None} if version == 1 else saved)
    )
    grown = ON_IRIS | {"X": np.vstack([X, X[::6] * stretch]), "y": np.append(Y, Y[::6]), "cells": 7}
    same, wider, narrower = (ed.scan(each, **grown) for each in (loose, looser, tight))
    assert (same.grid == REPORT.grid) == (stretch == 1)
    assert same.gate(baseline=baseline) and "Excess was left out" in repr(same.gate(baseline=baseline))
    growth = ed.scan(looser, grid=REPORT.grid, reject_label=REJECT).accepted_share / REPORT.accepted_share - 1
    assert "accepted share" in wider.gate(baseline=baseline, tolerance=0.99 * growth).failures[0]
    assert wider.gate(baseline=baseline, tolerance=1.01 * growth)
    assert "recall" in narrower.gate(baseline=baseline).failures[-1]
    with pytest.raises(ed.InputError, match="other rows"):
        ed.Comparison({"before": REPORT, "after": same})
    if stretch > 1:
        with pytest.raises(ed.InputError, match="another grid"):
            pickle.loads(pickle.dumps(same)).gate(baseline=baseline)


def test_on_other_test_rows_only_a_clearly_lower_recall_fails():
    test = np.vstack([X_TEST, X_TEST[:1] + 9]), np.append(Y_TEST, Y_TEST[0])
    unlucky = ed.scan(loose, **ON_IRIS | {"test": test})
    assert unlucky.recall < REPORT.recall and "other test rows" in repr(unlucky.gate(baseline=REPORT))
    assert unlucky.gate(baseline=REPORT)
    assert (
        "recall" in ed.scan(near_means(0.01), **ON_IRIS | {"test": test}).gate(baseline=REPORT).failures[-1]
    )


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, rows, labels in (("train.csv", X, Y), ("test.csv", X_TEST, Y_TEST)):
        pd.DataFrame(rows, columns=list("abcd")).assign(label=labels).to_csv(name, index=False)

    def run(line, code=0):
        assert main(line.replace("@", "tests.report.test_gate:").split()) == code, capsys.readouterr().err
        return capsys.readouterr()

    return run


def test_the_commands_exit_with_1_at_a_failed_gate(run, tmp_path):
    scan = "scan train.csv @{} --trust --test test.csv --reject-label -1"
    (tmp_path / "baseline.json").write_text(run(scan.format("loose") + " --json -o store").out)
    assert "The gate is passed" in run("report store --baseline baseline.json").out
    assert "FAILED" in run("report store --max-excess 1 --min-recall 0.5", code=1).out
    failed = run(scan.format("looser") + " --baseline baseline.json --json --html audit.html", code=1)
    assert json.loads(failed.out)["excess"] > REPORT.excess and "above the baseline's" in failed.err
    assert "Counter-examples" in (tmp_path / "audit.html").read_text()
    for flags, message in [
        ("--baseline baseline.json --cells 5", "another grid"),
        ("--baseline train.csv", "as a saved report"),
        ("--max-excess 3", "needs min_recall"),
        ("--counterexamples test.csv", "exists, and is not"),
    ]:
        refused = run(f"{scan.format('loose')} {flags}", code=2)
        assert message in refused.err and "Plan" not in refused.err


def test_a_job_takes_a_saved_grid_and_a_gate_and_writes_its_page(run, tmp_path):
    assert "7 cells an axis" in run("grid train.csv").out
    run("grid train.csv --cells 9 -o grid.json")
    (tmp_path / "job.toml").write_text(
        'data = "train.csv"\noutput = "out"\ngrid = "grid.json"\n[models.m]\nfile = "tests.report.test_gate:loose"\n'
        '[scan]\nreject_label = -1\n[gate]\nmax_excess = 1\nmin_recall = 0.5\n[attacks.noisy]\nmethod = "noise"\n'
    )
    assert "9^4" in run("run job.toml --trust", code=1).out
    assert "noisy" in (tmp_path / "out" / "report.html").read_text()
    assert "passed" in run("run job.toml --trust --max-excess 1000").out


def test_the_report_command_adds_attacks_and_counterexamples(run, tmp_path):
    run("scan train.csv @loose @tight --trust --reject-label -1 -o store")
    attacked = run("attack test.csv @loose --trust --reject-label -1 --method one-feature --json").out
    (tmp_path / "probe.json").write_text(attacked)
    run("report store --html audit.html --attacks probe.json --counterexamples found.csv")
    incorrect = 100 * json.loads(attacked)["results"][0]["incorrect"]
    assert f"<td>{incorrect:.2f}</td>" in (tmp_path / "audit.html").read_text().partition("one-feature")[2]
    (tmp_path / "probe.json").write_text(attacked.replace('"incorrect": ', '"incorrect": "many", "was": '))
    assert "no number" in run("report store --html audit.html --attacks probe.json", code=2).err
    for name, found in pd.read_csv("found.csv").groupby("model"):
        assert {"loose": loose, "tight": tight}[name](found[list("abcd")].to_numpy()).tolist() == found[
            "class"
        ].tolist()
    assert (
        "The order by Excess holds"
        in run("sweep train.csv @loose @tight --trust --reject-label -1 --steps 0.2,0.1").out
    )
