"""A lowered model as a torch module, for its gradients."""

from functools import reduce

import numpy as np
import torch
from torch import Tensor, nn

from edcap_dist.attacks.victim import AttackSpace
from edcap_dist.graph import nodes
from edcap_dist.graph.activations import ACTIVATIONS
from edcap_dist.graph.features import Features
from edcap_dist.graph.forests import Forest
from edcap_dist.lowering.blocks.basics import NotLowered

_WITHOUT_GRADIENTS = {Forest: "trees", nodes.Nearest: "neighbours", nodes.Coupling: "an SVM's probabilities"}
_NUDGE = 1e-5


class Tabulated(nn.Module):
    """A graph's features at unit points. They are known at the cells' centres, and straight between those."""

    def __init__(self, features: Features, space: AttackSpace, dtype: torch.dtype) -> None:
        super().__init__()
        axes, cells = np.array(features.axes), np.array([len(each) for each in features.values])
        free = space.free[axes]
        self.straight = all(step is not None for step in features.steps)
        self.exact = all(
            step is not None or not moves for step, moves in zip(features.steps, free, strict=True)
        )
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
            if type(node) in _WITHOUT_GRADIENTS:
                raise NotLowered(f"it rests on {_WITHOUT_GRADIENTS[type(node)]}")

    def forward(self, points: Tensor) -> Tensor:
        values: dict[nodes.Node, Tensor] = {}
        for node in self.order:
            values[node] = _apply(node, [values[source] for source in node.sources], points)
        return torch.cat([values[root] for root in self.roots], 1)


def _apply(node: nodes.Node, sources: list[Tensor], points: Tensor) -> Tensor:
    match node, sources:
        case nodes.Input(), _:
            return points
        case nodes.Constant(), _:
            return _tensor(node.values).expand(len(points), -1)
        case nodes.Slice(), [x]:
            return x[:, node.start : node.stop]
        case nodes.Rescale(), [x]:
            return (x - _tensor(node.shift)) * _tensor(node.scale)
        case nodes.Affine(), [x]:
            return torch.addmm(_tensor(node.bias), x, _tensor(node.weights))
        case nodes.Activation(), [x]:
            # Slopes by differences, so that an activation needs no second definition here.
            exact, at = ACTIVATIONS[node.function].exact, x.detach().numpy()
            below, value, above = (exact(at + nudge, *node.arguments) for nudge in (-_NUDGE, 0, _NUDGE))
            return _sloped(_tensor(value), x * _tensor((above - below) / (2 * _NUDGE)))
        case nodes.Decay(), [x]:
            return (-node.rate * x).exp()
        case nodes.Step(), [x]:
            return _sloped((x > 0).double(), x / (1 + x.abs()))
        case nodes.Vote(), [x]:
            return _sloped(nn.functional.one_hot(x.argmax(1), node.width).double(), x.softmax(1))
        case nodes.Softmax(), [x]:
            return x.softmax(1)
        case nodes.Norm(), [x]:
            return x.norm(dim=1, keepdim=True)
        case nodes.Normalise(), [x]:
            return x / (x.square().sum(1, keepdim=True) + node.epsilon).sqrt()
        case nodes.Distances(), [x]:
            return torch.cdist(x, _tensor(node.points), node.power) ** node.power
        case nodes.Product(), _:
            return reduce(torch.mul, sources)
        case nodes.Sum(), _:
            return reduce(torch.add, sources)
        case nodes.Concat(), _:
            return torch.cat(sources, 1)
    raise TypeError(f"{type(node).__name__} has no gradient rule")


def _tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.require(array, np.float64, ["C", "W"]))


def _sloped(value: Tensor, like: Tensor) -> Tensor:
    """The value, with the gradient of `like`."""
    return value + (like - like.detach())
