"""Runs an export in onnxruntime, and compares it with the guard."""

from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
import onnxruntime
import pandas as pd

from edcap_dist.classifiers.export.columns import Inputs
from edcap_dist.classifiers.export.probes import Probes
from edcap_dist.classifiers.gates.table_gate import TableGate
from edcap_dist.classifiers.reading import read_points
from edcap_dist.core.errors import RunError
from edcap_dist.core.values import unused_label
from edcap_dist.lowering.blocks.basics import NotLowered

if TYPE_CHECKING:
    from edcap_dist.classifiers.guard import Guard

ROWS = 1000
# The guard's own scores are float32's, and so are a booster's.
_SCORE_TOLERANCE, _NEAR_TIE = 1e-3, 1e-5
_MOST_HIDDEN_TIES = 0.01


def check_gates(guard: "Guard", inputs: Inputs, model: onnx.ModelProto, given: pd.DataFrame | None) -> None:
    """The model has one output, the strangeness. It is tried on made-up rows with every kind of bad value."""
    for rows in [_wild_rows(guard, inputs), *[given] * (given is not None)]:
        [found] = _run(model, inputs, rows)
        expected = guard._least_strangeness(read_points(rows, guard.feature_levels_))
        # Any score this large means the same.
        found, expected = (each.clip(max=1e6 * max(guard.level, 1)) for each in (found, expected))
        if (wrong := ~np.isclose(found, expected, _SCORE_TOLERANCE, _SCORE_TOLERANCE)).any():
            raise RunError(
                f"The export scores {wrong.sum()} of {len(wrong)} rows otherwise than the guard, so it was not "
                f"written: {found[wrong][0]} against {expected[wrong][0]}."
            )


def check_model(
    guard: "Guard", inputs: Inputs, model: onnx.ModelProto, rows: pd.DataFrame, hides_ties: bool
) -> None:
    """The outputs are the model's own labels' indices, its scores, and any probabilities."""
    indices, scores, *probabilities = _run(model, inputs, rows)
    second, first = np.sort(scores, axis=1)[:, -2:].T if scores.shape[1] > 1 else (-np.inf, 0.0)
    is_clear = first - second > _NEAR_TIE * (1 + abs(first))
    wrong = (guard._labeller.label_rows(rows) != indices) & is_clear
    for found in probabilities:
        expected = guard._probabilities(rows)
        wrong |= ~np.isclose(found, expected, 0, _SCORE_TOLERANCE).all(axis=1)
    if wrong.mean() > _MOST_HIDDEN_TIES * hides_ties:
        raise NotLowered(f"its ONNX form answers {wrong.sum()} of {len(wrong)} rows otherwise")


def tame_rows(guard: "Guard", inputs: Inputs, probes: list[Probes]) -> pd.DataFrame:
    """Made-up rows that the model takes. Most of their numbers are no probes."""
    random, columns = np.random.default_rng(0), []
    for column, each in enumerate(probes):
        values = each.values.take(random.integers(len(each.values), size=ROWS))
        if each.levels is None and not each.is_closed:
            drawn = _numbers(guard, column, random)
            values = np.where((random.random(ROWS) < 0.8) | (abs(values) > abs(drawn).max()), drawn, values)
        columns.append(pd.Series(values, dtype=values.dtype))
    return pd.DataFrame(dict(zip(inputs.names, columns, strict=True)))


def _wild_rows(guard: "Guard", inputs: Inputs) -> pd.DataFrame:
    random, columns = np.random.default_rng(0), []
    for column in range(len(inputs.names)):
        if known := inputs.levels.get(column):
            odd: list[Any] = [None, unused_label(known)]
            values = np.array(known, object)[random.integers(len(known), size=ROWS)]
        else:
            odd, values = [np.nan, np.inf, -np.inf, -999.5], _numbers(guard, column, random)
            if isinstance(guard.gates_, TableGate):
                cuts = guard.gates_.tables.column_cuts[column]
                values = np.where(
                    random.random(ROWS) < 0.5,
                    random.choice(cuts[1:-2] if len(cuts) > 3 else cuts, ROWS),
                    values,
                )
        # One bad value drowns a row's score, so few rows get any.
        spoilt = random.random(ROWS) < 0.3 / len(inputs.names)
        values[spoilt] = np.array(odd, values.dtype)[random.integers(len(odd), size=spoilt.sum())]
        columns.append(pd.Series(values, dtype=values.dtype))
    return pd.DataFrame(dict(zip(inputs.names, columns, strict=True)))


def _numbers(guard: "Guard", column: int, random: np.random.Generator) -> np.ndarray:
    """Within the column's range, mostly near its low end as in skewed columns, and whole if its ends are."""
    low, span = guard.shift_[column], 1 / guard.scale_[column]
    values = low + span * random.random(ROWS) ** random.choice([1, 2, 6], ROWS)
    return values.round() if low % 1 == 0 and np.isclose(span, round(span)) and span > 1.5 else values


def _run(model: onnx.ModelProto, inputs: Inputs, rows: pd.DataFrame) -> list[np.ndarray]:
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings, ["CPUExecutionProvider"])
    return session.run(None, inputs.feeds(rows, read_points(rows, inputs.levels)))
