"""The papers' decision rules as they state them, with no graph. Each gives class indices, and -1 to reject."""

from fractions import Fraction

import numpy as np
from scipy.special import expit, softmax

FUNCTIONS = {
    "tanh": np.tanh,
    "sigmoid": expit,
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x: np.maximum(x, 0.01 * x),
    "elu": lambda x: np.where(x > 0, x, np.exp(np.minimum(x, 0)) - 1),
    "silu": lambda x: x * expit(x),
}


def forward(member, unit):
    signal, layers = unit.T, len(member.weights) // 2
    for depth in range(layers):
        signal = member.weights[f"weights{depth}"].astype(float) @ signal + member.weights[f"bias{depth}"]
        signal = FUNCTIONS[member.network.activation](signal) if depth < layers - 1 else signal
    return signal.T


def outputs(model, unit):
    return [forward(member, unit) for member in model.members_]


def enae(model, unit):
    errors = np.array([np.linalg.norm(each - unit, axis=1) for each in outputs(model, unit)]).T
    accepted = errors <= model.thresholds_
    best = np.where(accepted, errors / model.thresholds_, np.inf)[:, 1:].argmin(axis=1)
    return np.where(accepted[:, 0] & accepted[:, 1:].any(axis=1), best, -1)


def rmaggnet(logits, codewords, tau, correct):
    bits = np.array([expit(each[:, 0]) > tau for each in logits])
    labels = np.full(bits.shape[1], -1)
    for index, word in enumerate(codewords):
        labels[(bits != word[:, None]).sum(axis=0) <= correct] = index
    return labels


def ensemble(logits, agreement):
    choices = np.array([each.argmax(axis=1) for each in logits])
    votes = np.array([(choices == index).sum(axis=0) for index in range(logits[0].shape[1])])
    share = Fraction(str(agreement))
    return np.where(
        votes.max(axis=0) * share.denominator >= share.numerator * len(logits), votes.argmax(axis=0), -1
    )


def ccat(logits, confidence):
    probabilities = softmax(logits[0], axis=1)
    return np.where(probabilities.max(axis=1) >= confidence, probabilities.argmax(axis=1), -1)
