"""The label column: which one it is, and how its values match a model's classes."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real

import numpy as np
import pandas as pd

from edcap_dist.core.errors import InputError
from edcap_dist.core.values import listed, quoted
from edcap_dist.files.tables.cells import (
    LABEL_TITLE,
    LIKELY_LABEL_TITLE,
    MISSING,
    NOTE_TITLE,
    are_whole,
    folded,
    is_titled,
    tidy,
)
from edcap_dist.files.tables.columns import FEW_LEVELS, as_text, why_not_a_feature, why_unscannable
from edcap_dist.files.tables.table import Column, ParsedTable, RowNamer

_SPELLINGS_A_CLASS = 100

_ASK = "Name the label column with --target (target=)"


class ClassMatcher:
    """Matches the values of a column to a model's classes, however each spells them."""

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
        """Why the classes do not cover the column."""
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


def choose_target(candidates: Sequence[Column], sheet: ParsedTable, classes: ClassMatcher | None) -> Column:
    """The last column that is not an ID, a timestamp or a note, unless there is reason to doubt it."""
    columns = [column for column in candidates if _may_be_target(column, sheet.named, classes)]
    if not columns:
        raise InputError(f"no column is left that could hold the labels. {_ASK}")
    *others, last = columns
    if classes is None:
        others = [column for column in others if _holds_labels(column)]
        fits = _holds_labels(last) or (_title_rank(last) == 2 and last.kind == "text")
        fault = why_unscannable(last) or f"it has {last.summary}"
        fault = f"does not look like labels: {fault}"
    else:
        others = [column for column in others if classes.cover(column)]
        fits = classes.cover(last)
        fault = "" if fits else classes.mismatch(last, sheet.row_name)
    if any(column.title.lower() == "x" for column in sheet.columns):
        others = [column for column in others if column.title.lower() != "y"]  # A coordinate.
    others.sort(key=lambda column: (-_title_rank(column), column.kind != "text"))
    if not fits:
        hint = f" The labels may be in {_alternatives(others[:3])}." if others else ""
        raise InputError(f"the last column, {_label(last)}, {fault}.{hint} {_ASK}")
    rivals = [column for column in others if _is_rival(column, last, sheet.named, classes)]
    if rivals:
        raise InputError(
            f"the labels could be in the last column, {_label(last)} ({last.summary}), "
            f"or in {_alternatives(rivals[:3])}. {_ASK}"
        )
    return last


def _may_be_target(column: Column, named: bool, classes: ClassMatcher | None) -> bool:
    if _title_rank(column) or why_not_a_feature(column, named) is None:
        return True
    if classes is not None and classes.cover(column):
        return True
    # Labels that were never filled in must not make way for a feature.
    partly_filled = column.kind == "text" and column.unusable.any() and _holds_labels(column)
    unfilled = column.kind == "empty" or partly_filled
    return bool(unfilled and column.title) and not is_titled(column.title, NOTE_TITLE)


def _title_rank(column: Column) -> int:
    return 2 if is_titled(column.title, LABEL_TITLE) else int(is_titled(column.title, LIKELY_LABEL_TITLE))


def _holds_labels(column: Column) -> bool:
    if why_unscannable(column):
        return False
    if column.kind == "number" and not _title_rank(column) and not are_whole(column.present):
        return False
    levels, rows = column.levels, len(column.present)
    if column.kind != "number":
        return len(levels) <= max(rows / 2, 10)
    if not are_whole(levels):
        return len(levels) <= min(rows / 5, 10)
    # Classes are numbered closely, from about 0 or 1; a count or a measurement spreads out.
    numbered = rows > 0 and levels.min() >= -1 and levels.max() <= 1.1 * len(levels) + 4
    if numbered or _title_rank(column):
        return len(levels) <= max(rows / 2, 10)
    return len(levels) <= min(max(rows / 5, 2), 20)


def refuse_measurements(column: Column) -> None:
    """Refuses fractions that hardly repeat, which are a regression's target, even where the user names them."""
    if column.kind == "number" and not are_whole(column.present):
        levels = len(column.levels)
        if levels > min(FEW_LEVELS, max(len(column.present) / 2, 5)):
            raise InputError(f"{column.mention} holds measurements, not classes: it has {column.summary}")


def _is_rival(column: Column, last: Column, named: bool, classes: ClassMatcher | None) -> bool:
    levels, last_levels = len(column.levels), len(last.levels)
    if levels < 2:
        return False
    if _title_rank(column) != _title_rank(last) or _title_rank(last):
        return _title_rank(column) > _title_rank(last)
    if last_levels == 1:
        return True
    if classes is not None:
        return levels > last_levels
    if last.kind != "number" or last_levels == 2:
        return False
    return column.kind == "text" or (not named and column.is_first and levels < last_levels)


def _label(column: Column) -> str:
    return column.mention.removeprefix("column ") if column.title else f"number {column.position}"


def _alternatives(columns: Sequence[Column]) -> str:
    return " or ".join(f"{column.mention} ({column.summary})" for column in columns)
