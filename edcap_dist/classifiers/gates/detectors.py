"""The outlier detectors of scikit-learn and PyOD as gates."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.base import clone

from edcap_dist.core.errors import InputError
from edcap_dist.graph import nodes, reference
from edcap_dist.lowering.blocks.basics import NotLowered, affine, scaled, with_input
from edcap_dist.lowering.calling.adapters import depends_on_batch, is_pyod, row_by_row
from edcap_dist.lowering.scikit.estimators import heads_of

# A detector is tried at points so many times as far out as its farthest row.
_FAR, _DIRECTIONS = 3, 32
# It is inverted if it finds a far point less strange than a near one in this share of the pairs.
_INVERTED_SHARE = 0.8


@dataclass(frozen=True, eq=False)
class Detector:
    """A fitted detector, with its score mapped to the scale of distances by `slope` and `offset`.

    Most scores level off far from the data, so the distance past `reach` is added, which closes the gate.
    """

    model: Any
    # Whether the score is that of the model's graph, which may be another rising function than `decision_function`.
    lowers: bool
    slope: float = 1.0
    offset: float = 0.0
    reach: float = 0.0

    def node(self, coordinates: nodes.Node) -> nodes.Node:
        if not self.lowers:
            raise NotLowered(f"its {type(self.model).__name__} gates have no compiled form")
        beyond = nodes.Activation(scaled(nodes.Norm(coordinates), 1, self.reach), "relu")
        scores = with_input(self._graph, coordinates).scores
        return nodes.Sum((affine(scores, [[self.slope]], self.offset), beyond))

    def errors(self, coordinates: np.ndarray) -> np.ndarray:
        beyond = np.maximum(np.linalg.norm(coordinates, axis=1) - self.reach, 0)
        return self.scores(coordinates) * self.slope + self.offset + beyond

    def scores(self, coordinates: np.ndarray) -> np.ndarray:
        if self.lowers:
            return reference.evaluate(coordinates, self._graph.scores)[0][:, 0]
        if self._depends_on_batch(coordinates.shape[1]):
            return row_by_row(self.model.decision_function, coordinates)
        return self.model.decision_function(coordinates)

    def is_inverted(self, width: int, near: np.ndarray | None = None) -> bool:
        """Whether it prefers far points to the `near` ones, which are by default around the centre."""
        rays = self.reach * _directions(width)
        inner, outer = (self.scores(each) for each in (rays / _FAR if near is None else near, rays * _FAR))
        return bool(np.mean(self.slope * (outer[:, None] - inner) < 0) > _INVERTED_SHARE)

    def _depends_on_batch(self, width: int) -> bool:
        if width not in self._batched:
            points = self.reach * _directions(width)
            self._batched[width] = depends_on_batch(self.model.decision_function, points)
        return self._batched[width]

    @cached_property
    def _batched(self) -> dict[int, bool]:
        return {}

    @cached_property
    def _graph(self) -> nodes.Graph:
        scores = heads_of(self.model, nodes.Input(self.model.n_features_in_)).scores
        return nodes.Graph(affine(scores, [[1], [-1]]), 1)


def fit_detectors(template: Any, sets: Sequence[np.ndarray], seed: int) -> list[Detector | None]:
    """A detector for each set of rows, or None where it cannot tell them apart."""
    name, usual = type(template).__name__, 1 if is_pyod(template) else -1
    fitted = []
    for rows in sets:
        try:
            fitted.append(_fit(clone(template), rows, seed, usual))
        except (ValueError, TypeError, IndexError, NotImplementedError) as error:
            raise InputError(f"Cannot fit {name} to a class of {len(rows)} rows: {error}") from error
    if any(each and each.slope * usual < 0 for each in fitted):
        logging.getLogger(__name__).warning(
            "%s scores far points as more usual than its own rows, so the gates reverse its scores.", name
        )
    return fitted


def _fit(model: Any, rows: np.ndarray, seed: int, sign: int) -> Detector | None:
    """`sign` is 1 if the detector's library gives stranger rows higher scores. The rows have the last word."""
    parameters = model.get_params()
    seeds = [name for name, value in parameters.items() if name.endswith("random_state") and value is None]
    model.set_params(**dict.fromkeys(seeds, seed)).fit(rows)
    distances, width = np.linalg.norm(rows, axis=1), rows.shape[1]
    detector = Detector(model, hasattr(model, "n_features_in_"), sign, reach=float(distances.max()))
    try:
        scores = detector.scores(rows)
    except NotLowered:
        scores = (detector := replace(detector, lowers=False)).scores(rows)
    if not np.isfinite(scores).all():
        raise ValueError("its scores are not all numbers. Choose another detector.")
    if not scores.std() > 1e-9 * abs(scores).max():
        return None
    sign *= -1 if detector.is_inverted(width, rows[:_DIRECTIONS]) else 1
    slope = float(sign * distances.std() / scores.std())
    detector = replace(detector, slope=slope, offset=float(distances.mean() - slope * scores.mean()))
    if detector.is_inverted(width):
        raise ValueError("it prefers far points to those amid the rows. Choose another detector.")
    return detector


def _directions(width: int) -> np.ndarray:
    points = np.random.default_rng(0).standard_normal((_DIRECTIONS, width))
    return points / np.linalg.norm(points, axis=1, keepdims=True)
