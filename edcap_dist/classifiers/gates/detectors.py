"""scikit-learn's outlier detectors as gates."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.base import clone

from edcap_dist.errors import InputError
from edcap_dist.graph import nodes, reference
from edcap_dist.lowering.heads import affine, scaled
from edcap_dist.lowering.lower import reading
from edcap_dist.lowering.protocol import NotLowered
from edcap_dist.lowering.scikit.estimators import heads_of


@dataclass(frozen=True, eq=False)
class Detector:
    """Its lead for "inlier", mapped to the scale of distances.

    Most leads level off far from the data, so the distance past `reach` is added, which closes the gate.
    """

    model: Any
    # Whether the lead is that of the model's graph, which may be another rising function than `decision_function`.
    lowers: bool
    slope: float = 1.0
    offset: float = 0.0
    reach: float = 0.0

    def node(self, coordinates: nodes.Node) -> nodes.Node:
        if not self.lowers:
            raise NotLowered(f"its {type(self.model).__name__} gates have no compiled form")
        beyond = nodes.Activation(scaled(nodes.Norm(coordinates), 1, self.reach), "relu")
        return nodes.Sum(
            (affine(reading(self._graph, coordinates).scores, [[self.slope]], self.offset), beyond)
        )

    def errors(self, coordinates: np.ndarray) -> np.ndarray:
        beyond = np.maximum(np.linalg.norm(coordinates, axis=1) - self.reach, 0)
        return self.leads(coordinates) * self.slope + self.offset + beyond

    def leads(self, coordinates: np.ndarray) -> np.ndarray:
        if self.lowers:
            return reference.evaluate(coordinates, self._graph.scores)[0][:, 0]
        return self.model.decision_function(coordinates)

    @cached_property
    def _graph(self) -> nodes.Graph:
        scores = heads_of(self.model, nodes.Input(self.model.n_features_in_)).scores
        return nodes.Graph(affine(scores, [[1], [-1]]), 1)


def fit_detector(template: Any, rows: np.ndarray, seed: int) -> Detector | None:
    """None if it cannot tell the rows apart."""
    model = clone(template)
    seeds = [
        name for name, value in model.get_params().items() if name.endswith("random_state") and value is None
    ]
    try:
        detector = Detector(model.set_params(**dict.fromkeys(seeds, seed)).fit(rows), lowers=True)
    except ValueError as error:
        raise InputError(
            f"Cannot fit {type(model).__name__} to a class of {len(rows)} rows: {error}"
        ) from error
    try:
        leads = detector.leads(rows)
    except NotLowered:
        leads = (detector := Detector(model, lowers=False)).leads(rows)
    if not leads.std() > 1e-9 * abs(leads).max():
        return None
    distances = np.linalg.norm(rows, axis=1)
    slope = float(-distances.std() / leads.std())
    offset = float(distances.mean() - slope * leads.mean())
    return replace(detector, slope=slope, offset=offset, reach=float(distances.max()))
