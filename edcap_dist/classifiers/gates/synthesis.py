"""Fitting gates, by the synthesis loop: try several starts, keep each class's tightest, and calibrate them together.

Every start is also fitted without each fold of the rows, so the threshold is cross-conformal: it rests on rows
that a gate has not seen.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Any, NamedTuple, get_args

import numpy as np
from scipy.special import logsumexp, ndtri

from edcap_dist.classifiers.gates.coordinates import (
    Whitening,
    choose_log_transform,
    fit_whitenings,
    identity_transform,
    rounding_variance,
)
from edcap_dist.classifiers.gates.detectors import fit_detectors
from edcap_dist.classifiers.gates.fitted import Body, Gate, Gates
from edcap_dist.classifiers.members.plan import (
    ActivationName,
    Architecture,
    FittedMember,
    Member,
    rows_by_class,
)
from edcap_dist.classifiers.parameters import GateName
from edcap_dist.classifiers.training import FitContext, TrainingSettings
from edcap_dist.core.errors import InputError
from edcap_dist.graph import nodes, reference
from edcap_dist.lowering.calling.adapters import detector_labels

# The noise on the rows of the first and the last start, as a share of the cloud's radius. Less fits finer shapes.
_BLURS = 0.8, 0.1
_STEPS, _LEARNING_RATE = 200, 0.03
# The default number of starts falls from the most to one where the networks would have more inputs than this in all.
_MOST_STARTS, _AFFORDABLE_INPUTS = 4, 1280
# A smaller class cannot show a shape, and its gate stays Gaussian.
_FEWEST_ROWS = 8

# More rows than these add time and nothing else: for a class's whitening, for its model, and to calibrate on.
_WHITENING_ROWS, _WHITENING_VALUES, _BODY_ROWS, _HELD_OUT_ROWS = 8192, 1 << 21, 1024, 4000
# In setting a class's spread, the mean of all classes counts for so many of its own held-out rows.
_BORROWED_ROWS = 15
# Later starts fit finer shapes and win more often by luck, so each must be tighter by about this share.
_CAUTION = 0.15
# A stray value lies so many times the span of the middle 80% from its centre.
_STRAY_SPANS = 5

_POINTS, _FEWEST_INSIDE = 2048, 256
# The sample reaches this many times as far from the mean as nearly all of the rows.
_REACH = 1.5


@dataclass(frozen=True)
class GateType:
    """How to fit many sets of rows at once, each of which comes in its own whitened coordinates."""

    # From the sets of rows and the class that each is of, to a body for each set: one such list for each start.
    fit: Callable[[Sequence[np.ndarray], Sequence[int]], list[list[Body]]]
    folds: int
    sees_rest: bool = True  # whether it gets the distance from the principal axes, where there is one


@dataclass(frozen=True)
class Autoencoders:
    """Fits auto-encoders, which learn to reconstruct their rows and not the negatives scattered around them."""

    settings: TrainingSettings
    context: FitContext
    # The hidden widths for each class, or none for the default.
    layers: Sequence[tuple[int, ...]] = ()
    activation: ActivationName = "tanh"
    starts: int | None = None

    def __call__(self, sets: Sequence[np.ndarray], owners: Sequence[int]) -> list[list[Body]]:
        width = sets[0].shape[1]
        starts = self.starts or int(np.clip(_AFFORDABLE_INPUTS // (len(sets) * width), 1, _MOST_STARTS))
        # Evenly between the ends, so that a lone start is a moderate one.
        blurs = np.geomspace(*_BLURS, 2 * starts + 1)[1::2] if starts < 3 else np.geomspace(*_BLURS, starts)
        usual = (int(np.clip(2 * width, 12, 32)),)
        layers = [self.layers[owner] if self.layers else usual for owner in owners]
        networks = [Architecture("dense", (width,), width, hidden, self.activation) for hidden in layers]
        members = [
            Member(network, only_class=index, blur=blur)
            for blur in blurs.tolist()
            for index, network in enumerate(networks)
        ]
        inputs, labels = np.vstack(sets, dtype=np.float32), np.arange(len(sets)).repeat([*map(len, sets)])
        seed = self.context.seed
        training = self.settings.plan(inputs, labels, members, "contrast", seed, _STEPS, _LEARNING_RATE)
        fitted: list[Body] = [*self.context.train(training, self.settings.device)]
        return [fitted[start : start + len(sets)] for start in range(0, len(fitted), len(sets))]


def check_gate_type(name: str, value: Any, names: Any = GateName) -> None:
    named = isinstance(value, str) and value in get_args(names)
    if not named and detector_labels(value) is None:
        choices = ", ".join(map(repr, get_args(names)))
        raise InputError(
            f"{name} cannot be {value!r}. Expected {choices} or an outlier detector of scikit-learn or PyOD."
        )
    if not named and not hasattr(value, "decision_function"):
        raise InputError(
            f"{name} needs a decision_function for new rows. LocalOutlierFactor has one with novelty=True."
        )


def gate_type(wanted: Any, autoencoders: Autoencoders) -> GateType:
    if wanted == "gaussian":
        return GateType(lambda sets, _: [[None] * len(sets)], folds=10)
    if wanted == "autoencoder":
        return GateType(autoencoders, folds=4, sees_rest=False)
    templates = [wanted]
    if wanted == "svm":
        from sklearn.svm import OneClassSVM

        templates = [OneClassSVM(gamma=gamma, nu=0.25) for gamma in (0.1, 1.0, 6.0)]
    seed = autoencoders.context.seed
    return GateType(lambda sets, _: [[*fit_detectors(t, sets, seed)] for t in templates], folds=5)


class RadialSample:
    """An importance sample of the volume that a gate accepts, to which its Excess on any grid is proportional.

    The points lie at even distances from a class's mean, in random directions.
    In many dimensions a grid, or points drawn evenly from the box, would all miss a tight gate.
    """

    def __init__(
        self, whitening: Whitening, rows: np.ndarray, box: np.ndarray, random: np.random.Generator
    ) -> None:
        axes = whitening.axes.shape[1]
        directions = random.normal(size=(_POINTS, axes))
        radii = (np.arange(_POINTS) + 0.5) / _POINTS
        along = whitening.coordinates(rows)[:, :axes]
        reach = _REACH * np.quantile(np.linalg.norm(along, axis=1), 0.99)
        directions *= (reach * radii / np.linalg.norm(directions, axis=1))[:, None]
        # Away from the principal axes, the points lie where rows do.
        aside = rows - (along * whitening.spreads[:axes]) @ whitening.axes.T
        points = (
            aside[np.arange(_POINTS) % len(rows)] + (directions * whitening.spreads[:axes]) @ whitening.axes.T
        )
        inside = ((box[0] <= points) & (points <= box[1])).all(axis=1)
        # With many features nearly every point leaves the box somewhere, and the box is then no guide.
        kept = inside if inside.sum() >= _FEWEST_INSIDE else slice(None)
        self.points, self._log_weights = points[kept], (axes - 1) * np.log(radii[kept])

    def log_volume(self, accepted: np.ndarray) -> float:
        """The accepted volume's logarithm, up to a constant. A gate that accepts no point is broken, not tight."""
        return float(logsumexp(self._log_weights[accepted])) if accepted.any() else np.inf


@dataclass(frozen=True)
class _Fold:
    """One split of the rows. Each list has an entry for each gate."""

    kept: list[np.ndarray]
    held_out: list[np.ndarray]
    whitenings: list[Whitening]


class HeldOut(NamedTuple):
    """Rows as they were scored by gates that were fitted without them."""

    inputs: np.ndarray  # (rows, inputs) after the logarithmic scale
    labels: np.ndarray  # (rows,)
    strangeness: np.ndarray  # (rows, classes)


@dataclass(frozen=True)
class Synthesis:
    """The settings of the loop, which `run` carries out."""

    gate_type: GateType
    recall: float  # at which the starts are compared
    common: bool  # whether a first gate is for all rows, and must accept a row too
    log_scale: bool
    seed: int

    def run(self, points: np.ndarray, labels: np.ndarray, unit: nodes.Node) -> tuple[Gates, HeldOut]:
        random = np.random.default_rng(self.seed)
        groups = _groups(points, labels, unit, random)
        [[zeros]] = reference.evaluate(np.zeros((1, points.shape[1])), unit)
        log_transform = (
            choose_log_transform(groups, zeros) if self.log_scale else identity_transform(unit.width)
        )
        groups = [log_transform.apply(rows) for rows in groups]
        *folds, whole = self._folds(groups, rounding_variance(_mixed(groups), zeros))
        *by_fold, final = self._starts([*folds, whole])
        box = log_transform.apply(np.array([np.zeros(unit.width), np.ones(unit.width)]))

        chosen, own = [], []
        for index, starts in enumerate(final):
            tried = [(gates[index], fold.held_out[index]) for gates, fold in zip(by_fold, folds, strict=True)]
            # For each start, the strangeness of its class's rows while they were held out.
            unseen = np.hstack([[twin.strangeness(rows) for twin in twins] for twins, rows in tried])
            start = 0
            if min(unseen.shape) > 1:
                sample = RadialSample(whole.whitenings[index], whole.kept[index], box, random)
                start = self._tightest(starts, unseen, sample)
            chosen.append(start)
            own.append(unseen[start])
        spreads = self._spreads(own)
        if min(spreads) <= 0:  # Dividing by it would turn the gate inside out.
            raise InputError("The detector finds new rows far more usual than its own. Choose another.")

        def settled(gates: list[list[Gate]]) -> tuple[Gate, ...]:
            picked = (starts[start] for starts, start in zip(gates, chosen, strict=True))
            return tuple(replace(g, spread=g.spread * s) for g, s in zip(picked, spreads, strict=True))

        scored = [self._scored(settled(gates), fold) for gates, fold in zip(by_fold, folds, strict=True)]
        inputs, classes, values = map(np.concatenate, zip(*scored, strict=True))
        # The level from which the gates together accept each row.
        nearest = values[:, self.common :].min(axis=1)
        levels = np.sort(np.maximum(values[:, 0], nearest) if self.common else nearest)
        return Gates(log_transform, settled(final), levels), HeldOut(
            inputs, classes, values[:, self.common :]
        )

    def _folds(self, groups: list[np.ndarray], rounding: np.ndarray) -> list[_Fold]:
        """As many folds as give enough held-out rows, and then one that keeps all rows."""
        sizes, parts = np.array([len(rows) for rows in groups]), self.gate_type.folds
        parts = max(parts, ceil(sizes.sum() / _HELD_OUT_ROWS))
        numbers = np.split(np.arange(sizes.sum()) % parts, sizes.cumsum()[:-1])
        # The numbers run on from class to class, and a class's only row is never held out.
        numbers = [each if len(each) > 1 else np.array([-1]) for each in numbers]
        count = min(parts, ceil(_HELD_OUT_ROWS / 2 * parts / sizes.sum()))
        usual, folds = [~_strays(rows) for rows in groups], []
        for number in [*range(count), parts]:
            kept = [
                rows[(each != number) & ok] for rows, each, ok in zip(groups, numbers, usual, strict=True)
            ]
            held_out = [rows[each == number] for rows, each in zip(groups, numbers, strict=True)]
            whitenings = fit_whitenings(kept, rounding)
            if self.common:
                kept, held_out = [_mixed(kept), *kept], [np.vstack(held_out), *held_out]
                whitenings = fit_whitenings(kept[:1], rounding) + whitenings
            folds.append(_Fold(kept, held_out, whitenings))
        return folds

    def _starts(self, folds: list[_Fold]) -> list[list[list[Gate]]]:
        """The candidate gates, by fold, gate and start."""
        gates = [[[Gate(whitening, None)] for whitening in fold.whitenings] for fold in folds]
        large = [index for index, rows in enumerate(folds[-1].kept) if len(rows) >= _FEWEST_ROWS]
        places = [(number, index) for number in range(len(folds)) for index in large]
        if not places:
            return gates
        rows = [folds[number].kept[index][:_BODY_ROWS] for number, index in places]
        whitenings = [folds[number].whitenings[index] for number, index in places]
        width = None if self.gate_type.sees_rest else whitenings[0].axes.shape[1]
        sets = [
            whitening.coordinates(each)[:, :width] for whitening, each in zip(whitenings, rows, strict=True)
        ]
        bodies = zip(*self.gate_type.fit(sets, [index for _, index in places]), strict=True)
        for (number, index), whitening, seen, starts in zip(places, whitenings, rows, bodies, strict=True):
            gates[number][index] = [_in_distances(Gate(whitening, body), seen) for body in starts]
        return gates

    def _tightest(self, starts: Sequence[Gate], unseen: np.ndarray, sample: RadialSample) -> int:
        """The start that accepts the least volume once it is widened to reach the recall."""
        # The quantile of a few dozen rows would pick the luckiest start, so it is taken from their moments.
        levels = unseen.mean(axis=1) + ndtri(self.recall) * unseen.std(axis=1)
        accepted = (g.strangeness(sample.points) <= level for g, level in zip(starts, levels, strict=True))
        return int(np.argmin([sample.log_volume(each) + _CAUTION * n for n, each in enumerate(accepted)]))

    def _spreads(self, own: list[np.ndarray]) -> list[float]:
        """What makes each gate's held-out rows 1 on average. A stray row counts as no more than thrice the median."""
        capped = [np.minimum(each, 3 * np.median(each)) if len(each) else each for each in own]
        by_class = np.concatenate(capped[self.common :])
        usual = by_class.mean() if by_class.sum() > 0 else 1.0
        return [
            float((each.sum() + _BORROWED_ROWS * usual) / (len(each) + _BORROWED_ROWS)) for each in capped
        ]

    def _scored(self, gates: Sequence[Gate], fold: _Fold) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The fold's held-out rows, their classes, and their strangeness to each gate."""
        groups = fold.held_out[self.common :]
        rows, classes = np.vstack(groups), np.arange(len(groups)).repeat([*map(len, groups)])
        return rows, classes, np.column_stack([gate.strangeness(rows) for gate in gates])


