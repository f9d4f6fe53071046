"""A vote among full classifiers, which rejects where too few agree."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import ClassVar

from edcap_dist.classifiers.members.plan import LossName, Member
from edcap_dist.classifiers.neural import ThresholdedClassifier
from edcap_dist.classifiers.parameters import Count, Share
from edcap_dist.graph import nodes


@dataclass(kw_only=True, eq=False, repr=False)
class Ensemble(ThresholdedClassifier):
    """Members that differ in their first weights and the order of their rows. A tie goes to the first class.

    agreement: the share of the members that must vote for the winning class.
    """

    n_members: Count = 16
    agreement: Share = 0.7

    kind: ClassVar[str] = "ensemble"
    threshold_name: ClassVar[str] = "agreement"
    _loss: ClassVar[LossName] = "cross_entropy"

    @property
    def needed_votes(self) -> int:
        # Rounded first, since 0.28 * 25 is a little above 7 in floating point.
        return ceil(round(float(self.agreement) * len(self.members_), 9))

    def _plan_members(self, seed: int) -> Sequence[Member]:
        return [self._full_classifier()] * self.n_members

    def _thresholds(self) -> Sequence[float]:
        return [votes / len(self.members_) for votes in range(len(self.members_), 0, -1)]

    def _class_scores(self, outputs: Sequence[nodes.Node]) -> nodes.Node:
        return nodes.Sum(tuple(nodes.Vote(logits) for logits in outputs))

    def _reject_score(self) -> float:
        return self.needed_votes - 0.5
