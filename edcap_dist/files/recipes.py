"""A recipe names a kind of classifier and gives its constructor's parameters."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from edcap_dist.classifiers.estimator import Classifier
from edcap_dist.classifiers.kinds import KINDS
from edcap_dist.classifiers.parameters import check_parameters
from edcap_dist.core.errors import InputError
from edcap_dist.files.contents import naming, read_toml, user_path
from edcap_dist.files.foreign import python_models
from edcap_dist.files.models import located

Recipe = str | Path | Mapping[str, Any]
_NAMES = ", ".join(KINDS)


def build_estimator(
    recipe: Recipe,
    parameters: Mapping[str, Any] | None = None,
    load: Callable[[str, str], Any] = python_models.load,
) -> Classifier:
    """An unfitted classifier from a TOML file, from its keys as a mapping, or from a built-in name.

    `parameters` replace the recipe's own. `load` gives a network that is named in Python code.
    """
    keys = keys_of(recipe)
    is_file = not isinstance(recipe, Mapping) and user_path(recipe).is_file()
    with naming(recipe) if is_file and not parameters else nullcontext():
        keys |= parameters or {}
        if reference := _own_network(keys):
            keys["network"] = load(*reference)
        return _from_keys(keys)


def keys_of(recipe: Recipe) -> dict[str, Any]:
    """A network that a file names is looked for beside that file first."""
    if isinstance(recipe, Mapping):
        return dict(recipe)
    if str(recipe).lower() in KINDS and not Path(recipe).is_file():
        return {"kind": str(recipe)}
    if not user_path(recipe).exists():
        raise InputError(f"{recipe} is neither a recipe file nor one of the built-in names: {_NAMES}.")
    return with_network(read_toml(Path(recipe)), lambda name: located(name, user_path(recipe).parent))


def _own_network(keys: Mapping[str, Any]) -> tuple[str, str] | None:
    """The module or file of the user's own network, and its name there, if the keys have one."""
    return python_models.split_reference(name) if isinstance(name := keys.get("network"), str) else None


def with_network(keys: Mapping[str, Any], renamed: Callable[[str], str]) -> dict[str, Any]:
    """The keys, with another name for the user's own network."""
    return dict(keys) | ({"network": renamed(keys["network"])} if _own_network(keys) else {})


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
