"""A guard from a user's parameters, for the command and for jobs."""

from collections.abc import Mapping
from typing import Any

from edcap_dist.classifiers.guard import Guard
from edcap_dist.classifiers.parameters import check_parameters
from edcap_dist.core.errors import InputError


def build_guard(model: Any, parameters: Mapping[str, Any]) -> Guard:
    """An unfitted Guard, or an error that names the wrong parameter."""
    if "estimator" in parameters:
        raise InputError("estimator is no parameter here: `guard` names the model.")
    check_parameters(Guard, parameters)
    guard = Guard(model, **parameters)
    guard.check_parameters()
    return guard
