"""Linear models, perceptrons, and the models that give each class a Gaussian or a centre."""

from collections.abc import Callable
from typing import Any

import numpy as np

from edcap_dist.graph import nodes
from edcap_dist.lowering.blocks import basics
from edcap_dist.lowering.blocks.basics import Heads, NotLowered, affine, against_zero, floats, scaled

# Below the first, scipy's logistic function gives 0; above the second, 1.
_LEAST_LOGIT, _MOST_LOGIT = -float(np.log(np.finfo(np.float64).max)), 40.0


def plain(model: Any, x: nodes.Node) -> Heads:
    decision = affine(x, np.atleast_2d(floats(model.coef_)).T, model.intercept_)
    return Heads(_for_each_class(decision), decision=decision)


def logistic(model: Any, x: nodes.Node) -> Heads:
    heads = plain(model, x)
    # Before version 1.8, a model could fit each class against the rest, or two classes with a softmax.
    scheme, binary = getattr(model, "multi_class", None), len(model.classes_) == 2
    if not binary and (scheme == "ovr" or model.solver == "liblinear"):
        return Heads(heads.scores, normalised_sigmoids(heads.scores), heads.decision)
    logits = scaled(heads.scores, 2) if binary and scheme == "multinomial" else heads.scores
    return Heads(heads.scores, nodes.Softmax(logits), heads.decision)


def stochastic(model: Any, x: nodes.Node) -> Heads:
    heads, probabilities = plain(model, x), None
    if model.loss == "log_loss":
        probabilities = normalised_sigmoids(heads.method("decision_function"))
    elif model.loss == "modified_huber" and len(model.classes_) == 2:
        clipped = nodes.Activation(heads.method("decision_function"), "clip", (-1.0, 1.0))
        probabilities = basics.with_complement(scaled(clipped, 0.5, -1))
    return Heads(heads.scores, probabilities, heads.decision)


def stochastic_one_class(model: Any, x: nodes.Node) -> Heads:
    return Heads(against_zero(affine(x, model.coef_[:, None], -model.offset_), first=True))


def perceptron(model: Any, x: nodes.Node) -> Heads:
    function = {"logistic": "sigmoid"}.get(model.activation, model.activation)
    for depth, (weights, bias) in enumerate(zip(model.coefs_, model.intercepts_, strict=True)):
        x = nodes.Activation(x, function) if depth and function != "identity" else x
        x = affine(x, weights, bias)
    return _from_logits(_for_each_class(x))


def linear_discriminant(model: Any, x: nodes.Node) -> Heads:
    heads = plain(model, x)
    return Heads(heads.scores, nodes.Softmax(heads.scores), heads.decision)


def quadratic_discriminant(model: Any, x: nodes.Node) -> Heads:
    whitening = [r * s**-0.5 for r, s in zip(model.rotations_, model.scalings_, strict=True)]
    volumes = floats([np.sum(np.log(scalings)) for scalings in model.scalings_])
    units = [affine(scaled(x, 1, mean), matrix) for mean, matrix in zip(model.means_, whitening, strict=True)]
    return _from_logits(_gaussians(units, np.log(model.priors_) - volumes / 2))


def gaussian_bayes(model: Any, x: nodes.Node) -> Heads:
    volumes = floats([np.sum(np.log(2.0 * np.pi * variances)) for variances in model.var_])
    units = [scaled(x, floats(v) ** -0.5, mean) for mean, v in zip(model.theta_, model.var_, strict=True)]
    return _from_logits(_gaussians(units, np.log(model.class_prior_) - volumes / 2))


def multinomial_bayes(model: Any, x: nodes.Node) -> Heads:
    return _from_logits(affine(x, model.feature_log_prob_.T, model.class_log_prior_))


def complement_bayes(model: Any, x: nodes.Node) -> Heads:
    return _from_logits(affine(x, model.feature_log_prob_.T))


def bernoulli_bayes(model: Any, x: nodes.Node) -> Heads:
    bits = x if model.binarize is None else nodes.Step(scaled(x, 1, model.binarize))
    absent = np.log(1 - np.exp(model.feature_log_prob_))
    bias = model.class_log_prior_ + absent.sum(axis=1)
    return _from_logits(affine(bits, (model.feature_log_prob_ - absent).T, bias))


