"""The base of Guard and EnAE."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from edcap_dist.classifiers.estimator import Classifier
from edcap_dist.classifiers.gates.fitted import Gates
from edcap_dist.classifiers.parameters import Label, OpenShare
from edcap_dist.core.errors import InputError
from edcap_dist.graph import nodes


@dataclass(kw_only=True, eq=False, repr=False)
class GatedClassifier(Classifier):
    """A classifier that rejects by one-class gates, at a recall that needs no refit."""

    reject_label: Label | None = None
    recall: OpenShare = 0.97
    log_scale: bool = True

    if TYPE_CHECKING:  # Not a parameter, so the dataclass must not see it.
        gates_: Gates = field(init=False)

    _fewest_classes: ClassVar[int] = 1

    def at(self, recall: float) -> Self:
        """A copy with the same gates and another recall."""
        model = copy.copy(self)
        model.recall = recall
        model.check_parameters()
        return model

    def strangeness(self, X: Any) -> np.ndarray:
        """The `(rows, gates)` outlier scores, about 1 for a usual row. A gate accepts a row up to `level`."""
        return np.vstack([*self._strangeness(self._points(X))])

    @property
    def level(self) -> float:
        """The conformal threshold on strangeness that gives the recall."""
        check_is_fitted(self)
        self.check_parameters()
        return self.gates_.level(float(self.recall))

    @property
    def is_calibrated(self) -> bool:
        """Whether it is fitted, and `recall` has an effect."""
        return hasattr(self, "gates_") and len(self.gates_.held_out) > 1

    def margins(self, unit: nodes.Node) -> nodes.Node:
        """A node from `member_inputs` to a unit for each gate, which is above 0 where the gate accepts."""
        return nodes.Concat(tuple(self.gates_.score_nodes(unit, -1, self.level)))

    def check_fitted_parts(self) -> None:
        self.check_parameters()
        width = self._unit_node().width
        if self.scale_.shape != self.shift_.shape or self.gates_.bend.zeros.shape != (width,):
            raise InputError("its gates do not fit its features")
        if not np.isfinite([*self._strangeness(self.shift_[None])]).all():
            raise InputError("its gates give no numbers")
        if any(gate.is_inverted for gate in self.gates_.each):
            raise InputError("its gates read their detector's scores the wrong way round. Fit it again")
        if len(set(self._labels().tolist())) != len(self.classes_) + 1:
            raise InputError("its labels repeat")

    def _strangeness(self, points: np.ndarray) -> Iterator[np.ndarray]:
        return self.gates_.strangeness(points, self._unit_node())
