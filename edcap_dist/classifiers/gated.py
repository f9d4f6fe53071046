"""What Guard and EnAE share: one-class gates, and a recall that needs no refit."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import msgspec
import numpy as np
from sklearn.utils.validation import check_is_fitted

from edcap_dist.classifiers.estimator import RejectingClassifier
from edcap_dist.classifiers.gates.fitted import Gates
from edcap_dist.core.errors import InputError
from edcap_dist.graph import nodes

Recall = Annotated[float, msgspec.Meta(gt=0, lt=1)]


@dataclass(kw_only=True, eq=False, repr=False)
class GatedClassifier(RejectingClassifier):
    """recall: the share of new rows, like the training rows, that the gates accept.
    log_scale: whether features that are never negative may go on a logarithmic scale, where that fits better.
    """

    recall: Recall = 0.97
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
        """`(rows, gates)`. A gate accepts a row up to `level`."""
        return np.vstack([*self._strangeness(self._points(X))])

    @property
    def level(self) -> float:
        check_is_fitted(self)
        self.check_parameters()
        return self.gates_.level(float(self.recall))

    @property
    def is_calibrated(self) -> bool:
        """Whether it is fitted, and `recall` has an effect."""
        return hasattr(self, "gates_") and len(self.gates_.held_out) > 1

    def margins(self, unit: nodes.Node) -> nodes.Node:
        """From `member_inputs` to a unit for each gate, which is above 0 where the gate accepts."""
        return nodes.Concat(tuple(self.gates_.score_nodes(unit, -1, self.level)))

    def check_fitted_parts(self) -> None:
        self.check_parameters()
        if self.scale_.shape != self.shift_.shape or self.gates_.bend.zeros.shape != (
            self._unit_node().width,
        ):
            raise InputError("its gates do not fit its features")
        if not np.isfinite([*self._strangeness(self.shift_[None])]).all():
            raise InputError("its gates give no numbers")
        if any(gate.is_inverted for gate in self.gates_.each):
            raise InputError("its gates read their detector's scores the wrong way round. Fit it again")
        if len(set(self._labels().tolist())) != len(self.classes_) + 1:
            raise InputError("its labels repeat")

    def _strangeness(self, points: np.ndarray) -> Iterator[np.ndarray]:
        return self.gates_.strangeness(points, self._unit_node())
