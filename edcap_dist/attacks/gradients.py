"""A differentiable form of each kind of model, joined to the goal that suits it."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from edcap_dist.attacks import goals
from edcap_dist.attacks.graphs import GraphModule, Tabulated
from edcap_dist.attacks.members import Members
from edcap_dist.attacks.victim import Victim
from edcap_dist.classifiers.ccat import CCAT
from edcap_dist.classifiers.ensemble import Ensemble
from edcap_dist.classifiers.gated import GatedClassifier
from edcap_dist.classifiers.mlp import MLP
from edcap_dist.classifiers.neural import MemberClassifier
from edcap_dist.classifiers.rmaggnet import RMAggNet
from edcap_dist.core.errors import InputError
from edcap_dist.graph import nodes
from edcap_dist.graph.features import Features
from edcap_dist.lowering.blocks.basics import NotLowered
from edcap_dist.lowering.blocks.columns import AxisTracer, Columns
from edcap_dist.lowering.calling.labellers import call
from edcap_dist.lowering.lower import lower, ranking
from edcap_dist.lowering.protocol import Guarded
from edcap_dist.lowering.pytorch.devices import cudnn_unless, deciding_on, is_recurrent, move
from edcap_dist.lowering.pytorch.network import TorchNetwork
from edcap_dist.lowering.scikit.transformers import transformed

# A lowered model holds about this many numbers at once.
_GRAPH_VALUES = 1 << 22
# On the CPU, the activations of an image network are fastest, and fit in memory, a few rows at a time.
_MODULE_ROWS, _GPU_ROWS, _ALL_ROWS = 64, 250, 1 << 30

_DECODER_LAYERS, _DECODER_ROWS, _DECODER_EPOCHS, _DECODER_NOISE = (32, 64), 8192, 10, 0.3


class Assessment(NamedTuple):
    """How each row fares, as in `goals.Progress`, and its gradient."""

    merit: Tensor
    done: Tensor
    gradient: Tensor  # of no use once all of the search has elapsed


@dataclass(frozen=True)
class Differentiable:
    """A model with a goal. `outputs` takes `(rows, features)` unit points, and gives what `goal` takes."""

    outputs: nn.Module
    goal: goals.Goal
    exact: bool  # whether a row that meets the goal surely fools the real classifier
    can_use_gpu: bool
    rows_at_once: int = _ALL_ROWS
    rough: nn.Module | None = None  # faster than `outputs`, and good enough to steer by
    device: str = "cpu"

    def on(self, device: str) -> Self:
        if device == "cpu" or not self.can_use_gpu:
            return self
        outputs, goal = move(copy.deepcopy(self.outputs), device), copy.deepcopy(self.goal).to(device)
        return replace(self, outputs=outputs, goal=goal, rows_at_once=_GPU_ROWS, rough=None, device=device)

    def assess(self, unit: Tensor, truth: Tensor, elapsed: float) -> Assessment:
        """Assesses rows once a share `elapsed` of the search is over. Only the exact form may call a row done."""
        found = self._assess(self.rough or self.outputs, unit, truth, elapsed)
        if self.rough and found.done.any():
            rows = found.done.nonzero()[:, 0]
            found.merit[rows], found.done[rows], _ = self._assess(self.outputs, unit[rows], truth[rows], 1)
        return found

    def _assess(self, outputs: nn.Module, unit: Tensor, truth: Tensor, elapsed: float) -> Assessment:
        parts, climbing = [], elapsed < 1
        for rows, labels in zip(unit.split(self.rows_at_once), truth.split(self.rows_at_once), strict=True):
            with torch.set_grad_enabled(climbing), deciding_on(unit.device), cudnn_unless(self._is_recurrent):
                rows = rows.detach().requires_grad_(climbing)
                value, merit, done, opening = self.goal(call(outputs, rows), labels)
                value = value if opening is None or elapsed >= 0.5 else opening
                if climbing and not value.requires_grad:
                    raise _no_gradients("its scores are cut off from its input")
                gradient = (
                    torch.autograd.grad(value.sum(), rows)[0].nan_to_num_(0, 0, 0) if climbing else rows
                )
            parts.append((merit.detach().double(), done & self.exact, gradient))
        return Assessment(*(parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))))

    @torch.no_grad()
    def answers(self, unit: np.ndarray) -> np.ndarray:
        rows = torch.tensor(unit, dtype=torch.float32, device=self.device).split(self.rows_at_once)
        with deciding_on(torch.device(self.device)):
            return torch.cat([self.outputs(each).argmax(1) for each in rows]).cpu().numpy()

    @cached_property
    def _is_recurrent(self) -> bool:
        return is_recurrent(self.outputs)


def differentiable(victim: Victim, objective: str, transfer: bool) -> Differentiable:
    try:
        form = _form(victim, objective)
    except NotLowered as reason:
        raise _no_gradients(str(reason)) from None
    # Against a surrogate or a confidence, a wider lead is always better, so the search never stops early.
    endless = transfer or victim.labeller.decoder.confidence is not None
    return replace(form, exact=form.exact and not endless)


def _no_gradients(reason: str) -> InputError:
    return InputError(
        f"PGD needs gradients, and this model has none, because {reason}. "
        "Use the method boundary or one-feature, or give a surrogate."
    )


def _form(victim: Victim, objective: str) -> Differentiable:
    if isinstance(victim.estimator, Guarded):
        return _of_guard(victim, objective)
    if isinstance(victim.estimator, GatedClassifier):
        return _of_gates(victim, objective)
    if isinstance(victim.estimator, MemberClassifier):
        return _of_members(victim, objective)
    return _of_scores(victim, objective)


def _own_inputs(victim: Victim, dtype: torch.dtype) -> tuple[Tabulated, list[GraphModule]]:
    """From unit points to what one of our classifiers sees. A table is enough, unless a Pipeline mixes columns."""
    model, tracer = victim.estimator, AxisTracer(victim.space.grid)
    given = transformed(Columns(victim.labeller.feed.at(tracer.cells), tracer), victim.steps)
    if isinstance(given, Columns):
        unit = tracer.input_for(model.member_inputs(given.table))
    else:
        unit = model.member_inputs_node(given)
    graph, features = tracer.joined(nodes.Graph(unit, 1))
    if isinstance(graph.scores, nodes.Input):
        return Tabulated(features, victim.space, dtype), []
    return Tabulated(features, victim.space, torch.float64), [GraphModule(graph.scores)]


def _margins(victim: Victim) -> tuple[nn.Sequential, bool]:
    """The gates' margins at the lowest recall that is asked for, and whether they are exact."""
    model, (table, mixing) = victim.estimator, _own_inputs(victim, torch.float64)
    model = model.at(min(victim.thresholds)) if victim.thresholds else model
    width = mixing[0].roots[0].width if mixing else len(table.scale)
    return nn.Sequential(table, *mixing, GraphModule(model.margins(nodes.Input(width)))), table.exact