def nearest_centroid(model: Any, x: nodes.Node) -> Heads:
    if model.metric == "manhattan" and _has_even_priors(model):
        return Heads(scaled(nodes.Distances(x, floats(model.centroids_), 1), -1))
    if model.metric != "euclidean":
        raise NotLowered("NearestCentroid with Manhattan distances and priors has no compiled form")
    spread = np.where(model.within_class_std_dev_ == 0, 1, model.within_class_std_dev_)
    units, centres = scaled(x, 1 / floats(spread)), (model.centroids_ / spread).astype(model.centroids_.dtype)
    weighed = _from_logits(_closeness(units, floats(centres), 2 * np.log(model.class_prior_)))
    if not _has_even_priors(model):
        return weighed
    return Heads(_closeness(x, floats(model.centroids_), 0), weighed.probabilities, weighed.decision)


def elliptic_envelope(model: Any, x: nodes.Node) -> Heads:
    centred = scaled(x, 1, model.location_)
    terms = nodes.Product((centred, affine(centred, model.get_precision())))
    return Heads(against_zero(affine(terms, -np.ones((x.width, 1)), -model.offset_), first=True))


def normalised_sigmoids(logits: nodes.Node, even_if_all_zero: bool = True) -> nodes.Node:
    """Each logit's probability, divided by their sum. A single logit gives the two classes' probabilities."""
    if logits.width == 1:
        return nodes.Softmax(against_zero(logits))
    clipped = nodes.Activation(logits, "clip", (_LEAST_LOGIT, _MOST_LOGIT))
    vanished = nodes.Step(scaled(logits, -1, _LEAST_LOGIT))
    losses = nodes.Sum((nodes.Activation(scaled(clipped, -1), "softplus"), scaled(vanished, _MOST_LOGIT)))
    shares = nodes.Softmax(scaled(losses, -1))
    if even_if_all_zero:
        return shares
    any_left = nodes.Step(affine(vanished, -np.ones((logits.width,) * 2), logits.width - 0.5))
    return nodes.Product((shares, any_left))


def _for_each_class(decision: nodes.Node) -> nodes.Node:
    return against_zero(decision) if decision.width == 1 else decision


def _from_logits(logits: nodes.Node) -> Heads:
    return Heads(logits, nodes.Softmax(logits), affine(logits, [[-1], [1]]) if logits.width == 2 else logits)


def _gaussians(whitened: list[nodes.Node], heights: np.ndarray) -> nodes.Node:
    """For each class, its log density: its height less half its squared Mahalanobis distance."""
    squares = [nodes.Product((units, units)) for units in whitened]
    scores = (affine(s, np.full((s.width, 1), -0.5), h) for s, h in zip(squares, heights, strict=True))
    return nodes.Concat(tuple(scores))


def _has_even_priors(model: Any) -> bool:
    return bool(np.isclose(model.class_prior_, 1 / len(model.classes_)).all())


def _closeness(x: nodes.Node, centres: np.ndarray, bias: Any) -> nodes.Node:
    """The bias less the squared distances, multiplied out as the model does, so that it rounds no less."""
    squares = affine(nodes.Product((x, x)), -np.ones(centres.T.shape))
    return nodes.Sum((affine(x, 2 * centres.T, bias - np.square(centres).sum(axis=1)), squares))


RULES: dict[str, Callable[[Any, nodes.Node], Heads]] = {
    "BernoulliNB": bernoulli_bayes,
    "ComplementNB": complement_bayes,
    "EllipticEnvelope": elliptic_envelope,
    "GaussianNB": gaussian_bayes,
    "LinearDiscriminantAnalysis": linear_discriminant,
    "LinearSVC": plain,
    "LogisticRegression": logistic,
    "LogisticRegressionCV": logistic,
    "MLPClassifier": perceptron,
    "MultinomialNB": multinomial_bayes,
    "NearestCentroid": nearest_centroid,
    "PassiveAggressiveClassifier": plain,
    "Perceptron": plain,
    "QuadraticDiscriminantAnalysis": quadratic_discriminant,
    "RidgeClassifier": plain,
    "RidgeClassifierCV": plain,
    "SGDClassifier": stochastic,
    "SGDOneClassSVM": stochastic_one_class,
}
