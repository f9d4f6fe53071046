"""The default guard beside other outlier detectors, on real tables. `benchmarks.gates` runs these parts.

The gate's settings were chosen on the `TUNED` tables and on every other set of ADBench, with splits from seed 100.
"""

import time
from statistics import geometric_mean

import numpy as np
import pandas as pd
from sklearn.dummy import DummyClassifier
from sklearn.metrics import roc_auc_score

import edcap_dist as ed
from benchmarks import detectors, real_tables
from edcap_dist.core.corruptions import KINDS, Corruptions

TUNED = ("adult", "credit_data", "mlc_churn", "spam", "vehicle")
TABLES = (*TUNED, *(name for name in real_tables.LABELS if name not in TUNED))
TRAINING_ROWS, CLEAN_ROWS, CORRUPTED_ROWS, RECALL = 4000, 2000, 500, 0.97
MISTAKES, SINGLE_VALUES = KINDS[:6], ("one cell", "unit", "sentinel")
MOST_RATIO, WORST_RATIO, RECALL_TOLERANCE, MOST_UNFAIR, LEAST_NAMED = 0.6, 1.1, 0.015, 3, 0.9
BATCH_ROWS, BATCH_TARGET, ONE_ROW_TARGET = 50_000, 2, 5


def guard_of(X, y):
    """Only the gate is measured, so the model is the cheapest there is."""
    return ed.Guard(DummyClassifier()).fit(X, y)


