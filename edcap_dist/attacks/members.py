"""The members of one of our classifiers as one torch module, laid out for gradients with respect to its input."""

import copy
from collections.abc import Sequence
from itertools import groupby
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from edcap_dist.attacks import layers
from edcap_dist.classifiers.members.inference import module_of
from edcap_dist.classifiers.members.plan import ACTIVATION_ARGUMENTS, FittedMember

# Larger members fill the vector lanes and the cache on their own.
_MERGED_WEIGHTS = 1 << 20
# With fewer weights, the time goes to calling the layers.
_WORTH_ROUNDING = 1 << 16
# How far a rearranged module's outputs may stray, as a share of the largest.
_TOLERANCE, _ROUNDED_TOLERANCE = 1e-3, 0.05


class Members(nn.Module):
    """From `(rows, features)` to the `(rows, members, outputs)` logits. Each part runs some of the members."""

    def __init__(self, members: Sequence[FittedMember]) -> None:
        super().__init__()
        network = members[0].network
        self.shape, self.outputs = network.input_shape, network.outputs
        weights = sum(array.size for array in members[0].weights.values())
        self.worth_rounding = weights * len(members) >= _WORTH_ROUNDING
        if network.is_dense:
            groups = groupby(members, lambda member: member.network)
            self.parts = nn.ModuleList(_dense(list(group)) for _, group in groups)
            return
        modules, together = (
            [module_of(member).module for member in members],
            max(1, _MERGED_WEIGHTS // weights),
        )
        self.parts = nn.ModuleList(modules)
        merged = [_merged(modules[first : first + together]) for first in range(0, len(modules), together)]
        # A user's module may do anything between its layers.
        trusted = network.is_built_in or self._agrees(merged, _TOLERANCE)
        self.parts = nn.ModuleList(merged if trusted else copy.deepcopy(modules)).cpu().requires_grad_(False)

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.float().reshape(len(inputs), *self.shape)
        return torch.cat([part(rows).reshape(len(rows), -1, self.outputs) for part in self.parts], 1).float()

    def rounded(self) -> Self | None:
        """A copy in bfloat16, if that is faster here and gives nearly the same."""
        if not self.worth_rounding or not torch.cpu.get_capabilities().get("avx512_bf16"):
            return None
        products = [each for each in self.modules() if isinstance(each, layers.Linear | layers.Convolution)]
        halved = {id(tensor): tensor.bfloat16() for layer in products for tensor in layer.buffers()}
        rough = copy.deepcopy(self, halved)
        return rough if products and self._agrees(list(rough.parts), _ROUNDED_TOLERANCE) else None

    @torch.no_grad()
    def _agrees(self, parts: Sequence[nn.Module], tolerance: float) -> bool:
        rows = torch.rand(3, *self.shape, generator=torch.Generator().manual_seed(0))
        try:
            ours, theirs = (
                torch.cat([part(rows).flatten(1) for part in each], 1) for each in (self.parts, parts)
            )
            return bool((ours - theirs).abs().max() <= tolerance * ours.abs().max())
        except Exception:
            return False


class _Activation(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, signal: Tensor) -> Tensor:
        return getattr(functional, self.name)(signal, *ACTIVATION_ARGUMENTS.get(self.name, ()))


def _dense(members: Sequence[FittedMember]) -> nn.Module:
    network, steps = members[0].network, nn.Sequential()
    for depth in range(len(network.layer_shapes)):
        weight, bias = (
            torch.from_numpy(
                np.stack([member.weights[f"{name}{depth}"] for member in members], dtype=np.float32)
            )
            for name in ("weights", "bias")
        )
        steps.extend([layers.Linear(weight, bias[..., 0]), _Activation(network.activation)])
    return steps[:-1]


@torch.no_grad()
def _merged(modules: Sequence[nn.Module]) -> nn.Module:
    """A copy of the first, with layers that stand for those of all."""
    alike = zip(*(module.modules() for module in modules), strict=False)
    return copy.deepcopy(modules[0], {id(same[0]): layer for same in alike if (layer := layers.merged(same))})
