"""Tells a library's own models, whose formulas we know, from subclasses and patched copies."""

import inspect
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache, partial, partialmethod
from types import FunctionType
from typing import Any

import numpy as np

from edcap_dist.lowering.protocol import Guarded

_SEARCHES = ("GridSearchCV", "RandomizedSearchCV", "HalvingGridSearchCV", "HalvingRandomSearchCV")
_LIBRARIES = frozenset({"sklearn", "xgboost", "lightgbm", "catboost", "edcap_dist"})
# The libraries' classes also hold decorators and generated methods from these.
_TRUSTED = _LIBRARIES | {"abc", "builtins", "contextlib", "dataclasses", "functools", "reprlib", "typing"}
# Where decorators and descriptors keep the function that they call.
_WRAPPED = "__wrapped__", "__func__", "fget", "func"
# These hold a model that is never called, or that is examined on its own when it is lowered.
_EXAMINED_APART = frozenset({"estimator_", "model", "_runnable", "_labeller"})
_IMMUTABLE_TYPE = 1 << 8


def library_name(model: Any, library: str = "sklearn") -> str | None:
    """The class's name if the model and its fitted parts are the library's own. Others may predict anything."""
    return type(model).__name__ if package(type(model)) == library and _altered_part(model) is None else None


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
    if name not in ("Pipeline", "FrozenEstimator", *_SEARCHES) or _first_altered([model]) is not None:
        return [model]
    if name == "Pipeline":
        steps = [step for _, step in model.steps if step not in (None, "passthrough")]
        return [stage for step in steps for stage in stages(step)]
    if name == "FrozenEstimator":
        return stages(model.estimator)
    return stages(model.best_estimator_) if hasattr(model, "best_estimator_") else [model]


def fitted_parts(level: list[Any]) -> Iterator[Any]:
    """The objects of the models' libraries within these, at any depth."""
    seen = set()
    while level:
        part = level.pop()
        if id(part) in seen or isinstance(part, str | int | float | type):
            continue
        seen.add(id(part))
        if isinstance(part, list | tuple | dict):
            level += reversed(part.values() if isinstance(part, dict) else part)
        elif any(package(kind) in _LIBRARIES for kind in type(part).__mro__):
            yield part
            level.append(getattr(part, "__dict__", ()))


def described(model: Any) -> str:
    """The model's name, or that of its altered part, for a note on why it has no graph."""
    part = _altered_part(model)
    if part is None:
        return type(model).__name__
    return "a patched " * (package(type(part)) in _LIBRARIES) + type(part).__name__


def _altered_part(model: Any) -> Any:
    """The model or a part of its fitted state, at any depth, that is not as its library made it; else None."""
    level, seen = [model], set()
    while level:
        kinds: dict[Any, list[Any]] = {}
        for part in level:
            if id(part) not in seen:
                seen.add(id(part))
                kinds.setdefault(type(part), []).append(part)
        level = []
        # Kind by kind, since a forest has hundreds of one.
        for kind, parts in kinds.items():
            if issubclass(kind, list | tuple | dict | np.ndarray):
                level += _objects(value for part in parts for value in _contents(part))
            elif _LIBRARIES.intersection(map(package, kind.__mro__)) or hasattr(parts[0], "predict"):
                if (altered := _first_altered(parts)) is not None:
                    return altered
                skipped, states = _skipped(kind), (getattr(part, "__dict__", {}) for part in parts)
                level += _objects(state[name] for state in states for name in state.keys() - skipped)
    return None


def _first_altered(parts: list[Any]) -> Any:
    """Among objects of one class, the first with a method that is not its library's own; else None."""
    kind = type(parts[0])
    if package(kind) not in _LIBRARIES:
        return parts[0]
    bases = [vars(base) for base in kind.__mro__ if not base.__flags__ & _IMMUTABLE_TYPE]
    values = (value for base in bases for value in base.values())
    if not all(_is_own(value) for value in values if _is_code(type(value))):  # type: ignore[arg-type]
        return parts[0]
    names = set().union(*bases)
    for part in parts:
        state = getattr(part, "__dict__", {})
        if any(callable(state[name]) and callable(getattr(kind, name)) for name in names.intersection(state)):
            return part
    return None


def package(code: Any) -> str:
    """The top-level package that a class or a function says it is from."""
    return str(getattr(code, "__module__", None)).partition(".")[0]


def home_package(function: FunctionType) -> str:
    """The package that a function runs in. `functools.wraps` copies `__module__`, but cannot disguise this."""
    return str(function.__globals__.get("__name__")).partition(".")[0]


def _is_own(code: Any) -> bool:
    if type(code) is FunctionType:
        return _is_own_function(code)
    origin, changes_arguments = package(type(code)), isinstance(code, partial | partialmethod)
    return (origin in _TRUSTED or origin.startswith("_cython")) and not changes_arguments and _wraps_own(code)


@lru_cache(4096)
def _is_own_function(function: FunctionType) -> bool:
    return home_package(function) in _TRUSTED and _wraps_own(function)


def _wraps_own(code: Any) -> bool:
    return all(_is_own(inner) for name in _WRAPPED if (inner := getattr(code, name, None)) is not None)


@cache
def _is_code(kind: type) -> bool:
    """Whether a class attribute of this kind is a method or a descriptor."""
    methods = {name for base in kind.__mro__ for name in vars(base)}
    return not issubclass(kind, type) and not methods.isdisjoint(("__call__", "__get__"))


@cache
def _skipped(kind: type) -> frozenset[str]:
    """The attributes not to examine. Settings are among them: a rule examines those that a prediction calls."""
    bases = [base for base in kind.__mro__ if "__init__" in vars(base) and hasattr(base, "get_params")]
    return _EXAMINED_APART.union(*(inspect.signature(vars(base)["__init__"]).parameters for base in bases))


def _contents(holder: Any) -> Iterable[Any]:
    if isinstance(holder, np.ndarray):
        return holder.flat if holder.dtype == object else ()
    return holder.values() if isinstance(holder, dict) else holder


def _objects(values: Iterable[Any]) -> list[Any]:
    return [value for value in values if type(value) not in (int, float, str, bool)]


def has_probabilities(model: Any) -> bool:
    """Whether `predict_proba` gives numbers for every row. A guard's are NaN where it rejects."""
    return hasattr(model, "predict_proba") and not isinstance(stages(model)[-1], Guarded)


def finds_own_gpu(model: Any) -> bool:
    """Whether it is one of our classifiers that runs its members on a GPU if its process has one."""
    return getattr(stages(model)[-1], "finds_own_gpu", False)
