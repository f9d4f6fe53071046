"""A vote among full classifiers, which rejects where too few agree."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import ClassVar

from edcap_dist.classifiers.members.plan import Member
from edcap_dist.classifiers.neural import ThresholdedClassifier
from edcap_dist.classifiers.parameters import Count, Share
from edcap_dist.core.options import checks_constructor
from edcap_dist.graph import nodes


@checks_constructor
@dataclass(kw_only=True, eq=False, repr=False)
class Ensemble(ThresholdedClassifier):
    """A vote among networks that differ in their first weights and the order of their rows.

    A row is rejected if too few of them agree. A tie goes to the first class.

    Parameters
    ----------
    n_members : int, default 16
    agreement : float, default 0.7
        The share of the members that must vote for the winning class. It needs no refit.
    reject_label, network, input_shape, augment
        As for `RMAggNet`.
    layers, activation, dropout, epochs, batch_size, learning_rate, decay, validation_fraction, device, random_state
        As for `MLP`.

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
    >>> ed.Ensemble(n_members=5, epochs=50).fit(X, y).predict(X[:1])
    array([0])
    """

    n_members: Count = 16
    agreement: Share = 0.7

    kind: ClassVar[str] = "ensemble"
    threshold_name: ClassVar[str] = "agreement"

    @property
    def needed_votes(self) -> int:
        # Rounded first, since 0.28 * 25 is a little above 7 in floating point.
        return ceil(round(float(self.agreement) * len(self.members_), 9))

    def _plan_members(self, seed: int) -> list[Member]:
        return super()._plan_members(seed) * self.n_members

    def _thresholds(self) -> Sequence[float]:
        return [votes / len(self.members_) for votes in range(len(self.members_), 0, -1)]

    def _class_scores(self, outputs: Sequence[nodes.Node]) -> nodes.Node:
        return nodes.Sum(tuple(nodes.Vote(logits) for logits in outputs))

    def _reject_score(self) -> float:
        return self.needed_votes - 0.5
