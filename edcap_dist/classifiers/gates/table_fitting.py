"""Fitting the table gate to rows, and calibrating it on rows that its predictors have not seen."""

from collections.abc import Container, Mapping, Sized
from dataclasses import replace
from math import ceil

import numpy as np

from edcap_dist.classifiers.gates.clusters import fit_clusters
from edcap_dist.classifiers.gates.pieces import BROKEN, Pieces, level_pieces, number_pieces
from edcap_dist.classifiers.gates.predictors import PRECISION_LIMIT, Design, fit_predictors, logistic_loss
from edcap_dist.classifiers.gates.table_gate import TableGate
from edcap_dist.classifiers.gates.tables import ColumnTables, Encoded

# Every row counts towards the columns' own tables. The predictors gain little from more than these.
_MOST_ROWS, _MOST_VALUES = 24_000, 1 << 21
_FOLDS, _TRIED_FOLDS, _MOST_HELD_OUT = 6, 2, 4000
_ROWS_OF_A_STATE = 4
# An order holds if rows break it at most this often, against columns from different rows, which must do so often.
_ORDER_BREAKS, _ORDER_CHANCES, _FEWEST_CHANCES, _ORDER_ROWS, _ORDERS_A_COLUMN = 0.02, 0.03, 60, 4096, 2
# Remoteness ranks this share of the rows. It weighs so much against the width of the surprises' tail.
_ORDINARY_SHARE, _WEIGHT_OF_REMOTENESS, _WIDEST_TAIL = 0.92, 1.0, 10.0
# No group is to be rejected more than so many times as often as the usual recall rejects all rows.
_USUAL_REJECTED, _FAIR_RATIO, _MOST_ALLOWANCE = 0.03, 1.2, 6.0
_BASELINE_ROWS, _BASELINE_POINTS, _NARROWEST_BLUR = 128, 32, 0.15


