"""Predicting each column from all the others: a linear fit for each number, and one small masked network.

The linear fits find sums on the plain scale and products on the logarithmic one. The network gives each state's
log-odds, and the centre and precision of each linear fit's residual. Its hidden units form groups, and a group
predicts the columns that it does not see.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# Inputs and residuals are clipped to so many spreads, and the logarithm of a precision to this.
INPUT_LIMIT, RESIDUAL_LIMIT, PRECISION_LIMIT = 4.0, 60.0, 3.0

_RIDGES = (1e-3, 0.1, 5.0, 100.0, 2000.0)
# A column that is often absent gets a linear fit on its own rows, while that costs no more arithmetic than this.
_AFFORDABLE_WORK, _FEWEST_PRESENT = 2e10, 0.3
# Rows with a residual of so many spreads, up to this share, are left out of a second fit.
_GROSS_ERROR, _MOST_TRIMMED = 8, 0.05

_MOST_GROUPS, _MOST_HIDDEN, _MOST_IN_A_GROUP, _GROUPING_ROWS = 10, 128, 24, 2048
_BATCH_ROWS, _EPOCHS, _FEWEST_STEPS, _MOST_STEPS, _LEARNING_RATE = 128, 7, 30, 600, 0.028
# The penalties on the weights' squares and sizes, against the loss summed over the rows.
_RIDGE, _LASSO = 4.0, 1.2
_INDICATOR_GAIN, _WEIGHT_OF_NUMBERS = 1.5, 0.6
_MOMENTUM, _MEMORY, _FLOOR = 0.8, 0.98, 1e-3


class Design(NamedTuple):
    """Training rows, and the column that each of their parts comes from."""

    indicators: np.ndarray  # (rows, states) float32
    values: np.ndarray  # (rows, 2 * numeric columns)
    measured: np.ndarray  # (rows, numeric columns)
    slopes: np.ndarray  # like `values`: how far each moves with one step of its column
    state_owners: np.ndarray
    numeric: np.ndarray


@dataclass(frozen=True, eq=False)
class Predictors:
    """Each matrix has a row for each output, and acts on the states' indicators followed by numbers."""

    targets: np.ndarray  # (numeric columns,) which of the values each is predicted as
    linear: np.ndarray  # (numeric columns, states + values) gives residuals, in units of their spread
    linear_bias: np.ndarray
    first: np.ndarray  # (hidden, states + numeric columns)
    first_bias: np.ndarray
    second: np.ndarray  # (states + 2 * numeric columns, hidden) gives log-odds, centres and log-precisions
    second_bias: np.ndarray


def logistic_loss(u: np.ndarray) -> np.ndarray:
    """Minus the logarithm of the logistic density."""
    size = abs(u)
    return size + 2 * np.log1p(np.exp(-size))


def fit_predictors(design: Design, random: np.random.Generator) -> Predictors:
    inputs = np.hstack([design.indicators, design.values], dtype=np.float64)
    means = inputs.mean(axis=0)
    inputs -= means
    targets, linear, bias, floors = _linear_fits(inputs, design)
    residuals = inputs @ linear.T + bias
    gross = abs(residuals * design.measured).max(axis=1, initial=0)
    kept = gross <= max(_GROSS_ERROR * 1.7, np.quantile(gross, 1 - _MOST_TRIMMED))
    if not kept.all():
        usual = design._replace(measured=design.measured[kept], slopes=design.slopes[kept])
        targets, linear, bias, floors = _linear_fits(inputs[kept], usual)
        residuals = inputs @ linear.T + bias
    network = _Network(design, design.values[:, targets].clip(-INPUT_LIMIT, INPUT_LIMIT), random)
    network.train(residuals.clip(-RESIDUAL_LIMIT, RESIDUAL_LIMIT), floors, random)
    first, first_bias, second, second_bias = network.layers()
    linear, bias = _without_complements(linear, bias - linear @ means, design.state_owners)
    first, first_bias = _without_complements(first, first_bias, design.state_owners)
    return Predictors(targets, linear, bias, first, first_bias, second, second_bias)


