"""Worst-case bounds on rounding error, for every point of a box at once.

A kernel trusts a comparison only where its two sides differ by more than these bounds allow.
Errors of a `Step` or `Vote` itself are not carried on: a cell where one could flip is never trusted.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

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
    """The ways in which a kernel's arithmetic differs from that of the graph as written."""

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
    context = _Context(low, high, precision, kernel, found)
    for node in graph.nodes:
        with np.errstate(all="ignore"):
            found[node] = RULES[node](context, node, *(found[source] for source in node.sources))
        if isinstance(node, nodes.Input):
            continue
        converted = not isinstance(node, Forest) and not context.is_tabled(node)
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


@dataclass(frozen=True)
class _Context:
    """The box and the arithmetic that the rules bound, and the bounds found so far."""

    low: np.ndarray
    high: np.ndarray
    precision: Precision
    kernel: KernelArithmetic | None
    found: Mapping[nodes.Node, Bound]

    @property
    def roundoff(self) -> float:
        return self.precision.roundoff

    def is_tabled(self, node: nodes.Node) -> bool:
        return self.kernel is not None and node in self.kernel.tabled

    def has_finer_tables(self, node: nodes.Node) -> bool:
        """A float32 kernel's tables are float64 until the end, so a unit rounds only twice."""
        return self.precision is FLOAT32 and self.is_tabled(node)

    def rounded(
        self, carried: Bound, roundings: np.ndarray | int, size: np.ndarray, inputs: float = 0
    ) -> Bound:
        """Add the error of so many roundings at this size, and of weights that underflow against the inputs."""
        if size.max() < carried.grain * 2**24:
            return carried
        relative = roundings * self.roundoff
        error = relative / (1 - relative) * size + self.precision.underflow * (roundings + inputs)
        return _widened(carried, error)


def _input(context: _Context, node: nodes.Input) -> Bound:
    low, high, kernel = context.low, context.high, context.kernel
    if context.precision is _FOREIGN_FLOAT32:
        return Bound(low, high, FLOAT32.roundoff * np.maximum(abs(low), abs(high)) + FLOAT32.underflow)
    return Bound(low, high, np.zeros(node.width) if kernel is None else kernel.input_error)


def _constant(context: _Context, node: nodes.Constant) -> Bound:
    exact = Bound(node.values, node.values, np.zeros(node.width), _grain(node.values))
    return context.rounded(exact, 1, abs(node.values))


def _slice(_: _Context, node: nodes.Slice, x: Bound) -> Bound:
    units = slice(node.start, node.stop)
    return Bound(x.low[units], x.high[units], x.error[units], x.grain)


def _rescale(context: _Context, node: nodes.Rescale, x: Bound) -> Bound:
    ends, gain = ((x.low - node.shift) * node.scale, (x.high - node.shift) * node.scale), abs(node.scale)
    low, high = np.minimum(*ends), np.maximum(*ends)
    carried = Bound(low, high, x.error * gain, joint_error=x.error_norm * gain.max())
    return context.rounded(carried, 4, (x.size + abs(node.shift)) * gain, x.size.max())


