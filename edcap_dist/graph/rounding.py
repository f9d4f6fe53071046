"""Worst-case bounds on rounding error, for every point of a box at once.

A kernel trusts a comparison only where its two sides differ by more than these bounds allow.
Errors of a `Step` or `Vote` itself are not carried on: a cell where one could flip is never trusted.
"""

from dataclasses import dataclass

import numpy as np

from edcap_dist.graph import nodes
from edcap_dist.graph.activations import ACTIVATIONS
from edcap_dist.graph.folding import reads_input


@dataclass(frozen=True)
class Precision:
    bits: int
    roundoff: float
    underflow: float
    # Values and weights stay below this, so that no square or product overflows.
    largest: float


FLOAT32 = Precision(32, 2.0**-24, 1e-37, 1e15)
# Eight true roundoffs, which also covers folding and the freedom of other libraries' formulas.
FLOAT64 = Precision(64, 2.0**-50, 1e-300, 1e150)


@dataclass(frozen=True)
class Bound:
    """Each unit's true value lies in [low, high], and its computed value within `error` of the true one."""

    low: np.ndarray
    high: np.ndarray
    error: np.ndarray
    # A power of two that divides every value, where the arithmetic is known to be exact; else 0.
    grain: float = 0.0

    @property
    def size(self) -> np.ndarray:
        return np.maximum(abs(self.low), abs(self.high)) + self.error


def bounds(
    graph: nodes.Graph, low: np.ndarray, high: np.ndarray, precision: Precision
) -> dict[nodes.Node, Bound] | None:
    """Each node's bound over the box, or None where the arithmetic could overflow."""
    found: dict[nodes.Node, Bound] = {}
    for node in graph.nodes:
        if isinstance(node, nodes.Input):
            found[node] = Bound(low, high, np.zeros(node.width))
            continue
        with np.errstate(all="ignore"):
            found[node] = _bound(node, [found[source] for source in node.sources], precision)
        arrays = [] if reads_input(node) else [p for p in node.parameters() if isinstance(p, np.ndarray)]
        if not all(np.all(abs(array) < precision.largest) for array in [found[node].size, *arrays]):
            return None
    return found


def _bound(node: nodes.Node, sources: list[Bound], precision: Precision) -> Bound:
    unit, zeros = precision.roundoff, np.zeros(node.width)
    match node, sources:
        case nodes.Constant(values), _:
            return _rounded(Bound(values, values, zeros, _grain(values)), 1, abs(values), precision)
        case nodes.Slice(_, start, stop), [x]:
            return Bound(x.low[start:stop], x.high[start:stop], x.error[start:stop], x.grain)
        case nodes.Concat(), _:
            low, high, error = map(
                np.concatenate, zip(*((x.low, x.high, x.error) for x in sources), strict=True)
            )
            return Bound(low, high, error, min(x.grain for x in sources))
        case nodes.Sum(), _:
            low, high, error, size = np.sum([(x.low, x.high, x.error, x.size) for x in sources], axis=0)
            return _rounded(
                Bound(low, high, error, min(x.grain for x in sources)), len(sources), size, precision
            )
        case nodes.Rescale(_, shift, scale), [x]:
            ends = (x.low - shift) * scale, (x.high - shift) * scale
            carried = Bound(np.minimum(*ends), np.maximum(*ends), x.error * abs(scale))
            return _rounded(carried, 4, (x.size + abs(shift)) * abs(scale), precision, x.size.max())
        case nodes.Affine(_, weights, bias), [x]:
            middle, radius = (x.high + x.low) / 2 @ weights + bias, (x.high - x.low) / 2 @ abs(weights)
            grain = x.grain and min(x.grain * _grain(weights), _grain(bias))
            carried = Bound(middle - radius, middle + radius, x.error @ abs(weights), grain)
            # A float32 kernel gets its first layer from two float64 tables, so that rounds only twice.
            tabled = precision is FLOAT32 and reads_input(node)
            roundings = 2 if tabled else np.count_nonzero(weights, axis=0) + 1
            size = x.size @ abs(weights) + abs(bias)
            return _rounded(carried, roundings, size, precision, 0 if tabled else x.size.sum())
        case nodes.Activation(), [x]:
            return _activation_bound(node, x, precision)
        case nodes.Step() | nodes.Vote(), _:
            return Bound(zeros, zeros + 1, zeros, 1.0)
        case nodes.Softmax(), [x]:
            return Bound(zeros, zeros + 1, zeros + x.error.max() / 2 + (3 * node.width + 16) * unit)
        case nodes.Norm(), [x]:
            size = zeros + np.linalg.norm(x.size)
            error = zeros + np.linalg.norm(x.error) + np.sqrt(len(x.size) * precision.underflow)
            return _rounded(Bound(zeros, size, error), len(x.size) + 4, size, precision)
    raise TypeError(f"{type(node).__name__} has no rounding rule")


def _activation_bound(node: nodes.Activation, x: Bound, precision: Precision) -> Bound:
    function = ACTIVATIONS[node.function]
    candidates = [x.low - x.error, x.high + x.error]
    if function.lowest_at is not None:
        candidates.append(np.clip(function.lowest_at, *candidates))
    values = function.exact(np.array(candidates), *node.arguments)
    low, high = values.min(axis=0), values.max(axis=0)
    carried = np.minimum(x.error * function.steepest(*node.arguments), high - low)
    own = function.roundoffs * precision.roundoff * np.maximum(1, abs(values).max(axis=0))
    return Bound(low, high, carried + own)


def _rounded(
    carried: Bound, roundings: np.ndarray | int, size: np.ndarray, precision: Precision, inputs: float = 0
) -> Bound:
    """Add the error of so many roundings at this size, and of weights that underflow against the inputs."""
    if size.max() < carried.grain * 2**24:
        return carried
    relative = roundings * precision.roundoff
    error = relative / (1 - relative) * size + precision.underflow * (roundings + inputs)
    return Bound(carried.low, carried.high, carried.error + error)


def _grain(values: np.ndarray) -> float:
    return next((grain for grain in (1.0, 0.5) if not np.any(values % grain)), 0.0)
