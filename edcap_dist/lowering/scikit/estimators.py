"""Finds an estimator's rule, and has the rules of the ensembles, which lower their members in turn."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from edcap_dist.graph import nodes
from edcap_dist.lowering import trees
from edcap_dist.lowering.blocks.basics import Heads, NotLowered, affine, against_zero, counted, picked, scaled
from edcap_dist.lowering.blocks.columns import Columns, Source, as_node
from edcap_dist.lowering.calling.library import described, library_name, package, stages
from edcap_dist.lowering.scikit import kernels, linear
from edcap_dist.lowering.scikit.transformers import taking, transformed

_RULES = linear.RULES | kernels.RULES


def heads_of(model: Any, x: Source) -> Heads:
    """The heads of an estimator or a Pipeline that reads `x`."""
    *steps, estimator = stages(model)
    name = library_name(estimator, package(type(estimator))) or ""
    hands_on = name in ENSEMBLE_RULES or getattr(estimator, "_preprocessor", None) is not None
    x = transformed(x, steps, may_be_sparse=not hands_on)
    if name == "BaggingClassifier" and estimator.n_estimators != len(estimator.estimators_):
        raise NotLowered("its n_estimators is not the number of its members")
    if name and (rule := trees.rule_for(estimator)):
        return rule(estimator, x)
    if name in ENSEMBLE_RULES:
        return ENSEMBLE_RULES[name](estimator, x)
    if name in _RULES:
        return _RULES[name](estimator, as_node(x))
    raise NotLowered(f"{described(estimator)} has no compiled form")


def voting(model: Any, x: Source) -> Heads:
    members = [heads_of(member, x) for member in model.estimators_]
    weights = model._weights_not_none or [1] * len(members)
    if model.voting == "soft":
        return _mean(members, weights)
    ballots = [
        _among_all(_ballot(heads), member.classes_, len(model.classes_))
        for heads, member in zip(members, model.estimators_, strict=True)
    ]
    return Heads(_mean(ballots, weights).scores)


def bagging(model: Any, x: Source) -> Heads:
    members = []
    for member, columns in zip(model.estimators_, model.estimators_features_, strict=True):
        heads = heads_of(member, taking(_unnamed(x), columns))
        heads = heads if hasattr(member, "predict_proba") else _ballot(heads)
        members.append(_among_all(heads, member.classes_, len(model.classes_)))
    return _mean(members, [1] * len(members))


def stacking(model: Any, x: Source) -> Heads:
    parts = []
    for member, method in zip(model.estimators_, model.stack_method_, strict=True):
        part = heads_of(member, x).method(method)
        parts.append(picked(part, [1]) if method == "predict_proba" and part.width == 2 else part)
    parts += [as_node(x)] if model.passthrough else []
    return heads_of(model.final_estimator_, nodes.Concat(tuple(parts)))


def one_against_rest(model: Any, x: Source) -> Heads:
    members = [heads_of(member, x) for member in model.estimators_]
    first, has_decision = model.estimators_[0], hasattr(model.estimators_[0], "decision_function")
    if len(members) == 1:
        lead = _support(first, members[0])
        return replace(members[0], scores=against_zero(lead if has_decision else scaled(lead, 1, 0.5)))
    scores = nodes.Concat(tuple(map(_support, model.estimators_, members)))
    is_logistic = library_name(stages(first)[-1]) in ("LogisticRegression", "LinearDiscriminantAnalysis")
    probabilities = linear.normalised_sigmoids(scores, even_if_all_zero=False) if is_logistic else None
    return Heads(scores, probabilities, scores if has_decision else None)


def all_pairs(model: Any, x: Source) -> Heads:
    if len(model.classes_) == 2 or model.pairwise_indices_ is not None:
        raise NotLowered("OneVsOneClassifier is compiled only for three or more classes, given features")
    members = [heads_of(member, _unnamed(x)) for member in model.estimators_]
    wins = nodes.Concat(tuple(picked(nodes.Vote(member.scores), [0]) for member in members))
    leads = scaled(nodes.Concat(tuple(map(_support, model.estimators_, members))), -1)
    _, ranking = kernels.one_against_one(wins, leads, len(model.classes_))
    return Heads(ranking, decision=ranking)


def calibrated(model: Any, x: Source) -> Heads:
    folds = []
    for fold in model.calibrated_classifiers_:
        if len(fold.estimator.classes_) != len(model.classes_):
            raise NotLowered("a fold of its calibration lacks a class")
        folds.append(Heads(shares := _calibrate(fold, heads_of(fold.estimator, x)), shares))
    return _mean(folds, [1] * len(folds))


def fixed_threshold(model: Any, x: Source) -> Heads:
    member = getattr(model, "estimator_", model.estimator)
    return _thresholded(model, member, heads_of(member, x), model.threshold, model.pos_label)


def tuned_threshold(model: Any, x: Source) -> Heads:
    heads, positive = heads_of(model.estimator_, x), model._curve_scorer._get_pos_label()
    return _thresholded(model, model.estimator_, heads, model.best_threshold_, positive)


def _mean(members: Sequence[Heads], weights: Sequence[float]) -> Heads:
    """The weighted mean of the members' probabilities. Whole weights leave whole votes whole."""
    shares = [member.method("predict_proba") for member in members]
    parts = [p if w == 1 else affine(p, w * np.eye(p.width)) for p, w in zip(shares, weights, strict=True)]
    total = nodes.Sum(tuple(parts)) if len(parts) > 1 else parts[0]
    if all(member.denominator == 1 for member in members) and not np.any(np.mod(weights, 1)):
        return counted(total, int(sum(weights)))
    return Heads(total, scaled(total, 1 / sum(weights)))


