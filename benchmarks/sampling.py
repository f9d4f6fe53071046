"""Times whole estimates on the real tables' default grids, beside peers that predict as many ready-made rows.

python -m benchmarks.sampling                                # needs the bench extra and gcc
python -m benchmarks.sampling --models xgboost --tables spam
python -m benchmarks.sampling --tables all --without-tl2cgen

Each estimate compiles all its kernels. A peer gets random cells of the same grid in its fastest input format,
predicts some of them, and has its time scaled up. Fitted models and tl2cgen's libraries, which take minutes to
compile, are kept in --cache.
"""

import argparse
import copy
import json
import pickle
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import catboost
import lightgbm
import numpy as np
import onnxruntime
import pandas as pd
import xgboost
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import Pipeline
from threadpoolctl import threadpool_limits

import edcap_dist as ed
from benchmarks import real_tables, trees
from edcap_dist.core.hardware import cores
from edcap_dist.engines.compiled import kernels
from edcap_dist.engines.devices.base import compiled_once

# Each with its library's defaults, and its target at ten million samples.
MODELS = {
    "xgboost": (lambda X: xgboost.XGBClassifier(enable_categorical=True), 10),
    "lightgbm": (lambda X: lightgbm.LGBMClassifier(verbose=-1), 10),
    "catboost": (
        lambda X: catboost.CatBoostClassifier(verbose=0, allow_writing_files=False, cat_features=text_of(X)),
        10,
    ),
    "histogram": (lambda X: real_tables.booster(), 10),
    "forest": (lambda X: real_tables.one_hot(RandomForestClassifier(random_state=0)), 3),
    "mlp": (lambda X: real_tables.one_hot(MLPClassifier((64, 64), max_iter=20, random_state=0)), 2),
    "guard": (lambda X: ed.Guard(real_tables.booster()), 1),
}
SAMPLES = 10**7, 10**6
PEER_ROWS, PEER_SECONDS = 1 << 15, 0.12


def text_of(X):
    return list(X.select_dtypes("category"))


def fitted(name, table, cache):
    X, _, y, _ = real_tables.split(table)
    y, file = np.unique(y, return_inverse=True)[1], cache / f"{table}-{name}.pickle"
    if name == "catboost":  # It takes no missing text.
        X = X.assign(**{c: X[c].astype(object).fillna("missing").astype("category") for c in text_of(X)})
    if name == "guard":  # Our own model changes with the package.
        return MODELS[name][0](X).fit(X, y), X, y
    if not file.exists():
        file.write_bytes(pickle.dumps(MODELS[name][0](X).fit(X, y)))
    return pickle.loads(file.read_bytes()), X, y


def random_rows(grid, X):
    cells = grid.sample(PEER_ROWS).T
    columns = {axis.name: np.asarray(axis.centres)[own] for axis, own in zip(grid.axes, cells, strict=True)}
    return pd.DataFrame(columns).astype(X.dtypes[text_of(X)].to_dict())


def coded(rows):
    codes = {name: rows[name].cat.codes.replace(-1, np.nan) for name in text_of(rows)}
    return np.ascontiguousarray(rows.assign(**codes), np.float32)


def for_export(model):
    """The trees alone, over the codes of categories, since the converters take no names."""
    if isinstance(model, HistGradientBoostingClassifier) and model.is_categorical_ is not None:
        model = copy.deepcopy(model)
        encoder = model._preprocessor.named_transformers_["encoder"]
        encoder.categories_ = [np.arange(len(levels)) for levels in encoder.categories_]
    if not isinstance(model, xgboost.XGBModel):
        return model[-1] if isinstance(model, Pipeline) else model
    saved, plain = json.loads(model.get_booster().save_raw("json")), copy.deepcopy(model)
    saved["learner"]["feature_names"] = []
    saved["learner"]["gradient_booster"]["model"]["cats"] = {
        "enc": [],
        "feature_segments": [],
        "sorted_idx": [],
    }
    plain._Booster = xgboost.Booster(model_file=bytearray(json.dumps(saved), "utf-8"))
    return plain


def own_library(name, model, rows):
    """Like each peer, a function from a number of threads to one that predicts the rows."""
    if name in ("xgboost", "lightgbm"):
        return lambda threads: _bound(trees.own_predict(model).build(threads), coded(rows))
    if name == "catboost":
        pool = catboost.Pool(rows, cat_features=text_of(rows))
        return lambda threads: _bound(model.predict, pool, "RawFormulaVal", thread_count=threads)
    if name == "forest":
        encoded = model[0].transform(rows).astype(np.float32)
        return lambda threads: _bound(copy.copy(model[-1]).set_params(n_jobs=threads).predict, encoded)
    return lambda threads: _bound(model.predict, rows)


def onnx_runtime(name, model, rows):
    """A forest gets its rows encoded already. The MLP is timed as the pipeline that it is."""
    if name == "mlp":
        import skl2onnx

        typed = rows.astype({c: object if c in text_of(rows) else np.float32 for c in rows})
        typed = typed.fillna(dict.fromkeys(text_of(rows), "nan"))
        serialised = skl2onnx.to_onnx(model, typed[:1], options={"zipmap": False}).SerializeToString()
        columns = [typed[[name]].to_numpy() for name in typed]
    else:
        columns = [model[0].transform(rows).astype(np.float32) if name == "forest" else coded(rows)]
        serialised = trees.as_onnx(for_export(model), columns[0])

    def build(threads):
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = threads, 4
        session = onnxruntime.InferenceSession(serialised, settings, ["CPUExecutionProvider"])
        feed = {each.name: column for each, column in zip(session.get_inputs(), columns, strict=True)}
        return _bound(session.run, [session.get_outputs()[0].name], feed)

    return build


def tl2cgen(name, model, rows, cache):
    import tl2cgen

    points = model[0].transform(rows) if name == "forest" else coded(rows)
    forest = trees.as_treelite(for_export(model))
    # In one file, a forest of full-grown trees takes gcc too long.
    library = trees.library_of(forest, cache, files=20 if name == "forest" else None)
    matrix = tl2cgen.DMatrix(points.astype(forest.input_type))
    return lambda threads: _bound(
        tl2cgen.Predictor(library, nthread=threads).predict, matrix, pred_margin=True
    )


def _bound(function, *arguments, **keywords):
    return lambda: function(*arguments, **keywords)


def row_seconds(build, threads):
    """The better of one caller with all the threads, and a caller for each."""

    def rate(predict):
        began, calls = time.perf_counter(), 0
        with threadpool_limits(threads // len(predicts), "openmp"):
            while (seconds := time.perf_counter() - began) < PEER_SECONDS:
                predict()
                calls += 1
        return calls * PEER_ROWS / seconds

    rates = []
    for callers in {1, threads}:
        predicts = [build(threads // callers) for _ in range(callers)]
        with ThreadPoolExecutor(callers) as pool, threadpool_limits(threads // callers, "blas"):
            rates += [sum(pool.map(rate, predicts)) for _ in range(2)]
    return 1 / max(rates)


def peer_seconds(name, model, rows, arguments):
    """For a row, by each peer that can run the model."""
    peers = {"own": lambda: own_library(name, model, rows)}
    if name != "guard":
        peers["onnxruntime"] = lambda: onnx_runtime(name, model, rows)
    if name not in ("guard", "mlp", "catboost") and not arguments.without_tl2cgen:
        peers["tl2cgen"] = lambda: tl2cgen(name, model, rows, arguments.cache)
    seconds = {}
    for peer, prepare in peers.items():
        try:
            seconds[peer] = row_seconds(prepare(), arguments.threads)
        except Exception as error:
            if peer == "own":
                raise
            print(f"    {peer} cannot run it: {type(error).__name__}: {str(error).strip()[:70]!r}")
    return seconds


def our_seconds(model, X, y, samples, arguments):
    kernels.forget()
    compiled_once.cache_clear()
    began = time.perf_counter()
    report = ed.estimate(model, X, y, samples=samples, threads=arguments.threads)
    if not report.engine.startswith("compiled"):
        print(f"    the engine was {report.engine}")
    return time.perf_counter() - began, report.grid


def compare(name, table, arguments):
    model, X, y = fitted(name, table, arguments.cache)
    runs = [
        min(
            (our_seconds(model, X, y, n, arguments) for _ in range(arguments.repeats)), key=lambda run: run[0]
        )
        for n in SAMPLES
    ]
    peers = peer_seconds(name, model, random_rows(runs[0][1], X), arguments)
    ratios = [
        samples * min(peers.values()) / seconds for samples, (seconds, _) in zip(SAMPLES, runs, strict=True)
    ]
    met = ratios[0] >= MODELS[name][1] and ratios[1] >= 1
    ours = (f"{seconds:5.2f} s, {ratio:4.1f}x" for (seconds, _), ratio in zip(runs, ratios, strict=True))
    theirs = ", ".join(f"{peer} {seconds * SAMPLES[0]:.1f} s" for peer, seconds in peers.items())
    print(f"{name:9} {table:12}", *ours, theirs + ": MISSED" * (not met), sep=" | ", flush=True)
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*MODELS])
    tables = [*real_tables.LABELS]
    parser.add_argument(
        "--tables", nargs="+", choices=[*tables, "all"], default=["lending_club", "mlc_churn", "spam"]
    )
    parser.add_argument("--without-tl2cgen", action="store_true")
    parser.add_argument("--threads", type=int, default=cores())
    parser.add_argument("--repeats", type=int, default=2, help="of each estimate, of which the best counts")
    parser.add_argument("--cache", type=Path, default=trees.CACHE)
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    print(f"{arguments.threads} threads | ten million samples | a million | the peers, for ten million rows")
    chosen = tables if "all" in arguments.tables else arguments.tables
    met = [compare(name, table, arguments) for name in arguments.models for table in chosen]
    sys.exit(0 if all(met) else "A target was missed.")


if __name__ == "__main__":
    main()
