"""The front end for trees, forests and boosters. It imports no library: a fitted model brings its own."""

from collections.abc import Callable, Mapping
from typing import Any

from edcap_dist.lowering.blocks.basics import Heads
from edcap_dist.lowering.blocks.columns import Source
from edcap_dist.lowering.calling.library import package
from edcap_dist.lowering.trees import catboost, lightgbm, scikit, xgboost

Rule = Callable[[Any, Source], Heads]

_RULES: dict[str, Mapping[str, Rule]] = {
    "sklearn": scikit.RULES,
    "xgboost": xgboost.RULES,
    "lightgbm": lightgbm.RULES,
    "catboost": catboost.RULES,
}


def rule_for(model: Any) -> Rule | None:
    """The rule that lowers this unaltered model to one forest, if there is one."""
    library, name = package(type(model)), type(model).__name__
    if name == "BaggingClassifier" and scikit.are_trees(model.estimators_):
        return scikit.bagged_trees
    return _RULES.get(library, {}).get(name)