def _affine(context: _Context, node: nodes.Affine, x: Bound) -> Bound:
    weights, bias, kernel, tabled = node.weights, node.bias, context.kernel, context.has_finer_tables(node)
    middle, radius = (x.high + x.low) / 2 @ weights + bias, (x.high - x.low) / 2 @ abs(weights)
    grain = x.grain and min(x.grain * _grain(weights), _grain(bias))
    error = np.minimum(x.error @ abs(weights), x.error_norm * np.linalg.norm(weights, axis=0))
    carried = Bound(middle - radius, middle + radius, error, grain)
    terms = np.count_nonzero(weights, axis=0)
    if kernel and node not in kernel.tabled:
        terms = np.minimum(terms, SUMMED_TOGETHER + len(weights) // SUMMED_TOGETHER + 1)
    roundings = 2 if tabled else terms + 1
    # The spectral norm takes a while, and gains nothing where the layer's own rounding is the larger.
    own = np.max(roundings) * context.roundoff * np.linalg.norm(x.size)
    if own < x.error_norm < context.precision.largest:
        carried = replace(carried, joint_error=x.error_norm * _spectral_norm(weights))
    if kernel and kernel.quantises and is_worth_quantising(node):
        layer = quantised(node, x.low - x.error, x.high + x.error)
        return replace(_widened(carried, layer.error), quantised=layer)
    size = x.size @ abs(weights) + abs(bias)
    return context.rounded(carried, roundings, size, 0 if tabled else x.size.sum())


def _activation(context: _Context, node: nodes.Activation, x: Bound) -> Bound:
    function = ACTIVATIONS[node.function]
    candidates = [x.low - x.error, x.high + x.error]
    if function.lowest_at is not None:
        candidates.append(np.clip(function.lowest_at, *candidates))
    values = function.exact(np.array(candidates), *node.arguments)
    low, high = values.min(axis=0), values.max(axis=0)
    steepest = function.steepest(*node.arguments)
    carried = np.minimum(x.error * steepest, high - low)
    own = function.roundoffs * context.roundoff * np.maximum(1, abs(values).max(axis=0))
    return _widened(Bound(low, high, carried, joint_error=x.error_norm * steepest), own)


def _decay(context: _Context, node: nodes.Decay, x: Bound) -> Bound:
    distances, rate, roundoff = node.source, node.rate, context.roundoff
    if not isinstance(distances, nodes.Distances):
        return _within(node, 0, 1, np.expm1(rate * x.error) + 16 * roundoff)
    # A far point's distance has the larger error, but by then the curve is flat.
    point = context.found[distances.source]
    shift = _shift(distances, point, FLOAT64.roundoff if context.is_tabled(distances) else roundoff)
    slope = np.sqrt(2 * rate / np.e) if distances.power == 2 else rate
    error = slope * np.linalg.norm(shift, distances.power, axis=1) + (len(point.size) + 16) * roundoff
    error += rate * _expansion_error(distances, point, roundoff)
    return Bound(np.exp(-rate * x.high), np.exp(-rate * x.low), error)


def _softmax(context: _Context, node: nodes.Softmax, x: Bound) -> Bound:
    return _within(node, 0, 1, x.error.max() / 2 + (3 * node.width + 16) * context.roundoff)


def _norm(context: _Context, node: nodes.Norm, x: Bound) -> Bound:
    error = np.linalg.norm(x.error) + np.sqrt(len(x.size) * context.precision.underflow)
    carried = _within(node, 0, float(np.linalg.norm(x.size)), error)
    return context.rounded(carried, len(x.size) + 4, carried.high)


def _normalise(context: _Context, node: nodes.Normalise, x: Bound) -> Bound:
    least = np.sqrt(node.epsilon + np.sum(np.maximum(0, np.maximum(x.low, -x.high) - x.error) ** 2))
    return _within(node, -1, 1, np.linalg.norm(x.error) / least + (node.width + 12) * context.roundoff)


def _distances(context: _Context, node: nodes.Distances, x: Bound) -> Bound:
    points, power, tabled = node.points, node.power, context.has_finer_tables(node)
    near = np.maximum(0, np.maximum(x.low - points, points - x.high))
    far = np.maximum(abs(x.low - points), abs(x.high - points))
    low, high = (near**power).sum(axis=1), (far**power).sum(axis=1)
    shift = _shift(node, x, FLOAT64.roundoff if tabled else context.roundoff)
    error = (shift * (2 * far + shift) ** (power - 1)).sum(axis=1)
    error += _expansion_error(node, x, context.roundoff)
    return context.rounded(Bound(low, high, error), 3 if tabled else points.shape[1] + 3, high)


def _nearest(context: _Context, node: nodes.Nearest, _: Bound) -> Bound:
    if not node.by_distance:
        return _within(node, 0, node.k, grain=1.0)
    return _within(node, 0, 1, share_error(context.precision) + 4 * (node.k + 4) * context.roundoff)


def _coupling(context: _Context, node: nodes.Coupling, x: Bound) -> Bound:
    gain = _COUPLING_GAIN * node.width if context.precision is FLOAT64 else np.inf
    return _within(node, 0, 1, gain * (x.error.max() + context.roundoff))


def _forest(context: _Context, node: Forest, _: Bound) -> Bound:
    if context.kernel is None:
        return Bound(node.low, node.high, node.error, node.grain)
    size, roundoff = np.maximum(abs(node.low), abs(node.high)) * (not node.grain), context.roundoff
    painting = context.kernel.painting_errors.get(node)
    error = node.summing_error(roundoff) if painting is None else painting + 2 * roundoff * size
    return Bound(node.low, node.high, error, node.grain)


def _product(context: _Context, _: nodes.Product, a: Bound, *others: Bound) -> Bound:
    for b in others:
        corners = np.array([a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high])
        carried = Bound(corners.min(axis=0), corners.max(axis=0), a.error * b.size + b.error * a.size)
        a = context.rounded(carried, 1, a.size * b.size)
    return a


def _sum(context: _Context, _: nodes.Sum, *parts: Bound) -> Bound:
    low, high, error, size = np.sum([(x.low, x.high, x.error, x.size) for x in parts], axis=0)
    carried = Bound(low, high, error, min(x.grain for x in parts), sum(x.error_norm for x in parts))
    return context.rounded(carried, len(parts), size)


def _concat(context: _Context, _: nodes.Concat, *parts: Bound) -> Bound:
    low, high, error = np.hstack([(x.low, x.high, x.error) for x in parts])
    return Bound(low, high, error, min(x.grain for x in parts))


# A rule takes the context, the node and its sources' bounds.
RULES = nodes.RuleTable[Callable[..., Bound]](
    {
        nodes.Input: _input,
        nodes.Constant: _constant,
        nodes.Slice: _slice,
        nodes.Rescale: _rescale,
        nodes.Affine: _affine,
        nodes.Activation: _activation,
        nodes.Decay: _decay,
        nodes.Step: lambda context, node, x: _within(node, 0, 1, grain=1.0),
        nodes.Vote: lambda context, node, x: _within(node, 0, 1, grain=1.0),
        nodes.Softmax: _softmax,
        nodes.Norm: _norm,
        nodes.Normalise: _normalise,
        nodes.Distances: _distances,
        nodes.Nearest: _nearest,
        nodes.Coupling: _coupling,
        Forest: _forest,
        nodes.Product: _product,
        nodes.Sum: _sum,
        nodes.Concat: _concat,
        nodes.Pair: lambda context, node, *parts: _within(node, 0, 1, grain=1.0),
    }
)


def _within(node: nodes.Node, low: float, high: float, error: Any = 0, grain: float = 0) -> Bound:
    """The bound of a node whose units all have one range."""
    zeros = np.zeros(node.width)
    return Bound(zeros + low, zeros + high, zeros + error, grain)


def _shift(node: nodes.Distances, x: Bound, roundoff: float) -> np.ndarray:
    """How far each of the `(points, features)` differences can be from the true one."""
    return x.error + 2 * roundoff * (x.size + abs(node.points))


def _expansion_error(node: nodes.Distances, x: Bound, roundoff: float) -> np.ndarray | float:
    if not node.expanded:
        return 0.0
    return roundoff * (len(x.size) + 2) * ((x.size + abs(node.points)) ** 2).sum(axis=1)


def _widened(carried: Bound, own: np.ndarray) -> Bound:
    joint_error = carried.error_norm + float(np.linalg.norm(own))
    return Bound(carried.low, carried.high, carried.error + own, joint_error=joint_error)


def _spectral_norm(weights: np.ndarray) -> float:
    """The most that the matrix stretches any vector, with room for the rounding of this sum itself."""
    gram = weights.T @ weights if len(weights) > weights.shape[1] else weights @ weights.T
    return float(np.sqrt(np.linalg.eigvalsh(gram)[-1]) * (1 + 1e-6)) if np.isfinite(gram).all() else np.inf


def _grain(values: np.ndarray) -> float:
    return next((grain for grain in (1.0, 0.5) if not np.any(values % grain)), 0.0)
