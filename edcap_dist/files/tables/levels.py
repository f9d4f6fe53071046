"""Text columns spelt as a model was trained on them.

The reader trims cells and takes "?" for missing, while pandas keeps both and takes "None" for missing. An encoder
that ignores unknown levels would hide the difference, so the levels that the model knows decide.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from edcap_dist.core.values import listed, quoted
from edcap_dist.files.tables.cells import MISSING, folded, tidy
from edcap_dist.files.tables.table import Column
from edcap_dist.lowering.calling.library import fitted_parts, package

_MISSING_IN_PANDAS = MISSING | {"None"}


@dataclass(frozen=True, eq=False)
class Encoding:
    """The levels of one column, as an encoder or a booster has them."""

    levels: list[Any]
    column: str | None = None
    # Whether the model takes the column only with pandas' type "category".
    as_category: bool = False


class KnownLevels:
    """What some models know of the levels of their columns."""

    def __init__(self, models: Iterable[Any]) -> None:
        parts = list(fitted_parts(list(models)))
        self._encodings = [each for part in parts for each in _encodings(part)]
        # An imputer takes its marker away before an encoder sees it.
        markers = (getattr(part, "missing_values", None) for part in parts)
        self._markers = [marker for marker in markers if isinstance(marker, str)]
        self._holders: defaultdict[str, list[Encoding]] = defaultdict(list)
        for encoding in self._encodings:
            for word in dict.fromkeys(folded(level) for level in encoding.levels if isinstance(level, str)):
                self._holders[word].append(encoding)

    def respelt(self, column: Column) -> tuple[Column, list[str]] | None:
        """The column with the model's own levels as its values, and notes. None if no model knows the column."""
        if column.cells is None or not self._holders or column.kind in ("empty", "other"):
            return None
        encoded = column.cells.dictionary_encode()
        words = list(map(tidy, encoded.dictionary.to_pylist()))
        if not (encodings := self._encodings_of(column, words)):
            return None
        known = [level for each in encodings for level in each.levels]
        texts = list(dict.fromkeys(level for level in [*known, *self._markers] if isinstance(level, str)))
        found, expected = list(map(level_reader(texts), words)), {None, *texts}
        unknown = list(dict.fromkeys(each for each in found if each not in expected))
        values = pd.Categorical(found, [*texts, *unknown]).take(encoded.indices.to_numpy())
        notes = []
        if kept := [word for word, each in zip(words, found, strict=True) if each and word in MISSING]:
            notes.append(
                f"In {column.mention}, {listed(map(quoted, kept))} is a level, as it is for the model."
            )
        if unknown:
            notes.append(f"In {column.mention}, the model does not know {listed(map(quoted, unknown))}.")
        # Polars gives None for missing text, which an encoder tells from NaN.
        dtype = "category" if any(each.as_category for each in encodings) else "object" * (None in known)
        text = replace(column, kind="text", values=values, unusable=values.codes < 0, ambiguous_row=None)
        return replace(text, dtype=dtype), notes

    def _encodings_of(self, column: Column, words: list[str]) -> list[Encoding]:
        """Those that know most of the words: under the column's name, or else the one that knows the most."""
        hits = Counter(each for word in set(map(folded, words)) for each in self._holders.get(word, ()))
        present = len({folded(word) for word in words if word not in _MISSING_IN_PANDAS})
        fitting = [each for each, count in hits.most_common() if 2 * count >= min(present, len(each.levels))]
        named = [each for each in fitting if each.column == column.name]
        if named:
            return named
        if column.kind != "text":
            # Numbers were text to pandas only if a word stands among them.
            if not column.unusable.any():
                return []
            fitting = [each for each in fitting if hits[each] >= present]
        return [each for each in fitting if each.column is None or not column.title][:1]


def level_reader(texts: list[str]) -> Callable[[str], str | None]:
    """A function from a tidied cell to the one of these texts that it means, to None if it is missing, or to itself."""
    spellings = {key(text): text for key in (folded, tidy, str) for text in reversed(texts)}

    def level(word: str) -> str | None:
        if word in spellings or word in _MISSING_IN_PANDAS:
            return spellings.get(word)
        return spellings.get(folded(word), word) if len(word) > 2 else word

    return level


def _encodings(part: Any) -> Iterator[Encoding]:
    state = getattr(part, "__dict__", {})
    names = dict(enumerate(state.get("feature_names_in_", ())))
    by_position = state.get("feature_levels_") or dict(enumerate(state.get("categories_", ())))
    for position, levels in by_position.items():
        yield Encoding(np.asarray(levels, object).tolist(), names.get(position))
    for levels in state.get("pandas_categorical") or ():  # LightGBM
        yield Encoding(list(levels), as_category=True)
    if (
        package(type(part)) == "xgboost"
        and hasattr(part, "get_categories")
        and "c" in (part.feature_types or ())
    ):
        # XGBoost cuts up names that are not ASCII.
        with suppress(ValueError, pa.ArrowException):
            for name, levels in part.get_categories(export_to_arrow=True).to_arrow():
                yield Encoding([] if levels is None else levels.to_pylist(), name, as_category=True)
