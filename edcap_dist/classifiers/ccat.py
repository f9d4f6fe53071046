"""Confidence-calibrated adversarial training, after Stutz, Hein and Schiele."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from edcap_dist.classifiers.members.plan import Adversary, LossName, Training
from edcap_dist.classifiers.neural import ThresholdedClassifier
from edcap_dist.classifiers.parameters import Count, Positive, Share
from edcap_dist.core.errors import InputError
from edcap_dist.core.options import checks_constructor
from edcap_dist.graph import nodes


@checks_constructor
@dataclass(kw_only=True, eq=False, repr=False)
class CCAT(ThresholdedClassifier):
    """One network, trained to be sure of clean rows and unsure of attacked ones. It rejects where it is unsure.

    Parameters
    ----------
    confidence : float, default 0.7
        The probability that the likeliest class must reach. It needs no refit.
    epsilon : float, default 0.1
        How far the training attack moves each feature, as a share of its range.
    attack_steps : int, default 10
    attack_step_size : float, optional
        By default a third of `epsilon`.
    reject_label, network, input_shape, augment
        As for `RMAggNet`.
    layers, activation, dropout, epochs, batch_size, learning_rate, decay, validation_fraction, device, random_state
        As for `MLP`, but `layers` defaults to two layers of at least 32 units.

    Attributes
    ----------
    reject_label_ : str, int or float
        What `predict` gives for a rejected row.
    classes_, members_, feature_levels_, n_features_in_, feature_names_in_
        As for `MLP`.

    Examples
    --------
    >>> import edcap_dist as ed
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> model = ed.CCAT(epochs=30, attack_steps=3).fit(X, y)
    >>> model.at(0.0).predict(X[:1]), model.at(1.0).predict(X[:1])
    (array([0]), array([-1]))
    """

    confidence: Share = 0.7
    epsilon: Positive = 0.1
    attack_steps: Count = 10
    attack_step_size: Positive | None = None

    kind: ClassVar[str] = "ccat"
    threshold_name: ClassVar[str] = "confidence"
    _loss: ClassVar[LossName] = "calibrated"

    def _default_layers(self) -> tuple[int, ...]:
        # With one small layer the network cannot be sure of a row and unsure just beside it.
        return (max(32, 2 * len(self.classes_)),) * 2

    def _plan_training(self, points: np.ndarray, labels: np.ndarray, seed: int) -> Training:
        if self.batch_size == 1:
            raise InputError("CCAT attacks half of each batch, so batch_size must be at least 2.")
        step_size = float(self.attack_step_size or self.epsilon / 3)
        adversary = Adversary(float(self.epsilon), int(self.attack_steps), step_size)
        return replace(super()._plan_training(points, labels, seed), adversary=adversary)

    def _thresholds(self) -> Sequence[float]:
        return [tenths / 10 for tenths in range(10, -1, -1)]

    def _class_scores(self, outputs: Sequence[nodes.Node]) -> nodes.Node:
        return nodes.Softmax(outputs[0])

    def _reject_score(self) -> float:
        return float(self.confidence)
