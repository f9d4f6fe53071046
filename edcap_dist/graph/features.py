"""A graph's input on a grid. Each feature follows one axis, so a step that works column by column is a table."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

_STRAIGHT = 2.0**-44


@dataclass(frozen=True, eq=False)
class Features:
    """Feature j is `values[j][i]` at cell i of axis `axes[j]`. An axis may have any number of features."""

    axes: tuple[int, ...]
    values: tuple[np.ndarray, ...]  # float64

    @staticmethod
    def of(centres: Sequence[np.ndarray]) -> "Features":
        """One feature for each axis."""
        return Features(tuple(range(len(centres))), tuple(centres))

    def at(self, indices: np.ndarray) -> np.ndarray:
        """The `(n, features)` points of the cells at the `(n, axes)` indices."""
        return np.column_stack([v.take(indices[:, a]) for a, v in zip(self.axes, self.values, strict=True)])

    def with_stand_ins(self) -> tuple["Features", np.ndarray]:
        """The features with a number above all their others in place of NaN, which no kernel is given.

        Also, for each, the limit above which it stands for a missing value. That is infinite if it never does.
        """
        values, limits = list(self.values), np.full(len(self.values), np.inf)
        for feature in np.flatnonzero(np.isnan(self.hull[0])):
            absent = np.isnan(values[feature])
            present = np.zeros(1) if absent.all() else values[feature][~absent]
            # One more step keeps equal cells on their line. The least is well clear of float32's rounding.
            top, step = present.max(), np.ptp(present) / max(1, len(present) - 1)
            step = max(step, abs(top) * 2.0**-16, 2.0**-60) if step else max(1.0, abs(top))
            values[feature], limits[feature] = np.where(absent, top + step, values[feature]), top + step / 2
        return Features(self.axes, tuple(values)), limits

    @cached_property
    def hull(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array([v.min() for v in self.values]), np.array([v.max() for v in self.values])

    @cached_property
    def origin(self) -> np.ndarray:
        """The middle of the hull. Measuring from there keeps features near 1e9 precise."""
        low, high = self.hull
        return low + (high - low) / 2

    @cached_property
    def steps(self) -> list[float | None]:
        """From one cell to the next, for the features that lie on a line but for rounding."""
        return [step for step, _ in self._fitted_lines]

    @cached_property
    def line_error(self) -> np.ndarray:
        """How far each feature strays from its line, if it has one."""
        return np.array([error for _, error in self._fitted_lines])

    @cached_property
    def _fitted_lines(self) -> list[tuple[float | None, float]]:
        def line(values: np.ndarray) -> tuple[float | None, float]:
            step = float(values[-1] - values[0]) / max(1, len(values) - 1)
            error = abs(values - values[0] - step * np.arange(len(values))).max()
            return (step, error) if error <= _STRAIGHT * abs(values).max() else (None, 0)

        return [line(values) for values in self.values]

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr([*map(int, self.axes), *map(len, self.values)]).encode())
        for values in self.values:
            digest.update(np.asarray(values, "<f8").tobytes())
        return digest.hexdigest()
