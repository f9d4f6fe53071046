"""What is to be trained and what comes of it, as plain data that needs no torch."""

from dataclasses import dataclass, field
from functools import cached_property
from math import ceil, cos, pi
from typing import Any, Literal

import numpy as np

from edcap_dist.graph import nodes

ActivationName = Literal["tanh", "sigmoid", "relu", "leaky_relu", "elu", "silu"]
NetworkName = Literal["dense", "mnist", "cifar10", "resnet18"]
LossName = Literal["reconstruction", "contrast", "bit", "cross_entropy", "calibrated"]
Decay = Literal["cosine", "none"]
Device = Literal["auto", "cpu", "cuda"]
Arrays = dict[str, np.ndarray]

ACTIVATION_ARGUMENTS: dict[str, tuple[float, ...]] = {"leaky_relu": (0.01,)}
_STAND_IN_ROWS = 512


@dataclass(frozen=True)
class Architecture:
    """The shape of a member's network."""

    # A `NetworkName`, a torch module to copy, or a function from (input_shape, outputs) to a module.
    kind: Any
    input_shape: tuple[int, ...]
    outputs: int
    # The rest describes dense networks only.
    hidden: tuple[int, ...] = ()
    activation: ActivationName = "relu"
    dropout: float = 0.0

    @property
    def is_dense(self) -> bool:
        return self.is_built_in and self.kind == "dense"

    @property
    def is_built_in(self) -> bool:
        return isinstance(self.kind, str)

    @property
    def layer_shapes(self) -> list[tuple[int, int]]:
        """The inputs and outputs of each layer of a dense network."""
        return list(zip((*self.input_shape, *self.hidden), (*self.hidden, self.outputs), strict=True))

    @property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of a dense network's arrays, by name."""
        shapes: dict[str, tuple[int, ...]] = {}
        for depth, (inputs, outputs) in enumerate(self.layer_shapes):
            shapes |= {f"weights{depth}": (outputs, inputs), f"bias{depth}": (outputs, 1)}
        return shapes


@dataclass(frozen=True)
class Member:
    """One network to train, and its task."""

    network: Architecture
    # What the member should answer for each class: a bit, or the index of an output. None for an auto-encoder.
    targets: tuple[int, ...] | None = None
    # The one class whose rows it sees, if not all.
    only_class: int | None = None
    # The size of the noise that the contrast loss adds to its rows.
    blur: float = 0.0


@dataclass(frozen=True)
class Adversary:
    """The attack that CCAT trains against. Lengths are shares of each feature's range."""

    epsilon: float
    steps: int
    step_size: float


@dataclass(frozen=True, eq=False)
class Training:
    """All that decides the weights of the members."""

    inputs: np.ndarray  # (rows, *input_shape), float32 in [0, 1]
    labels: np.ndarray  # (rows,) class indices
    held_out: np.ndarray  # (rows,) True for validation rows
    members: tuple[Member, ...]
    loss: LossName
    epochs: int
    batch_size: int
    learning_rate: float
    decay: Decay
    seed: int
    augment: bool = False
    adversary: Adversary | None = None

    @cached_property
    def most_rows(self) -> int:
        """The largest number of rows that any member trains on."""
        return max(len(self._rows[each.only_class][0]) for each in self.members)

    @property
    def steps_per_epoch(self) -> int:
        """The same for every member: one that sees fewer rows goes round them again."""
        return ceil(self.most_rows / self.batch_size)

    @property
    def member_epochs(self) -> int:
        return len(self.members) * self.epochs

    def rate_at(self, epoch: int) -> float:
        share = (1 + cos(pi * epoch / self.epochs)) / 2 if self.decay == "cosine" else 1
        return self.learning_rate * share

    def seed_of(self, index: int) -> int:
        """A member's own seed, which does not depend on the worker or on the members beside it."""
        return int(np.random.SeedSequence([self.seed, index]).generate_state(1)[0])

    def rows_of(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """A member's training and validation rows. Without the latter, a few of the former stand in."""
        return self._rows[self.members[index].only_class]

    @cached_property
    def _rows(self) -> dict[int | None, tuple[np.ndarray, np.ndarray]]:
        def split(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            training, validation = rows[~self.held_out[rows]], rows[self.held_out[rows]]
            stand_ins = training[:: len(training) // _STAND_IN_ROWS + 1]
            return training, validation if len(validation) else stand_ins

        seen: list[tuple[int | None, np.ndarray]] = [(None, np.arange(len(self.labels)))]
        return {name: split(rows) for name, rows in [*seen, *enumerate(rows_by_class(self.labels))]}

    def suits_a_gpu(self) -> bool:
        """Small dense members finish on the CPU before CUDA has started."""
        networks = [member.network for member in self.members]
        if not all(network.is_dense for network in networks):
            return True
        weights = sum(inputs * outputs for network in networks for inputs, outputs in network.layer_shapes)
        return weights * self.batch_size > 1 << 23


@dataclass(frozen=True, eq=False)
class Snapshot:
    """One member after `epoch` epochs."""

    epoch: int
    best_epoch: int
    best_loss: float
    best_weights: Arrays
    # Current weights, optimiser and random state. A finished member has none.
    resume: Arrays = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class FittedMember:
    network: Architecture
    weights: Arrays
    # The epoch after which the weights were kept, and the mean loss of its validation rows then.
    epoch: int
    loss: float

    def node(self, inputs: nodes.Node) -> nodes.Node:
        """A dense member's outputs as a node of a graph."""
        node, activation = inputs, self.network.activation
        for depth in range(len(self.network.layer_shapes)):
            if depth:
                node = nodes.Activation(node, activation, ACTIVATION_ARGUMENTS.get(activation, ()))
            weights = np.ascontiguousarray(self.weights[f"weights{depth}"].T, np.float64)
            node = nodes.Affine(node, weights, self.weights[f"bias{depth}"][:, 0].astype(np.float64))
        return node


def rows_by_class(labels: np.ndarray) -> list[np.ndarray]:
    return np.split(labels.argsort(kind="stable"), np.bincount(labels).cumsum()[:-1])
