"""Members side by side: modules from `(members, rows, *input_shape)` to `(members, rows, outputs)`."""

from collections.abc import Sequence
from math import sqrt

import torch
from torch import Tensor, nn
from torch.nn import functional

from edcap_dist.classifiers.members.networks import build
from edcap_dist.classifiers.members.plan import ACTIVATION_ARGUMENTS, Architecture

# Scales of the first weights that keep a signal's size from layer to layer.
_GAINS = {"tanh": 1.0, "sigmoid": 4.0}
_RECTIFIER_GAIN = sqrt(2)


class DenseStack(nn.Module):
    """Dense members of one shape. A layer of all of them is one batched product."""

    def __init__(
        self, network: Architecture, generators: Sequence[torch.Generator], last_gain: float = 1.0
    ) -> None:
        super().__init__()
        self.network, self.generators = network, generators
        self.activation = getattr(functional, network.activation)
        self.arguments = ACTIVATION_ARGUMENTS.get(network.activation, ())
        # Stored as (members, outputs, inputs), so that the long axis of rows is the contiguous one.
        self.layers: list[tuple[Tensor, Tensor]] = []
        for depth, (inputs, outputs) in enumerate(network.layer_shapes):
            limit = _GAINS.get(network.activation, _RECTIFIER_GAIN) * sqrt(6 / (inputs + outputs))
            limit *= last_gain if depth == len(network.hidden) else 1
            weights = (2 * self._uniform(outputs, inputs) - 1) * limit
            # Inputs that lie around a half start every unit on its slope, not flat or dead.
            centre = 0.5 if depth == 0 or network.activation == "sigmoid" else 0.0
            layer = nn.Parameter(weights), nn.Parameter(-centre * weights.sum(2, keepdim=True))
            self.register_parameter(f"weights{depth}", layer[0])
            self.register_parameter(f"bias{depth}", layer[1])
            self.layers.append(layer)

    def forward(self, inputs: Tensor) -> Tensor:
        signal = inputs.mT
        for weights, bias in self.layers[:-1]:
            signal = self.activation(torch.baddbmm(bias, weights, signal), *self.arguments)
            if self.training and self.network.dropout:
                noise = torch.rand_like(signal) if signal.is_cuda else self._uniform(*signal.shape[1:])
                signal = signal * ((noise >= self.network.dropout) / (1 - self.network.dropout)).float()
        weights, bias = self.layers[-1]
        return torch.baddbmm(bias, weights, signal).mT

    def by_member(self, tensor: Tensor) -> Tensor:
        return tensor

    def _uniform(self, *shape: int) -> Tensor:
        return torch.stack(
            [torch.rand(shape, generator=each, dtype=torch.float32) for each in self.generators]
        )


class Single(nn.Module):
    """One member that is a module of its own."""

    def __init__(self, network: Architecture, seed: int, bfloat16: bool) -> None:
        super().__init__()
        self.module = build(network, seed)
        # A user's module may view its tensors in ways that only the usual layout and precision allow.
        self.layout = torch.channels_last if network.is_built_in else torch.contiguous_format
        self.mixed_precision = network.is_built_in and bfloat16
        if network.is_built_in:
            self.module.to(memory_format=self.layout)  # type: ignore[call-overload]

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.squeeze(0).contiguous(memory_format=self.layout)
        with torch.autocast(rows.device.type, torch.bfloat16, self.mixed_precision, cache_enabled=False):
            return self.module(rows).float().reshape(1, len(rows), -1)

    def by_member(self, tensor: Tensor) -> Tensor:
        """A view of one of the stack's tensors with a first axis of members."""
        return tensor[None]


Stack = DenseStack | Single
