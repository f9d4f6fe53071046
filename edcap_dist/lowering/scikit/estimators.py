"""The table of estimators."""

from collections.abc import Callable
from typing import Any

from edcap_dist.graph import nodes
from edcap_dist.lowering import trees
from edcap_dist.lowering.columns import Source, as_node
from edcap_dist.lowering.heads import Heads
from edcap_dist.lowering.protocol import NotLowered
from edcap_dist.lowering.scikit import ensembles, kernels, linear
from edcap_dist.lowering.scikit.library import described, library_name, stages
from edcap_dist.lowering.scikit.transformers import transformed


def heads_of(model: Any, x: Source) -> Heads:
    """An estimator or a Pipeline, reading `x`."""
    *steps, estimator = stages(model)
    x, name = transformed(x, steps), library_name(estimator) or ""
    if rule := trees.rule_for(estimator):
        return rule(estimator, x)
    if name in _ENSEMBLES:
        return _ENSEMBLES[name](estimator, x, heads_of)
    if name in _RULES:
        return _RULES[name](estimator, as_node(x))
    raise NotLowered(f"{described(estimator)} has no compiled form")


_RULES: dict[str, Callable[[Any, nodes.Node], Heads]] = {
    "BernoulliNB": linear.bernoulli_bayes,
    "ComplementNB": linear.complement_bayes,
    "EllipticEnvelope": linear.elliptic_envelope,
    "GaussianNB": linear.gaussian_bayes,
    "KNeighborsClassifier": kernels.neighbours,
    "LinearDiscriminantAnalysis": linear.linear_discriminant,
    "LinearSVC": linear.plain,
    "LogisticRegression": linear.logistic,
    "LogisticRegressionCV": linear.logistic,
    "MLPClassifier": linear.perceptron,
    "MultinomialNB": linear.multinomial_bayes,
    "NearestCentroid": linear.nearest_centroid,
    "NuSVC": kernels.support_vectors,
    "OneClassSVM": kernels.one_class,
    "PassiveAggressiveClassifier": linear.plain,
    "Perceptron": linear.plain,
    "QuadraticDiscriminantAnalysis": linear.quadratic_discriminant,
    "RidgeClassifier": linear.plain,
    "RidgeClassifierCV": linear.plain,
    "SGDClassifier": linear.stochastic,
    "SGDOneClassSVM": linear.stochastic_one_class,
    "SVC": kernels.support_vectors,
}
_ENSEMBLES: dict[str, Callable[[Any, Source, ensembles.Lower], Heads]] = {
    "BaggingClassifier": ensembles.bagging,
    "CalibratedClassifierCV": ensembles.calibrated,
    "FixedThresholdClassifier": ensembles.fixed_threshold,
    "OneVsOneClassifier": ensembles.all_pairs,
    "OneVsRestClassifier": ensembles.one_against_rest,
    "StackingClassifier": ensembles.stacking,
    "TunedThresholdClassifierCV": ensembles.tuned_threshold,
    "VotingClassifier": ensembles.voting,
}
