"""Model files of other libraries: skops through an allow-list, and pickles where the user trusts them."""

from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import joblib
import numpy as np

from edcap_dist.errors import InputError

_TORCH_SUFFIXES = (".pt", ".pth")
SUFFIXES = (".skops", ".pkl", ".pickle", ".joblib", *_TORCH_SUFFIXES)

# What ordinary fitted models hold beyond the types that skops trusts by itself. None of it runs other code.
_ALLOWED = (
    "scipy.sparse._cs[rc].cs[rc]_matrix",
    "scipy.sparse._cs[rc].cs[rc]_array",
    "sklearn.calibration._CalibratedClassifier",
    "sklearn.calibration._SigmoidCalibration",
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
    "sklearn.feature_selection._univariate_selection.f_classif",
    "sklearn.gaussian_process._gpc._BinaryGaussianProcessClassifierLaplace",
    "sklearn.gaussian_process.kernels.[A-Z]*",
    "sklearn.metrics._classification.*_score",
    "sklearn.metrics._dist_metrics.*Distance64",
    "sklearn.metrics._scorer._Scorer",
    "sklearn.metrics._scorer._PassthroughScorer",
    "sklearn.model_selection._split.*KFold",
    "sklearn.neighbors._ball_tree.BallTree",
    "sklearn.neighbors._kd_tree.KDTree",
    "sklearn.neural_network._stochastic_optimizers.*Optimizer",
    "sklearn.tree._tree.Tree",
    "sklearn.utils._bunch.Bunch",
)


def require_trust(path: Path, trust: bool, reason: str) -> None:
    if not trust:
        raise InputError(
            f"{path} {reason}, so loading it can run any code."
            " If you trust its source, pass --trust (trust=True)."
        )


def load(path: Path, trust: bool) -> Any:
    suffix = path.suffix.lower()
    if suffix != ".skops":
        require_trust(path, trust, "is a pickle")
    try:
        if suffix == ".skops":
            return _load_skops(path, trust)
        return _load_torch(path) if suffix in _TORCH_SUFFIXES else joblib.load(path)
    except InputError:
        raise
    except Exception as error:  # Unpickling can raise anything.
        raise InputError(f"Cannot load {path}: {type(error).__name__}: {error}") from error


def _load_torch(path: Path) -> Any:
    import torch

    module = torch.load(path, map_location="cpu", weights_only=False)
    if not isinstance(module, torch.nn.Module):
        raise InputError(
            f"{path} holds a {type(module).__name__}. Save the whole module: torch.save(module, path)."
        )
    return module.eval()


def _load_skops(path: Path, trust: bool) -> Any:
    import skops.io

    types = skops.io.get_untrusted_types(file=path)
    unknown = [name for name in types if not any(fnmatchcase(name, pattern) for pattern in _ALLOWED)]
    if unknown:
        require_trust(path, trust, f"refers to {', '.join(unknown)}")
    model = skops.io.load(path, trusted=types)
    if not all(_indices_hold(part, features) for part, features in _parts(model, 0, set())):
        raise InputError(f"{path} is damaged: a tree in it points outside its nodes, features or rows.")
    return model


def _parts(value: Any, features: int, seen: set[int]) -> Iterator[tuple[Any, int]]:
    """Every object inside a model, with the number of features of the estimator that holds it."""
    if id(value) in seen:
        return
    seen.add(id(value))
    features = getattr(value, "__dict__", {}).get("n_features_in_", features)
    yield value, features
    inner: Iterable[Any]
    if isinstance(value, np.ndarray):
        inner = value.flat if value.dtype == object else ()
    elif isinstance(value, list | tuple | set):
        inner = value
    else:
        inner = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
    for each in inner:
        yield from _parts(each, features, seen)


def _indices_hold(part: Any, features: int) -> bool:
    """scikit-learn follows these indices without checking them."""
    match type(part).__name__:
        case "Tree":
            inner = part.children_left != -1
            return _is_tree(inner, part.children_left, part.children_right, part.feature, features)
        case "TreePredictor":
            nodes = part.nodes
            sets = nodes["bitset_idx"][nodes["is_categorical"] != 0]
            branches_hold = _is_tree(
                nodes["is_leaf"] == 0, nodes["left"], nodes["right"], nodes["feature_idx"], features
            )
            return branches_hold and _within(sets, len(part.raw_left_cat_bitsets))
        case "KDTree" | "BallTree":
            rows, order, nodes, bounds = part.get_arrays()
            return (
                rows.shape == (len(order), bounds.shape[2])
                and 0 < len(nodes) == bounds.shape[1]
                and _within(order, len(rows))
                and _within(np.r_[nodes["idx_start"], nodes["idx_end"]], len(rows) + 1)
                and _within(2 * np.flatnonzero(nodes["is_leaf"] == 0) + 2, len(nodes))
            )
    return True


def _is_tree(
    inner: np.ndarray, left: np.ndarray, right: np.ndarray, feature: np.ndarray, features: int
) -> bool:
    # Children come after their parent, so no path goes round in a circle.
    children_hold = all(_within(each[inner], len(inner), np.flatnonzero(inner) + 1) for each in (left, right))
    return len(inner) > 0 and children_hold and _within(feature[inner], features)


def _within(indices: np.ndarray, stop: int, start: np.ndarray | int = 0) -> bool:
    return bool(((indices >= start) & (indices < stop)).all())
