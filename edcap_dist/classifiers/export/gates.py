"""A guard's gates in ONNX: the steps from points to the input of their graph, and then that graph."""

from typing import TYPE_CHECKING

import numpy as np

from edcap_dist.classifiers.export.rules import pieces, written
from edcap_dist.classifiers.export.tensors import Tensor, joined
from edcap_dist.classifiers.gates import table_graph
from edcap_dist.classifiers.gates.pieces import BROKEN
from edcap_dist.classifiers.gates.table_gate import TableGate
from edcap_dist.classifiers.reading import UNSEEN
from edcap_dist.graph import nodes

if TYPE_CHECKING:
    from edcap_dist.classifiers.guard import Guard


def strangeness(guard: "Guard", points: Tensor) -> Tensor:
    """`(rows,)`: the least strangeness to any gate."""
    if isinstance(gate := guard.gates_, TableGate):
        width = table_graph.features(gate, guard.shift_[None]).shape[1]
        [found] = written(
            _table_features(gate, points), table_graph.strangeness_node(gate, nodes.Input(width))
        )
        return found.units(0)
    columns = np.arange(guard.n_features_in_)
    missing, infinite = points.op("IsNaN"), points.op("IsInf")
    unseen = points.equals(np.where(np.isin(columns, list(guard.feature_levels_)), UNSEEN, np.nan))
    forbidden = missing.cast() * ~np.isin(columns, list(guard.fills_)) + infinite.op("Or", unseen).cast()
    filled = missing.op("Or", infinite).choose(guard._filled(np.full(len(columns), np.nan)), points)
    unit = guard.member_inputs_node(nodes.Input(len(columns)))
    each = joined(written(filled, *gate.score_nodes(unit)))
    # A score that overflows is as strange as can be.
    least = each.op("IsNaN").choose(np.inf, each).reduce("Min", keep=False)
    return (forbidden.reduce("Sum", keep=False) > 0).choose(np.inf, least)


def takes_new_levels(guard: "Guard") -> np.ndarray:
    """For each column of text, whether a row may pass with an unseen level there."""
    if not isinstance(guard.gates_, TableGate):
        return np.full(guard.n_features_in_, False)
    return guard.gates_.tables.encode(np.full((1, guard.n_features_in_), float(UNSEEN))).rarity[:, 0] < BROKEN


def _table_features(gate: TableGate, points: Tensor) -> Tensor:
    """As `table_graph.features`."""
    tables, parts = gate.tables, []
    at = pieces(points, tables.column_cuts, tables.starts)
    if len(owners := tables.state_owners):
        states = at.look_up(tables.states.astype(np.int64))
        parts.append(states.units(owners).op("Equal", np.arange(len(owners))[:, None]).cast())
    if len(tables.numeric):
        (low, high), x, own = (
            tables.ranges[:, tables.numeric],
            *(t.units(tables.numeric) for t in (points, at)),
        )
        offsets = (x > low).choose(x, low).minimum(high) - low
        parts += [
            own.look_up(start) + own.look_up(slope) * offsets
            for start, slope in tables.lines.reshape(2, 2, -1)
        ]
    rarity = at.look_up(tables.rarity.astype(np.float64))
    if tables.whole.any():
        rarity += (points.op("Floor") < points).cast() * (BROKEN * tables.whole)
    rarity = points.equals(np.inf).choose(BROKEN, rarity)
    return joined([*parts, at.look_up(gate.baseline.astype(np.float64)), rarity])
