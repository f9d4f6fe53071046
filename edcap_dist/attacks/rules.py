"""The decision rules of our own classifiers in forms that have gradients, and the papers' stand-ins for them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from edcap_dist.attacks import goals
from edcap_dist.attacks.members import Members
from edcap_dist.classifiers.base import MemberClassifier
from edcap_dist.classifiers.ccat import CCAT
from edcap_dist.classifiers.ensemble import Ensemble
from edcap_dist.classifiers.mlp import MLP
from edcap_dist.classifiers.rmaggnet import RMAggNet

_DECODER_LAYERS, _DECODER_ROWS, _DECODER_EPOCHS, _DECODER_NOISE = (32, 64), 8192, 10, 0.3


class Aim(NamedTuple):
    """`head` takes what `members` gives, and gives what `goal` takes."""

    members: Members
    head: nn.Module
    goal: goals.Goal


def paper_aim(model: MemberClassifier) -> Aim:
    """A score for each class, with no thought of rejection."""
    head: nn.Module = Mean()
    if isinstance(model, RMAggNet):
        head = nn.Sequential(nn.Sigmoid(), Members(learned_decoder(model).members_), nn.Flatten())
    return Aim(Members(model.members_), head, goals.Misclassified())


def aware_aim(model: MemberClassifier, thresholds: Sequence[float]) -> Aim:
    """A wrong answer at the strictest of the thresholds, or else at the model's own."""
    members = Members(model.members_)
    if isinstance(model, RMAggNet):
        correct = model.at(min(thresholds)).corrected_bits if thresholds else model.corrected_bits
        return Aim(members, nn.Identity(), goals.Codeword(model.codewords_, model.cut, correct))
    if isinstance(model, Ensemble) and len(model.members_) > 1:
        needed = model.at(max(thresholds, default=model.agreement)).needed_votes
        return Aim(members, nn.Identity(), goals.Votes(max(needed, len(model.members_) // 2 + 1)))
    confidence = max(thresholds, default=model.confidence) if isinstance(model, CCAT) else 0.0
    return Aim(members, Mean(), goals.Confident(confidence))


class ByClass(nn.Module):
    """Of EnAE's margins, the classes' and, if `gated`, a 0 for "reject" and the common member's."""

    def __init__(self, gated: bool) -> None:
        super().__init__()
        self.gated = gated

    def forward(self, margins: Tensor) -> Tensor:
        common, by_class = margins.tensor_split([1], 1)
        return torch.cat([by_class, torch.zeros_like(common), common], 1) if self.gated else by_class


class Beside(nn.Module):
    def __init__(self, first: nn.Module, second: nn.Module) -> None:
        super().__init__()
        self.first, self.second = first, second

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.first(inputs), self.second(inputs)


class Mean(nn.Module):
    def forward(self, outputs: Tensor) -> Tensor:
        return outputs.mean(1)


def learned_decoder(model: RMAggNet) -> MLP:
    """A small network that takes the place of the Hamming step, trained on noisy codewords."""
    random, classes = np.random.default_rng(0), np.arange(_DECODER_ROWS) % len(model.classes_)
    words = model.codewords_[classes].astype(np.float64)
    flipped = random.random(words.shape) < model.code_.correctable / (2 * words.shape[1])
    # Clipped, the words span 0 to 1, so the network's own scaling of its inputs changes nothing.
    noisy = (abs(words - flipped) + random.normal(0, _DECODER_NOISE, words.shape)).clip(0, 1)
    decoder = MLP(layers=_DECODER_LAYERS, epochs=_DECODER_EPOCHS, batch_size=256, device="cpu")
    return decoder.fit(noisy, classes)
