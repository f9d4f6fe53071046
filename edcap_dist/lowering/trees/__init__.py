"""Trees, forests and boosters as `Forest` nodes. No library is imported: a fitted model brings its own."""

from collections.abc import Callable, Mapping
from typing import Any

from edcap_dist.lowering.columns import Source
from edcap_dist.lowering.heads import Heads
from edcap_dist.lowering.scikit.library import library_name
from edcap_dist.lowering.trees import lightgbm, scikit, xgboost

Rule = Callable[[Any, Source], Heads]

_RULES: dict[str, Mapping[str, Rule]] = {
    "sklearn": scikit.RULES,
    "xgboost": xgboost.RULES,
    "lightgbm": lightgbm.RULES,
}


def rule_for(model: Any) -> Rule | None:
    """The rule that lowers this model to one forest, if there is one."""
    if library_name(model) == "BaggingClassifier" and scikit.are_trees(model.estimators_):
        return scikit.bagged_trees
    rules = (table.get(library_name(model, library) or "") for library, table in _RULES.items())
    return next(filter(None, rules), None)