def _of_guard(victim: Victim, objective: str) -> Differentiable:
    inner = _form(victim.unguarded(), objective)
    if objective == "paper":
        return inner
    gates, exact = _margins(victim)
    outputs, rough = Parallel(inner.outputs, gates), inner.rough and Parallel(inner.rough, gates)
    goal = goals.Passed(inner.goal)
    return Differentiable(outputs, goal, exact and inner.exact, False, inner.rows_at_once, rough)


def _of_gates(victim: Victim, objective: str) -> Differentiable:
    (outputs, exact), aware = _margins(victim), objective == "aware"
    goal = goals.Accepted(len(victim.classes)) if aware else goals.Misclassified()
    return Differentiable(outputs.append(ByClass(len(victim.classes), gated=aware)), goal, exact, False)


def _of_members(victim: Victim, objective: str) -> Differentiable:
    model, (table, mixing) = victim.estimator, _own_inputs(victim, torch.float32)
    inputs, members = (table, *mixing), Members(model.members_)
    if objective == "aware":
        goal = _aware_goal(model, victim.thresholds)
        head: nn.Module = nn.Identity() if isinstance(goal, goals.Quorum) else Mean()
    else:
        goal, head = goals.Misclassified(), _paper_head(model)
    # A vote of many hides their rounding. CCAT turns on fine differences.
    rounded = members.rounded() if len(model.members_) > 1 else None
    exact, rough = nn.Sequential(*inputs, members, head), rounded and nn.Sequential(*inputs, rounded, head)
    rows = _ALL_ROWS if model.members_[0].network.is_dense else _MODULE_ROWS
    return Differentiable(exact, goal, table.exact, not mixing, rows, rough)


