"""Chooses among classes that overlap, where the least strange class is mostly just the widest."""

import warnings
from dataclasses import dataclass

import numpy as np

from edcap_dist.classifiers.gates.synthesis import HeldOut
from edcap_dist.graph import nodes, reference
from edcap_dist.lowering.blocks.basics import affine

# Members that mistake no more than this share of the held-out rows need no referee.
_FEW_MISTAKES = 0.1
_FOLDS, _FEWEST_ROWS = 4, 40


@dataclass(frozen=True, eq=False)
class Referee:
    """A logistic regression on a row's inputs and on its strangeness to each class: stacked generalisation."""

    weights: np.ndarray  # (inputs + classes, classes)
    bias: np.ndarray  # (classes,)

    def node(self, inputs: nodes.Node, strangeness: nodes.Node) -> nodes.Node:
        """A logit for each class."""
        return affine(_features(inputs, strangeness), self.weights, self.bias)


def fit_referee(held_out: HeldOut, class_rows: np.ndarray) -> Referee | None:
    """A referee, if the members alone make many mistakes and it makes no more, give or take a standard error.

    `class_rows` counts each class's training rows.
    """
    inputs, labels, strangeness = held_out
    if len(labels) < _FEWEST_ROWS:
        return None
    # Large classes were cut short for their members, and get their true share back.
    shares = class_rows[labels] / np.bincount(labels)[labels]
    shares /= shares.mean()
    mistakes = np.average(strangeness.argmin(axis=1) != labels, weights=shares)
    if mistakes <= _FEW_MISTAKES:
        return None
    both, width = nodes.Input(inputs.shape[1] + len(class_rows)), inputs.shape[1]
    node = _features(nodes.Slice(both, 0, width), nodes.Slice(both, width, both.width))
    [features] = reference.evaluate(np.hstack([inputs, strangeness.clip(max=1e9)]), node)
    folds, wrong = labels.argsort(kind="stable").argsort() % _FOLDS, np.zeros(len(labels))
    for tried in np.arange(_FOLDS)[:, None] == folds:
        weights, bias = _regression(features[~tried], labels[~tried], shares[~tried], len(class_rows))
        wrong[tried] = (features[tried] @ weights + bias).argmax(axis=1) != labels[tried]
    if np.average(wrong, weights=shares) > mistakes + np.sqrt(mistakes * (1 - mistakes) / len(labels)):
        return None
    return Referee(*_regression(features, labels, shares, len(class_rows)))


def _features(inputs: nodes.Node, strangeness: nodes.Node) -> nodes.Node:
    """Softsign keeps a far class's strangeness from drowning the others'."""
    return nodes.Concat((inputs, nodes.Activation(strangeness, "softsign")))


def _regression(
    features: np.ndarray, labels: np.ndarray, shares: np.ndarray, classes: int
) -> tuple[np.ndarray, np.ndarray]:
    """The weights and bias. A class without rows gets a logit far below the others'."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    weights, bias, seen = np.zeros((features.shape[1], classes)), np.full(classes, -30.0), np.unique(labels)
    bias[seen] = 0
    if len(seen) > 1:
        mean, spread = features.mean(axis=0), np.maximum(features.std(axis=0), 0.05)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            fitted = LogisticRegression(tol=1e-3).fit((features - mean) / spread, labels, shares)
        # Of two classes, only the second has weights.
        owners = seen[-len(fitted.coef_) :]
        weights[:, owners] = (fitted.coef_ / spread).T
        bias[owners] = fitted.intercept_ - mean @ weights[:, owners]
    return weights, bias
