"""Worst-case bounds on rounding error, for every point of a box at once.

A kernel trusts a comparison only where its two sides differ by more than these bounds allow.
Errors of a `Step` or `Vote` itself are not carried on: a cell where one could flip is never trusted.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from edcap_dist.graph import nodes
from edcap_dist.graph.activations import ACTIVATIONS
from edcap_dist.graph.forests import Forest
from edcap_dist.graph.quantising import Quantised, is_worth_quantising, quantised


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
# Of another library's float32 code: two true roundoffs, for the freedom of its formulas.
_FOREIGN_FLOAT32 = replace(FLOAT32, roundoff=2.0**-23)
# A kernel adds up this many terms at a time, and then adds those sums.
SUMMED_TOGETHER = 64
# Room for each class. It is not proved: the coupling's sweeps were measured to magnify an error at most threefold.
_COUPLING_GAIN = 32


@dataclass(frozen=True)
class KernelArithmetic:
    """Where a kernel's arithmetic is not that of the graph as written."""

    input_error: np.ndarray
    tabled: frozenset[nodes.Node]  # worked out beforehand, in float64
    painting_errors: Mapping[Forest, np.ndarray]
    quantises: bool = False  # whether its wide layers work in 16-bit whole numbers


def share_error(precision: Precision) -> float:
    """Of shares weighted by distance. A kernel doubts the cells so near a point that it could be more."""
    return 4 * precision.roundoff**0.5


@dataclass(frozen=True)
class Bound:
    """Each unit's true value lies in [low, high], and its computed value within `error` of the true one."""

    low: np.ndarray
    high: np.ndarray
    error: np.ndarray
    # A power of two that divides every value, where the arithmetic is known to be exact; else 0.
    grain: float = 0.0
    # A bound on the errors' Euclidean norm. Through many layers it grows more slowly than each unit's.
    joint_error: float = np.inf
    quantised: Quantised | None = None  # the arithmetic that this bound holds for

    @property
    def error_norm(self) -> float:
        return min(self.joint_error, float(np.linalg.norm(self.error)))

    @property
    def size(self) -> np.ndarray:
        return np.maximum(abs(self.low), abs(self.high)) + self.error


def bounds(
    graph: nodes.Graph,
    low: np.ndarray,
    high: np.ndarray,
    precision: Precision,
    kernel: KernelArithmetic | None = None,
) -> dict[nodes.Node, Bound] | None:
    """Each node's bound over the box, or None where the arithmetic could overflow or is too coarse."""
    found: dict[nodes.Node, Bound] = {}
    for node in graph.nodes:
        if isinstance(node, nodes.Input):
            error = np.zeros(node.width) if kernel is None or kernel.tabled else kernel.input_error
            if precision is _FOREIGN_FLOAT32:
                error = FLOAT32.roundoff * np.maximum(abs(low), abs(high)) + FLOAT32.underflow
            found[node] = Bound(low, high, error)
            continue
        with np.errstate(all="ignore"):
            found[node] = _bound(node, found, precision, kernel)
        converted = not isinstance(node, Forest) and not (kernel and node in kernel.tabled)
        arrays = [p for p in node.parameters() if converted and isinstance(p, np.ndarray)]
        if not all(np.all(abs(array) < precision.largest) for array in [found[node].size, *arrays]):
            return None
    return found


def model_bounds(graph: nodes.Graph, low: np.ndarray, high: np.ndarray) -> dict[nodes.Node, Bound] | None:
    """The bounds for the arithmetic that defines the graph's labels."""
    if not graph.in_float32:
        return bounds(graph, low, high, FLOAT64)
    found = bounds(graph, low, high, _FOREIGN_FLOAT32)
    if found is None:
        return None
    # A softmax that the graph leaves out cannot tell scores apart that are closer than a few roundoffs.
    ranked = {graph.scores, *(node.source for node in graph.nodes if isinstance(node, nodes.Vote))}
    blur = {node: np.full(node.width, 4 * _FOREIGN_FLOAT32.roundoff) for node in ranked}
    return found | {node: _widened(found[node], blur[node]) for node in ranked}


