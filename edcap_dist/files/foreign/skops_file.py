"""skops files, through an allow-list and with their sizes and indices checked."""

import json
import sys
import zipfile
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from edcap_dist.files.contents import naming, open_archive
from edcap_dist.files.foreign import lightgbm_file, xgboost_file
from edcap_dist.files.foreign.checks import is_tree, require_trust, require_valid_indices, within
from edcap_dist.files.limits import MODEL_BYTES, check_bytes

# To list the estimators, skops imports every package of scikit-learn that it can. This one would import torch.
_TORCH_ADAPTER = "sklearn.externals.array_api_compat.torch"
_adapter = sys.modules.setdefault(_TORCH_ADAPTER, None)  # type: ignore[arg-type]
try:
    import skops.io
finally:
    if _adapter is None:
        del sys.modules[_TORCH_ADAPTER]

Entry = dict[str, Any]

# What ordinary fitted models hold beyond the types that skops trusts by itself. None of it runs other code.
_ALLOWED = (
    "collections.OrderedDict",
    # skops checks the function inside.
    "functools.partial",
    "lightgbm.basic.Booster",
    "lightgbm.sklearn.LGBMClassifier",
    "numpy.dtype",
    "numpy.number",
    "scipy._lib.array_api_compat.numpy._aliases.asarray",
    "scipy.interpolate._bsplines.BSpline",
    "scipy.sparse._cs[rc].cs[rc]_matrix",
    "scipy.sparse._cs[rc].cs[rc]_array",
    "sklearn.calibration._CalibratedClassifier",
    "sklearn.calibration._SigmoidCalibration",
    "sklearn.calibration._TemperatureScaling",
    "sklearn.compose._column_transformer.make_column_selector",
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
    "sklearn.feature_selection._mutual_info.mutual_info_classif",
    "sklearn.feature_selection._univariate_selection.chi2",
    "sklearn.feature_selection._univariate_selection.f_classif",
    "sklearn.gaussian_process._gpc._BinaryGaussianProcessClassifierLaplace",
    "sklearn.gaussian_process.kernels.[A-Z]*",
    "sklearn.metrics._classification.*_score",
    "sklearn.metrics._dist_metrics.*Distance64",
    "sklearn.metrics._scorer._Scorer",
    "sklearn.metrics._scorer._PassthroughScorer",
    "sklearn.model_selection._split.*KFold",
    "sklearn.model_selection._split.*Split",
    "sklearn.neighbors._ball_tree.BallTree",
    "sklearn.neighbors._kd_tree.KDTree",
    "sklearn.neural_network._stochastic_optimizers.*Optimizer",
    "sklearn.tree._tree.Tree",
    "sklearn.utils._bunch.Bunch",
    "sklearn.utils.validation.check_array",
    "xgboost.core.Booster",
    "xgboost.sklearn.XGBClassifier",
    "xgboost.sklearn.XGBRFClassifier",
)


def load(path: Path, trust: bool) -> Any:
    with naming(path), open_archive(path, MODEL_BYTES) as archive:
        entries = _entries(archive)
        # Many entries may read one member of the archive.
        members = {
            (entry.get("__id__", id(entry)), entry["file"])
            for entry in entries
            if isinstance(entry.get("file"), str)
        }
        check_bytes(sum(archive.getinfo(name).file_size for _, name in members), MODEL_BYTES)
    types = skops.io.get_untrusted_types(file=path)
    unknown = [name for name in types if not any(_is_allowed(name, pattern) for pattern in _ALLOWED)]
    if unknown:
        require_trust(path, trust, f"refers to {', '.join(unknown)}")
    if any(name.endswith(".Booster") for name in types):
        _check_boosters(entries, path, trust)
    model = skops.io.load(path, trusted=types)
    # scikit-learn's native code follows these indices unchecked.
    require_valid_indices(path, all(_has_valid_indices(*each) for each in _parts(model, 0, set())))
    return model


def _is_allowed(name: str, pattern: str) -> bool:
    """Whether a type matches a pattern. A wildcard stays within one name, so it reaches no method or other module."""
    return name.count(".") == pattern.count(".") and fnmatchcase(name, pattern)