def _of_scores(victim: Victim, objective: str) -> Differentiable:
    classes, own = len(victim.classes), victim.labeller
    if isinstance(victim.model, TorchNetwork):
        axes = own.feed.order
        features = Features(tuple(axes), tuple(victim.space.grid.axes[axis].centres for axis in axes))
        scores: nn.Module = ModuleScores(victim)
        width, rows = int(own.decoder.score_labels.max()) + 1, _MODULE_ROWS
    else:
        unsure = replace(own, decoder=replace(own.decoder, confidence=None))
        lowered, _ = lower(victim.model, unsure, victim.space.grid, victim.probes)
        features, scores = lowered.features, GraphModule(ranking(lowered.graph.scores))
        width = lowered.graph.scores.width
        rows = max(1, _GRAPH_VALUES // sum(node.width for node in lowered.graph.nodes))
    table = Tabulated(features, victim.space, torch.float64)
    goal: goals.Goal = goals.Misclassified()
    if objective == "aware":
        goal = goals.Accepted(classes) if width > classes else goals.Confident(0.0)
    can_use_gpu = not isinstance(scores, GraphModule)
    return Differentiable(nn.Sequential(table, scores), goal, table.exact, can_use_gpu, rows)


def _paper_head(model: MemberClassifier) -> nn.Module:
    """From the members' outputs to a score for each class, with no thought of rejection."""
    if isinstance(model, RMAggNet):
        return nn.Sequential(nn.Sigmoid(), Members(learned_decoder(model).members_), nn.Flatten())
    return Mean()


def _aware_goal(model: MemberClassifier, thresholds: Sequence[float]) -> goals.Goal:
    """A wrong answer at the strictest of the thresholds, or else at the model's own."""
    if isinstance(model, RMAggNet):
        correct = model.at(min(thresholds)).corrected_bits if thresholds else model.corrected_bits
        return goals.Codeword(model.codewords_, model.cut, correct)
    if isinstance(model, Ensemble) and len(model.members_) > 1:
        needed = model.at(max(thresholds, default=model.agreement)).needed_votes
        return goals.Votes(max(needed, len(model.members_) // 2 + 1))
    return goals.Confident(max(thresholds, default=model.confidence) if isinstance(model, CCAT) else 0.0)


def learned_decoder(model: RMAggNet) -> MLP:
    """A small network that takes the place of the Hamming step, trained on noisy codewords."""
    random, classes = np.random.default_rng(0), np.arange(_DECODER_ROWS) % len(model.classes_)
    words = model.codewords_[classes].astype(np.float64)
    flipped = random.random(words.shape) < model.code_.correctable / (2 * words.shape[1])
    # Clipped, the words span 0 to 1, so the network's own scaling of its inputs changes nothing.
    noisy = (abs(words - flipped) + random.normal(0, _DECODER_NOISE, words.shape)).clip(0, 1)
    decoder = MLP(layers=_DECODER_LAYERS, epochs=_DECODER_EPOCHS, batch_size=256, device="cpu")
    return decoder.fit(noisy, classes)


class ModuleScores(nn.Module):
    """A user's module, with its scores as logits in the order of the classes."""

    def __init__(self, victim: Victim) -> None:
        super().__init__()
        replica, decoder = victim.model, victim.labeller.decoder
        self.module, self.dtype, self.shape = replica.module, replica.dtype, replica.row_shape
        self.threshold, self.order = decoder.threshold, np.argsort(decoder.score_labels).tolist()
        sample = replica(victim.labeller.feed.at(victim.probes))
        several = sample.ndim == 2 and sample.shape[1] > 1
        self.gives_probabilities = several and sample.min() >= 0 and np.allclose(sample.sum(1), 1, 1e-2)

    def forward(self, points: Tensor) -> Tensor:
        scores = self.module(points.to(self.dtype).reshape(len(points), *self.shape))
        scores = scores.reshape(len(points), -1).double()
        if self.gives_probabilities:
            scores = (scores + 1e-300).log()
        if self.threshold is not None:
            scores = torch.cat([torch.full_like(scores, self.threshold), scores], 1)
        if scores.shape[1] != len(self.order):
            raise _no_gradients("it gives labels, not scores")
        return scores[:, self.order]


class ByClass(nn.Module):
    """Reorders EnAE's margins: the classes' and then, if `gated`, a 0 for "reject" and the common member's."""

    def __init__(self, classes: int, gated: bool) -> None:
        super().__init__()
        self.classes, self.gated = classes, gated

    def forward(self, margins: Tensor) -> Tensor:
        common, by_class, logits = margins.tensor_split([1, 1 + self.classes], 1)
        if logits.shape[1]:
            # A referee ranks the classes, and its choice is accepted by the widest margin of any.
            by_class = logits - logits.amax(1, keepdim=True) + by_class.amax(1, keepdim=True)
        return torch.cat([by_class, torch.zeros_like(common), common], 1) if self.gated else by_class


class Parallel(nn.Module):
    def __init__(self, first: nn.Module, second: nn.Module) -> None:
        super().__init__()
        self.first, self.second = first, second

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.first(inputs), self.second(inputs)


class Mean(nn.Module):
    def forward(self, outputs: Tensor) -> Tensor:
        return outputs.mean(1)