def _ballot(member: Heads) -> Heads:
    return Heads(vote := nodes.Vote(member.scores), vote, denominator=1)


def _among_all(member: Heads, known: np.ndarray, classes: int) -> Heads:
    """The member with probabilities for all classes. Its labels are the indices of those that it knows."""
    if np.array_equal(known, np.arange(classes)):
        return member
    return replace(member, probabilities=affine(member.method("predict_proba"), np.eye(classes)[known]))


def _unnamed(x: Source) -> Source:
    """The source without column names, for the ensembles that always hand their members an array."""
    if isinstance(x, Columns) and isinstance(x.table, pd.DataFrame):
        return replace(x, table=x.table.to_numpy())
    return x


def _support(member: Any, heads: Heads) -> nodes.Node:
    """The member's decision, or else its probabilities; of two classes, for the second alone."""
    if hasattr(member, "decision_function"):
        return heads.method("decision_function")
    probabilities = heads.method("predict_proba")
    return picked(probabilities, [1]) if probabilities.width == 2 else probabilities


def _calibrate(fold: Any, heads: Heads) -> nodes.Node:
    support, curves = _support(fold.estimator, heads), fold.calibrators
    if fold.method == "sigmoid" and support.width == len(curves):
        slopes, offsets = np.array([(curve.a_, curve.b_) for curve in curves], np.float64).T
        return linear.normalised_sigmoids(affine(support, np.diag(-slopes), -offsets))
    if fold.method == "temperature" and hasattr(fold.estimator, "decision_function"):
        logits = affine(support, [[-1, 1]]) if support.width == 1 else support
        return nodes.Softmax(scaled(logits, curves[0].beta_))
    raise NotLowered(f"this {fold.method} calibration has no compiled form")


def _thresholded(model: Any, member: Any, heads: Heads, threshold: Any, positive_label: Any) -> Heads:
    positive, method = int(positive_label != model.classes_[0]), model.response_method
    if method == "predict_proba" or (method == "auto" and hasattr(member, "predict_proba")):
        support = picked(heads.method("predict_proba"), [positive])
        lead = scaled(support, 1, heads.cut(0.5 if threshold == "auto" else threshold))
    else:
        support = scaled(heads.method("decision_function"), 1 if positive else -1)
        lead = scaled(support, 1, 0 if threshold == "auto" else threshold)
    return replace(heads, scores=against_zero(lead, first=not positive))


ENSEMBLE_RULES: dict[str, Callable[[Any, Source], Heads]] = {
    "BaggingClassifier": bagging,
    "CalibratedClassifierCV": calibrated,
    "FixedThresholdClassifier": fixed_threshold,
    "OneVsOneClassifier": all_pairs,
    "OneVsRestClassifier": one_against_rest,
    "StackingClassifier": stacking,
    "TunedThresholdClassifierCV": tuned_threshold,
    "VotingClassifier": voting,
}
