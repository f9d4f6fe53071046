"""Finds an estimator's rule. A new kind is a function and a row of `RULES`, in the module of its family."""

from typing import Any

from edcap_dist.lowering import trees
from edcap_dist.lowering.columns import Source, as_node
from edcap_dist.lowering.heads import Heads
from edcap_dist.lowering.protocol import NotLowered
from edcap_dist.lowering.scikit import ensembles, kernels, linear
from edcap_dist.lowering.scikit.alterations import package
from edcap_dist.lowering.scikit.library import described, library_name, stages
from edcap_dist.lowering.scikit.transformers import transformed

_RULES = linear.RULES | kernels.RULES


def heads_of(model: Any, x: Source) -> Heads:
    """An estimator or a Pipeline, reading `x`."""
    *steps, estimator = stages(model)
    x, name = transformed(x, steps), library_name(estimator, package(type(estimator))) or ""
    if name == "BaggingClassifier" and estimator.n_estimators != len(estimator.estimators_):
        raise NotLowered("its n_estimators is not the number of its members")
    if name and (rule := trees.rule_for(estimator)):
        return rule(estimator, x)
    if name in ensembles.RULES:
        return ensembles.RULES[name](estimator, x, heads_of)
    if name in _RULES:
        return _RULES[name](estimator, as_node(x))
    raise NotLowered(f"{described(estimator)} has no compiled form")
