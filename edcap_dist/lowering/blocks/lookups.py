"""Inputs of thousands of one-hot columns. What reads them looks a level up, so no table is levels by levels."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from edcap_dist.graph import nodes
from edcap_dist.graph.features import Features
from edcap_dist.lowering.blocks.basics import NotLowered

_MOST_PLAIN_COLUMNS, _MOST_DENSE_VALUES = 1024, 1 << 25


def are_many(columns: int) -> bool:
    """Whether so many sparse columns are looked up. Fewer are each a feature of their own."""
    return columns > _MOST_PLAIN_COLUMNS


def require_room(values: int) -> None:
    if values > _MOST_DENSE_VALUES:
        raise NotLowered("thousands of one-hot columns compile only straight before trees or a linear layer")


@dataclass(frozen=True, eq=False)
class SparseInput(nodes.Node):
    """Columns that are mostly 0, each of which follows one axis. It is replaced before a graph is finished.

    An indicator is a column that is 0 at all of its axis's cells but at most one.
    """

    table: Any  # sparse, by columns: row i has each column's value at cell i of its axis
    axes: np.ndarray  # (width,)
    shape: np.ndarray  # of the grid

    @staticmethod
    def of(table: Any, axes: np.ndarray, shape: np.ndarray) -> "SparseInput":
        """Rows past the end of a column's axis are ignored."""
        entries = table.tocoo()
        entries.data = np.where(entries.row < shape[axes][entries.col], entries.data, 0)
        entries.eliminate_zeros()
        return SparseInput(entries.tocsc(), axes, shape)

    @cached_property
    def width(self) -> int:
        return len(self.axes)

    @cached_property
    def is_indicator(self) -> np.ndarray:
        return (np.diff(self.table.indptr) <= 1) & np.isfinite(self.heights)

    @cached_property
    def heights(self) -> np.ndarray:
        """Each indicator's value at its cell."""
        return np.asarray(self.table.sum(axis=0)).ravel()

    @cached_property
    def cells(self) -> np.ndarray:
        """Each indicator's cell. Any will do for one that is always 0."""
        return np.append(self.table.indices, 0)[self.table.indptr[:-1]]

    def at(self, indices: np.ndarray) -> np.ndarray:
        """The `(n, width)` values at the `(n, axes)` indices."""
        entries, values = self.table.tocoo(), np.zeros((len(indices), self.width))
        rows, found = np.nonzero(indices[:, self.axes[entries.col]] == entries.row)
        values[rows, entries.col[found]] = entries.data[found]
        return values

    def features(self, columns: np.ndarray, *others: tuple[int, np.ndarray]) -> Features:
        """These columns written out, and then other features, each as its axis and its values."""
        lengths, starts = self.shape[self.axes[columns]], self.table.indptr
        require_room(lengths.sum())
        values = [np.zeros(length) for length in lengths]
        for along, start, stop in zip(values, starts[columns], starts[columns + 1], strict=True):
            along[self.table.indices[start:stop]] = self.table.data[start:stop]
        return Features(*zip(*zip(self.axes[columns].tolist(), values, strict=True), *others, strict=True))

    def for_layer(self, weights: np.ndarray) -> tuple[Features, np.ndarray]:
        """Features and weights with the same product. A long axis has a feature for each unit: what it adds."""
        units, is_kept, added = weights.shape[1], np.ones(self.width, bool), []
        for axis in np.unique(self.axes).tolist():
            columns = np.flatnonzero(self.is_indicator & (self.axes == axis))
            block = self.table[:, columns][: self.shape[axis]]
            # A sum of several terms would round in a way that no bound knows of.
            if len(columns) > units and len(np.unique(block.indices)) == block.nnz:
                added += [(axis, each) for each in np.ascontiguousarray((block @ weights[columns]).T)]
                is_kept[columns] = False
        passing = np.tile(np.eye(units), (len(added) // units, 1))
        return self.features(np.flatnonzero(is_kept), *added), np.vstack([weights[is_kept], passing])

    def for_trees(self) -> tuple[Features, np.ndarray]:
        """Features, and the one that stands for each column. For an indicator that is its axis's index."""
        plain, axes = np.flatnonzero(~self.is_indicator), np.unique(self.axes[self.is_indicator])
        indices = ((axis, np.arange(self.shape[axis], dtype=np.float64)) for axis in axes.tolist())
        places = len(plain) + np.searchsorted(axes, self.axes)
        places[plain] = np.arange(len(plain))
        return self.features(plain, *indices), places
