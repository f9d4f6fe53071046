"""Match a column's values to a model's classes, however each spells them."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real

import numpy as np
import pandas as pd

from edcap_dist.core.errors import InputError
from edcap_dist.core.values import listed, quoted
from edcap_dist.files.tables.columns import as_text
from edcap_dist.files.tables.roles import why_unscannable
from edcap_dist.files.tables.table import Column, RowNamer
from edcap_dist.files.tables.words import MISSING, folded, tidy

_SPELLINGS_A_CLASS = 100


class Classes:
    def __init__(self, classes: Sequence) -> None:
        self._classes = list(classes)
        self._spellings = {
            tidy(label): index for index, label in enumerate(classes) if isinstance(label, str)
        }
        self._has_words = any(isinstance(_key(spelling), str) for spelling in self._spellings)
        # -1 where two classes have one key.
        self._keys: dict[object, int] = {}
        for index, key in enumerate(map(_key, classes)):
            self._keys[key] = -1 if key in self._keys else index

    def cover(self, column: Column) -> bool:
        """Whether the column holds some of the classes, and nothing else."""
        if column.kind in ("time", "other"):
            return False
        # One value rules out nearly every feature, of which there may be thousands.
        if column.kind == "number" and not column.unusable[0]:
            first = column.values[0]
            if first not in self._keys and tidy(column.written(0)) not in self._spellings:
                return False
        column, indices = self._indices(column)
        return not column.unusable.all() and bool((indices[~column.unusable] >= 0).all())

    def mismatch(self, column: Column, row_name: RowNamer) -> str:
        """Why they do not cover the column."""
        if not (reason := why_unscannable(column)):
            column, indices = self._indices(column)
            row = int(((indices < 0) & ~column.unusable).argmax())
            reason = f"{row_name(row)} has {quoted(column.values[row])}"
        return f"does not match the model's classes ({listed(map(quoted, self._classes), most=12)}): {reason}"

    def as_labels(self, column: Column, row_name: RowNamer) -> Column:
        """The column with the model's own class objects as values."""
        if not self.cover(column):
            raise InputError(f"{column.mention} {self.mismatch(column, row_name)}")
        column, indices = self._indices(column)
        values = pd.Series(self._classes).to_numpy()[indices]
        return replace(column, kind="number" if column.kind == "number" else "other", values=values)

    def _indices(self, column: Column) -> tuple[Column, np.ndarray]:
        """The column, read as text if the classes call for that, and each row's class or -1."""
        if column.cells is not None and self._spellings and (self._has_words or column.kind == "number"):
            column = as_text(column, frozenset(word for word in MISSING if word not in self._spellings))
        codes, levels = pd.factorize(column.values)
        found = [
            self._spellings.get(level, self._keys.get(_key(level), -1))
            for level in levels[: _SPELLINGS_A_CLASS * len(self._classes)]
        ]
        indices = np.full(len(levels) + 1, -1)
        indices[: len(found)] = found
        return column, indices[codes]


def _key(label: object) -> object:
    """What 1, 1.0, "1" and True have in common, and "Setosa" and " setosa"."""
    if isinstance(label, Real | np.bool_):
        return label
    word = folded(str(label))
    if word in ("true", "false"):
        return word == "true"
    try:
        number = int(word) if word.isdecimal() else float(word)
    except ValueError:
        return word
    return number if number == number else word
