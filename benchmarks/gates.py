"""Guard and EnAE: Excess against recall on small tables, and bad rows and speed beside peers on real ones.

python -m benchmarks.gates                         # all of it
python -m benchmarks.gates iris seeds              # the paper's grids
python -m benchmarks.gates banknote glass penguins # tables that played no part in tuning
python -m benchmarks.gates iris --splits 200 --models defaults
python -m benchmarks.gates speed                   # EnAE's fit, and scans with and without gates
python -m benchmarks.gates corruptions adult       # ten real tables, beside other detectors
python -m benchmarks.gates anomalies               # AUROC on ADBench
python -m benchmarks.gates scoring large-fits      # speed beside IsolationForest, and on large tables

The small tables' settings were tuned on splits with seeds below 300, and these start at 1,000. No fit sees a test row.
"""

import argparse
import sys
import time
from itertools import pairwise
from statistics import median

import numpy as np
import pandas as pd
import torch
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder
from torch import nn

import edcap_dist as ed
from benchmarks.side_by_side import SHARED
from benchmarks.table_gates import PARTS

FIRST_SEED, SPLITS, TABLE_SPLITS = 1000, 20, 5
STEPS = {"iris": 0.14, "seeds": 0.08}
UNSEEN = ("banknote", "glass", "penguins")
# The most median Excess and the least mean recall.
TARGETS = {
    ("iris", "Guard"): (8.4, 0.95),
    ("seeds", "Guard"): (205, 0.93),
    ("iris", "EnAE"): (8.4, 0.90),
    ("seeds", "EnAE"): (205, 0.90),
}
PAPER_EPOCHS, TIMED_EPOCHS, SPEED_TARGET = 300_000, 500, 10
SCANNED_CELLS = 24
# Those that each choice of models has beside the default.
RECALLS = {"all": (0.95, 0.98, 0.99, 0.995), "defaults": (), "recalls": (0.975, 0.99, 0.995)}


def load(name):
    if name == "iris":
        return load_iris(return_X_y=True)
    if name == "penguins":
        table = pd.read_csv(SHARED / "tables" / "penguins.csv").dropna()
        return table.drop(columns="species"), table["species"]
    if name == "red-wine":
        table = np.loadtxt(SHARED / "tables" / "winequality-red.csv", delimiter=";", skiprows=1)
        return table[:, :-1], table[:, -1].astype(int)
    file, separator, first = {
        "seeds": ("seeds_dataset.txt", None, 0),
        "banknote": ("banknote_authentication.csv", ",", 0),
        "glass": ("glass.data", ",", 1),
    }[name]
    table = np.loadtxt(SHARED / "tables" / file, delimiter=separator)
    return table[:, first:-1], table[:, -1].astype(int)


def classifier_for(name, X, seed):
    if name in STEPS:
        return LinearDiscriminantAnalysis()
    forest = RandomForestClassifier(random_state=seed)
    if not isinstance(X, pd.DataFrame):
        return forest
    text = X.select_dtypes(exclude="number").columns.tolist()
    return make_pipeline(make_column_transformer((OrdinalEncoder(), text), remainder="passthrough"), forest)


def other_guards(alone, X, y, seed):
    others = {
        f"Guard, {gate}": ed.Guard(alone, gate=gate, random_state=seed) for gate in ("autoencoder", "svm")
    }
    others["Guard, log_scale=False"] = ed.Guard(alone, log_scale=False)
    return {label: guard.fit(X, y) for label, guard in others.items()}


def measure(name, seed, wanted):
    """A line for each model on one split. The unseen tables get the advised grid."""
    X, y = load(name)
    X, X_test, y, y_test = train_test_split(X, y, test_size=0.2, stratify=y, random_state=seed)
    alone = classifier_for(name, X, seed).fit(X, y)
    guard = ed.Guard(alone).fit(X, y)
    models = {} if wanted == "recalls" else {"unguarded": alone, "Guard": guard}
    if name in STEPS or wanted == "recalls":
        models |= {f"Guard, recall={recall}": guard.at(recall) for recall in RECALLS[wanted]}
    if name in STEPS and wanted == "all":
        models |= other_guards(alone, X, y, seed)
    if name in UNSEEN and wanted == "all":
        models["Guard, gaussian"] = ed.Guard(alone, gate="gaussian").fit(X, y)
    if wanted != "recalls":
        models["EnAE"] = ed.EnAE(random_state=seed).fit(X, y)
    if wanted == "all":
        models["EnAE, plain"] = ed.EnAE(synthesis=False, random_state=seed).fit(X, y)
    reports = ed.compare(models, X, y, step=STEPS.get(name), test=(X_test, y_test))
    for label, model in models.items():
        report, probes = reports[label], ed.attack(model, X_test, y_test, train=(X, y), method="one-feature")
        yield {
            "model": label,
            "Excess": report.excess,
            "box %": 100 * report.accepted_share,
            "recall": report.recall,
            "rows accepted": np.mean(model.predict(X_test) != getattr(model, "reject_label_", None)),
            "probes rejected": probes.rejected[0],
            "probes incorrect": probes.incorrect[0],
        }


