"""The models that compare a point with rows that they have kept: support vector machines and nearest neighbours."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from edcap_dist.graph import nodes
from edcap_dist.lowering.blocks.basics import Heads, NotLowered, affine, against_zero, counted, floats, scaled

# libsvm keeps the probability of a pair this far from 0 and 1.
_LEAST_PROBABILITY = 1e-7
# With more, the pairs alone are more units than a kernel holds.
_MOST_CLASSES = 64
_POWERS = {"manhattan": 1, "cityblock": 1, "l1": 1, "euclidean": 2, "l2": 2}


def support_vectors(model: Any, x: nodes.Node) -> Heads:
    classes = len(model.classes_)
    if classes > _MOST_CLASSES:
        raise NotLowered(f"it is an SVM with more than {_MOST_CLASSES} classes")
    leads = _leads(model, x)
    probabilities = _coupled(model, leads) if hasattr(model, "predict_proba") else None
    if classes == 2:
        return Heads(against_zero(leads, first=True), probabilities, scaled(leads, -1))
    votes, ranking = one_against_one(nodes.Step(leads), leads, classes)
    decision = ranking if model.decision_function_shape == "ovr" else leads
    return Heads(ranking if model.break_ties else votes, probabilities, decision)


def one_class(model: Any, x: nodes.Node) -> Heads:
    kernel = _kernel(model, x, floats(model.support_vectors_))
    lead = affine(kernel, floats(model._dual_coef_).T, model._intercept_)
    return Heads(against_zero(lead, first=True))


def one_against_one(wins: nodes.Node, leads: nodes.Node, classes: int) -> tuple[nodes.Node, nodes.Node]:
    """Each class's votes, and the same with ties broken by its leads. Both sources speak of each pair's first."""
    first, second = np.eye(classes)[np.transpose(list(itertools.combinations(range(classes), 2)))]
    votes = affine(wins, first - second, second.sum(axis=0))
    squashed = nodes.Activation(affine(leads, first - second), "softsign")
    return votes, nodes.Sum((votes, scaled(squashed, 1 / 3)))


def neighbours(model: Any, x: nodes.Node) -> Heads:
    power = _POWERS.get(model.effective_metric_)
    if power is None or model.weights not in (None, "uniform", "distance"):
        raise NotLowered(
            "only Euclidean and Manhattan neighbours, weighed evenly or by distance, are compiled"
        )
    expanded = power == 2 and model._fit_method == "brute"
    distances = nodes.Distances(x, floats(model._fit_X), power, expanded)
    k, by_distance = int(model.n_neighbors), model.weights == "distance"
    nearest = nodes.Nearest(distances, k, np.array(model._y), len(model.classes_), by_distance)
    return Heads(nearest, nearest) if by_distance else counted(nearest, k)


def nystroem(step: Any, x: nodes.Node) -> nodes.Node:
    if step.kernel != "rbf" or step.kernel_params:
        raise NotLowered("Nystroem is compiled only with a plain RBF kernel")
    distances = nodes.Distances(x, floats(step.components_), expanded=True)
    rate = 1 / x.width if step.gamma is None else step.gamma
    return affine(nodes.Decay(distances, float(rate)), step.normalization_.T)


def _leads(model: Any, x: nodes.Node) -> nodes.Node:
    """For each pair of classes, how far the first is ahead. A vector counts only in its own class's pairs."""
    classes, vectors = len(model.classes_), floats(model.support_vectors_)
    pairs = np.array(list(itertools.combinations(range(classes), 2)))
    own_pairs = [np.eye(len(pairs))[(pairs == owner).any(axis=1)] for owner in range(classes)]
    borders = np.cumsum(model.n_support_)[:-1]
    coefficients = np.split(floats(model._dual_coef_).T, borders)
    if model.kernel == "linear" or classes == 2 or len(vectors) < 6 * classes or 0 in model.n_support_:
        weights = np.vstack([own @ spread for own, spread in zip(coefficients, own_pairs, strict=True)])
        return affine(_kernel(model, x, vectors), weights, model._intercept_)
    # Summing class by class saves the products with all the other pairs' zeros.
    blocks = zip(np.split(vectors, borders), coefficients, strict=True)
    sums = tuple(affine(_kernel(model, x, own_vectors), own) for own_vectors, own in blocks)
    return affine(nodes.Concat(sums), np.vstack(own_pairs), model._intercept_)


def _kernel(model: Any, x: nodes.Node, vectors: np.ndarray) -> nodes.Node:
    gamma = float(model._gamma)
    match model.kernel:
        case "rbf":
            return nodes.Decay(nodes.Distances(x, vectors), gamma)
        case "linear":
            # Folding merges this with the coefficients, while the bounds still allow for libsvm's long sum.
            return affine(x, vectors.T)
        case "poly" if model.degree >= 1:
            return nodes.Product((affine(x, gamma * vectors.T, model.coef0),) * model.degree)
        case "sigmoid":
            return nodes.Activation(affine(x, gamma * vectors.T, model.coef0), "tanh")
    raise NotLowered("its kernel has no compiled form")


def _coupled(model: Any, leads: nodes.Node) -> nodes.Node:
    """libsvm's probabilities: Platt scaling of each pair's lead, and then pairwise coupling."""
    pairs = nodes.Activation(affine(leads, np.diag(-model._probA), -model._probB), "sigmoid")
    clipped = nodes.Activation(pairs, "clip", (_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY))
    return nodes.Coupling(clipped, len(model.classes_))


RULES: dict[str, Callable[[Any, nodes.Node], Heads]] = {
    "KNeighborsClassifier": neighbours,
    "NuSVC": support_vectors,
    "OneClassSVM": one_class,
    "SVC": support_vectors,
}
