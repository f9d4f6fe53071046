"""scikit-learn's scalers, linear models and MLPs as graphs. A new estimator is one row of a table."""

from collections.abc import Callable
from typing import Any

import numpy as np

from edcap_dist.graph import nodes
from edcap_dist.lowering.protocol import NotLowered

Rule = Callable[[Any, nodes.Node], nodes.Node]


def library_name(model: Any, library: str = "sklearn") -> str | None:
    """The class's name if the model is the library's own. A subclass or a patched one may predict anything."""
    kind = type(model)
    own = kind.__module__.partition(".")[0] == library and not {"predict", "transform"} & set(
        getattr(model, "__dict__", ())
    )
    return kind.__name__ if own else None


def is_all_library_code(model: Any) -> bool:
    """Whether scikit-learn's own code is all that runs: no step, member or function is the user's."""
    if library_name(model) is None:
        return False
    parts = [part for part in model.get_params().values() if callable(part) or hasattr(part, "get_params")]
    return all(isinstance(part, type) or library_name(part) for part in parts)


def stages(model: Any) -> list[Any]:
    """The transformers and, last, the estimator inside any Pipelines and searches."""
    match library_name(model):
        case "Pipeline":
            return [
                stage
                for _, step in model.steps
                if step not in (None, "passthrough")
                for stage in stages(step)
            ]
        case "GridSearchCV" | "RandomizedSearchCV" if hasattr(model, "best_estimator_"):
            return stages(model.best_estimator_)
        case "FrozenEstimator":
            return stages(model.estimator)
    return [model]


def lower_stage(stage: Any, x: nodes.Node) -> nodes.Node:
    """A transformer's output, or an estimator's scores in the order of its `classes_`."""
    rule = _RULES.get(library_name(stage) or "")
    if rule is None:
        raise NotLowered(f"{type(stage).__name__} has no compiled form")
    return rule(stage, x)


def _floats(values: Any) -> np.ndarray:
    return np.array(values.toarray() if hasattr(values, "toarray") else values, np.float64)


def _standardise(x: nodes.Node, centre: Any, spread: Any) -> nodes.Node:
    shift = np.zeros(x.width) if centre is None else _floats(centre)
    return nodes.Rescale(x, shift, np.ones(x.width) if spread is None else 1 / _floats(spread))


def _min_max(scaler: Any, x: nodes.Node) -> nodes.Node:
    scaled = nodes.Rescale(x, -_floats(scaler.min_) / _floats(scaler.scale_), _floats(scaler.scale_))
    return (
        nodes.Activation(scaled, "clip", tuple(map(float, scaler.feature_range))) if scaler.clip else scaled
    )


def _max_abs(scaler: Any, x: nodes.Node) -> nodes.Node:
    scaled = _standardise(x, None, scaler.scale_)
    return nodes.Activation(scaled, "clip", (-1.0, 1.0)) if getattr(scaler, "clip", False) else scaled


def _class_scores(model: Any, scores: nodes.Node) -> nodes.Node:
    if scores.width == 1:
        scores = nodes.Concat((nodes.Constant(np.zeros(1)), scores))
    if scores.width != len(model.classes_):
        raise NotLowered("it does not have a score for each class")
    return scores


def _linear(model: Any, x: nodes.Node) -> nodes.Node:
    weights = np.atleast_2d(_floats(model.coef_)).T
    return _class_scores(
        model, nodes.Affine(x, weights, _floats(model.intercept_) + np.zeros(weights.shape[1]))
    )


def _perceptron(model: Any, x: nodes.Node) -> nodes.Node:
    function = {"logistic": "sigmoid"}.get(model.activation, model.activation)
    for depth, (weights, bias) in enumerate(zip(model.coefs_, model.intercepts_, strict=True)):
        x = nodes.Activation(x, function) if depth and function != "identity" else x
        x = nodes.Affine(x, _floats(weights), _floats(bias))
    return _class_scores(model, x)


_LINEAR_MODELS = (
    "LinearDiscriminantAnalysis",
    "LinearSVC",
    "LogisticRegression",
    "LogisticRegressionCV",
    "PassiveAggressiveClassifier",
    "Perceptron",
    "RidgeClassifier",
    "RidgeClassifierCV",
    "SGDClassifier",
)
_RULES: dict[str, Rule] = {
    "StandardScaler": lambda scaler, x: _standardise(
        x, scaler.mean_ if scaler.with_mean else None, scaler.scale_
    ),
    "RobustScaler": lambda scaler, x: _standardise(x, scaler.center_, scaler.scale_),
    "MinMaxScaler": _min_max,
    "MaxAbsScaler": _max_abs,
    "MLPClassifier": _perceptron,
    **dict.fromkeys(_LINEAR_MODELS, _linear),
}