def meets(lines, most_excess, least_recall):
    return lines.Excess.median() <= most_excess and round(lines.recall.mean(), 9) >= least_recall


def quality(name, first_seed, splits, wanted):
    """Prints medians of Excess and the box's share, and means of the rest. Returns whether the targets are met."""
    lines = pd.DataFrame(
        [line for split in range(splits) for line in measure(name, first_seed + split, wanted)]
    )
    by_model = lines.groupby("model", sort=False)
    table = by_model.mean().assign(**by_model[["Excess", "box %"]].median())
    print(f"\n{name}, {splits} splits\n{table.to_string(float_format='{:.4g}'.format)}", flush=True)
    met = True
    for model, own in by_model:
        if target := TARGETS.get((name, model.partition(", recall")[0])):
            reached, runs = meets(own, *target), [own[at : at + SPLITS] for at in range(0, splits, SPLITS)]
            print(
                f"{model}: target {target[0]} at {target[1]}: {'met' if reached else 'MISSED'};"
                f" met by {sum(meets(run, *target) for run in runs)} of {len(runs)} runs of {SPLITS} splits"
            )
            # Only the default settings decide the exit code.
            met &= reached or (name, model) not in TARGETS
    return met


def plain_loop_seconds(unit, y):
    """Of one epoch of the paper's four auto-encoders, each on all its rows at once."""
    start = time.perf_counter()
    for rows in (unit, *(unit[y == label] for label in np.unique(y))):
        layers = [
            part for pair in pairwise((7, 7, 6, 4, 3, 4, 6, 7)) for part in (nn.Linear(*pair), nn.Tanh())
        ]
        network, inputs = nn.Sequential(*layers[:-1]), torch.tensor(rows, dtype=torch.float32)
        optimiser = torch.optim.Adam(network.parameters(), 1e-3)
        for _ in range(TIMED_EPOCHS):
            optimiser.zero_grad()
            torch.linalg.norm(network(inputs) - inputs, dim=1).sum().backward()
            optimiser.step()
    return (time.perf_counter() - start) / TIMED_EPOCHS


def scan_times(X, y):
    """Whole first scans, with their compiling. The function alone is timed on a coarse grid and scaled up."""
    forest = RandomForestClassifier(random_state=0).fit(X, y)

    def function(rows):
        return forest.predict(rows)

    def seconds(model, cells):
        start = time.perf_counter()
        ed.scan(model, X, y, cells=cells)
        return (time.perf_counter() - start) * (SCANNED_CELLS / cells) ** X.shape[1]

    seconds(LinearDiscriminantAnalysis().fit(X, y), 3)  # Pays for the imports.
    for name, model, cells in (("forest", forest, SCANNED_CELLS), ("the forest as a function", function, 8)):
        alone, guarded = seconds(model, cells), seconds(ed.Guard(model).fit(X, y), SCANNED_CELLS)
        print(f"Seeds at {SCANNED_CELLS}^7, {name}: {alone:.2f} s alone, {guarded:.2f} s guarded")


def speed():
    X, y = load("seeds")
    X, _, y, _ = train_test_split(X, y, test_size=0.2, stratify=y, random_state=FIRST_SEED)
    scan_times(X, y)
    torch.set_num_threads(1)  # The faster choice for layers this small.
    ours, plain = [], []
    for _ in range(3):
        start = time.perf_counter()
        ed.EnAE().fit(X, y)
        ours.append(time.perf_counter() - start)
        plain.append(PAPER_EPOCHS * plain_loop_seconds((X - X.min(0)) / np.ptp(X, axis=0), y))
    ratio = median(plain) / median(ours)
    print(
        f"\nSeeds: EnAE() fits in {median(ours):.2f} s; a plain loop takes {median(plain):.0f} s for"
        f" {PAPER_EPOCHS:,} epochs, scaled from {TIMED_EPOCHS}: {ratio:.0f}x (target {SPEED_TARGET}x)"
    )
    return ratio >= SPEED_TARGET


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=[*STEPS, *UNSEEN, "speed", *PARTS])
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--splits", type=int, help=f"by default {SPLITS}, and {TABLE_SPLITS} of a real table")
    parser.add_argument("--models", choices=RECALLS, default="all", help="the settings to measure")
    arguments = parser.parse_args()
    results = []
    for part in arguments.parts:
        if part in PARTS:
            results += PARTS[part](arguments.splits or TABLE_SPLITS)
        elif part == "speed":
            results.append(speed())
        else:
            results.append(quality(part, arguments.first_seed, arguments.splits or SPLITS, arguments.models))
    sys.exit(0 if all(results) else 1)
