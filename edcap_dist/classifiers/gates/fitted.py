"""Fitted gates. Each gives a row an outlier score, its strangeness: about 1 for a usual row of its class."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import ceil, log

import numpy as np

from edcap_dist.classifiers.gates.coordinates import LogTransform, Whitening
from edcap_dist.classifiers.gates.detectors import Detector
from edcap_dist.classifiers.members.plan import FittedMember
from edcap_dist.graph import nodes, reference
from edcap_dist.lowering.blocks.basics import affine, scaled

_BATCH_VALUES = 1 << 22
_TAIL_SHARE = 0.1

# What scores the whitened rows: an auto-encoder, a detector, or nothing, which leaves the Mahalanobis distance.
Body = FittedMember | Detector | None


@dataclass(frozen=True, eq=False)
class Gate:
    """One class's one-class model. Fingerprints and pickles depend on its fields' names, and on those of `Gates`."""

    frame: Whitening | None  # None for the paper's plain auto-encoder
    body: Body
    spread: float = 1.0  # the error at which the strangeness is 1

    @property
    def is_inverted(self) -> bool:
        if self.frame is None or not isinstance(self.body, Detector):
            return False
        return self.body.is_inverted(len(self.frame.spreads))

    def error_node(self, x: nodes.Node, negated: nodes.Node | None = None) -> nodes.Node:
        """The error as a node. Gates without a whitening can share `negated`, which is minus `x`."""
        if self.frame is None:
            return nodes.Norm(self._residuals(x, negated))
        if isinstance(self.body, Detector):
            return self.body.node(self.frame.node(x))
        return nodes.Norm(self.frame.node(x, self._residuals))

    def _residuals(self, x: nodes.Node, negated: nodes.Node | None = None) -> nodes.Node:
        if not isinstance(self.body, FittedMember):
            return x
        return nodes.Sum((self.body.node(x), negated or scaled(x, -1)))

    def strangeness(self, rows: np.ndarray) -> np.ndarray:
        # A row whose error overflows is as strange as can be. The product rounds as the graph's does.
        with np.errstate(over="ignore", invalid="ignore"):
            if isinstance(self.body, Detector) and self.frame is not None and len(rows):
                errors = self.body.errors(self.frame.coordinates(rows))
            else:
                errors = reference.evaluate(rows, self.error_node(nodes.Input(rows.shape[1])))[0][:, 0]
            return np.where(np.isnan(errors), np.inf, errors * (1 / self.spread))


@dataclass(frozen=True, eq=False)
class Gates:
    """The gates of a classifier. They read unit inputs, and all accept up to one level of strangeness."""

    bend: LogTransform
    each: tuple[Gate, ...]
    # The sorted strangeness of rows under gates that were fitted without them. Without any, the level is 1.
    held_out: np.ndarray = field(default_factory=lambda: np.zeros(0))

    def level(self, recall: float) -> float:
        return conformal_threshold(self.held_out, recall)

    def score_nodes(
        self, unit: nodes.Node, sign: float = 1, offset: float = 0, bent: bool = False
    ) -> list[nodes.Node]:
        """For each gate, `sign * strangeness + offset`. With `bent`, the inputs have passed `bend` already."""
        transformed = unit if bent else self.bend.node(unit)
        negated = scaled(transformed, -1)
        return [
            affine(gate.error_node(transformed, negated), [[sign / gate.spread]], offset)
            for gate in self.each
        ]

    def strangeness(self, points: np.ndarray, unit: nodes.Node) -> Iterator[np.ndarray]:
        """`(rows, gates)` for one batch of points after another. `unit` is the node that makes unit inputs of them."""
        transformed, size = self.bend.node(unit), max(256, _BATCH_VALUES // max(len(self.each), unit.width))
        for start in range(0, len(points), size):
            [rows] = reference.evaluate(points[start : start + size], transformed)
            yield np.column_stack([gate.strangeness(rows) for gate in self.each])


def conformal_threshold(held_out: np.ndarray, recall: float) -> float:
    """The level that gives this recall, from sorted scores. Past the last of them, the tail is taken as exponential."""
    count = len(held_out)
    if count < 2:
        return 1.0
    tail = held_out[-ceil(_TAIL_SHARE * count) - 1 :]
    beyond = float(np.mean(tail[1:] - tail[0])) * max(0, -log((count + 1) * (1 - recall)))
    # Repeated rows lie exactly on a quantile, and must stay inside however sums are rounded.
    return float(np.quantile(held_out, recall, method="weibull") + beyond) * (1 + 1e-9) + 1e-9
