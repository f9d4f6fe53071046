"""A guard's ONNX file beside the guard itself on real tables: whether they agree, and how fast each answers.

python -m benchmarks.serving                     # a booster on ten tables, and other models on Adult
python -m benchmarks.serving adult --threads 1

Each side gets a DataFrame, so the file's time includes taking the columns out of it. "ready" is without that.
"""

import argparse
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from timeit import repeat

import numpy as np
import onnxruntime
import pandas as pd
from sklearn.ensemble import RandomForestClassifier
from sklearn.neural_network import MLPClassifier
from threadpoolctl import threadpool_limits

import edcap_dist as ed
from benchmarks import real_tables

BATCH = 10_000
OTHER_MODELS = {
    "forest": lambda: real_tables.one_hot(RandomForestClassifier(min_samples_leaf=3, random_state=0)),
    "MLP": lambda: real_tables.one_hot(MLPClassifier((64, 64), max_iter=10, random_state=0)),
}
# Near ties may fall the other way.
MOST_DIFFERING = 1e-3


def with_bad_rows(X):
    """The rows, and a copy in which each has one value from another row, missing, new, scaled or infinite."""
    random, bad = np.random.default_rng(0), X.copy()
    owners, kinds = random.integers(X.shape[1], size=len(X)), random.integers(5, size=len(X))
    for position, (name, column) in enumerate(X.items()):
        values = column.to_numpy(object if column.dtype == "category" else float)
        odd = ["new"] * 3 if values.dtype == object else [values * 100, values * 1.01, np.inf]
        choices = [random.permutation(values), np.nan, *odd]
        changed = np.choose(
            kinds, [np.broadcast_to(np.array(each, values.dtype), len(X)) for each in choices]
        )
        bad[name] = np.where(owners == position, changed, values)
    both = pd.concat([X, bad], ignore_index=True)
    return both.astype(dict.fromkeys(X.select_dtypes("category"), "category"))


def fastest(function, times):
    return min(repeat(function, number=1, repeat=times))


def measure(name, model, path, arguments):
    X, X_test, y, _ = real_tables.split(name, most_rows=arguments.rows)
    guard, start = ed.Guard(model).fit(X, y), time.perf_counter()
    written, seconds = guard.to_onnx(path), time.perf_counter() - start
    if not written.has_model:
        sys.exit(str(written))
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = arguments.threads
    session = onnxruntime.InferenceSession(path, settings)
    kinds = {each.name: object if each.type == "tensor(string)" else float for each in session.get_inputs()}

    def feeds(rows):
        return {column: rows[column].to_numpy(kind) for column, kind in kinds.items()}

    def labels(given):
        return session.run(written.outputs[:1], given)[0]

    tried, batch = with_bad_rows(X_test), X_test.sample(BATCH, replace=True, random_state=0)
    row = X_test[guard.accepts(X_test)][:1]
    ready = feeds(row)
    return {
        "rows": len(tried),
        "differing": int((labels(feeds(tried)).astype(str) != guard.predict(tried).astype(str)).sum()),
        "export, s": seconds,
        "batch, ms: guard": 1e3 * fastest(lambda: guard.predict(batch), 2),
        "file": 1e3 * fastest(lambda: labels(feeds(batch)), 2),
        "row, ms: guard": 1e3 * fastest(lambda: guard.predict(row), 10),
        "file ": 1e3 * fastest(lambda: labels(feeds(row)), 30),
        "ready": 1e3 * fastest(lambda: labels(ready), 30),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="*", default=list(real_tables.LABELS))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rows", type=int, default=3000, help="the most training rows")
    arguments, agree = parser.parse_args(), True
    with TemporaryDirectory() as folder, threadpool_limits(arguments.threads):
        for table in arguments.tables:
            for kind, make in (
                {"booster": real_tables.booster} | (OTHER_MODELS if table == "adult" else {})
            ).items():
                line = measure(table, make(), Path(folder, "guard.onnx"), arguments)
                agree &= line["differing"] <= MOST_DIFFERING * line["rows"]
                print(
                    f"{table}, {kind}:",
                    "; ".join(f"{k.strip()} {v:.4g}" for k, v in line.items()),
                    flush=True,
                )
    sys.exit(0 if agree else 1)
