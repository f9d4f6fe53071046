"""What the outlier detectors of scikit-learn and PyOD mean by their answers."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from edcap_dist.core.errors import InputError
from edcap_dist.lowering.scikit.library import stages

_TRIED_ROWS, _ROWS_ALONE = 32, 3
# As a share of the scores' size. Float32 rounds differently in another batch.
_ROUNDING = 1e-4


class DetectorLabels(NamedTuple):
    inlier: int
    outlier: int


def is_pyod(model: Any) -> bool:
    base = sys.modules.get("pyod.models.base")
    return base is not None and isinstance(stages(model)[-1], base.BaseDetector)


def detector_labels(model: Any) -> DetectorLabels | None:
    """None for a model that is no outlier detector. PyOD's carry scikit-learn's tag, but not its labels."""
    if is_pyod(model):
        return DetectorLabels(0, 1)
    estimator = stages(model)[-1]
    tagged = hasattr(estimator, "__sklearn_tags__") and not isinstance(estimator, type)
    return (
        DetectorLabels(1, -1)
        if tagged and estimator.__sklearn_tags__().estimator_type == "outlier_detector"
        else None
    )


def depends_on_batch(score: Callable[[Any], Any], points: Any) -> bool:
    """Whether a row's score changes with the other rows, as where a detector adds them to its training rows."""
    together = score(points[:_TRIED_ROWS])
    try:
        alone = row_by_row(score, points[:_ROWS_ALONE])
    except Exception as error:
        raise InputError(
            "The detector cannot score each row alone, so it has no regions. Choose one that scores new rows."
        ) from error
    return not np.allclose(together[:_ROWS_ALONE], alone, _ROUNDING, _ROUNDING * np.median(abs(together)))


def row_by_row(method: Callable[[Any], Any], points: Any) -> np.ndarray:
    return np.array([np.asarray(method(points[row : row + 1])).item() for row in range(len(points))])
