"""Checks the indices in scikit-learn's fitted models, which its native code follows unchecked."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from edcap_dist.files.foreign.indices import is_tree, within


def indices_hold(model: Any) -> bool:
    return all(_indices_hold(part, features) for part, features in _parts(model, 0, set()))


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
            branches_hold = is_tree(
                nodes["is_leaf"] == 0, nodes["left"], nodes["right"], nodes["feature_idx"], features
            )
            return branches_hold and within(sets, len(part.raw_left_cat_bitsets))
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
            return _is_machine(part, features)
        case "BSpline":
            return 0 <= part.k < len(part.t) - part.k - 1 <= len(part.c)
        case "csr_matrix" | "csr_array" | "csc_matrix" | "csc_array":
            part.check_format()
    return True


def _is_machine(machine: Any, features: int) -> bool:
    """libsvm takes the length of each array from another."""
    counts, vectors = machine._n_support, len(machine.support_)
    pairs = len(counts) * (len(counts) - 1) // 2
    classifies = hasattr(machine, "classes_")
    return (
        within(counts, vectors + 1)
        and (counts.sum() == vectors if classifies else len(counts) == 2)
        and machine._dual_coef_.shape == (len(counts) - 1, vectors)
        and machine._intercept_.shape == (pairs,)
        and len(machine._probA) == len(machine._probB) in (0, pairs)
        and (
            within(machine.support_, machine.shape_fit_[0])
            if machine.kernel == "precomputed" or callable(machine.kernel)
            else machine.support_vectors_.shape == (vectors, features)
        )
    )
