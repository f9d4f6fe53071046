"""What counts as success, in forms that have gradients. `truth` is the number of classes for a row of none."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

# A search stops only this far past a threshold, so that the real classifier's rounding cannot undo it.
_CLEARANCE = 1e-3
_FAR, _TIER = 1e9, 1e6
_SHARPNESS = 8.0


class Progress(NamedTuple):
    """How near each row is to the goal."""

    value: Tensor  # smooth, to be raised
    merit: Tensor  # of two points, the one with more is incorrect at all thresholds that the other is
    done: Tensor  # incorrect at the strictest threshold
    opening: Tensor | None = None  # to be raised in the first half of a search, in place of `value`


class Goal(nn.Module, ABC):
    @abstractmethod
    def forward(self, outputs: Tensor, truth: Tensor) -> Progress: ...


class Misclassified(Goal):
    """The papers' goal: cross-entropy of `(rows, classes)` logits. It ranks no points, and is never done."""

    def forward(self, outputs: Tensor, truth: Tensor) -> Progress:
        loss = functional.cross_entropy(outputs, truth, reduction="none")
        return Progress(loss, torch.zeros_like(loss), torch.zeros_like(loss, dtype=torch.bool))


class Confident(Goal):
    """A wrong class has at least this probability, given `(rows, classes)` logits."""

    def __init__(self, confidence: float) -> None:
        super().__init__()
        with np.errstate(divide="ignore"):
            self.odds = float(np.log(confidence) - np.log1p(-confidence))

    def forward(self, outputs: Tensor, truth: Tensor) -> Progress:
        own = _own(truth, outputs.shape[1])
        best, rival = outputs.masked_fill(own, -_FAR).max(1)
        others = outputs.scatter(1, rival[:, None], -_FAR)
        # Unlike the probability, its log-odds do not flatten out near 1.
        odds, lead = best - others.logsumexp(1), best - others.amax(1)
        merit = odds + _TIER * ((lead > 0).double() + (lead > _CLEARANCE))
        done = (lead > _CLEARANCE) & (odds > self.odds + _CLEARANCE)
        if self.odds == -np.inf:
            return Progress(odds, merit, done)
        # Lowering the true class leads CCAT to a plateau where all classes are even, so first raise the rival.
        # A row that is still right after that makes for the plateau, which low thresholds accept.
        doubt = -(outputs.log_softmax(1) * own).sum(1)
        return Progress(torch.where(lead > 0, odds, doubt), merit, done, opening=best - outputs.mean(1))


class Accepted(Goal):
    """A wrong class beats the true one and "reject", and every gate lets the row through.

    Outputs are the classes' scores, the score of "reject", and then the gates, which are open above 0.
    """

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.classes = classes

    def forward(self, outputs: Tensor, truth: Tensor) -> Progress:
        scores, gates = outputs[:, : self.classes + 1], outputs[:, self.classes + 1 :]
        best = scores[:, :-1].masked_fill(_own(truth, self.classes), -_FAR).max(1, keepdim=True).values
        margins = torch.cat([best - scores.gather(1, truth[:, None]), best - scores[:, -1:], gates], 1)
        lead, acceptance = margins[:, 0], margins[:, 1:].amin(1)
        merit = torch.where(lead > 0, acceptance.double() + _TIER, lead)
        return Progress(-(-_SHARPNESS * margins).logsumexp(1), merit, margins.amin(1) > _CLEARANCE)


class Passed(Goal):
    """Another goal, at a point that one of a guard's gates lets through.

    Outputs are those of the other goal, and then a margin for each gate, which is open above 0.
    """

    def __init__(self, inner: Goal) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, outputs: Any, truth: Tensor) -> Progress:
        inner, gates = self.inner(outputs[0], truth), outputs[1]
        widest, foreign = gates.amax(1), gates.masked_fill(_own(truth, gates.shape[1]), -_FAR).amax(1)
        passes = widest > _CLEARANCE
        # The row's own gate would hold it back from a gap between the classes, so first make for another's.
        opening = functional.logsigmoid(inner.value) + functional.logsigmoid(_SHARPNESS * foreign)
        merit = torch.where(inner.done, widest.double() + 4 * _TIER, inner.merit)
        return Progress(torch.where(passes, inner.value, widest), merit, inner.done & passes, opening)


class Quorum(Goal):
    """Enough members side with one wrong class, and more than with the true one."""

    def __init__(self, needed: int) -> None:
        super().__init__()
        self.needed = needed

    @abstractmethod
    def margins(self, outputs: Tensor) -> Tensor:
        """`(rows, classes, members)`: how far each member is on each class's side."""

    def forward(self, outputs: Tensor, truth: Tensor) -> Progress:
        margins = self.margins(outputs)
        own, members = _own(truth, margins.shape[1]), margins.shape[2]
        with torch.no_grad():
            backers = (margins > _CLEARANCE).sum(2).masked_fill(own, 0).amax(1)
            leads = backers > ((margins > -_CLEARANCE).sum(2) * own).sum(1)
            rival = margins.clamp(max=0).sum(2).masked_fill(own, -torch.inf).argmax(1)
        towards = margins[torch.arange(len(rival)), rival]
        # The members that are hardest to turn are left out, as far as the threshold allows.
        value = functional.logsigmoid(towards.topk(self.needed).values).sum(1)
        merit = backers + members * leads + 1 / (2 - value)
        return Progress(value, merit, leads & (backers >= self.needed))


class Codeword(Quorum):
    """Outputs are `(rows, members, 1)` logits, of which those above `cut` are a 1."""

    signs: Tensor

    def __init__(self, codewords: np.ndarray, cut: float, correct: int) -> None:
        super().__init__(codewords.shape[1] - correct)
        self.cut = cut
        self.register_buffer("signs", 2 * torch.tensor(codewords, dtype=torch.float32) - 1)

    def margins(self, outputs: Tensor) -> Tensor:
        return (outputs.mT - self.cut) * self.signs


class Votes(Quorum):
    """Outputs are `(rows, members, classes)` logits."""

    def margins(self, outputs: Tensor) -> Tensor:
        logits = outputs.mT
        first, winner = logits.max(1, keepdim=True)
        second = logits.scatter(1, winner, -_FAR).max(1, keepdim=True).values
        return (logits - first).scatter(1, winner, first - second)


def _own(truth: Tensor, classes: int) -> Tensor:
    return truth[:, None] == torch.arange(classes, device=truth.device)