def fit_table_gate(
    points: np.ndarray, levels: Mapping[int, Sized], seed: int = 0, closed: Container[int] = ()
) -> TableGate:
    """A gate for the `(rows, columns)` points, whose text columns have these levels. `closed` ones take no others."""
    random = np.random.default_rng(seed)
    most = min(len(points), _MOST_ROWS, max(_MOST_HELD_OUT, _MOST_VALUES // points.shape[1]))
    sample, fewest = (
        points[random.choice(len(points), most, replace=False)],
        _ROWS_OF_A_STATE * len(points) / most,
    )
    columns = [
        level_pieces(x, len(levels[at]), fewest, at in closed) if at in levels else number_pieces(x, fewest)
        for at, x in enumerate(np.asarray(each, np.float64) for each in points.T)
    ]
    tables = ColumnTables.of(columns, sample)
    rows = tables.encode(sample)
    held_out_rarity = np.concatenate([each.held_out_rarity for each in columns])
    unseen = rows._replace(rarity=rows.rarity + (held_out_rarity - tables.rarity)[rows.pieces])
    clean, sound = (each.rarity.max(axis=0) < BROKEN / 2 for each in (rows, unseen))
    if sound.mean() < 0.5:  # So few rows that each has a value of its own.
        unseen, sound = rows, clean

    def fitted(kept: np.ndarray) -> TableGate:
        kept = kept & clean if (kept & clean).any() else np.full(most, True)
        return _uncalibrated(tables, columns, sample[kept], rows.taking(kept), np.random.default_rng(seed))

    size = min(ceil(most / _FOLDS), _MOST_HELD_OUT)
    held_out, folds = min(most, _MOST_HELD_OUT, _TRIED_FOLDS * size), np.arange(most) // size
    found = [
        fitted(folds != fold).parts(unseen.taking(folds == fold)) for fold in range(ceil(held_out / size))
    ]
    gate, held_out = fitted(clean), sum(len(surprise) for surprise, _ in found)
    # The other rows show only which groups fare worse.
    parts = np.hstack([*found, gate.parts(rows.taking(np.arange(held_out, most)))])
    calibrating = np.flatnonzero(sound[:held_out]) if sound[:held_out].any() else np.arange(held_out)
    gate = replace(gate, blend=_blend(parts[:, calibrating]))
    scores = gate.blended(*parts)
    groups = [at for at, each in enumerate(columns) if at in levels or each.is_ordinal]
    allowance = _allowance(tables, groups, rows.pieces[:, sound], scores[sound])
    held = np.sort(
        (scores - allowance[rows.pieces].sum(axis=0))[np.resize(calibrating, max(2, len(calibrating)))]
    )
    spread = max(1.0, float(np.median(held)))
    return replace(
        gate,
        rare_pairs=_rare_pairs(tables, rows, most < len(points)),
        allowance=allowance,
        spread=spread,
        held_out=held / spread,
        broken_share=float(1 - sound.mean()),
    )


def _uncalibrated(
    tables: ColumnTables,
    columns: list[Pieces],
    points: np.ndarray,
    rows: Encoded,
    random: np.random.Generator,
) -> TableGate:
    numeric, at = tables.numeric, rows.pieces[tables.numeric]
    steps = np.array([columns[column].step for column in numeric])[:, None]
    slopes = (tables.lines[1::2, at] * steps).reshape(rows.values.shape)
    indicators = np.ascontiguousarray(tables.indicators(rows.pieces, np.float32).T)
    design = Design(indicators, rows.values.T, tables.measured[at].T, slopes.T, tables.state_owners, numeric)
    orders = _orders(points[:_ORDER_ROWS, numeric])
    gate = TableGate(
        tables,
        fit_predictors(design, random),
        np.zeros(len(tables.cuts)),
        np.array([0.5 if each.is_ordinal and each.measured.any() else 1 for each in columns]),
        numeric[orders],
        _order_weights(tables, orders, steps[:, 0]),
        np.zeros((0, 3), int),
        fit_clusters(design.values[:, : len(numeric)]),
    )
    shares = np.append((indicators.sum(axis=0) + 0.5) / (len(indicators) + 1), 1)
    return replace(
        gate,
        baseline=_number_baseline(gate, rows.taking(np.arange(min(1024, len(points)))))
        - np.log(shares[tables.states]),
    )


def _blend(parts: np.ndarray) -> np.ndarray:
    """From held-out rows' surprise and remoteness, `TableGate.blend`."""
    low, ordinary, high = np.quantile(parts[0], [0.85, _ORDINARY_SHARE, 0.97])
    middle, far = np.quantile(parts[1], [0.5, 0.99])
    return np.array(
        [ordinary, _WEIGHT_OF_REMOTENESS * min(high - low, _WIDEST_TAIL), middle, max(far - middle, 1)]
    )


def _allowance(tables: ColumnTables, groups: list[int], pieces: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """For each piece, what brings its state's share of the highest scores down to a fair one."""
    allowance, states = np.zeros(len(tables.state_owners) + 1), tables.states[pieces[groups]]
    rows = np.bincount(states[states >= 0], minlength=len(allowance))
    # A small group may well have a row or two more by chance.
    fair = (_FAIR_RATIO * _USUAL_REJECTED * rows + np.sqrt(_USUAL_REJECTED * rows)).astype(int) + 1
    level, scores = np.quantile(scores, 1 - _USUAL_REJECTED) if len(scores) else 0, scores.copy()
    for own in states[(states >= 0).all(axis=1)]:
        for state in np.flatnonzero(np.bincount(own[scores > level], minlength=len(rows)) > fair):
            allowance[state] = min(np.sort(scores[own == state])[~fair[state]] - level, _MOST_ALLOWANCE)
            scores[own == state] -= allowance[state]
    return allowance[tables.states]


def _number_baseline(gate: TableGate, rows: Encoded) -> np.ndarray:
    """For each piece, the loss of its value under the average of the rows' predictions."""
    tables, fitted, baseline = gate.tables, gate.predictors, np.zeros(len(gate.baseline))
    surprises, states = gate.surprises(rows), len(tables.state_owners)
    centres, precisions = np.split(surprises.outputs[states:], 2)
    for at, (column, target) in enumerate(zip(tables.numeric, fitted.targets, strict=True)):
        seen = np.flatnonzero(tables.measured[rows.pieces[column]])[:_BASELINE_ROWS]
        if not len(seen):
            continue
        gain, own = fitted.linear[at, states + target], slice(*tables.starts[column : column + 2])
        predicted = rows.values[target, seen] - (surprises.residuals[at, seen] - centres[at, seen]) / gain
        precision = gain * np.exp(precisions[at, seen].clip(-PRECISION_LIMIT, PRECISION_LIMIT))
        precision = np.minimum(precision, 1 / _NARROWEST_BLUR)
        low, high = tables.ranges[:, column]
        ends = np.r_[low, tables.cuts[own]].clip(low, high) - low
        intercepts, slopes = tables.lines.reshape(2, 2, -1)[target // len(centres), :, own]
        middles = intercepts + slopes * (ends[:-1] + ends[1:]) / 2
        grid = np.linspace(middles.min(), middles.max(), _BASELINE_POINTS)
        density = np.exp(-logistic_loss((grid[:, None] - predicted) * precision)) @ precision / len(seen)
        baseline[own] = np.interp(middles, grid, np.log(gain / (density + 1e-6)))
    return baseline * tables.measured


def _orders(numbers: np.ndarray) -> np.ndarray:
    """The pairs of columns of which the first is hardly ever above the second, although it well could be."""
    x = np.ascontiguousarray(numbers.T)
    breaks = np.array([np.count_nonzero(each > x, axis=1) for each in x]).reshape(len(x), len(x))
    moved = np.roll(x, 1, axis=1)
    chances = np.array([np.count_nonzero(each > moved, axis=1) for each in x]).reshape(len(x), len(x))
    holds = (breaks <= _ORDER_BREAKS * chances) & (
        chances >= max(_FEWEST_CHANCES, _ORDER_CHANCES * len(numbers))
    )
    pairs = np.argwhere(holds & ~np.eye(len(x), dtype=bool))
    strongest = np.argsort((breaks + 1)[*pairs.T] / chances[*pairs.T], kind="stable")
    return pairs[strongest[: _ORDERS_A_COLUMN * len(x)]]


def _order_weights(tables: ColumnTables, orders: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Each unit passes from 0 to 1 as the first column rises past the second, unless either is missing."""
    states = len(tables.state_owners)
    weights = np.zeros((len(orders), states + 2 * len(steps) + 1))
    for unit, pair in zip(weights, orders, strict=True):
        low, high = tables.ranges[:, tables.numeric[pair]]
        width = max(steps[pair].min() / 2, (high - low).min() * 1e-4)
        for at, sign, (start, stop) in zip(
            pair, (1, -1), tables.starts[tables.numeric[pair, None] + [0, 1]], strict=True
        ):
            steepest = start + tables.lines[1, start:stop].argmax()
            intercept, slope = tables.lines[:2, steepest]
            unit[states + at] = sign / slope / width
            unit[-1] += sign * (tables.ranges[0, tables.numeric[at]] - intercept / slope) / width
            if tables.rarity[stop - 1] < BROKEN:
                unit[tables.states[stop - 1]] = -(high.max() - low.min()) / width
        unit[-1] -= 0.5
    return weights


def _rare_pairs(tables: ColumnTables, rows: Encoded, is_sample: bool) -> np.ndarray:
    """The pairs of states that occur together far less often than chance would have it."""
    indicators = tables.indicators(rows.pieces, np.float32)
    together = indicators @ indicators.T
    expected = np.outer(together.diagonal(), together.diagonal()) / indicators.shape[1]
    apart = tables.state_owners[:, None] < tables.state_owners
    pairs = np.argwhere(apart & (expected >= 3) & (together <= expected / 10))
    pairs = pairs[np.argsort((together[*pairs.T] + 0.5) / expected[*pairs.T], kind="stable")]
    return np.c_[pairs, np.maximum(together[*pairs.T].astype(np.intp), is_sample)]