def _groups(
    points: np.ndarray, labels: np.ndarray, unit: nodes.Node, random: np.random.Generator
) -> list[np.ndarray]:
    """Each class's unit inputs, shuffled, and no more of them than its whitening needs."""
    by_class = map(random.permutation, rows_by_class(labels))
    most = int(np.clip(_WHITENING_VALUES // unit.width, _BODY_ROWS // 2, _WHITENING_ROWS))
    return [reference.evaluate(points[rows[:most]], unit)[0] for rows in by_class]


def _strays(rows: np.ndarray) -> np.ndarray:
    """The very few rows, such as mistyped ones, that would stretch a gate far along one feature."""
    low, high = np.quantile(rows, [0.1, 0.9], axis=0, method="nearest")
    far = (abs(rows - (low + high) / 2) > _STRAY_SPANS * (high - low)) & (high > low)
    strays = far[:, far.sum(axis=0) <= max(1, len(rows) // 100)].any(axis=1)
    return strays & (strays.mean() <= 0.1)


def _mixed(groups: Sequence[np.ndarray]) -> np.ndarray:
    """Rows of all groups, in an order that gives any first part of them each group's share."""
    places = np.concatenate([(np.arange(len(rows)) + 0.5) / len(rows) for rows in groups])
    return np.vstack(groups)[places.argsort(kind="stable")[:_WHITENING_ROWS]]


def _in_distances(gate: Gate, rows: np.ndarray) -> Gate:
    """An auto-encoder's errors on the scale of the Gaussian's, so that classes and folds can be pooled."""
    if not isinstance(gate.body, FittedMember):
        return gate
    error, distance = gate.strangeness(rows).mean(), Gate(gate.frame, None).strangeness(rows).mean()
    if min(error, distance) < 1e-6:  # All its rows are the same.
        return Gate(gate.frame, None)
    return replace(gate, spread=float(error / distance))
