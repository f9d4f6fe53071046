"""Our own classifiers as torch modules: their members, the papers' stand-ins for their rules, and their goals."""

import copy
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from edcap_dist.attacks import goals
from edcap_dist.classifiers.base import MemberClassifier
from edcap_dist.classifiers.ccat import CCAT
from edcap_dist.classifiers.enae import EnAE
from edcap_dist.classifiers.ensemble import Ensemble
from edcap_dist.classifiers.mlp import MLP
from edcap_dist.classifiers.rmaggnet import RMAggNet
from edcap_dist.members.inference import module_of
from edcap_dist.members.plan import ACTIVATION_ARGUMENTS, FittedMember

_DECODER_LAYERS, _DECODER_ROWS, _DECODER_EPOCHS, _DECODER_NOISE = (32, 64), 8192, 10, 0.3
_WIDE_WEIGHTS = 1 << 16


class _WideLayer(torch.autograd.Function):
    """A first layer through oneDNN, which beats torch's BLAS on AMD's processors.

    Its values decide when a row is done, and are float32. Its gradient only steers, and is bfloat16.
    """

    @staticmethod
    def forward(context: Any, inputs: Tensor, weights: Tensor, bias: Tensor, rough: Tensor) -> Tensor:
        context.rough = rough
        return functional.linear(inputs.to_mkldnn(), weights, bias).to_dense()

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor, None, None, None]:
        return (slope.to(context.rough.dtype) @ context.rough).float(), None, None, None


class DenseMembers(nn.Module):
    """Members of one shape, from `(rows, features)` to `(rows, members, outputs)`.

    They share their input, so all their first layers are one product, and so is the way back.
    """

    def __init__(self, members: Sequence[FittedMember]) -> None:
        super().__init__()
        self.network = members[0].network
        for name in self.network.weight_shapes:
            stacked = np.stack([member.weights[name] for member in members])
            self.register_buffer(name, torch.tensor(stacked, dtype=torch.float32))
        self.rough = self.get_buffer("weights0").flatten(0, 1).bfloat16()

    def forward(self, inputs: Tensor) -> Tensor:
        name, buffer = self.network.activation, self.get_buffer
        first = buffer("weights0")
        layer = inputs, first.flatten(0, 1), buffer("bias0").flatten()
        wide = inputs.is_cpu and first.numel() >= _WIDE_WEIGHTS and _has_bfloat16()
        signal = _WideLayer.apply(*layer, self.rough) if wide else functional.linear(*layer)
        signal = signal.unflatten(1, first.shape[:2])
        for depth in range(1, len(self.network.layer_shapes)):
            signal = getattr(functional, name)(signal, *ACTIVATION_ARGUMENTS.get(name, ()))
            weights, bias = buffer(f"weights{depth}"), buffer(f"bias{depth}")
            if weights.shape[1] == 1:  # Several times faster than a batch of products with one column.
                signal = (signal * weights[:, 0]).sum(2, keepdim=True) + bias[:, 0]
            else:
                signal = torch.baddbmm(bias.mT, signal.transpose(0, 1), weights.mT).transpose(0, 1)
        return signal


class ModuleMember(nn.Module):
    def __init__(self, member: FittedMember) -> None:
        super().__init__()
        self.module, self.shape = copy.deepcopy(module_of(member)).cpu(), member.network.input_shape

    def forward(self, inputs: Tensor) -> Tensor:
        return self.module(inputs.reshape(1, -1, *self.shape)).transpose(0, 1)


class Members(nn.Module):
    """The `(rows, members, outputs)` logits."""

    def __init__(self, members: Sequence[FittedMember]) -> None:
        super().__init__()
        if members[0].network.is_dense:
            groups = groupby(members, lambda member: member.network)
            self.parts = nn.ModuleList(DenseMembers(list(group)) for _, group in groups)
        else:
            self.parts = nn.ModuleList(map(ModuleMember, members))

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.cat([part(inputs.float()) for part in self.parts], 1)


class Fits(Members):
    """EnAE's log(threshold / error) for each class and, if `gated`, a 0 for "reject" and the common member's."""

    def __init__(self, model: EnAE, gated: bool) -> None:
        super().__init__(model.members_)
        self.gated, self.limits = (
            gated,
            nn.Buffer(torch.tensor(np.log(model.thresholds_), dtype=torch.float32)),
        )

    def forward(self, inputs: Tensor) -> Tensor:
        squares = (super().forward(inputs) - inputs[:, None]).square().sum(2)
        common, by_class = (self.limits - (squares + 1e-30).log() / 2).tensor_split([1], 1)
        return torch.cat([by_class, torch.zeros_like(common), common], 1) if self.gated else by_class


class Mean(nn.Module):
    def forward(self, outputs: Tensor) -> Tensor:
        return outputs.mean(1)


def _has_bfloat16() -> bool:
    return torch.cpu.get_capabilities().get("avx512_bf16", False)


def logits_of(model: MemberClassifier) -> nn.Module:
    """A score for each class, with no thought of rejection: what the papers attack."""
    if isinstance(model, EnAE):
        return Fits(model, gated=False)
    if isinstance(model, RMAggNet):
        return nn.Sequential(
            Members(model.members_), nn.Flatten(), nn.Sigmoid(), logits_of(learned_decoder(model))
        )
    return nn.Sequential(Members(model.members_), Mean())


def aim_at(model: MemberClassifier, thresholds: Sequence[float]) -> tuple[nn.Module, goals.Goal]:
    """The outputs and the goal of a wrong answer at the strictest of the thresholds, or else at its own."""
    if isinstance(model, EnAE):
        return Fits(model, gated=True), goals.Accepted(len(model.classes_))
    if isinstance(model, RMAggNet):
        correct = model.at(min(thresholds)).corrected_bits if thresholds else model.corrected_bits
        return Members(model.members_), goals.Codeword(model.codewords_, model.cut, correct)
    if isinstance(model, Ensemble) and len(model.members_) > 1:
        needed = model.at(max(thresholds, default=model.agreement)).needed_votes
        return Members(model.members_), goals.Votes(max(needed, len(model.members_) // 2 + 1))
    confidence = max(thresholds, default=model.confidence) if isinstance(model, CCAT) else 0.0
    return logits_of(model), goals.Confident(confidence)


def learned_decoder(model: RMAggNet) -> MLP:
    """A small network that takes the place of the Hamming step, trained on noisy codewords."""
    random, classes = np.random.default_rng(0), np.arange(_DECODER_ROWS) % len(model.classes_)
    words = model.codewords_[classes].astype(np.float64)
    flipped = random.random(words.shape) < model.code_.correctable / (2 * words.shape[1])
    # Clipped, the words span 0 to 1, so the network's own scaling of its inputs changes nothing.
    noisy = (abs(words - flipped) + random.normal(0, _DECODER_NOISE, words.shape)).clip(0, 1)
    return MLP(layers=_DECODER_LAYERS, epochs=_DECODER_EPOCHS, batch_size=256, device="cpu").fit(
        noisy, classes
    )
