"""Times whole scans of forests and boosters beside their peers.

python -m benchmarks.trees                           # the CPU; needs the bench extra and gcc
python -m benchmarks.trees --models xgboost --data pendigits
python -m benchmarks.trees --device cuda --cells 32  # needs nvForest; has not been run

tl2cgen's libraries take minutes to compile. They are kept in --cache, and their compiling is not timed.
"""

import hashlib
import sys
import warnings
from importlib import import_module
from pathlib import Path

import lightgbm
import numpy as np
import torch
import treelite
import xgboost
from sklearn import ensemble

import edcap_dist as ed
from benchmarks import side_by_side
from benchmarks.side_by_side import Peer

# Each with its library's defaults, but for the number of rounds.
MODELS = {
    "one-tree": lambda _: ensemble.RandomForestClassifier(1, random_state=0),
    "forest": lambda n: ensemble.RandomForestClassifier(n, random_state=0),
    "extra-trees": lambda n: ensemble.ExtraTreesClassifier(n, random_state=0),
    "boosting": lambda n: ensemble.GradientBoostingClassifier(n_estimators=n, random_state=0),
    "histogram": lambda n: ensemble.HistGradientBoostingClassifier(max_iter=n, random_state=0),
    "xgboost": lambda n: xgboost.XGBClassifier(n_estimators=n),
    "lightgbm": lambda n: lightgbm.LGBMClassifier(n_estimators=n, verbose=-1),
}
ROUNDS = {"seeds": 100, "seeds-x10": 1000, "wine": 100, "pendigits": 100}
# The second is for a GPU, one tree, the larger models and the other data sets.
TARGET, LOWER_TARGET = 50, 2
CACHE = Path.home() / ".cache" / "edcap-dist-benchmarks"


def as_treelite(model):
    if isinstance(model, xgboost.XGBModel):
        return treelite.frontend.from_xgboost(model.get_booster())
    if isinstance(model, lightgbm.LGBMModel):
        return treelite.frontend.from_lightgbm(model.booster_)
    return treelite.sklearn.import_model(model)


def winners(scores):
    return scores.reshape(len(scores), -1).argmax(axis=1)


def own_predict(model):
    def build(threads):
        if isinstance(model, xgboost.XGBModel):
            booster = model.get_booster().copy()
            booster.set_param("nthread", threads)
            return lambda points: winners(booster.inplace_predict(points, predict_type="margin"))
        if isinstance(model, lightgbm.LGBMModel):
            return lambda points: winners(model.booster_.predict(points, raw_score=True, num_threads=threads))
        return model.predict

    return Peer("its own library", build, batches=(1 << 14, 1 << 17))


def interpreted(trees):
    def build(threads):
        return lambda x: winners(treelite.gtil.predict(trees, x, nthread=threads, pred_margin=True))

    return Peer("Treelite", build, _type_of(trees))


def library_of(trees, cache, files=None):
    import tl2cgen

    library = cache / f"{hashlib.sha256(trees.serialize_bytes()).hexdigest()[:16]}.so"
    if not library.exists():
        cache.mkdir(parents=True, exist_ok=True)
        # Few files make the fastest library, and quantised thresholds mostly do.
        settings = {"parallel_comp": files or trees.num_tree // 301, "quantize": 1}
        tl2cgen.export_lib(trees, "gcc", library, params=settings, nthread=1, options=["-march=native"])
    return library


def compiled(trees, cache):
    import tl2cgen

    library = library_of(trees, cache)

    def build(threads):
        predictor = tl2cgen.Predictor(library, nthread=threads)
        return lambda points: winners(predictor.predict(tl2cgen.DMatrix(points), pred_margin=True))

    return Peer("tl2cgen", build, _type_of(trees))


def as_onnx(model, X):
    import onnxmltools
    from onnxmltools.convert.common.data_types import FloatTensorType
    from skl2onnx import to_onnx

    columns = [("x", FloatTensorType([None, X.shape[1]]))]
    if isinstance(model, xgboost.XGBModel):
        graph = onnxmltools.convert_xgboost(model, initial_types=columns)
    elif isinstance(model, lightgbm.LGBMModel):
        graph = onnxmltools.convert_lightgbm(model, initial_types=columns, zipmap=False)
    elif type(model).__module__.startswith("catboost"):
        graph = import_module("catboost.utils").convert_to_onnx_object(model)
    else:
        graph = to_onnx(model, X[:1].astype(np.float32), options={"zipmap": False})
    return graph.SerializeToString()


def on_gpu(trees):
    import nvforest

    forest = nvforest.load_from_treelite_model(trees, device="gpu")
    return Peer("nvForest", lambda _: lambda x: torch.as_tensor(forest.predict(x), device=x.device).ravel())


def _type_of(trees):
    return getattr(torch, trees.input_type)


def rivals(model, X, arguments):
    trees = as_treelite(model)
    if arguments.device == "cuda":
        return [on_gpu(trees)]
    return [
        own_predict(model),
        interpreted(trees),
        compiled(trees, arguments.cache),
        side_by_side.onnx_runtime(as_onnx(model, X)),
    ]


def main():
    parser = side_by_side.command_line(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*MODELS])
    parser.add_argument("--data", nargs="+", choices=ROUNDS, default=[*ROUNDS][:3])
    parser.add_argument("--cells", type=int, default=18)
    parser.add_argument("--cache", type=Path, default=CACHE)
    arguments, met = parser.parse_args(), []
    warnings.simplefilter("ignore")
    for data in arguments.data:
        X, y = side_by_side.load(data.removesuffix("-x10"))
        grid = ed.Grid.from_data(X, arguments.cells)
        for name in arguments.models:
            model = MODELS[name](ROUNDS[data]).fit(X, y)
            peers = rivals(model, X, arguments)
            is_headline = (data, arguments.device) == ("seeds", "cpu") and name != "one-tree"
            title, target = f"{name} on {data}", TARGET if is_headline else LOWER_TARGET
            met.append(side_by_side.compare(title, model, grid, peers, target, arguments, X, y, prune=False))
    sys.exit(0 if all(met) else "A target was missed.")


if __name__ == "__main__":
    main()
