"""The members of one of our classifiers as one torch module, laid out for gradients with respect to its input.

Each of its frozen layers does the work of the same layer in several members, which lie side by side along the
features or channels. An input as wide as one member's is shared by all.
"""

import copy
from collections.abc import Sequence
from functools import partial
from itertools import groupby, product
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from edcap_dist.classifiers.members.networks import module_of
from edcap_dist.classifiers.members.plan import ACTIVATION_ARGUMENTS, FittedMember

# Larger members fill the vector lanes and the cache on their own.
_MERGED_WEIGHTS = 1 << 20
# With fewer weights, the time goes to calling the layers.
_WORTH_ROUNDING = 1 << 16
# How far a rearranged module's outputs may stray, as a share of the largest.
_TOLERANCE, _ROUNDED_TOLERANCE = 1e-3, 0.05

# From this size on, oneDNN's float32 product beats that of torch's BLAS on AMD's processors.
_WIDE_WEIGHTS = 1 << 16
_FEW_CHANNELS, _BLOCK = 4, 4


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
        modules = [module_of(member).module for member in members]
        together = max(1, _MERGED_WEIGHTS // weights)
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
        products = [each for each in self.modules() if isinstance(each, Linear | Convolution)]
        halved = {id(tensor): tensor.bfloat16() for layer in products for tensor in layer.buffers()}
        rough = copy.deepcopy(self, halved)
        return rough if products and self._agrees(list(rough.parts), _ROUNDED_TOLERANCE) else None

    @torch.no_grad()
    def _agrees(self, parts: Sequence[nn.Module], tolerance: float) -> bool:
        rows = torch.rand(3, *self.shape, generator=torch.Generator().manual_seed(0))
        try:
            ours = torch.cat([part(rows).flatten(1) for part in self.parts], 1)
            theirs = torch.cat([part(rows).flatten(1) for part in parts], 1)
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
        weight = np.stack([member.weights[f"weights{depth}"] for member in members], dtype=np.float32)
        bias = np.stack([member.weights[f"bias{depth}"][:, 0] for member in members], dtype=np.float32)
        steps.append(Linear(torch.from_numpy(weight), torch.from_numpy(bias)))
        steps.append(_Activation(network.activation))
    return steps[:-1]


@torch.no_grad()
def _merged(modules: Sequence[nn.Module]) -> nn.Module:
    """A copy of the first, with layers that stand for those of all."""
    alike = zip(*(module.modules() for module in modules), strict=False)
    return copy.deepcopy(modules[0], {id(same[0]): layer for same in alike if (layer := merged_layer(same))})


class Linear(nn.Module):
    """Dense layers, with a `(members, outputs, inputs)` weight and a `(members, outputs)` bias."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight, self.bias = nn.Buffer(weight), nn.Buffer(bias)

    def forward(self, inputs: Tensor) -> Tensor:
        members, outputs, width = self.weight.shape
        inputs = inputs.to(self.weight.dtype)
        if inputs.shape[-1] == width:
            return _product(inputs, self.weight.flatten(0, 1), self.bias.flatten())
        inputs = inputs.unflatten(1, (members, width))
        if outputs == 1:  # Several times faster than a batch of products with one column.
            return (inputs * self.weight[:, 0]).sum(2) + self.bias[:, 0]
        by_member = torch.baddbmm(self.bias[:, None], inputs.transpose(0, 1), self.weight.mT)
        return by_member.transpose(0, 1).flatten(1)


def _product(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    wide = inputs.is_cpu and inputs.dtype == torch.float32 and weight.numel() >= _WIDE_WEIGHTS
    if wide and torch.backends.mkldnn.is_available():
        return functional.linear(inputs.to_mkldnn(), weight, bias).to_dense()
    return functional.linear(inputs, weight, bias)


class Convolution(nn.Module):
    def __init__(self, layers: Sequence[nn.Conv2d]) -> None:
        super().__init__()
        first = layers[0]
        self.stride, self.padding, self.dilation = first.stride, first.padding, first.dilation
        weight = torch.cat([layer.weight for layer in layers])
        self.weight = nn.Buffer(weight.contiguous(memory_format=torch.channels_last))
        self.bias = nn.Buffer(torch.cat([_bias_of(layer) for layer in layers]))
        simple = first.dilation == (1, 1) and first.stride[0] == first.stride[1]
        narrow = simple and weight.shape[1] <= _FEW_CHANNELS and not isinstance(first.padding, str)
        self.back = nn.Buffer(_block_kernel(weight, first.stride[0])) if narrow else None

    def forward(self, images: Tensor) -> Tensor:
        images = images.to(self.weight.dtype, memory_format=torch.channels_last)
        if self.back is not None and images.shape[1] == self.weight.shape[1]:
            return _Narrow.apply(images, self)
        return self.convolved(images)

    def convolved(self, images: Tensor) -> Tensor:
        groups = images.shape[1] // self.weight.shape[1]
        return functional.conv2d(
            images, self.weight, self.bias, self.stride, self.padding, self.dilation, groups
        )


class _Narrow(torch.autograd.Function):
    """A convolution of an image with few channels, whose usual backward pass takes ten times the forward one.

    That pass leaves most vector lanes empty. Here it is a convolution from each block of outputs, whose
    channels are the pixels that the block has seen.
    """

    @staticmethod
    def forward(context: Any, images: Tensor, layer: Convolution) -> Tensor:
        context.layer, context.size = layer, images.shape[2:]
        return layer.convolved(images)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        layer, (height, width) = context.layer, context.size
        stride, (top, left) = layer.stride[0] * _BLOCK, layer.padding
        below, right = (-size % _BLOCK for size in gradient.shape[2:])
        gradient = functional.pad(gradient, (0, right, 0, below)) if below or right else gradient
        patches = functional.conv2d(gradient, layer.back, stride=_BLOCK)
        seen = tuple(size + stride - layer.stride[0] for size in layer.weight.shape[2:])
        whole = tuple(size + stride * (n - 1) for size, n in zip(seen, patches.shape[2:], strict=True))
        padded = functional.fold(patches.flatten(2), whole, seen, stride=stride)
        return functional.pad(padded, (-left, width + left - whole[1], -top, height + top - whole[0])), None


def _block_kernel(weight: Tensor, stride: int) -> Tensor:
    """`(pixels seen, outputs, block, block)`: the weights, shifted to each place in a block."""
    spare = stride * (_BLOCK - 1)
    shifts = product(range(0, spare + 1, stride), repeat=2)
    shifted = [functional.pad(weight, (x, spare - x, y, spare - y)).flatten(1).T for y, x in shifts]
    return (
        torch.stack(shifted, 2).unflatten(2, (_BLOCK, _BLOCK)).contiguous(memory_format=torch.channels_last)
    )


class _Pool(nn.Module):
    """Max pooling over windows that do not overlap. Its backward pass needs no sums, and so no copy of its input."""

    def __init__(self, size: Any) -> None:
        super().__init__()
        self.size = size

    def forward(self, images: Tensor) -> Tensor:
        return _Pooling.apply(images, self.size)


class _Pooling(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, size: Any) -> Tensor:
        largest, places = functional.max_pool2d(images, size, return_indices=True)
        context.unpool = partial(
            functional.max_unpool2d, indices=places, kernel_size=size, output_size=images.shape
        )
        return largest

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.unpool(gradient), None


class _Flatten(nn.Flatten):
    """Hands the gradient back with its channels last, as the layers before it have theirs."""

    def forward(self, signal: Tensor) -> Tensor:
        if signal.requires_grad and signal.ndim == 4:
            signal.register_hook(lambda gradient: gradient.contiguous(memory_format=torch.channels_last))
        return super().forward(signal)


def merged_layer(layers: Sequence[Any]) -> nn.Module | None:
    """One layer for all of these, if their kind has one."""
    first = layers[0]
    if isinstance(first, nn.Linear):
        return Linear(torch.stack([each.weight for each in layers]), torch.stack([*map(_bias_of, layers)]))
    if isinstance(first, nn.Conv2d):
        return Convolution(layers)
    if type(first) is nn.Flatten:
        return _Flatten(first.start_dim, first.end_dim)
    if type(first) is nn.MaxPool2d and str(first) == str(nn.MaxPool2d(first.kernel_size)):
        return None if first.return_indices else _Pool(first.kernel_size)
    if isinstance(first, nn.BatchNorm1d | nn.BatchNorm2d):
        features = first.num_features * len(layers)
        joined = type(first)(features, first.eps, 0, first.affine, first.track_running_stats)
        for name, tensor in joined.state_dict().items():
            if tensor.ndim:
                tensor.copy_(torch.cat([getattr(layer, name) for layer in layers]))
        return joined.eval().requires_grad_(False)
    return None


def _bias_of(layer: nn.Linear | nn.Conv2d) -> Tensor:
    return layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias
