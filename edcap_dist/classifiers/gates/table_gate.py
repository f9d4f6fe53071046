"""The default gate for tables: each column's surprise given the others, and a row's score from those.

A column's surprise has three parts. Its rarity comes from its value alone. Its misfit is how much less likely
the other columns make that value than it is in general, so a small group is no stranger than a large one. And two
columns may break an order that the data keeps. Rows with no special surprise are ranked by their remoteness.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from edcap_dist.classifiers.gates.clusters import remoteness
from edcap_dist.classifiers.gates.fitted import conformal_threshold
from edcap_dist.classifiers.gates.pieces import BROKEN
from edcap_dist.classifiers.gates.predictors import (
    INPUT_LIMIT,
    PRECISION_LIMIT,
    RESIDUAL_LIMIT,
    Predictors,
    logistic_loss,
)
from edcap_dist.classifiers.gates.tables import ColumnTables, Encoded
from edcap_dist.core.errors import InputError

# A misfit counts within these limits, so that one relation which real rows often break cannot drown the rest.
LEAST_MISFIT, MOST_MISFIT = -5.0, 16.0
# The norm of the surprises finds one wrong value. This share of the misfits' sum finds many slightly wrong ones.
SUM_WEIGHT = 0.2
ORDER_SURPRISE = 5.0
# The slope that surprise and remoteness keep where they would level off.
LEAK = 0.03
# Rows that break a rule may take up this much of the share that the recall leaves to be rejected.
_SHARE_FOR_RULES = 1 / 3
_BATCH_VALUES = 1 << 14


class Surprises(NamedTuple):
    """Each array has a column for each row."""

    misfit: np.ndarray  # (columns, rows), not yet clipped
    disorder: np.ndarray  # (orders, rows): 1 where an order is broken
    outputs: np.ndarray  # the network's
    residuals: np.ndarray  # (numeric columns, rows)


@dataclass(frozen=True, eq=False)
class TableGate:
    """A fitted gate. `table_graph` builds the same score from nodes."""

    tables: ColumnTables
    predictors: Predictors
    baseline: np.ndarray  # (pieces,) the loss that each piece has in general, from which misfits are measured
    weights: np.ndarray  # (columns,) a half where a value is predicted twice, as a state and as a number
    orders: np.ndarray  # (orders, 2) pairs of columns, of which the first is not above the second
    order_weights: np.ndarray  # (orders, states + values + 1) above 0 where one is broken; the last is a bias
    rare_pairs: np.ndarray  # (pairs, 3) two states that avoid each other, and the rows that have both
    clusters: np.ndarray  # (clusters, 2 * numeric columns + 1)
    # The surprise under which rows are ranked by remoteness, how much that adds at most, and its middle and width.
    blend: np.ndarray = field(default_factory=lambda: np.array([0.0, 0.0, 0.0, 1.0]))
    # (pieces,) what is taken off the score of a group's rows, so that they are not rejected far more than others
    allowance: np.ndarray = field(default_factory=lambda: np.zeros(0))
    spread: float = 1.0  # the score of a usual row
    # The sorted strangeness of held-out rows that break no rule, and the share of rows that do.
    held_out: np.ndarray = field(default_factory=lambda: np.zeros(0))
    broken_share: float = 0.0

    def level(self, recall: float) -> float:
        if recall not in self._levels:
            rejected = max(1 - recall - self.broken_share, (1 - recall) * (1 - _SHARE_FOR_RULES))
            self._levels[recall] = min(
                conformal_threshold(self.held_out, 1 - rejected), BROKEN / 2 / self.spread
            )
        return self._levels[recall]

    def check(self, columns: int) -> None:
        """Raises if the arrays, read from a file, do not make a gate for so many columns."""
        tables, pieces = self.tables, len(self.baseline)
        by_column = (self.weights, tables.whole, tables.starts[1:], *tables.ranges)
        if any(each.shape != (columns,) for each in by_column) or len(tables.ranges) != 2:
            raise InputError("its gates do not fit its features")
        # A kernel follows these arrays without looking.
        by_piece = (tables.cuts, tables.rarity, tables.states, tables.measured, self.allowance, *tables.lines)
        if (
            any(each.shape != (pieces,) for each in by_piece)
            or (tables.starts[0], tables.starts[-1], len(tables.lines)) != (0, pieces, 4)
            or np.diff(tables.starts).min() < 2
            or min(tables.states.min() + 1, tables.numeric.min(initial=0)) < 0
            or tables.state_values.shape != (tables.states.max() + 1,)
        ):
            raise InputError("its gate's tables do not fit together")
        if not np.isfinite(self.strangeness(np.vstack([tables.ranges, np.full(columns, np.nan)]))).all():
            raise InputError("its gates give no numbers")

    def strangeness(self, points: np.ndarray) -> np.ndarray:
        """`(rows,)`, about 1 for a usual row."""
        found, size = np.empty(len(points)), max(256, _BATCH_VALUES // points.shape[1])
        for start in range(0, len(points), size):
            rows = self.tables.encode(points[start : start + size])
            found[start : start + size] = self.blended(*self.parts(rows)) - self.allowance[rows.pieces].sum(
                axis=0
            )
        return found / self.spread

    def blended(self, surprise: np.ndarray, remote: np.ndarray) -> np.ndarray:
        ordinary, gain, middle, width = self.blend
        z = (remote - middle) / width
        return np.maximum(surprise, ordinary) + LEAK * surprise + gain * (z / (1 + abs(z)) + LEAK * z)

    def parts(self, rows: Encoded) -> tuple[np.ndarray, np.ndarray]:
        """Each row's surprise and remoteness."""
        surprises = self.surprises(rows)
        misfit = surprises.misfit.clip(LEAST_MISFIT, MOST_MISFIT)
        each = np.maximum(misfit + rows.rarity + self.order_shares @ surprises.disorder, 0)
        total = np.sqrt(np.einsum("ij,ij->j", each, each)) + SUM_WEIGHT * (misfit - LEAST_MISFIT).sum(axis=0)
        return total, remoteness(self.clusters, rows.values[: len(self.tables.numeric)])

    def surprises(self, rows: Encoded) -> Surprises:
        tables, fitted, states = self.tables, self.predictors, len(self.tables.state_owners)
        indicators, count = tables.indicators(rows.pieces, np.float64), len(tables.numeric)
        inputs = np.vstack([indicators, rows.values[fitted.targets].clip(-INPUT_LIMIT, INPUT_LIMIT)])
        hidden = np.maximum(fitted.first @ inputs + fitted.first_bias[:, None], 0)
        outputs, known = (
            fitted.second @ hidden + fitted.second_bias[:, None],
            np.vstack([indicators, rows.values]),
        )
        residuals = fitted.linear @ known + fitted.linear_bias[:, None]
        precisions = outputs[states + count :].clip(-PRECISION_LIMIT, PRECISION_LIMIT)
        errors = residuals.clip(-RESIDUAL_LIMIT, RESIDUAL_LIMIT) - outputs[states : states + count]
        losses, measured = -self.baseline[rows.pieces], tables.measured[rows.pieces[tables.numeric]]
        losses[tables.numeric] += (logistic_loss(errors * np.exp(precisions)) - precisions) * measured
        losses[tables.stateful] += np.logaddexp(0, -outputs.take(tables.state_places(rows.pieces)))
        disorder = (self.order_weights[:, :-1] @ known + self.order_weights[:, -1:]).clip(0, 1)
        return Surprises(losses * self.weights[:, None], disorder, outputs, residuals)

    @cached_property
    def order_shares(self) -> np.ndarray:
        """`(columns, orders)`: the surprise that a broken order gives both of its columns."""
        return ORDER_SURPRISE * (np.arange(len(self.weights))[:, None, None] == self.orders).any(axis=2)

    @cached_property
    def _levels(self) -> dict[float, float]:
        return {}
