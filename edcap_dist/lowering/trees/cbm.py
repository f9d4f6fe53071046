"""CatBoost's binary form, which is FlatBuffers. Its JSON would be simpler, but loses a key of most CTR tables.

A CTR is a statistic of the training labels, looked up by a combination of categories and yes-or-no splits.
"""

import json
import struct
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

MAGIC = b"CBM1"
EMPTY_SLOT = 2**64 - 1
_SLOT = np.dtype([("key", "<u8"), ("row", "<u4")])
_MEAN = np.dtype([("total", "<f4"), ("count", "<i4")])
_BORDERS, _BUCKETS, _MEANS, _COUNTERS = 0, 1, (2, 3), (4, 5)
_NAN_AS_TRUE = 2


class _Table:
    """A FlatBuffers table, whose fields go by number. Reading outside the contents raises an error."""

    def __init__(self, contents: memoryview, pointer: int = 0) -> None:
        self._contents = contents
        self._start = self._target(pointer)
        layout = self._start - self._read("i", self._start)
        self._offsets = np.frombuffer(contents, "<u2", self._read("H", layout) // 2, layout)[2:].tolist()

    def number(self, field: int, code: str, default: float = 0) -> Any:
        return self._read(code, place) if (place := self._place(field)) else default

    def array(self, field: int, dtype: Any) -> np.ndarray:
        start, length = self._vector(field)
        return np.frombuffer(self._contents, dtype, length, start)

    def table(self, field: int) -> "_Table":
        return _Table(self._contents, self._place(field))

    def tables(self, field: int) -> list["_Table"]:
        start, length = self._vector(field)
        return [_Table(self._contents, start + 4 * number) for number in range(length)]

    def _vector(self, field: int) -> tuple[int, int]:
        if not (place := self._place(field)):
            return 0, 0
        return self._target(place) + 4, self._read("I", self._target(place))

    def _place(self, field: int) -> int:
        offset = self._offsets[field] if field < len(self._offsets) else 0
        return offset and self._start + offset

    def _target(self, pointer: int) -> int:
        return pointer + self._read("I", pointer)

    def _read(self, code: str, place: int) -> Any:
        return struct.unpack_from(f"<{code}", self._contents, place)[0]


class Number(NamedTuple):
    column: int
    borders: np.ndarray
    missing_is_high: bool


class Combination(NamedTuple):
    """Features go by their place among the numbers, or among the categories."""

    categories: tuple[int, ...]
    above: tuple[tuple[int, float], ...]  # numbers, each with a border
    equal: tuple[tuple[int, int], ...]  # categories, each with the hash of a level


@dataclass(frozen=True)
class Ctr:
    combination: Combination
    borders: np.ndarray
    slots: np.ndarray  # of a hash table, from the combination's key to its row
    values: np.ndarray  # float32, of each row and, last, of an unknown key


class Cbm:
    """A model's parts. Its splits are numbered: the numbers' borders, the one-hot levels, and the CTRs' borders."""

    def __init__(self, contents: bytes) -> None:
        core, self._rest = _sized(memoryview(contents)[len(MAGIC) :])
        self._core = _Table(core)
        self._trees = trees = self._core.table(1)
        self.width: int = trees.number(0, "i")
        self.splits, self.sizes, self.starts = (trees.array(field, "<i4") for field in (1, 2, 3))
        self.values = trees.array(8, "<f8")
        # Where trees are not symmetric: how far on each node's children lie, and where its values start.
        self.steps, self.leaves = trees.array(10, ("<u2", 2)), trees.array(11, "<u4")
        # For each split, the byte that CatBoost reads of its quantised row.
        self.bytes_read = trees.array(17, ("<u2", 2))[:, 0]
        self.has_text = any(trees.tables(field) for field in (12, 13, 18))
        self.numbers = {
            each.number(1, "i", -1): Number(
                each.number(2, "i", -1),
                each.array(3, "<f4"),
                each.number(0, "?") and each.number(5, "b") == _NAN_AS_TRUE,
            )
            for each in trees.tables(5)
        }
        self.columns = {each.number(0, "i", -1): each.number(1, "i", -1) for each in trees.tables(4)}
        self.one_hot = [(each.number(0, "i", -1), each.array(1, "<i4")) for each in trees.tables(6)]

    @cached_property
    def loss(self) -> str | None:
        texts = {
            each.array(0, "u1").tobytes(): each.array(1, "u1").tobytes() for each in self._core.tables(2)
        }
        return json.loads(texts.get(b"params", "{}")).get("loss_function", {}).get("type")

    @cached_property
    def ctrs(self) -> list[Ctr]:
        features, tables, rest = self._trees.tables(7), {}, self._rest[4:]
        for _ in range(struct.unpack_from("<I", self._rest)[0] if features else 0):
            contents, rest = _sized(rest)
            table = _Table(contents)
            tables[_identity(table.table(0))] = table
        return [_ctr(feature, tables) for feature in features]

    @property
    def split_counts(self) -> list[int]:
        """Of each feature that trees can split on, in the splits' order."""
        lists = [number.borders for number in self.numbers.values()] + [levels for _, levels in self.one_hot]
        return [*map(len, lists), *(len(ctr.borders) for ctr in self.ctrs)]


def _sized(contents: memoryview) -> tuple[memoryview, memoryview]:
    """The part that a length announces, and the rest."""
    stop = 4 + struct.unpack_from("<I", contents)[0]
    if stop > len(contents):
        raise ValueError("its end is missing")
    return contents[4:stop], contents[stop:]


def _identity(base: _Table) -> tuple[Combination, int, int]:
    parts = base.table(0)
    lists = parts.array(0, "<i4"), parts.array(1, "<i4,<f4"), parts.array(2, "<i4,<i4")
    return Combination(*(tuple(each.tolist()) for each in lists)), base.number(1, "b"), base.number(2, "i")


def _ctr(feature: _Table, tables: dict[tuple[Combination, int, int], _Table]) -> Ctr:
    settings = feature.table(0)
    combination, kind, _ = identity = _identity(settings.table(0))
    hits, total = (np.float32(each) for each in _counts(tables[identity], kind, settings.number(1, "i")))
    prior, weight, shift, scale = (np.float32(settings.number(2 + n, "f", n % 2)) for n in range(4))
    with np.errstate(all="ignore"):
        values: Any = ((hits + prior) / (total + weight) + shift) * scale
    return Ctr(combination, feature.array(1, "<f4"), tables[identity].array(1, "u1").view(_SLOT), values)


def _counts(table: _Table, kind: int, target: int) -> tuple[Any, Any]:
    """Both sides of the statistic's fraction, before its prior."""
    rows = table.array(2, "u1")
    if kind in _MEANS:
        return np.append(rows.view(_MEAN)["total"], 0), np.append(rows.view(_MEAN)["count"], 0)
    if kind in _COUNTERS:
        return np.append(rows.view("<i4"), 0), table.number(3, "i")
    by_class = np.pad(rows.view("<i4").reshape(-1, table.number(4, "i")), ((0, 1), (0, 0)))
    if kind not in (_BORDERS, _BUCKETS) or not 0 <= target < by_class.shape[1] or by_class.shape[1] < 2:
        raise ValueError("it has a CTR of an unknown kind")
    hits = by_class[:, target] if kind == _BUCKETS else by_class[:, target + 1 :].sum(axis=1)
    return hits, by_class.sum(axis=1)
