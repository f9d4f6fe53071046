"""Tells a library's own models, whose formulas we know, from subclasses and patched copies."""

from typing import Any

import numpy as np

from edcap_dist.lowering.scikit.alterations import LIBRARIES, altered_part, first_altered, package

_SEARCHES = ("GridSearchCV", "RandomizedSearchCV", "HalvingGridSearchCV", "HalvingRandomSearchCV")


def library_name(model: Any, library: str = "sklearn") -> str | None:
    """The class's name if the model and its fitted parts are the library's own. Others may predict anything."""
    return type(model).__name__ if package(type(model)) == library and altered_part(model) is None else None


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
    name = type(model).__name__
    if name not in ("Pipeline", "FrozenEstimator", *_SEARCHES) or first_altered([model]) is not None:
        return [model]
    if name == "Pipeline":
        steps = [step for _, step in model.steps if step not in (None, "passthrough")]
        return [stage for step in steps for stage in stages(step)]
    if name == "FrozenEstimator":
        return stages(model.estimator)
    return stages(model.best_estimator_) if hasattr(model, "best_estimator_") else [model]


def described(model: Any) -> str:
    """For a note on why the model has no graph."""
    part = altered_part(model)
    if part is None:
        return type(model).__name__
    return "a patched " * (package(type(part)) in LIBRARIES) + type(part).__name__
