"""The types of the constructors' parameters, and the check of values against them in `fit` and in recipes."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any, Literal, Protocol, get_args, get_origin

import msgspec
import numpy as np

from edcap_dist.core.errors import InputError
from edcap_dist.core.options import Count as Count
from edcap_dist.core.options import Share as Share
from edcap_dist.core.options import suggestion

Whole = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=float(np.finfo(np.float32).max))]
ShareBelowOne = Annotated[float, msgspec.Meta(ge=0, lt=1)]
Widths = tuple[Count, ...]
Label = str | int | float
OpenShare = Annotated[float, msgspec.Meta(gt=0, lt=1)]
RandomState = int | np.random.RandomState | np.random.Generator | None
GateName = Literal["gaussian", "autoencoder", "svm"]
GuardGateName = Literal["auto", "table", GateName]
# These may be objects, which msgspec cannot check, so their estimators do.
_CHECKED_BY_HAND = ("random_state", "network", "gate", "member")


class OutlierDetector(Protocol):
    def decision_function(self, X: Any, /) -> Any: ...


def check_parameters(estimator_type: type, values: Mapping[str, Any]) -> None:
    annotations = {field.name: field.type for field in fields(estimator_type)}
    for name, value in values.items():
        if name not in annotations:
            hint = suggestion(str(name), annotations)
            raise InputError(f"{estimator_type.__name__} has no parameter {name!r}. {hint}")
        if name not in _CHECKED_BY_HAND:
            checked(name, value, annotations[name])


def checked(name: str, value: Any, annotation: Any) -> Any:
    """The value in the annotated type."""
    try:
        return msgspec.convert(plain(value), annotation)
    except msgspec.ValidationError as error:
        choices = ", ".join(map(repr, get_args(annotation)))
        reason = f"Expected one of {choices}" if get_origin(annotation) is Literal else error
        raise InputError(f"{name} cannot be {value!r}. {reason}.") from None


def plain(value: Any) -> Any:
    """The value without numpy's types, which parameter searches hand out."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return [plain(each) for each in value] if isinstance(value, list | tuple) else value