def _entries(archive: zipfile.ZipFile) -> list[Entry]:
    """Every mapping in the schema, at any depth."""
    entries: list[Entry] = []

    def noted(entry: Entry) -> Entry:
        entries.append(entry)
        return entry

    json.loads(archive.read("schema.json"), object_hook=noted)
    return entries


def _check_boosters(entries: list[Entry], path: Path, trust: bool) -> None:
    """Checks each booster's state in the archive, since loading hands it straight to its library's parser."""

    def aliases(entry: Entry) -> list[Entry]:
        # skops loads only the first of the entries that share an id.
        return [other for other in entries if other.get("__id__") == entry["__id__"]]

    with zipfile.ZipFile(path) as archive:
        for booster in (entry for entry in entries if entry.get("__class__") == "Booster"):
            require_valid_indices(path, booster["__loader__"] == "ObjectNode")
            states = [state["content"] for state in aliases(booster["content"])]
            handles = [state[key] for state in states for key in ("handle", "_handle") if key in state]
            for handle in (alias for each in handles for alias in aliases(each)):
                if booster["__module__"].startswith("xgboost"):
                    xgboost_file.check(xgboost_file.parsed(archive.read(handle["file"])), path, trust)
                else:
                    lightgbm_file.check(json.loads(handle["content"]), path, trust)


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


def _has_valid_indices(part: Any, features: int) -> bool:
    # A pipeline or a search keeps its unfitted templates too.
    if isinstance(part, BaseEstimator) and not any(name.endswith("_") for name in vars(part)):
        return True
    match type(part).__name__:
        case "Tree":
            inner = part.children_left != -1
            return is_tree(inner, part.children_left, part.children_right, part.feature, features)
        case "TreePredictor":
            nodes = part.nodes
            sets = nodes["bitset_idx"][nodes["is_categorical"] != 0]
            inner = nodes["is_leaf"] == 0
            is_valid_tree = is_tree(inner, nodes["left"], nodes["right"], nodes["feature_idx"], features)
            return is_valid_tree and within(sets, len(part.raw_left_cat_bitsets))
        case "KDTree" | "BallTree":
            rows, order, nodes, bounds = part.get_arrays()
            return (
                rows.shape == (len(order), bounds.shape[2])
                and 0 < len(nodes) == bounds.shape[1]
                and within(order, len(rows))
                and within(np.r_[nodes["idx_start"], nodes["idx_end"]], len(rows) + 1)
                and within(2 * np.flatnonzero(nodes["is_leaf"] == 0) + 2, len(nodes))
            )
        case "GradientBoostingClassifier" | "GradientBoostingRegressor":
            members, classes = part.estimators_, getattr(part, "n_classes_", 1)
            widths = {member.n_features_in_ for member in members.flat}
            return widths == {features} and members.shape[1] == (1 if classes <= 2 else classes)
        case "KNeighborsClassifier" | "RadiusNeighborsClassifier" if not part.outputs_2d_:
            return part._fit_X.shape == (len(part._y), features) and within(part._y, len(part.classes_))
        case "SVC" | "NuSVC" | "OneClassSVM" | "SVR" | "NuSVR":
            return _svm_is_valid(part, features)
        case "BSpline":
            return 0 <= part.k < len(part.t) - part.k - 1 <= len(part.c)
        case "csr_matrix" | "csr_array" | "csc_matrix" | "csc_array":
            part.check_format()
    return True


def _svm_is_valid(svm: Any, features: int) -> bool:
    """Whether an SVM's arrays have matching lengths, since libsvm takes the length of each from another."""
    counts, vectors = svm._n_support, len(svm.support_)
    pairs = len(counts) * (len(counts) - 1) // 2
    classifies = hasattr(svm, "classes_")
    return (
        within(counts, vectors + 1)
        and (counts.sum() == vectors if classifies else len(counts) == 2)
        and svm._dual_coef_.shape == (len(counts) - 1, vectors)
        and svm._intercept_.shape == (pairs,)
        and len(svm._probA) == len(svm._probB) in (0, pairs)
        and (
            within(svm.support_, svm.shape_fit_[0])
            if svm.kernel == "precomputed" or callable(svm.kernel)
            else svm.support_vectors_.shape == (vectors, features)
        )
    )
