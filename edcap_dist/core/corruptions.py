"""Corrupted copies of real rows: the mistakes that reach a service, most of which lie outside the data's range."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from edcap_dist.core.values import unused_label

# These may change a column's type, and many models raise on them.
OFTEN_RAISING = ("missing", "unseen level")
KINDS = ("shuffled", "bad join", "one cell", "unit", "sentinel", "swap", *OFTEN_RAISING)
_FACTORS = {"multiplied by 100": 100.0, "divided by 100": 0.01}
_SENTINELS = (-1, -999, 9999)
# A column of numbers with more different values than this is numeric. Any other has levels.
_MOST_LEVELS = 8
_ROWS_A_FAULT, _MOST_VALUES_A_KIND, _FEWEST_ROWS, _MOST_SOURCE_ROWS = 16, 1 << 18, 32, 4096
# A kind may have so many times more values, so that each of its cases gets its rows in a wide table.
_MORE_FOR_CASES = 8


class Fault(NamedTuple):
    """One way to corrupt a row."""

    kind: str
    case: str = ""  # such as "-999 in age", for the kinds that make the same change in many rows


class Corruptions:
    """About `count` corrupted copies of the rows of each kind, of which only those that changed are kept.

    The ranges and levels are those of the rows together with `like`, a table with the same columns. A kind
    that fits no column is absent. The same values and seed give the same result, whatever the columns' names.
    """

    def __init__(
        self, rows: pd.DataFrame, like: pd.DataFrame | None = None, count: int = 256, seed: int = 0
    ) -> None:
        self._random = np.random.default_rng(seed)
        sources = [self._sample(table) for table in (rows, like) if table is not None]
        self._names = rows.columns
        self._columns = [_Column(parts) for parts in zip(*map(_series, sources), strict=True)]
        self._rows = np.column_stack([column.numbers[: len(sources[0])] for column in self._columns])
        self._count, self._most = count, max(_FEWEST_ROWS, _MOST_VALUES_A_KIND // len(self._columns))
        self.faults: list[Fault] = []
        values, faults = [np.empty((0, len(self._columns)))], [np.empty(0, np.int64)]
        for kind, cases, before, after in self._made():
            changed = ((before != after) & ~(np.isnan(before) & np.isnan(after))).any(axis=1)
            values.append(after[changed])
            faults.append(len(self.faults) + np.flatnonzero(changed) % len(cases))
            self.faults += [Fault(kind, case) for case in cases]
        # For each corrupted row. The rows of a kind take its faults in turn, in a random order.
        self._values, self.fault_of = np.vstack(values), np.concatenate(faults)

    def positions(self) -> dict[str, np.ndarray]:
        """Those of the corrupted rows of each kind."""
        kinds = np.array([KINDS.index(fault.kind) for fault in self.faults])[self.fault_of]
        return {KINDS[kind]: np.flatnonzero(kinds == kind) for kind in np.unique(kinds)}

    def table(self, positions: np.ndarray) -> pd.DataFrame:
        """These corrupted rows. A column keeps its type wherever its new values allow."""
        columns = zip(self._columns, self._values[positions].T, strict=True)
        table = pd.DataFrame(dict(enumerate(column.typed(values) for column, values in columns)), copy=False)
        table.columns = self._names
        return table

    def by_kind(self) -> dict[str, pd.DataFrame]:
        return {kind: self.table(positions) for kind, positions in self.positions().items()}

    def _made(self) -> Iterator[tuple[str, list[str], np.ndarray, np.ndarray]]:
        """Each kind, with its cases and its rows before and after."""
        random, columns = self._random, list(enumerate(self._columns))
        numeric = [at for at, column in columns if column.is_numeric]
        if len(columns) > 1:
            before = self._drawn()
            donors = random.integers(len(self._rows), size=before.shape)
            yield "shuffled", [""], before, np.take_along_axis(self._rows, donors, axis=0)
            before, joined = self._drawn(), random.permutation(len(columns)) < len(columns) // 2
            yield "bad join", [""], before, np.where(joined, self._drawn(), before)
        before = self._drawn()
        after, chosen = before.copy(), random.integers(len(columns), size=len(before))
        for at in np.unique(chosen):
            after[chosen == at, at] = self._columns[at].redrawn(random.random(np.sum(chosen == at)))
        yield "one cell", [""], before, after
        factors = product(numeric, _FACTORS.items())
        yield from self._changed("unit", [(at, "{} " + words, by, 0) for at, (words, by) in factors])
        sentinels = product(numeric, _SENTINELS)
        yield from self._changed("sentinel", [(at, f"{to} in {{}}", 0, to) for at, to in sentinels])
        if len(numeric) > 1:
            before = self._drawn()
            after, each = before.copy(), np.arange(len(before))[:, None]
            pairs = np.take(numeric, random.random((len(before), len(numeric))).argsort(axis=1)[:, :2])
            after[each, pairs] = before[each, pairs[:, ::-1]]
            yield "swap", [""], before, after
        # Where real rows lack a value, that is no mistake.
        complete = [at for at, column in columns if not np.isnan(column.numbers).any()]
        yield from self._changed("missing", [(at, "no value in {}", 0, np.nan) for at in complete])
        levels = [(at, column.unseen) for at, column in columns if column.unseen is not None]
        yield from self._changed("unseen level", [(at, "a new level in {}", 0, to) for at, to in levels])

    def _changed(
        self, kind: str, changes: list[tuple[int, str, float, float]]
    ) -> Iterator[tuple[str, list[str], np.ndarray, np.ndarray]]:
        """A change is a column, its wording, and either a factor for the value or 0 and a new value."""
        if not changes:
            return
        changes = [changes[index] for index in self._random.permutation(len(changes))]
        before = self._drawn(_ROWS_A_FAULT * len(changes))
        after, each = before.copy(), np.arange(len(before))
        columns, cases, factors, values = zip(*changes, strict=True)
        column, factor, value = (np.resize(part, len(before)) for part in (columns, factors, values))
        after[each, column] = np.where(factor, before[each, column] * factor, value)
        yield (
            kind,
            [case.format(self._names[at]) for at, case in zip(columns, cases, strict=True)],
            before,
            after,
        )

    def _drawn(self, at_least: int = 0) -> np.ndarray:
        """Rows in a random order. None is repeated until all have been taken."""
        count = max(min(self._count, self._most), min(at_least, _MORE_FOR_CASES * self._most))
        rounds = (
            self._random.permutation(len(self._rows)) for _ in range(math.ceil(count / len(self._rows)))
        )
        return self._rows[np.concatenate(list(rounds))[:count]]

    def _sample(self, table: pd.DataFrame) -> pd.DataFrame:
        if len(table) <= _MOST_SOURCE_ROWS:
            return table
        return table.iloc[self._random.choice(len(table), _MOST_SOURCE_ROWS, replace=False)]


class _Column:
    """A column as float64: its own numbers, or else the indices of its levels. A missing value is NaN."""

    def __init__(self, parts: tuple[pd.Series, ...]) -> None:
        self._type = parts[0].dtype
        self._levels: list[Any] | None = None
        self.unseen: int | None = None  # the index of a level that no row has
        if all(part.dtype.kind in "iuf" for part in parts):
            self.numbers = np.concatenate([part.to_numpy(np.float64, na_value=np.nan) for part in parts])
        else:
            codes, levels = pd.factorize(np.concatenate([part.to_numpy(object) for part in parts]))
            self.numbers, self._levels = np.where(codes < 0, np.nan, codes), levels.tolist()
            if self._levels and not isinstance(self._levels[0], bool | np.bool_):
                self.unseen = len(levels)
                self._levels.append(_unseen_level(self._levels))
        self._distinct = np.unique(self.numbers[np.isfinite(self.numbers)])
        self.is_numeric = self._levels is None and len(self._distinct) > _MOST_LEVELS

    def redrawn(self, shares: np.ndarray) -> np.ndarray:
        """Values spread over the range or the levels as the shares are from 0 to 1."""
        distinct = self._distinct if len(self._distinct) else np.array([np.nan])
        if not self.is_numeric:
            return distinct[(shares * len(distinct)).astype(np.int64)]
        low, high = distinct[0], distinct[-1]
        return low + (shares * (high - low) if (distinct % 1).any() else np.floor(shares * (high - low + 1)))

    def typed(self, numbers: np.ndarray) -> Any:
        kind = self._type
        if self._levels is None:
            with np.errstate(all="ignore"):
                narrow = numbers.astype(kind) if isinstance(kind, np.dtype) else numbers
            return narrow if narrow.dtype.kind == "f" or np.array_equal(narrow, numbers) else numbers
        codes = np.nan_to_num(numbers, nan=-1).astype(np.int64)
        values = np.array([*self._levels, np.nan], object)[codes]
        if isinstance(kind, pd.CategoricalDtype):
            return with_categories(values, kind)
        return pd.Series(values, dtype=object if kind.kind in "biuf" and (codes < 0).any() else kind)


def with_categories(values: np.ndarray, kind: pd.CategoricalDtype) -> pd.Categorical:
    """The values with these categories, followed by any new ones."""
    new = [each for each in pd.unique(values[pd.notna(values)]) if each not in kind.categories]
    return pd.Categorical(
        values, kind.categories.append(pd.Index(new)) if new else kind.categories, kind.ordered
    )


def _series(table: pd.DataFrame) -> list[pd.Series]:
    return [column for _, column in table.items()]


def _unseen_level(levels: list[Any]) -> Any:
    return "(unseen level)" if isinstance(levels[0], str) else unused_label(levels)
