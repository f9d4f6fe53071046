"""Tells a library's own models, whose formulas we know, from subclasses and patched copies."""

from typing import Any

import numpy as np

_SEARCHES = ("GridSearchCV", "RandomizedSearchCV", "HalvingGridSearchCV", "HalvingRandomSearchCV")
_METHODS = ("predict", "predict_proba", "decision_function", "transform")


def library_name(model: Any, library: str = "sklearn") -> str | None:
    """The class's name if the model is the library's own. A subclass or a patched one may predict anything."""
    kind, state = type(model), getattr(model, "__dict__", {})
    if _package(kind) != library:
        return None
    replaced = any(callable(value) and callable(getattr(kind, name, None)) for name, value in state.items())
    methods = [getattr(kind, name) for name in _METHODS if hasattr(kind, name)]
    return None if replaced or {*map(_package, methods)} - {library, "sklearn"} else kind.__name__


def is_all_library_code(model: Any) -> bool:
    """Whether scikit-learn's own code is all that runs: no step, member or function is the user's."""
    if library_name(model) is None:
        return False
    try:
        settings = model.get_params().values()
    except AttributeError:  # A model of another version may lack a setting, and still predict.
        return False
    parts = [part for part in settings if callable(part) or hasattr(part, "get_params")]
    return all(isinstance(part, type | np.ufunc) or library_name(part) for part in parts)


def stages(model: Any) -> list[Any]:
    """The transformers and, last, the estimator inside any Pipelines and searches."""
    name = library_name(model)
    if name == "Pipeline":
        steps = [step for _, step in model.steps if step not in (None, "passthrough")]
        return [stage for step in steps for stage in stages(step)]
    if name in _SEARCHES and hasattr(model, "best_estimator_"):
        return stages(model.best_estimator_)
    return stages(model.estimator) if name == "FrozenEstimator" else [model]


def described(model: Any) -> str:
    """For a note on why the model has no graph."""
    patched = _package(type(model)) == "sklearn" and library_name(model) is None
    return "a patched " * patched + type(model).__name__


def _package(code: Any) -> str:
    return (getattr(code, "__module__", None) or "").partition(".")[0]
