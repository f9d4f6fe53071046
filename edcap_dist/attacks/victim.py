"""What is attacked: the box in which rows may move, and the real classifier, which judges every row."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from msgspec import structs

from edcap_dist.attacks.options import AttackOptions
from edcap_dist.classifiers.gated import GatedClassifier
from edcap_dist.classifiers.neural import MemberClassifier, ThresholdedClassifier
from edcap_dist.core import space
from edcap_dist.core.axis import Axis
from edcap_dist.core.errors import InputError
from edcap_dist.core.grid import FEW_VALUES, Grid, default_names
from edcap_dist.core.options import ScanOptions
from edcap_dist.lowering.calling.adapters import own_labeller
from edcap_dist.lowering.calling.inputs import feed_for
from edcap_dist.lowering.calling.labellers import call
from edcap_dist.lowering.calling.library import stages
from edcap_dist.lowering.guarded import behind_gates
from edcap_dist.lowering.lower import wrapped

# Gradients through a pipeline's column-by-column steps follow them in so many straight pieces.
_CELLS = 32

_PROBES = 32
_CONFIDENCES = [tenths / 10 for tenths in range(10, -1, -1)]
_RECALLS = (0.8, 0.9, 0.95, 0.99)


class AttackSpace(space.Space):
    """Where rows may move.

    Text, categories and features with a few whole values have levels, as in a scan, and stay as they are.
    So does a missing value.

    bounds: (low, high) for all features or for each, in place of their ranges. All numbers then move.
    pixels: all features share one range.
    """

    def __init__(self, table: pd.DataFrame, bounds: Sequence[Any] | None, pixels: bool) -> None:
        # Whether values outside the box are impossible, and not just unseen.
        self.is_closed = pixels or bounds is not None
        if pixels and bounds is None:
            bounds = [np.nanmin(table.to_numpy()), np.nanmax(table.to_numpy())]
        super().__init__(Grid.from_axes(_axes(table, bounds)), table)

    def points(self, table: pd.DataFrame) -> np.ndarray:
        points = super().points(table)
        for row, column in np.argwhere(self.outside(points))[:1]:
            name, value = self.grid.names[column], table.iloc[row, column]
            raise InputError(
                f"Row {row} (counting from 0) has {name} = {value}, which is outside the bounds."
            )
        return points

    def moved(self, points: np.ndarray, changes: np.ndarray) -> np.ndarray:
        """The points after changes in shares of each range, kept in the box."""
        return (points + changes * (self.span * self.free)).clip(self.low, self.high)

    def changes(self, points: np.ndarray, moved: np.ndarray) -> np.ndarray:
        """In shares of each range. A value that is missing on either side has none."""
        changes = (moved - points) / self.span
        return np.where(np.isnan(changes), 0, changes) if self.missing.any() else changes

    def movable(self, points: np.ndarray) -> np.ndarray:
        return self.free & ~np.isnan(points)

    def room(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and the highest changes that keep the points in the box."""
        unit, movable = self.unit(points), self.movable(points)
        return np.where(movable, -unit, 0), np.where(movable, 1 - unit, 0)

    @property
    def rounding(self) -> np.ndarray:
        """`(1, features)`: how far float64 can put a moved point from where it was meant to be."""
        return 2 * np.spacing(np.maximum(abs(self.low), abs(self.high)))[None] / self.span


def _axes(table: pd.DataFrame, bounds: Sequence[Any] | None) -> list[Axis]:
    if bounds is None:
        axes = Grid.from_data(table, FEW_VALUES).axes
        return [
            Axis.between(axis.name, (axis.low, axis.high), _CELLS).with_missing(axis.missing)
            if axis.levels is None
            else axis
            for axis in axes
        ]
    pairs = list(bounds) if all(map(np.ndim, bounds)) else [bounds] * table.shape[1]
    if len(pairs) != table.shape[1]:
        raise InputError(f"bounds has {len(pairs)} pairs, but there are {table.shape[1]} features.")
    named = all(isinstance(name, str) for name in table.columns)
    names = list(table.columns) if named else default_names(len(pairs))
    return [
        Axis.between(name, pair, _CELLS).with_missing(column.hasnans)
        if column.dtype.kind in "iuf"
        else replace(Grid.from_data(column.to_frame(), 1).axes[0], name=name)
        for name, pair, (_, column) in zip(names, pairs, table.items(), strict=True)
    ]


