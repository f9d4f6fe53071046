"""The table gate's score as a graph, over features that each follow from one column."""

import numpy as np

from edcap_dist.classifiers.gates.predictors import INPUT_LIMIT, PRECISION_LIMIT, RESIDUAL_LIMIT
from edcap_dist.classifiers.gates.table_gate import LEAK, LEAST_MISFIT, MOST_MISFIT, SUM_WEIGHT, TableGate
from edcap_dist.graph import nodes
from edcap_dist.lowering.blocks.basics import affine, picked, scaled


def features(gate: TableGate, points: np.ndarray) -> np.ndarray:
    """`(rows, features)`: the states' indicators, the values, and each column's baseline and then rarity."""
    rows = gate.tables.encode(points)
    indicators = gate.tables.indicators(rows.pieces, np.float64)
    return np.vstack([indicators, rows.values, gate.baseline[rows.pieces], rows.rarity]).T


def strangeness_node(gate: TableGate, features: nodes.Node) -> nodes.Node:
    """From the features to one unit."""
    columns, known = len(gate.weights), features.width - 2 * len(gate.weights)
    baseline, rarity = (nodes.Slice(features, at, at + columns) for at in (known, known + columns))
    losses = nodes.Sum((*_losses(gate, features), scaled(baseline, -1)))
    misfit = _clipped(scaled(losses, gate.weights), LEAST_MISFIT, MOST_MISFIT)
    parts = [misfit, rarity]
    if len(gate.orders):
        excess = affine(
            nodes.Slice(features, 0, known), gate.order_weights[:, :-1].T, gate.order_weights[:, -1]
        )
        parts.append(affine(_clipped(excess, 0, 1), gate.order_shares.T))
    norm = nodes.Norm(nodes.Activation(nodes.Sum(tuple(parts)), "relu"))
    total = affine(misfit, np.full((columns, 1), SUM_WEIGHT), -SUM_WEIGHT * LEAST_MISFIT * columns)
    surprise, (ordinary, gain, middle, width) = nodes.Sum((norm, total)), gate.blend
    parts = [
        nodes.Activation(scaled(surprise, 1, ordinary), "relu"),
        scaled(surprise, LEAK, -ordinary / LEAK),
    ]
    z = scaled(_remoteness(gate, features), 1 / width, middle)
    parts += [scaled(nodes.Activation(z, "softsign"), gain), scaled(z, gain * LEAK)]
    if gate.allowance.any():
        by_state = np.zeros((features.width, 1))
        by_state[gate.tables.states, 0] = -gate.allowance
        parts.append(affine(features, by_state))
    return scaled(nodes.Sum(tuple(parts)), 1 / gate.spread)


def _remoteness(gate: TableGate, features: nodes.Node) -> nodes.Node:
    """The least of the clusters' units, by a knockout: the lesser of a and b is a - relu(a - b)."""
    start, count, clusters = len(gate.tables.state_owners), len(gate.tables.numeric), gate.clusters
    if not count:
        return nodes.Constant(clusters[:1, -1])
    values = nodes.Slice(features, start, start + count)
    squares = affine(nodes.Product((values, values)), clusters[:, count:-1].T, clusters[:, -1])
    left: nodes.Node = nodes.Sum((affine(values, clusters[:, :count].T), squares))
    while left.width > 1:
        half, units = (left.width + 1) // 2, np.eye(left.width)
        lead = nodes.Activation(affine(left, units[:, :half] - units[:, -half:]), "relu")
        left = nodes.Sum((affine(left, units[:, :half]), scaled(lead, -1)))
    return left


def _losses(gate: TableGate, features: nodes.Node) -> list[nodes.Node]:
    """Nodes with a unit for each column: the loss of its state, and that of its number."""
    tables, fitted, columns = gate.tables, gate.predictors, np.eye(len(gate.weights))
    states, count = len(tables.state_owners), len(tables.numeric)
    indicators, layers = nodes.Slice(features, 0, states), []
    if states:
        layers.append(affine(indicators, fitted.first[:, :states].T))
    if count:
        values = _clipped(picked(features, states + fitted.targets), -INPUT_LIMIT, INPUT_LIMIT)
        layers.append(affine(values, fitted.first[:, states:].T))
    if not layers:
        return []
    hidden = nodes.Activation(scaled(nodes.Sum(tuple(layers)), 1, -fitted.first_bias), "relu")

    def outputs(start: int, stop: int, sign: int = 1) -> nodes.Node:
        return affine(hidden, sign * fitted.second[start:stop].T, sign * fitted.second_bias[start:stop])

    found = []
    if states:
        own = tables.state_owners[:, None] == tables.stateful
        against = affine(nodes.Product((indicators, outputs(0, states, -1))), own)
        found.append(affine(nodes.Activation(against, "softplus"), columns[tables.stateful]))
    if count:
        residuals = affine(nodes.Slice(features, 0, states + 2 * count), fitted.linear.T, fitted.linear_bias)
        errors = nodes.Sum(
            (_clipped(residuals, -RESIDUAL_LIMIT, RESIDUAL_LIMIT), outputs(states, states + count, -1))
        )
        precisions = _clipped(outputs(states + count, states + 2 * count), -PRECISION_LIMIT, PRECISION_LIMIT)
        shrunk = nodes.Decay(scaled(precisions, -1, PRECISION_LIMIT), 1.0)
        u = scaled(nodes.Product((errors, shrunk)), np.exp(PRECISION_LIMIT))
        # The logistic loss is 2 softplus(u) - u.
        loss: nodes.Node = nodes.Sum(
            (scaled(nodes.Activation(u, "softplus"), 2), scaled(u, -1), scaled(precisions, -1))
        )
        if (absent := _absences(gate)).any():
            loss = nodes.Product((loss, affine(indicators, -absent, 1)))
        found.append(affine(loss, columns[tables.numeric]))
    return found


def _absences(gate: TableGate) -> np.ndarray:
    """`(states, numeric columns)`: 1 where the state, a spike or a missing value, leaves no number to predict."""
    tables = gate.tables
    absent = np.isin(np.arange(len(tables.state_owners)), tables.states[~tables.measured])
    return 1.0 * (absent[:, None] & (tables.state_owners[:, None] == tables.numeric))


def _clipped(x: nodes.Node, low: float, high: float) -> nodes.Node:
    return nodes.Activation(x, "clip", (float(low), float(high)))