def timed(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def judged(text, met):
    print(f"{text}: {'met' if met else 'MISSED'}", flush=True)
    return bool(met)


def show(title, table):
    print(f"\n{title}\n{table.to_string(float_format='{:.3f}'.format)}", flush=True)


def passing(strangeness, clean, bad):
    """The share of each kind that passes at the threshold that passes 97% of the clean rows."""
    threshold = min(np.quantile(strangeness(clean), RECALL, method="lower"), np.finfo(float).max)
    return {kind: np.mean(strangeness(rows) <= threshold) for kind, rows in bad.items()}


def named_share(guard, clean, seed):
    """Of the rejected rows with one corrupted value, the share whose explanation names its column."""
    clean, random, named = clean[guard.accepts(clean)][:CORRUPTED_ROWS], np.random.default_rng(seed), []
    for kind, rows in Corruptions(clean, None, CORRUPTED_ROWS, seed).by_kind().items():
        if kind in SINGLE_VALUES:
            rows = rows.iloc[random.permutation(len(rows))[: CORRUPTED_ROWS // 2]]
            given, originals = (each.astype(object).fillna("").to_numpy() for each in (rows, clean))
            differences = [originals != row for row in given]
            changed = [each[each.sum(axis=1).argmin()].argmax() for each in differences]
            explained = guard.explain(rows)
            named += (explained.column == rows.columns[changed])[~explained.accepted].tolist()
    return np.mean(named)


def one_split(name, seed):
    """A line for each detector. The guard's also has the share that it accepts, and that it explains rightly."""
    X, X_test, y, _ = real_tables.split(name, seed, TRAINING_ROWS)
    clean = X_test[:CLEAN_ROWS]
    bad = Corruptions(clean, X, CORRUPTED_ROWS, seed).by_kind()
    bad = {kind: rows for kind, rows in bad.items() if kind in MISTAKES}
    seconds, guard = timed(guard_of, X, y)
    found, lines = {"Guard": (seconds, lambda rows: -guard.score_samples(rows))}, []
    for label, fit in detectors.PEERS.items():
        seconds, peer = timed(detectors.Peer, fit, X)
        found[label] = seconds, peer.strangeness
    for label, (seconds, strangeness) in found.items():
        shares = passing(strangeness, clean, bad)
        mean = np.mean([*shares.values()])
        lines.append({"table": name, "detector": label, **shares, "passed": mean, "fit, s": seconds})
    lines[0] |= {"accepted": guard.accepts(X_test).mean(), "named": named_share(guard, clean, seed)}
    return lines


def corruptions(splits):
    lines = pd.DataFrame(
        [line for name in TABLES for seed in range(splits) for line in one_split(name, seed)]
    )
    own, lines = (
        lines.groupby("table")[["accepted", "named"]].mean(),
        lines.drop(columns=["accepted", "named"]),
    )
    means = lines.groupby(["table", "detector"], sort=False).mean()
    passed, fits = (means[column].unstack(sort=False) for column in ("passed", "fit, s"))
    overall = means.groupby("detector", sort=False).mean().assign(passed=passed.apply(geometric_mean))
    show("Corrupted rows that pass, by kind; `passed` is the geometric mean over the tables", overall)
    ratios = passed.Guard / passed.drop(columns="Guard").min(axis=1)
    show("By table", passed.assign(ratio=ratios, fit=fits.Guard, mixture_fit=fits.mixture).join(own))
    for label, names in (("tuned on", TABLES[:5]), ("not tuned on", TABLES[5:])):
        part = passed.loc[list(names)].apply(geometric_mean)
        print(
            f"Against the best peer on the five tables {label}: {part.Guard / part.drop('Guard').min():.3f}"
        )
    ratio, off = overall.passed.Guard / overall.passed.drop("Guard").min(), abs(own.accepted - RECALL).max()
    slowest = (fits.Guard / fits.mixture).max()
    return [
        judged(f"Against the best peer: {ratio:.3f}, at most {MOST_RATIO}", ratio <= MOST_RATIO),
        judged(f"On the worst table: {ratios.max():.2f}, at most {WORST_RATIO}", ratios.max() <= WORST_RATIO),
        judged(f"Accepted rows are within {off:.3f} of the recall", off <= RECALL_TOLERANCE),
        judged(f"The column is named for {own.named.mean():.3f}", own.named.mean() >= LEAST_NAMED),
        judged(f"Fitting takes at most {slowest:.2f} of the mixture's time", slowest <= 1),
    ]


def adult(splits):
    """Three impossible kinds of row, also after a dirty training set, and the most rejected group."""
    lines = []
    for seed in range(splits):
        X, X_test, y, _ = real_tables.split("adult", seed, None)
        dirty, rows = X.copy(), X.index[: len(X) // 100]
        dirty.loc[rows[0::3], "age"], dirty.loc[rows[1::3], "capital_gain"] = -1, -999
        dirty.loc[rows[2::3].intersection(X.index[X.relationship == "Husband"]), "sex"] = "Female"
        husbands = X_test[X_test.relationship == "Husband"]
        cases = {
            "age -1": X_test.assign(age=-1),
            "gain -999": X_test.assign(capital_gain=-999),
            "female husbands": husbands.assign(sex="Female"),
        }
        for label, training in (("clean", X), ("1% dirty", dirty)):
            guard = guard_of(training, y)
            rejected = pd.Series(~guard.accepts(X_test), X_test.index)
            groups = pd.concat(
                rejected.groupby(column, observed=True, dropna=False).agg(["mean", "size"])
                for _, column in X_test.select_dtypes("category").items()
            )
            worst = groups["mean"][groups["size"] >= 100].max() / rejected.mean()
            shares = {case: 1 - guard.accepts(rows).mean() for case, rows in cases.items()}
            lines.append({"training rows": label, **shares, "clean": rejected.mean(), "worst group": worst})
    table = pd.DataFrame(lines).set_index("training rows")
    show("Adult: the share rejected, and the most rejected level against the average", table.sort_index())
    least, worst = table.loc[["clean"], [*cases]].min(axis=None), table.loc[["clean"], "worst group"].max()
    return [
        judged(f"At least {least:.3f} of each case is rejected", least >= 0.95),
        judged(f"A level is rejected at most {worst:.2f} times as often", worst <= MOST_UNFAIR),
    ]


def anomalies(splits):
    """AUROC on real anomalies. Each detector is fitted to half of the normal rows."""
    lines = []
    for number, file in enumerate(sorted((real_tables.SHARED / "adbench").glob("*.npz"))):
        with np.load(file) as arrays:
            X, y = pd.DataFrame(arrays["X"], dtype=float).rename(columns=str), arrays["y"]
        for seed in range(splits):
            normal = np.random.default_rng(seed).permutation(np.flatnonzero(y == 0))
            fitted, others = np.split(normal, [min(len(normal) // 2, TRAINING_ROWS)])
            rows, tested = X.iloc[fitted], np.r_[others[:CLEAN_ROWS], np.flatnonzero(y == 1)]
            scores = {"Guard": -guard_of(rows, y[fitted]).score_samples(X.iloc[tested])}
            for label in ("5 neighbours", "IsolationForest"):
                scores[label] = detectors.Peer(detectors.PEERS[label], rows, False).strangeness(
                    X.iloc[tested]
                )
            areas = {label: roc_auc_score(y[tested], each) for label, each in scores.items()}
            lines.append({"set": file.stem, "tuned on": number % 2 == 0, **areas})
    table = pd.DataFrame(lines).groupby(["tuned on", "set"]).mean()
    show("AUROC on ADBench", table)
    show("Means", table.groupby("tuned on").mean())
    ours, theirs = table.Guard.mean(), table["5 neighbours"].mean()
    return [judged(f"Mean AUROC {ours:.3f}, against {theirs:.3f} for five neighbours", ours >= theirs)]


def scoring(_):
    """Both take a DataFrame, so the forest's time includes its encoder."""

    def best(function, rows, repeats):
        return min(timed(function, rows)[0] for _ in range(repeats)) / len(rows) * 1e6

    lines = {}
    for name in TABLES:
        X, X_test, y, _ = real_tables.split(name, 0, TRAINING_ROWS)
        ours, peer = guard_of(X, y).score_samples, detectors.Peer(detectors.isolation_forest, X, False)
        batch, lines[name] = X_test.sample(BATCH_ROWS, replace=True, random_state=0), {}
        for label, rows, repeats in (("batch", batch, 3), ("one row", batch[:1], 15)):
            own, other = best(ours, rows, repeats), best(peer.strangeness, rows, repeats)
            lines[name] |= {f"{label}: Guard": own, f"{label}: forest": other, label: other / own}
    table = pd.DataFrame(lines).T
    show("Microseconds a row, and the speed against IsolationForest", table)
    return [
        judged(
            f"{label}: {table[label].min():.1f}x to {table[label].max():.1f}x", table[label].min() >= target
        )
        for label, target in (("batch", BATCH_TARGET), ("one row", ONE_ROW_TARGET))
    ]


def large_fits(_):
    """A million rows of Adult, with noise on its weights, and four sets of Spam's columns side by side."""
    X, y = real_tables.load("adult")
    rows = np.random.default_rng(0).integers(len(X), size=1_000_000)
    tall = X.iloc[rows].assign(fnlwgt=lambda table: table.fnlwgt + np.arange(len(rows)) % 1000), y.iloc[rows]
    X, y = real_tables.load("spam")
    parts = [X.sample(20_000, replace=True, random_state=seed, ignore_index=True) for seed in range(4)]
    wide = pd.concat(parts, axis=1, ignore_index=True).iloc[:, :200].rename(columns=str), np.zeros(20_000)
    print()
    for X, y in (tall, wide):
        print(f"Fitting {len(X):,} rows of {X.shape[1]} columns takes {timed(guard_of, X, y)[0]:.1f} s")
    return []


PARTS = {
    "corruptions": corruptions,
    "adult": adult,
    "anomalies": anomalies,
    "scoring": scoring,
    "large-fits": large_fits,
}
