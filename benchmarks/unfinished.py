"""Stops scans at a tenth of their work, and counts how often the report's interval holds the final size.

python -m benchmarks.unfinished
"""

import argparse
import sys
import tempfile
import warnings
from collections import defaultdict
from contextlib import suppress
from unittest.mock import patch

import numpy as np
from sklearn.datasets import load_wine
from sklearn.ensemble import IsolationForest, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import OneClassSVM

import edcap_dist as ed
from edcap_dist.scanning.schedule import Schedule

SHARE, TARGET, SHARDS = 0.1, 0.9, 100
# The model, the number of features, the cells an axis, and the scan's options.
CASES = {
    "network": (lambda seed: MLPClassifier(12, random_state=seed), 6, 16, {"prune": False}),
    "small region": (lambda seed: OneClassSVM(gamma=1), 7, 10, {"prune": False}),
    "black box": (lambda seed: GaussianNB(), 5, 14, {"engine": "black-box", "confidence": 0.9}),
    "linear": (lambda seed: LogisticRegression(), 3, 4000, {}),
    "linear with confidence": (lambda seed: LogisticRegression(), 3, 2000, {"confidence": 0.9}),
    "forest": (lambda seed: RandomForestClassifier(12, random_state=seed), 9, 40, {}),
    "isolation forest": (lambda seed: IsolationForest(n_estimators=4, random_state=seed), 6, 40, {}),
}


def stopping(accept):
    def accept_some(schedule, result):
        if schedule.share_done >= SHARE:
            raise KeyboardInterrupt
        return accept(schedule, result)

    return accept_some


def trial(name, seed):
    """The engine, and for each region that is not empty whether its interval held, and its width over its size."""
    make, features, cells, options = CASES[name]
    X, y = load_wine(return_X_y=True)
    X = X[:, np.random.default_rng(seed).permutation(X.shape[1])[:features]]
    model = make_pipeline(StandardScaler(), make(seed)).fit(X, y)
    options = options | {"shard_cells": cells**features // SHARDS, "disk_budget_gb": 0, "details": False}
    with tempfile.TemporaryDirectory() as store:
        with patch.object(Schedule, "accept", stopping(Schedule.accept)), suppress(KeyboardInterrupt):
            ed.scan(model, grid=(grid := ed.Grid.from_data(X, cells)), store=store, **options)
        early, report = ed.open_scan(store).progress, ed.scan(model, grid=grid, store=store, **options)
    sizes = zip(
        [*report.per_class.region_cells, report.rejected_cells], early.regions.itertuples(), strict=True
    )
    return report.engine, [
        (
            row.estimate_low <= size <= row.estimate_high,
            (row.estimate_high - row.estimate_low) / size,
            early.share,
        )
        for size, row in sizes
        if size
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=10, help="of each model, on other features")
    warnings.simplefilter("ignore")
    found = defaultdict(list)
    for name in CASES:
        for seed in range(parser.parse_args().trials):
            engine, regions = trial(name, seed)
            found[f"{name}, {engine}"] += regions
    found["all"] = [region for regions in found.values() for region in regions]
    for name, regions in found.items():
        held, widths, shares = np.array(regions, float).T
        print(
            f"{name:60}{held.sum():4.0f} of {len(held):3} held; median width {np.median(widths):.2f} of the size,"
            f" at {np.median(shares):.0%} of the work"
        )
    print(f"{held.mean():.1%}; the target is {TARGET:.0%}: {'met' if held.mean() >= TARGET else 'MISSED'}")
    sys.exit(bool(held.mean() < TARGET))
