"""Formulas for the steps that change each number smoothly, so that the file is right between the probes too."""

from collections.abc import Callable
from contextlib import suppress
from math import log
from operator import add, mul, sub, truediv
from typing import Any, Self

import numpy as np

from edcap_dist.classifiers.export.probes import Probes
from edcap_dist.classifiers.export.tensors import Tensor
from edcap_dist.core.grid import Grid
from edcap_dist.graph.features import Features
from edcap_dist.lowering.blocks.basics import NotLowered
from edcap_dist.lowering.blocks.columns import AxisTracer, Columns
from edcap_dist.lowering.calling.library import library_name
from edcap_dist.lowering.scikit.transformers import UNIONS, as_fitted, taking, transformed, union_parts

# Operations in order. Each is a function of a tensor and of numbers, which here are one for each column or for all.
Formula = list[tuple[Any, ...]]


class FormulaTracer(AxisTracer):
    """Knows the formula behind each numeric feature that a step has given, by its values at the probes."""

    def __init__(self, grid: Grid, probes: list[Probes]) -> None:
        super().__init__(grid)
        self._present = [each.present for each in probes]
        self._formulas: dict[tuple[int, bytes], Formula] = {
            self._key(axis, each.points): [] for axis, each in enumerate(probes) if each.levels is None
        }
        self.without_formula: list[str] = []

    def formula(self, axis: int, values: np.ndarray) -> Formula | None:
        return self._formulas.get(self._key(axis, values))

    def note(self, operations: Formula, given: Features, made: Features, sources: Any) -> None:
        """The step made its first features of these `sources` among the given ones."""
        for values, source in zip(made.values, sources, strict=False):
            axis = given.axes[source]
            earlier = self.formula(axis, given.values[source])
            if earlier is not None and len(values) == len(given.values[source]):
                own = [(f, *(x[source] if np.ndim(x) else x for x in numbers)) for f, *numbers in operations]
                self._formulas.setdefault(self._key(axis, values), earlier + own)

    def _key(self, axis: int, values: np.ndarray) -> tuple[int, bytes]:
        return axis, (values[: self._present[axis]] + 0.0).tobytes()


class FormulaColumns(Columns):
    """Columns that tell their tracer of each step that they pass, however deep it lies in the model."""

    tracer: FormulaTracer

    def through(self, transformer: Any) -> Self:
        name, result = library_name(transformer) or "", super().through(transformer)
        if name in UNIONS:
            for steps, columns, _ in union_parts(transformer):
                # A booster's own preparation has a function that only checks its columns.
                with suppress(NotLowered):
                    transformed(taking(as_fitted(self, transformer), columns), steps)
        elif name in _STEPS and (operations := _STEPS[name](transformer)):
            given, made = self.traced, result.traced
            if isinstance(given, Features) and isinstance(made, Features):
                self.tracer.note(operations, given, made, _sources(transformer, len(given.axes)))
        elif name in ("AdditiveChi2Sampler", "PowerTransformer", "QuantileTransformer", "SplineTransformer"):
            self.tracer.without_formula.append(name)
        return result


def _sources(step: Any, width: int) -> np.ndarray:
    """An imputer drops the columns for which it has no value."""
    statistics = getattr(step, "statistics_", np.zeros(width))
    return np.flatnonzero(~np.isnan(statistics.astype(np.float64)))


def _standardised(centre: Any, spread: Any) -> Formula:
    return [(sub, 0.0 if centre is None else centre), (truediv, 1.0 if spread is None else spread)]


def _standard(scaler: Any) -> Formula:
    return _standardised(scaler.mean_ if scaler.with_mean else None, scaler.scale_)


def _clipped(scaler: Any, low: float, high: float) -> Formula:
    return [(Tensor.maximum, low), (Tensor.minimum, high)] if getattr(scaler, "clip", False) else []


def _imputed(imputer: Any) -> Formula:
    """A missing value needs no formula, but a number that stands for one does."""
    marker = imputer.missing_values
    is_number = (
        isinstance(marker, int | float) and not np.isnan(marker) and imputer.statistics_.dtype != object
    )
    return [(_replaced, marker, imputer.statistics_)] if is_number else []


def _replaced(x: Tensor, marker: Any, value: Any) -> Tensor:
    return x.equals(marker).choose(value, x)


def _yeo_johnson(x: Tensor, power: np.ndarray) -> Tensor:
    negative, logarithm = x < 0, _log(abs(x) + 1)
    exponent = negative.choose(2 - power, power)
    size = (abs(exponent) < 1e-8).choose(logarithm, ((exponent * logarithm).op("Exp") - 1) / exponent)
    return negative.choose(size * -1, size)


def _power(step: Any) -> Formula:
    if step.method != "yeo-johnson":
        return []
    return [(_yeo_johnson, step.lambdas_), *(_standard(step._scaler) if step.standardize else [])]


def _log(x: Tensor) -> Tensor:
    return x.op("Log")


_FUNCTIONS: dict[Any, Formula] = {
    np.abs: [(abs,)],
    np.log: [(_log,)],
    np.log10: [(_log,), (truediv, log(10))],
    np.log1p: [(add, 1.0), (_log,)],
    np.log2: [(_log,), (truediv, log(2))],
    np.sqrt: [(lambda x: x.op("Sqrt"),)],
}
# Each takes the steps of the real one in the same order, so a tree behind a scaler compares the same bits.
_STEPS: dict[str, Callable[[Any], Formula | None]] = {
    "FunctionTransformer": lambda step: _FUNCTIONS.get(step.func),
    "MaxAbsScaler": lambda step: _standardised(None, step.scale_) + _clipped(step, -1, 1),
    "MinMaxScaler": lambda step: [(mul, step.scale_), (add, step.min_), *_clipped(step, *step.feature_range)],
    "PowerTransformer": _power,
    "RobustScaler": lambda step: _standardised(step.center_, step.scale_),
    "SimpleImputer": _imputed,
    "StandardScaler": _standard,
}
