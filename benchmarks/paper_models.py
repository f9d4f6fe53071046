"""The papers' decision rules, written out literally over stacked weights and without the package's graph.

The peers run these, and the tests use them as oracles.
"""

import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

import edcap_dist as ed

ACTIVATIONS = {"tanh": np.tanh, "relu": lambda x: np.maximum(x, 0), "sigmoid": lambda x: 1 / (1 + np.exp(-x))}


@dataclass
class PaperModel:
    kind: str  # "mlp", "enae", "rmaggnet" or "ensemble"
    weights: list  # for each layer, (members, inputs, outputs)
    biases: list  # for each layer, (members, outputs)
    activation: str
    low: np.ndarray
    span: np.ndarray
    constants: dict = field(default_factory=dict)

    def decide(self, unit, outputs, constants, arrays=np):
        """Class indices, and their number for "rejected", from `(members, n, outputs)`; numpy or torch."""
        if self.kind == "mlp":
            return outputs[0].argmax(1)
        if self.kind == "enae":
            ratios = arrays.sqrt(((outputs - unit) ** 2).sum(2)) / constants["thresholds"][:, None]
            accepted = (ratios[0] <= 1) & (arrays.amin(ratios[1:], 0) <= 1)
            return arrays.where(accepted, ratios[1:].argmin(0), len(ratios) - 1)
        if self.kind == "rmaggnet":
            codewords = constants["codewords"]
            signs = arrays.sign(outputs[:, :, 0].T)
            distances = (codewords.shape[1] - signs @ (2 * codewords - 1).T) / 2
            accepted = arrays.amin(distances, 1) <= constants["correct"]
            return arrays.where(accepted, distances.argmin(1), len(codewords))
        votes = (outputs.argmax(2)[:, :, None] == constants["classes"]).sum(0)
        return arrays.where(arrays.amax(votes, 1) >= constants["votes"], votes.argmax(1), outputs.shape[2])

    def __call__(self, points):
        """Float64 class indices at points in the user's units."""
        unit = values = (np.asarray(points, np.float64) - self.low) / self.span
        for depth, (weights, biases) in enumerate(zip(self.weights, self.biases, strict=True)):
            values = (ACTIVATIONS[self.activation](values) if depth else values) @ weights + biases[:, None]
        return self.decide(unit, values, self.constants)


def from_estimator(model):
    assert not getattr(model, "synthesis", False), "the paper's rule is that of EnAE(synthesis=False)"
    layers = range(len(model.members_[0].network.layer_shapes))
    weights = [np.stack([m.weights[f"weights{n}"].T for m in model.members_]).astype(float) for n in layers]
    biases = [np.stack([m.weights[f"bias{n}"][:, 0] for m in model.members_]).astype(float) for n in layers]
    constants = {
        "mlp": dict,
        "enae": lambda: {"thresholds": model.thresholds_},
        "rmaggnet": lambda: {"codewords": model.codewords_ * 1.0, "correct": np.array(model.correct * 1.0)},
        "ensemble": lambda: {
            "classes": np.arange(len(model.classes_)),
            "votes": np.array(math.ceil(model.agreement * model.n_members)),
        },
    }[model.kind]()
    return PaperModel(
        model.kind, weights, biases, model.activation, model.shift_, 1 / model.scale_, constants
    )


@dataclass
class Case:
    """One classifier, as the package takes it and as the papers write it, with its rows."""

    model: object
    paper: PaperModel
    X: np.ndarray
    y: np.ndarray

    def grid(self, cells):
        return ed.Grid(np.column_stack([self.paper.low, self.high]), cells)

    @property
    def high(self):
        return self.paper.low + self.paper.span


def load_seeds_model(path: Path) -> Case:
    """A network trained on Seeds, from an .npz of float64 weights, rows and the box."""
    stored = dict(np.load(path))
    layers = range(sum(name.startswith("W") for name in stored))
    kind = "enae" if "thresholds" in stored else "mlp"
    weights, biases = ([stored[f"{name}{n}"] for n in layers] for name in "Wb")
    if kind == "mlp":
        weights, biases = [each[None] for each in weights], [each[None] for each in biases]
    low, span = stored["x_min"], stored["x_max"] - stored["x_min"]
    constants = {"thresholds": stored["thresholds"]} if kind == "enae" else {}
    paper = PaperModel(kind, weights, biases, str(stored["activation"]), low, span, constants)
    X, y = stored["X_raw"][stored["train_idx"]], stored["y"][stored["train_idx"]]
    return Case(as_users_model(paper, np.unique(y)), paper, X, y)


def as_users_model(paper, classes):
    """An EnAE, or a float64 torch module, with these weights."""
    members = [
        [(weights[index], biases[index]) for weights, biases in zip(paper.weights, paper.biases, strict=True)]
        for index in range(len(paper.weights[0]))
    ]
    if paper.kind == "enae":
        bounds = np.column_stack([paper.low, paper.low + paper.span])
        return ed.EnAE.from_weights(members, paper.constants["thresholds"], bounds, classes, paper.activation)
    return Perceptron(members[0], paper)


class Perceptron(torch.nn.Module):
    def __init__(self, layers, paper):
        super().__init__()
        self.activation = getattr(torch, paper.activation)
        self.register_buffer("low", torch.tensor(paper.low))
        self.register_buffer("span", torch.tensor(paper.span))
        self.weights, self.biases = (
            torch.nn.ParameterList(map(torch.tensor, each)) for each in zip(*layers, strict=True)
        )

    def forward(self, points):
        values = (points - self.low) / self.span
        for depth, (weights, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            values = (self.activation(values) if depth else values) @ weights + bias
        return values
