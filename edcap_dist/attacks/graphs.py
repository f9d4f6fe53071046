"""A lowered model as a torch module, for its gradients."""

from collections.abc import Callable
from functools import reduce

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from edcap_dist.attacks.victim import AttackSpace
from edcap_dist.graph import nodes
from edcap_dist.graph.activations import ACTIVATIONS
from edcap_dist.graph.features import Features
from edcap_dist.graph.forests import Forest
from edcap_dist.lowering.blocks.basics import NotLowered

_NUDGE = 1e-5


class Tabulated(nn.Module):
    """A graph's features at unit points. They are known at the cells' centres, and straight between those.

    A missing value has the features of its own cell, and no gradient.
    """

    def __init__(self, features: Features, space: AttackSpace, dtype: torch.dtype) -> None:
        super().__init__()
        axes = np.array(features.axes)
        free, missing = space.free[axes], space.missing[axes]
        self.has_gaps = bool(missing.any())
        # On an axis of levels, a missing value is the index of the last cell.
        gaps = np.where(missing & ~free, space.high[axes], np.nan)
        fillings = np.array([each[-1] for each in features.values])
        self.gaps, self.fillings = (nn.Buffer(torch.tensor(each, dtype=dtype)) for each in (gaps, fillings))
        present = (each[:-1] if gap else each for each, gap in zip(features.values, missing, strict=True))
        features = Features(features.axes, tuple(each if len(each) else np.zeros(1) for each in present))
        cells = np.array([len(each) for each in features.values])
        self.straight = all(step is not None for step in features.steps)
        self.exact = not (free & [step is None for step in features.steps]).any()
        # A unit point's position among the centres is `unit * scale + shift`.
        scale, shift = np.where(free, cells, 1.0), np.where(free, -0.5, 0.0)
        if self.straight:
            steps, firsts = np.array(features.steps), np.array([each[0] for each in features.values])
            scale, shift = scale * steps, shift * steps + firsts
        self.axes = None if features.axes == tuple(range(len(space.free))) else list(features.axes)
        self.scale, self.shift = (nn.Buffer(torch.tensor(each, dtype=dtype)) for each in (scale, shift))
        self.values = nn.Buffer(torch.tensor(np.concatenate([*features.values, [0.0]]), dtype=dtype))
        self.firsts = nn.Buffer(torch.tensor(np.cumsum(cells) - cells))
        self.last_pieces = nn.Buffer(torch.tensor(np.maximum(cells - 2, 0)))

    def forward(self, unit: Tensor) -> Tensor:
        chosen = unit if self.axes is None else unit[:, self.axes]
        if not self.has_gaps:
            return self._between_centres(chosen)
        absent = chosen.isnan() | (chosen == self.gaps)
        return torch.where(absent, self.fillings, self._between_centres(chosen.masked_fill(absent, 0)))

    def _between_centres(self, chosen: Tensor) -> Tensor:
        position = torch.addcmul(self.shift, chosen.to(self.scale.dtype), self.scale)
        if self.straight:
            return position
        piece = position.detach().long().clamp(min=0).minimum(self.last_pieces)
        return self.values[self.firsts + piece].lerp(self.values[self.firsts + piece + 1], position - piece)


class GraphModule(nn.Module):
    """The roots side by side, in float64 on the CPU. Steps and votes keep their values and borrow a slope."""

    def __init__(self, *roots: nodes.Node) -> None:
        super().__init__()
        self.roots, self.order = roots, list(nodes.walk(*roots))
        for node in self.order:
            if type(node) in RULES.lacks:
                raise NotLowered(f"it rests on {RULES.lacks[type(node)]}")

    def forward(self, points: Tensor) -> Tensor:
        values: dict[nodes.Node, Tensor] = {}
        for node in self.order:
            sources = [values[source] for source in node.sources]
            values[node] = RULES[node](node, *(sources or [points]))
        return torch.cat([values[root] for root in self.roots], 1)


def _activation(node: nodes.Activation, x: Tensor) -> Tensor:
    """Slopes come from finite differences, so that an activation needs no second definition here."""
    exact, at = ACTIVATIONS[node.function].exact, x.detach().numpy()
    below, value, above = (exact(at + nudge, *node.arguments) for nudge in (-_NUDGE, 0, _NUDGE))
    return _with_gradient(_tensor(value), x * _tensor((above - below) / (2 * _NUDGE)))


def _tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.require(array, np.float64, ["C", "W"]))


def _with_gradient(value: Tensor, like: Tensor) -> Tensor:
    """A straight-through estimator: the value, with the gradient of `like`."""
    return value + (like - like.detach())


# As in `graph.reference`, a rule takes the node and its sources' values, or else the points.
RULES = nodes.RuleTable[Callable[..., Tensor]](
    {
        nodes.Input: lambda _, points: points,
        nodes.Constant: lambda node, points: _tensor(node.values).expand(len(points), -1),
        nodes.Slice: lambda node, x: x[:, node.start : node.stop],
        nodes.Rescale: lambda node, x: (x - _tensor(node.shift)) * _tensor(node.scale),
        nodes.Affine: lambda node, x: torch.addmm(_tensor(node.bias), x, _tensor(node.weights)),
        nodes.Activation: _activation,
        nodes.Decay: lambda node, x: (-node.rate * x).exp(),
        nodes.Step: lambda _, x: _with_gradient((x > 0).double(), x / (1 + x.abs())),
        nodes.Vote: lambda node, x: _with_gradient(one_hot(x.argmax(1), node.width).double(), x.softmax(1)),
        nodes.Softmax: lambda _, x: x.softmax(1),
        nodes.Norm: lambda _, x: x.norm(dim=1, keepdim=True),
        nodes.Normalise: lambda node, x: x / (x.square().sum(1, keepdim=True) + node.epsilon).sqrt(),
        nodes.Distances: lambda node, x: torch.cdist(x, _tensor(node.points), node.power) ** node.power,
        nodes.Product: lambda _, *parts: reduce(torch.mul, parts),
        nodes.Sum: lambda _, *parts: reduce(torch.add, parts),
        nodes.Concat: lambda _, *parts: torch.cat(parts, 1),
    },
    lacks={
        nodes.Pair: "two models",
        Forest: "trees",
        nodes.Nearest: "neighbours",
        nodes.Coupling: "an SVM's probabilities",
    },
)
