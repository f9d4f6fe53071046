"""Precision, resuming and adding to an estimate. An undisturbed estimate in memory is the oracle."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import edcap_dist as ed
from benchmarks import regions
from edcap_dist.estimation.tasks import Tasks
from edcap_dist.store import manifest
from tests.estimation.test_estimate import estimate, near_a_mean, results

REGION = regions.ball(6, 60, 40)
OPTIONS = {"samples": 700_000, "details": False}
# Runs the estimate in forks of one process, which then loads the libraries once. Each line asks for another.
RUNNER = """
import os, sys
import edcap_dist.store.estimates as estimates, scipy.special
from tests.estimation.test_resuming import OPTIONS, REGION
estimates._SECONDS_BETWEEN_WRITES, estimates._WRITING_SHARE = 0, 1
REGION.estimate(**OPTIONS | {"samples": 2000, "store": sys.argv[1] + "-warm"})
for _ in sys.stdin:
    if not (child := os.fork()):
        REGION.estimate(store=sys.argv[1], **OPTIONS)
        os._exit(0)
    print(child, flush=True)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.fixture
def asked(monkeypatch):
    """The evaluations that the tasks really make."""
    counts, in_order = [], Tasks.in_order

    def counting(self, tasks):
        for result in in_order(self, tasks):
            counts.append(result.evaluations)
            yield result

    monkeypatch.setattr(Tasks, "in_order", counting)
    return counts


def progress_in(store):
    if not (file := store / "estimate.json").exists():
        return {"spent": 0}
    [entry] = json.loads(file.read_text())["estimates"].values()
    return entry["progress"]


def test_an_estimate_that_is_killed_at_random_moments_ends_with_the_same_figures(tmp_path, asked):
    store, rng = tmp_path / "s", np.random.default_rng(0)
    command, pipes = (
        [sys.executable, "-c", RUNNER, str(store)],
        dict.fromkeys(("stdin", "stdout"), subprocess.PIPE),
    )
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], text=True, bufsize=1, **pipes) as runner:
        for moment in np.sort(rng.uniform(0, 0.7, 4)) * OPTIONS["samples"]:
            runner.stdin.write("\n")
            child, deadline = int(runner.stdout.readline()), time.monotonic() + 120
            while progress_in(store)["spent"] < moment and time.monotonic() < deadline:
                time.sleep(rng.uniform(0, 0.004))
            os.kill(child, signal.SIGKILL)
            assert int(runner.stdout.readline()) == -signal.SIGKILL
    with pytest.raises(ed.InputError, match="has not finished"):
        ed.open_scan(store)
    kept = progress_in(store)["spent"]
    resumed = REGION.estimate(store=store, threads=3, **OPTIONS)
    assert kept > 0 and sum(asked) <= OPTIONS["samples"] - kept
    assert results(resumed) == results(REGION.estimate(**OPTIONS)) == results(ed.open_scan(store))


def test_a_larger_budget_adds_to_the_draws_that_are_there(store, asked):
    first = REGION.estimate(samples=40_000, store=store, random_state=None)
    asked.clear()
    assert results(REGION.estimate(samples=40_000, store=store, random_state=None)) == results(first)
    assert not sum(asked)
    second = REGION.estimate(samples=400_000, store=store, random_state=None)
    assert sum(asked) == second.scanned_cells - first.scanned_cells <= 360_000
    one, two = (report.per_class.iloc[0] for report in (first, second))
    width = two["region_high"] - two["region_low"]
    assert abs(two["region_cells"] - REGION.size) < width < (one["region_high"] - one["region_low"]) / 2.5
    assert second.unseen_cells < first.unseen_cells / 10


def test_sampling_stops_at_the_precision_and_goes_on_for_a_finer_one(tmp_path):
    options = {"cells": 2000, "samples": 10**11}
    coarse = estimate(precision=0.03, store=tmp_path / "s", **options)
    fine = estimate(precision=0.01, store=tmp_path / "s", **options)
    for report, precision in ((coarse, 0.03), (fine, 0.01)):
        table = report.per_class
        assert ((table["region_high"] - table["region_low"]) / 2 <= precision * table["region_cells"]).all()
        assert (report.excess_high - report.excess_low) / 2 <= precision * report.excess
    assert coarse.scanned_cells < fine.scanned_cells < 10**6
    assert results(fine) == results(estimate(precision=0.01, **options))


def test_a_precision_that_the_budget_cannot_reach_is_named():
    report = estimate(precision=0.001)
    assert report.scanned_cells > 15_000 and "before the precision of 0.001 was reached" in repr(report)
    with pytest.raises(ed.InputError, match="precision is for an estimate"):
        ed.scan(near_a_mean, grid=ed.Grid([(0, 1)] * 4, 3), precision=0.1)
    with pytest.raises(ed.InputError, match="precision"):
        estimate(precision=5)


def test_a_pilot_that_is_spread_over_workers_fits_the_same_proposal(cluster):
    alone = REGION.estimate(samples=30_000, threads=1)
    assert results(REGION.estimate(samples=30_000, cluster=cluster)) == results(alone)


def test_progress_that_does_not_fit_the_model_is_refused(tmp_path):
    estimate(store=tmp_path / "s")
    contents = manifest.from_json((file := tmp_path / "s/estimate.json").read_bytes())
    next(iter(contents["estimates"].values()))["progress"]["screening"]["hits"].append(1)
    file.write_bytes(manifest.as_json(contents))
    with pytest.raises(ed.InputError, match="damaged"):
        estimate(store=tmp_path / "s")