def _bound(
    node: nodes.Node, found: Mapping[nodes.Node, Bound], precision: Precision, kernel: KernelArithmetic | None
) -> Bound:
    unit, zeros, sources = precision.roundoff, np.zeros(node.width), [found[each] for each in node.sources]
    # A float32 kernel's tables are float64 until the end, so a unit rounds only twice.
    tabled = precision is FLOAT32 and kernel is not None and node in kernel.tabled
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
            carried = Bound(
                low, high, error, min(x.grain for x in sources), sum(x.error_norm for x in sources)
            )
            return _rounded(carried, len(sources), size, precision)
        case nodes.Rescale(_, shift, scale), [x]:
            ends = (x.low - shift) * scale, (x.high - shift) * scale
            carried = Bound(np.minimum(*ends), np.maximum(*ends), x.error * abs(scale))
            carried = replace(carried, joint_error=x.error_norm * abs(scale).max())
            return _rounded(carried, 4, (x.size + abs(shift)) * abs(scale), precision, x.size.max())
        case nodes.Affine(_, weights, bias), [x]:
            middle, radius = (x.high + x.low) / 2 @ weights + bias, (x.high - x.low) / 2 @ abs(weights)
            grain = x.grain and min(x.grain * _grain(weights), _grain(bias))
            error = np.minimum(x.error @ abs(weights), x.error_norm * np.linalg.norm(weights, axis=0))
            carried = Bound(middle - radius, middle + radius, error, grain)
            terms = np.count_nonzero(weights, axis=0)
            if kernel and node not in kernel.tabled:
                terms = np.minimum(terms, SUMMED_TOGETHER + len(weights) // SUMMED_TOGETHER + 1)
            roundings = 2 if tabled else terms + 1
            # The spectral norm takes a while, and gains nothing where the layer's own rounding is the larger.
            if np.max(roundings) * unit * np.linalg.norm(x.size) < x.error_norm < precision.largest:
                carried = replace(carried, joint_error=x.error_norm * _spectral_norm(weights))
            if kernel and kernel.quantises and is_worth_quantising(node):
                layer = quantised(node, x.low - x.error, x.high + x.error)
                return replace(_widened(carried, layer.error), quantised=layer)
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
        case nodes.Normalise(_, epsilon), [x]:
            least = np.sqrt(epsilon + np.sum(np.maximum(0, np.maximum(x.low, -x.high) - x.error) ** 2))
            return Bound(
                zeros - 1, zeros + 1, zeros + np.linalg.norm(x.error) / least + (node.width + 12) * unit
            )
        case nodes.Product(), _:
            return reduce(lambda a, b: _product_bound(a, b, precision), sources)
        case nodes.Distances(_, points, power), [x]:
            near = np.maximum(0, np.maximum(x.low - points, points - x.high))
            far = np.maximum(abs(x.low - points), abs(x.high - points))
            low, high = (near**power).sum(axis=1), (far**power).sum(axis=1)
            shift = _shift(node, x, FLOAT64.roundoff if tabled else unit)
            error = (shift * (2 * far + shift) ** (power - 1)).sum(axis=1) + _expansion_error(node, x, unit)
            return _rounded(Bound(low, high, error), 3 if tabled else points.shape[1] + 3, high, precision)
        case nodes.Decay(nodes.Distances(inner) as distances, rate), [x]:
            # A far point's distance has the larger error, but by then the curve is flat.
            in_tables = kernel is not None and distances in kernel.tabled
            shift = _shift(distances, found[inner], FLOAT64.roundoff if in_tables else unit)
            slope = np.sqrt(2 * rate / np.e) if distances.power == 2 else rate
            error = slope * np.linalg.norm(shift, distances.power, axis=1) + (inner.width + 16) * unit
            error += rate * _expansion_error(distances, found[inner], unit)
            return Bound(np.exp(-rate * x.high), np.exp(-rate * x.low), error)
        case nodes.Decay(_, rate), [x]:
            return Bound(zeros, zeros + 1, np.expm1(rate * x.error) + 16 * unit)
        case nodes.Nearest(by_distance=False), _:
            return Bound(zeros, zeros + node.k, zeros, 1.0)
        case nodes.Nearest(), _:
            return Bound(zeros, zeros + 1, zeros + share_error(precision) + 4 * (node.k + 4) * unit)
        case nodes.Coupling(), [x]:
            gain = _COUPLING_GAIN * node.width if precision is FLOAT64 else np.inf
            return Bound(zeros, zeros + 1, zeros + gain * (x.error.max() + unit))
        case Forest(), _:
            if kernel is None:
                return Bound(node.low, node.high, node.error, node.grain)
            size = np.maximum(abs(node.low), abs(node.high)) * (not node.grain)
            painting = kernel.painting_errors.get(node)
            error = node.summing_error(unit) if painting is None else painting + 2 * unit * size
            return Bound(node.low, node.high, error, node.grain)
    raise TypeError(f"{type(node).__name__} has no rounding rule")


def _shift(node: nodes.Distances, x: Bound, unit: float) -> np.ndarray:
    """How far each of the `(points, features)` differences can be from the true one."""
    return x.error + 2 * unit * (x.size + abs(node.points))


def _expansion_error(node: nodes.Distances, x: Bound, unit: float) -> np.ndarray | float:
    if not node.expanded:
        return 0.0
    return unit * (len(x.size) + 2) * ((x.size + abs(node.points)) ** 2).sum(axis=1)


def _product_bound(a: Bound, b: Bound, precision: Precision) -> Bound:
    corners = np.array([a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high])
    carried = Bound(corners.min(axis=0), corners.max(axis=0), a.error * b.size + b.error * a.size)
    return _rounded(carried, 1, a.size * b.size, precision)


def _activation_bound(node: nodes.Activation, x: Bound, precision: Precision) -> Bound:
    function = ACTIVATIONS[node.function]
    candidates = [x.low - x.error, x.high + x.error]
    if function.lowest_at is not None:
        candidates.append(np.clip(function.lowest_at, *candidates))
    values = function.exact(np.array(candidates), *node.arguments)
    low, high = values.min(axis=0), values.max(axis=0)
    steepest = function.steepest(*node.arguments)
    carried = np.minimum(x.error * steepest, high - low)
    own = function.roundoffs * precision.roundoff * np.maximum(1, abs(values).max(axis=0))
    return _widened(Bound(low, high, carried, joint_error=x.error_norm * steepest), own)


def _rounded(
    carried: Bound, roundings: np.ndarray | int, size: np.ndarray, precision: Precision, inputs: float = 0
) -> Bound:
    """Add the error of so many roundings at this size, and of weights that underflow against the inputs."""
    if size.max() < carried.grain * 2**24:
        return carried
    relative = roundings * precision.roundoff
    error = relative / (1 - relative) * size + precision.underflow * (roundings + inputs)
    return _widened(carried, error)


def _widened(carried: Bound, own: np.ndarray) -> Bound:
    joint_error = carried.error_norm + float(np.linalg.norm(own))
    return Bound(carried.low, carried.high, carried.error + own, joint_error=joint_error)


def _spectral_norm(weights: np.ndarray) -> float:
    """The most that the matrix stretches any vector, with room for the rounding of this sum itself."""
    gram = weights.T @ weights if len(weights) > weights.shape[1] else weights @ weights.T
    return float(np.sqrt(np.linalg.eigvalsh(gram)[-1]) * (1 + 1e-6)) if np.isfinite(gram).all() else np.inf


def _grain(values: np.ndarray) -> float:
    return next((grain for grain in (1.0, 0.5) if not np.any(values % grain)), 0.0)
