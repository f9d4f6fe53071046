"""Calls a user's model of any kind, and works out what its answers mean."""

import math
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from edcap_dist.core.errors import InputError
from edcap_dist.core.options import ScanOptions
from edcap_dist.core.values import plain, unused_label
from edcap_dist.lowering.calling.black_box import widest_matrix
from edcap_dist.lowering.calling.inputs import Feed
from edcap_dist.lowering.calling.labellers import ModelLabeller, Network, call
from edcap_dist.lowering.calling.library import has_probabilities, is_all_library_code, library_name, stages
from edcap_dist.lowering.calling.outputs import Decoder, answers, are_logits, guess_outputs

_TRIED_ROWS, _ROWS_ALONE = 32, 3
# As a share of the scores' size. Float32 rounds differently in another batch.
_ROUNDING = 1e-4


def own_labeller(
    model: Any, feed: Feed, probes: np.ndarray, y: Any, options: ScanOptions, names: list[Any] | None = None
) -> ModelLabeller:
    """The labeller that calls the model itself. `names` are the user's, for classes that it only numbers."""
    predict = _method(model, "predict", feed, options)
    if is_pyod(model):
        scores = partial(call, _method(model, "decision_function", feed, options))
        if not len(probes) or depends_on_batch(scores, feed.at(probes)):
            predict = partial(row_by_row, predict)
    if len(probes) and hasattr(model, "fit") and _has_several_targets(model, predict, feed, probes):
        raise InputError("The model predicts several targets; a scan takes one.")
    decoder = _decoder(model, lambda: call(predict, feed.at(probes)), y, options, names)
    if options.confidence is not None:
        score = _scorer(model, feed, options)
        decoder = _rejecting(decoder, call(score or predict, feed.at(probes)), options.confidence)
        predict = predict if score is None else partial(answers, predict, score)
    if isinstance(predict, Network):
        return predict.labeller(feed, decoder)
    # Nothing says that anyone else's code may be called from several threads.
    return ModelLabeller(predict, feed, decoder, is_all_library_code(model), widest_matrix(model))


def stated_classes(model: Any) -> list[Any] | None:
    classes = getattr(model, "classes_", None)
    return None if classes is None or np.ndim(classes[0]) else [plain(label) for label in classes]


def class_names(model: Any, given: list[Any] | None) -> list[Any] | None:
    """The given labels, if they name classes that the model numbers 0, 1, ... and are not just those numbers."""
    stated = stated_classes(model) or []
    if not given or len(stated) < 2 or stated != list(range(len(stated))) or set(given) <= set(stated):
        return None
    if len(given) != len(stated):
        raise InputError(f"classes has {len(given)} labels, but the model has {len(stated)} classes.")
    return given


def _has_several_targets(model: Any, predict: Callable[[Any], Any], feed: Feed, probes: np.ndarray) -> bool:
    if np.size(call(predict, feed.at(probes[:2]))) <= 2:
        return False
    # Another library's `predict` may give scores, or a 1 for the winner.
    columns = np.asarray(call(predict, feed.at(probes)))
    return bool(library_name(model) or (np.isin(columns, (0, 1)).all() and (columns.sum(axis=1) != 1).any()))


def _method(model: Any, name: str, feed: Feed, options: ScanOptions) -> Callable[[Any], Any]:
    """The method, or the model itself if it is a function; either takes flat rows."""
    method, shape = getattr(model, name, model), options.input_shape
    if isinstance(model, type) or not callable(method):
        raise InputError(f"A model is an estimator, a network or a function, not a {type(model).__name__}.")
    if shape is not None and math.prod(shape) != len(feed.order):
        raise InputError(f"input_shape is {list(shape)}, but the grid has {len(feed.order)} axes.")
    # scikit-learn keeps this setting by thread, and a Pipeline that was fitted with it may need it.
    sklearn = sys.modules.get("sklearn")
    output = sklearn.get_config()["transform_output"] if sklearn else "default"
    if output != "default" and not isinstance(model, Network):
        method = partial(_with_transform_output, output, method)
    stays_flat = shape is None or isinstance(model, Network) or hasattr(model, "n_features_in_")
    return method if stays_flat else partial(_on_shaped_rows, method, shape)


def _with_transform_output(output: str, method: Callable[[Any], Any], points: Any) -> Any:
    from sklearn import config_context

    with config_context(transform_output=output):
        return method(points)


def _on_shaped_rows(method: Callable[[Any], Any], shape: Any, points: Any) -> Any:
    return method(np.asarray(points).reshape(-1, *shape))


def _scorer(model: Any, feed: Feed, options: ScanOptions) -> Callable[[Any], Any] | None:
    """What gives the scores, where that is not what gives the labels."""
    if isinstance(model, Network):
        return None if (scoring := model.scoring()) is model else scoring
    return _method(model, "predict_proba", feed, options) if has_probabilities(model) else None


def _rejecting(decoder: Decoder, sample: Any, level: float) -> Decoder:
    """The decoder that also rejects below this level of confidence."""
    if len(decoder.outputs) == 1:
        raise InputError("confidence needs the probabilities of two or more classes, but the model has one.")
    scores = np.atleast_1d(sample)
    logits = are_logits(scores.reshape(len(scores), -1), decoder.threshold)
    reject_label = unused_label(decoder.outputs) if decoder.reject_label is None else decoder.reject_label
    return replace(decoder, reject_label=reject_label, confidence=level, logits=logits)


def _decoder(
    model: Any, sample: Callable[[], Any], y: Any, options: ScanOptions, names: list[Any] | None
) -> Decoder:
    stated, own_reject = stated_classes(model), plain(getattr(stages(model)[-1], "reject_label_", None))
    if labels := detector_labels(model):
        stated, own_reject = [labels.inlier], labels.outlier
    if stated and options.threshold is not None and hasattr(model, "predict"):
        raise InputError("threshold is for a model that gives a single score, but this one predicts labels.")
    names = class_names(model, names)
    outputs = (
        names
        or stated
        or options.classes
        or guess_outputs(sample(), y, options.reject_label, options.threshold)
    )
    # A command line cannot tell the label -1 from the label "-1".
    if (given := options.reject_label) is not None:
        given = next((label for label in outputs if str(label) == str(given)), given)
    # One that is none of this model's classes may be meant for another model of a comparison.
    if own_reject is not None and given not in (None, own_reject) and given in outputs:
        raise InputError(f"reject_label is {given!r}, but the model's own is {own_reject!r}.")
    return Decoder(
        tuple(outputs), given if own_reject is None else own_reject, options.threshold, numbered=bool(names)
    )


class DetectorLabels(NamedTuple):
    """What an outlier detector predicts for each kind of row."""

    inlier: int
    outlier: int


def is_pyod(model: Any) -> bool:
    base = sys.modules.get("pyod.models.base")
    return base is not None and isinstance(stages(model)[-1], base.BaseDetector)


def detector_labels(model: Any) -> DetectorLabels | None:
    """An outlier detector's labels, or None for another model. PyOD's have scikit-learn's tag but not its labels."""
    if is_pyod(model):
        return DetectorLabels(0, 1)
    estimator = stages(model)[-1]
    tagged = hasattr(estimator, "__sklearn_tags__") and not isinstance(estimator, type)
    is_detector = tagged and estimator.__sklearn_tags__().estimator_type == "outlier_detector"
    return DetectorLabels(1, -1) if is_detector else None


def is_outlier_detector(model: Any) -> bool:
    return detector_labels(model) is not None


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