class Victim:
    """An attacked model. Its answers are indices into `classes`, and the number of classes means "rejected"."""

    def __init__(
        self,
        model: Any,
        space: AttackSpace,
        X: pd.DataFrame,
        y: Any,
        options: AttackOptions,
        reading: ScanOptions,
    ) -> None:
        self.space, self.model = space, wrapped(model, reading.input_shape)
        *self.steps, self.estimator = stages(self.model)
        # The values that a sweep goes through. Any model with probabilities has a confidence to sweep.
        self.thresholds: Sequence[float] = options.thresholds or ()
        if isinstance(self.estimator, ThresholdedClassifier):
            sweeps = options.sweep or options.thresholds is not None
            self.thresholds = self.estimator.swept(options.thresholds) if sweeps else ()
        elif isinstance(self.estimator, GatedClassifier):
            self.thresholds = _recalls(self.estimator, options)
        elif options.thresholds or (options.sweep and reading.confidence is not None):
            self.thresholds = options.thresholds or _CONFIDENCES
            if not 0 <= min(self.thresholds) <= max(self.thresholds) <= 1:
                raise InputError("This model's thresholds are confidences, from 0 to 1.")
            if reading.confidence is None:
                reading = structs.replace(reading, confidence=0.0)
        self.probes = space.grid.sample(_PROBES)
        self.labeller = own_labeller(
            self.model, feed_for(self.model, space.grid, X), self.probes, y, reading, reading.classes
        )
        self.classes = self.labeller.decoder.classes

    @property
    def thread_safe(self) -> bool:
        """Whether threads may share the model, which is known only of our own dense classifiers."""
        return isinstance(self.model, MemberClassifier) and self.model.members_[0].network.is_dense

    def on(self, device: str) -> Self:
        moved = copy.copy(self)
        moved.labeller = self.labeller.on(device)
        return moved

    def unguarded(self) -> Self:
        """The model behind a guard's gates, at its own threshold."""
        inner = copy.copy(self)
        inner.model, inner.labeller = behind_gates(self.model, self.labeller)
        (*inner.steps, inner.estimator), inner.thresholds = stages(inner.model), ()
        return inner

    def truth(self, y: pd.Series | None, rows: int) -> np.ndarray:
        """The class index of each row. Rows without labels belong to no class."""
        if y is None:
            return np.full(rows, len(self.classes))
        return self.labeller.decoder.index(np.asarray(y), "There is a row with the label")

    def answers(self, points: np.ndarray) -> np.ndarray:
        """`(rows,)`, at the model's own threshold."""
        return self.labeller.label_rows(self.space.table(points))

    def sweep(self, points: np.ndarray) -> np.ndarray:
        """`(thresholds, rows)`; one line if there is no sweep."""
        if not self.thresholds:
            return self.answers(points)[None]
        table, own = self.space.table(points), self.labeller
        if not isinstance(self.estimator, ThresholdedClassifier | GatedClassifier):
            decoders = [replace(own.decoder, confidence=each) for each in self.thresholds]
            return np.stack([replace(own, decoder=decoder).label_rows(table) for decoder in decoders])
        rows = own.feed.rows(table)
        for step in self.steps:
            rows = call(step.transform, rows)
        if isinstance(self.estimator, ThresholdedClassifier):
            return self.estimator.answers(rows, self.thresholds)
        models = map(self.estimator.at, self.thresholds)
        return np.stack([own.decoder.decode(call(model.predict, rows), len(points)) for model in models])


def _recalls(model: GatedClassifier, options: AttackOptions) -> Sequence[float]:
    if model.is_calibrated:
        usual = sorted({*_RECALLS, model.recall}) if options.sweep else []
        return [model.at(each).recall for each in options.thresholds or usual]
    if options.thresholds:
        raise InputError(
            "This model's gates lie at its worst training rows, so it has no thresholds to sweep."
        )
    return ()
