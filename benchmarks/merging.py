"""Times exact scans of default tree models on all 13 features of Wine, and checks them against every cell.

python -m benchmarks.merging                        # about three minutes on two cores
python -m benchmarks.merging --cases xgboost-12
"""

import argparse
import sys

import numpy as np
from sklearn.datasets import load_wine
from sklearn.ensemble import RandomForestClassifier
from xgboost import XGBClassifier

import edcap_dist as ed
from benchmarks.scan import timed
from edcap_dist.core.hardware import cores
from edcap_dist.engines.compiled import kernels

# The model, the cells an axis, and the most seconds.
CASES = {
    "xgboost-12": (XGBClassifier(), 12, 10),
    "xgboost-1000": (XGBClassifier(), 1000, 300),
    "forest-12": (RandomForestClassifier(random_state=0), 12, 1800),
}
# Every cell of this grid can be visited, and the model's own predict is timed on so many rows.
COARSE_CELLS, PREDICTED_ROWS = 5, 200_000
X, Y = load_wine(return_X_y=True)


def counts(report):
    return report.per_class.region_cells.tolist()


def run(name, threads):
    model, cells, target = CASES[name]
    model.set_params(n_jobs=threads).fit(X, Y)
    rows = np.random.default_rng(0).uniform(X.min(axis=0), X.max(axis=0), (PREDICTED_ROWS, X.shape[1]))
    own_rate = len(rows) / timed(lambda: model.predict(rows), 1)[0]
    model.set_params(n_jobs=1)

    def scan(cells, **options):
        kernels.forget()
        # Given only `cells`, a column of few whole numbers would be scanned at those.
        grid = ed.Grid(list(zip(X.min(axis=0), X.max(axis=0), strict=True)), cells)
        return timed(lambda: ed.scan(model, X, Y, grid=grid, threads=threads, **options), 1)

    seconds, report = scan(cells)
    print(f"{name}: {report.grid.describe()}, {report.engine}, {threads} threads, compiling included")
    print(f"  {seconds:.1f} s; the target is {target} s: {'met' if seconds < target else 'MISSED'}")
    print(f"  its own predict, at {own_rate:.2g} rows a second, would take {report.cells / own_rate:.1g} s")
    (merging, merged), (visiting, visited) = scan(COARSE_CELLS), scan(COARSE_CELLS, prune=False)
    if counts(merged) != counts(visited) or "merged" not in merged.engine:
        sys.exit(f"{merged}\ndiffers from\n{visited}")
    print(
        f"  at {COARSE_CELLS}^13 the counts are equal: {merging:.2f} s merged, {visiting:.2f} s for every cell"
    )
    return seconds < target


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--threads", type=int, default=cores())
    arguments = parser.parse_args()
    results = [run(name, arguments.threads) for name in arguments.cases]
    sys.exit(not all(results))
