"""A recipe names a kind of classifier and gives its constructor's parameters."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from edcap_dist.classifiers.estimator import Classifier
from edcap_dist.classifiers.kinds import KINDS
from edcap_dist.classifiers.parameters import check_parameters
from edcap_dist.core.errors import InputError
from edcap_dist.files.contents import naming, read_toml, user_path

_NAMES = ", ".join(KINDS)


def build_estimator(recipe: str | Path | Mapping[str, Any]) -> Classifier:
    """An unfitted classifier from a TOML file, from its keys as a mapping, or from a built-in name."""
    if isinstance(recipe, Mapping):
        return _from_keys(recipe)
    if str(recipe).lower() in KINDS and not Path(recipe).is_file():
        return _from_keys({"kind": str(recipe)})
    if not user_path(recipe).exists():
        raise InputError(f"{recipe} is neither a recipe file nor one of the built-in names: {_NAMES}.")
    keys = read_toml(Path(recipe))
    with naming(recipe):
        return _from_keys(keys)


def _from_keys(keys: Mapping[str, Any]) -> Classifier:
    parameters = dict(keys)
    kind = parameters.pop("kind", None)
    if not isinstance(kind, str) or kind.lower() not in KINDS:
        found = "The recipe has no kind" if kind is None else f"kind cannot be {kind!r}"
        raise InputError(f"{found}. Expected one of {_NAMES}.")
    estimator_type = KINDS[kind.lower()]
    check_parameters(estimator_type, parameters)
    estimator = estimator_type(**parameters)
    estimator.check_parameters()
    return estimator