def _without_complements(
    weights: np.ndarray, bias: np.ndarray, owners: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The same map, with no weight on the first of a column's two states, which is 1 minus the second."""
    firsts, weights = np.flatnonzero(np.bincount(owners)[owners] == 2)[::2], weights.copy()
    bias = bias + weights[:, firsts].sum(axis=1)
    weights[:, firsts + 1] -= weights[:, firsts]
    weights[:, firsts] = 0
    return weights, bias


def _linear_fits(inputs: np.ndarray, design: Design) -> tuple[np.ndarray, ...]:
    """The targets, the weights and biases that give their residuals, and the residuals that rounding leaves."""
    count, states = len(design.numeric), len(design.state_owners)
    owners = np.r_[design.state_owners, design.numeric, design.numeric]
    weights = np.eye(2 * count, inputs.shape[1], states)
    gram, present = inputs.T @ inputs, design.measured.mean(axis=0)
    complete, partial = (
        np.flatnonzero(present == 1),
        np.flatnonzero((present < 1) & (present > _FEWEST_PRESENT)),
    )
    affordable = int(_AFFORDABLE_WORK / (len(gram) ** 2 * (len(inputs) + 20 * len(gram)) + 1))
    for columns in [complete, *partial[:affordable, None]] if count else ():
        if len(columns):
            absent = inputs[~design.measured[:, columns[0]]]
            rows, total = len(inputs) - len(absent), inputs.sum(axis=0) - absent.sum(axis=0)
            own = gram - absent.T @ absent - np.outer(total, total) / rows
            places = np.r_[columns, columns + count]
            weights[places] = _ridge_residuals(own, rows, owners, places + states)

    measured = np.tile(design.measured, 2)
    rows, residuals = np.maximum(measured.sum(axis=0), 1), inputs @ weights.T
    centres = (residuals * measured).sum(axis=0) / rows
    sizes, floors = abs(residuals - centres) * measured, (design.slopes * measured).sum(axis=0) / rows / 3
    # A logistic distribution's mean deviation is 1.39 spreads. Clipping keeps a few gross errors out of it.
    spreads = np.minimum(sizes, 4 * sizes.sum(axis=0) / rows).sum(axis=0) / rows / 1.39
    spreads = np.maximum(np.hypot(spreads, floors), 1e-4)
    losses = logistic_loss(np.minimum(sizes / spreads, 12)) + np.log(spreads / (design.slopes + 1e-300))
    targets = (losses * measured).sum(axis=0).reshape(2, count).argmin(axis=0) * count + np.arange(count)
    spreads = spreads[targets]
    return (
        targets,
        weights[targets] / spreads[:, None],
        -centres[targets] / spreads,
        floors[targets] / spreads,
    )


def _ridge_residuals(gram: np.ndarray, rows: int, owners: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """For each target, the weights of its residual from the inputs of all other columns.

    One inverse gives all these regressions. Each takes the ridge with the best generalised cross-validation.
    """
    lengths, axes = np.linalg.eigh(gram)
    lengths, ridges = lengths.clip(0), np.array(_RIDGES)[:, None]
    tried = np.empty((len(ridges), len(targets), len(gram)))
    inverses = axes / (lengths + ridges)[:, None] @ axes.T
    for owner in np.unique(owners[targets]):
        block, mine = np.flatnonzero(owners == owner), np.flatnonzero(owners[targets] == owner)
        rows_of_block = inverses[:, block]
        tried[:, mine] = np.linalg.solve(rows_of_block[:, :, block], rows_of_block)[
            :, block.searchsorted(targets[mine])
        ]
        tried[:, mine[:, None], block] = block == targets[mine, None]
    freedom = (1 - (lengths / (lengths + ridges)).sum(axis=1) / rows).clip(1e-3)
    errors = (tried @ gram * tried).sum(axis=2) / freedom[:, None] ** 3
    return tried[errors.argmin(axis=0), np.arange(len(targets))]


def _unrelated_groups(inputs: np.ndarray, owned: np.ndarray, count: int) -> np.ndarray:
    """For each column its group, whose other columns say little about it, since they are hidden together."""
    centred = inputs - inputs.mean(axis=0)
    centred /= np.linalg.norm(centred, axis=0) + 1e-6
    ties = owned.T @ np.square(centred.T @ centred) @ owned
    groups = np.full(len(ties), -1)
    for column in np.argsort(-ties.sum(axis=1), kind="stable"):
        placed = groups >= 0
        sizes, tied = (np.bincount(groups[placed], each, count) for each in (None, ties[column, placed]))
        groups[column] = np.where(sizes > sizes.min(), np.inf, tied).argmin()
    return groups


class _Network:
    """The network while it trains. Its weights are one vector, so that a step of Adam is a few operations."""

    def __init__(self, design: Design, values: np.ndarray, random: np.random.Generator) -> None:
        self._design, shares = design, (design.indicators.sum(axis=0) + 0.5) / (len(values) + 1)
        self._shift = np.r_[shares, np.zeros(values.shape[1])]
        self._gain = np.r_[np.full(len(shares), _INDICATOR_GAIN), np.ones(values.shape[1])]
        self._inputs = ((np.hstack([design.indicators, values]) - self._shift) * self._gain).astype(
            np.float32
        )
        read = np.r_[design.state_owners, design.numeric]
        written, columns = np.r_[read, design.numeric], np.unique(read)
        groups = np.zeros(read.max(initial=0) + 1, int)
        count = max(1, min(_MOST_GROUPS, len(columns)))
        groups[columns] = _unrelated_groups(self._inputs[:_GROUPING_ROWS], read[:, None] == columns, count)
        # A group with more to predict gets more of the hidden units.
        need = np.sqrt(np.bincount(groups[written], minlength=count)).cumsum()
        units = min(_MOST_HIDDEN, count * _MOST_IN_A_GROUP)
        hidden = need.searchsorted((np.arange(units) + 0.5) / units * need[-1])
        self._shapes = [
            (len(read), len(hidden)),
            (len(hidden), len(written)),
            (len(hidden),),
            (len(written),),
        ]
        masks = [groups[read, None] != hidden, hidden[:, None] == groups[written]]
        self._mask = np.r_[masks[0].ravel(), masks[1].ravel(), np.ones(len(hidden) + len(written))].astype(
            np.float32
        )
        self._weights = np.zeros_like(self._mask)
        first, _, _, bias = self._parts(self._weights)
        first[:] = random.normal(size=first.shape) * masks[0] / np.sqrt(max(1, len(columns)))
        bias[: len(shares)] = np.log(shares / (1 - shares))

    def layers(self) -> list[np.ndarray]:
        first, second, first_bias, second_bias = (
            each.astype(np.float64) for each in self._parts(self._weights)
        )
        first = first.T * self._gain
        return [
            np.ascontiguousarray(each)
            for each in (first, first_bias - first @ self._shift, second.T, second_bias)
        ]

    def train(self, residuals: np.ndarray, floors: np.ndarray, random: np.random.Generator) -> None:
        """Adam, with penalties on the weights' sizes and squares."""
        rows, weights, batch = len(residuals), self._weights, min(_BATCH_ROWS, len(residuals))
        steps = int(np.clip(_EPOCHS * rows / batch, _FEWEST_STEPS, _MOST_STEPS))
        order = np.concatenate([random.permutation(rows) for _ in range(steps * batch // rows + 1)])
        targets = (
            self._design.indicators,
            residuals.astype(np.float32),
            self._design.measured * np.float32(_WEIGHT_OF_NUMBERS),
        )
        gradient, mean, square = (np.zeros_like(weights) for _ in range(3))
        penalised, floors = slice(sum(a * b for a, b in self._shapes[:2])), floors.astype(np.float32)
        for step in range(steps):
            chosen = order[step * batch : (step + 1) * batch]
            self._gradient(gradient, floors, self._inputs[chosen], *(each[chosen] for each in targets))
            gradient[penalised] += _RIDGE / rows * weights[penalised]
            gradient *= self._mask
            mean += (1 - _MOMENTUM) * (gradient - mean)
            square += (1 - _MEMORY) * (gradient * gradient - square)
            correction = (1 - _MEMORY ** (step + 1)) ** 0.5
            rates = (
                _LEARNING_RATE
                * min(1, 2 - 2 * step / steps)
                * correction
                / (np.sqrt(square) + _FLOOR * correction)
            )
            weights -= rates * mean
            shrinkage = rates[penalised] * (_LASSO / rows)
            weights[penalised] -= np.minimum(np.maximum(weights[penalised], -shrinkage), shrinkage)

    def _gradient(
        self,
        gradient: np.ndarray,
        floors: np.ndarray,
        inputs: np.ndarray,
        indicators: np.ndarray,
        residuals: np.ndarray,
        measured: np.ndarray,
    ) -> None:
        """Of the mean loss: cross-entropy for each state, and a logistic distribution for each residual."""
        first, second, first_bias, second_bias = self._parts(self._weights)
        hidden = np.maximum(inputs @ first + first_bias, 0)
        outputs, states = hidden @ second + second_bias, indicators.shape[1]
        odds, centres, precisions = np.split(outputs, [states, states + len(floors)], axis=1)
        precision = np.exp(precisions.clip(-PRECISION_LIMIT, PRECISION_LIMIT))
        errors = (residuals - centres) * precision
        # Rounding blurs each residual, which keeps a precision finite. A gross error pulls no harder than a large one.
        sizes = np.sqrt(errors * errors + np.square(floors * precision) + 1e-9)
        pull = np.tanh(sizes / 2) * np.minimum(1, 8 / sizes)
        odds[:] = np.tanh(odds / 2) / 2 + (0.5 - indicators)
        centres[:] = -measured * pull * errors / sizes * precision
        precisions[:] = measured * (pull * sizes - 1)
        outputs /= len(inputs)
        back = outputs @ second.T * (hidden > 0)
        parts = self._parts(gradient)
        np.matmul(inputs.T, back, out=parts[0])
        np.matmul(hidden.T, outputs, out=parts[1])
        parts[2][:], parts[3][:] = back.sum(axis=0), outputs.sum(axis=0)

    def _parts(self, vector: np.ndarray) -> list[np.ndarray]:
        parts, start = [], 0
        for shape in self._shapes:
            parts.append(
                vector[start : (start := start + shape[0] * (shape[1] if len(shape) > 1 else 1))].reshape(
                    shape
                )
            )
        return parts
