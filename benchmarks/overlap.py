"""The default EnAE where classes overlap, beside a logistic regression and beside its members alone.

python -m benchmarks.overlap                # glass and red wine; Iris and Seeds, which must stay as they were
python -m benchmarks.overlap glass --splits 20

Accuracies are on the held-out rows that EnAE accepts. The regression's is given on all held-out rows too.
"""

import argparse
import copy
import sys
import time

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import edcap_dist as ed
from benchmarks.gates import FIRST_SEED, STEPS, load

MOST_BEHIND, MOST_EXCESS_CHANGE, MOST_RECALL_CHANGE = 0.05, 0.1, 0.01
SCANNED_CELLS = {"glass": 10, "red-wine": 6}


def members_alone(model):
    """The same members, and the least strange class wins."""
    alone = copy.copy(model)
    alone.referee_ = None
    return alone


def measure(name, seed):
    X, y = load(name)
    X, X_test, y, y_test = train_test_split(X, y, test_size=0.2, stratify=y, random_state=seed)
    model = ed.EnAE(random_state=seed).fit(X, y)
    peer = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(X, y)
    accepted, models = model.predict(X_test) != -1, {"EnAE": model, "members": members_alone(model)}
    line = {"has referee": model.referee_ is not None, "accepted": accepted.mean()}
    line |= {
        label: each.score(X_test[accepted], y_test[accepted])
        for label, each in (models | {"regression": peer}).items()
    }
    line["regression, all rows"] = peer.score(X_test, y_test)
    for label, each in models.items() if name in STEPS else ():
        report = ed.scan(each, X, y, step=STEPS[name], test=(X_test, y_test))
        line |= {f"{label} Excess": report.excess, f"{label} recall": report.recall}
    if name not in STEPS and seed == FIRST_SEED:
        time_scans(name, models, X, y)
    return line


def time_scans(name, models, X, y):
    """Whole first scans, with their compiling."""
    ed.scan(ed.EnAE(member="gaussian").fit(X, y), X, y, cells=2)  # Pays for the imports.
    for label, model in models.items():
        start = time.perf_counter()
        report = ed.scan(model, X, y, cells=SCANNED_CELLS[name])
        print(
            f"{name}, {label}: {time.perf_counter() - start:.2f} s for {report.grid.cells:,} cells, {report.engine}"
        )


def meets(name, means):
    if name not in STEPS:
        return means["EnAE"] >= max(means["regression"], means["regression, all rows"]) - MOST_BEHIND
    same_excess = np.isclose(means["EnAE Excess"], means["members Excess"], MOST_EXCESS_CHANGE)
    return same_excess and means["EnAE recall"] >= means["members recall"] - MOST_RECALL_CHANGE


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="*", default=[*SCANNED_CELLS, *STEPS])
    parser.add_argument("--splits", type=int, default=5)
    arguments, met = parser.parse_args(), []
    for table in arguments.tables:
        means = pd.DataFrame([measure(table, FIRST_SEED + split) for split in range(arguments.splits)]).mean()
        met.append(meets(table, means))
        print(
            f"{table}:",
            "; ".join(f"{k} {v:.4g}" for k, v in means.items()),
            "- met" if met[-1] else "- MISSED",
            flush=True,
        )
    sys.exit(0 if all(met) else 1)
