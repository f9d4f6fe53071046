"""The file's inputs, which are the user's columns, and the points of `classifiers.reading` that it makes of them."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from edcap_dist.classifiers.export.tensors import ML, Builder, Tensor, joined
from edcap_dist.classifiers.reading import UNSEEN
from edcap_dist.classifiers.rows import Levels

# ONNX has no missing text. onnxruntime turns Python's marks into the later ones of these.
_MISSING_TEXTS = ("", "nan", "None", "<NA>")


@dataclass(frozen=True)
class Inputs:
    """An input for each column, or a single one, "X", where the columns are all numbers and have no names."""

    names: list[str]
    levels: Levels
    row_shape: tuple[int, ...] | None  # of the single input

    def is_text(self, column: int) -> bool:
        return not all(isinstance(level, Real) for level in self.levels.get(column, ()))

    @property
    def ports(self) -> list[str]:
        return self.names if self.row_shape is None else ["X"]

    def points(self, builder: Builder) -> Tensor:
        """`(columns, rows)`: numbers as they are, and for a level its index, `UNSEEN` or NaN."""
        if self.row_shape is not None:
            return builder.input("X", np.float64, self.row_shape).op("Flatten").transposed
        columns = [self._column(builder, column) for column in range(len(self.names))]
        return joined(columns).op("Reshape", [len(columns), -1])

    def feeds(self, rows: pd.DataFrame, points: np.ndarray) -> dict[str, np.ndarray]:
        """What a session takes for these rows, whose points are given."""
        if self.row_shape is not None:
            return {"X": points.astype(np.float64).reshape(len(points), *self.row_shape)}
        feeds = dict(zip(self.names, np.ascontiguousarray(points.T, np.float64), strict=True))
        for column in self.levels:
            values = rows.iloc[:, column].astype(object)
            kind: Any = object if self.is_text(column) else np.float64
            feeds[self.names[column]] = values.where(
                values.notna(), "" if kind is object else np.nan
            ).to_numpy(kind)
        return feeds

    def _column(self, builder: Builder, column: int) -> Tensor:
        given = builder.input(self.names[column], object if self.is_text(column) else np.float64)
        if column not in self.levels:
            return given
        keys: dict[str, Any]
        if self.is_text(column):
            known = {str(level): float(index) for index, level in enumerate(self.levels[column])}
            known = dict.fromkeys(_MISSING_TEXTS, np.nan) | known
            keys, values = {"keys_strings": list(known)}, np.array(list(known.values()))
        else:
            keys = {"keys_tensor": np.array([*self.levels[column], np.nan], np.float64)}
            values = np.append(np.arange(len(self.levels[column])), np.nan)
        unseen = np.array([UNSEEN], np.float64)
        return given.op("LabelEncoder", domain=ML, values_tensor=values, default_tensor=unseen, **keys)
