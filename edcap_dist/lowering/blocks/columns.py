"""Tabulates the steps that work column by column, by running the real ones on each axis's centres.

The graph's features then hold the very bits that the estimator would be given, which a tree's splits need.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pandas as pd

from edcap_dist.core.grid import Grid
from edcap_dist.graph import nodes
from edcap_dist.graph.features import Features
from edcap_dist.lowering.blocks.basics import NotLowered, affine, floats, refuse_stand_ins, rewired
from edcap_dist.lowering.blocks.lookups import SparseInput, are_many
from edcap_dist.lowering.calling.labellers import call

_CHECKED_CELLS = 64
_MIXES = "a step does not work column by column"


class AxisTracer:
    """Finds, from a few cells, which axis each column of a table follows, and its values along that axis.

    The axes are ranked, longest first. In the first pass all run through their cells together. In each further
    pass only those run whose rank has one bit set, so the passes in which a column changes spell its rank.
    """

    def __init__(self, grid: Grid) -> None:
        self._shape = shape = np.array(grid.shape, np.int32)
        self._ranked = np.argsort(-shape, kind="stable")
        ranks = np.argsort(self._ranked)
        running = [ranks >= 0, *(ranks >> bit & 1 > 0 for bit in range((len(shape) - 1).bit_length()))]
        passes = [
            np.minimum.outer(np.arange(shape[axes].max(), dtype=np.int32), (shape - 1) * axes)
            for axes in running
        ]
        self._passes = [slice(*ends) for ends in pairwise(np.cumsum([0, *map(len, passes)]))]
        self.cells = np.vstack([*passes, grid.sample(_CHECKED_CELLS)], dtype=np.int32)
        self._inputs: dict[str, tuple[nodes.Node, Features]] = {}

    def features_of(self, values: np.ndarray) -> Features:
        """The columns of a table that has a row for each of `cells`. They may hold NaN."""
        axes = self._axes_of(values).tolist()
        columns = (values[: self._shape[axis], column].copy() for column, axis in enumerate(axes))
        features = Features(tuple(axes), tuple(columns))
        for axis, along, column in zip(axes, features.values, values.T, strict=True):
            if not np.array_equal(along.take(self.cells[:, axis]), column, equal_nan=True):
                raise NotLowered(_MIXES)
        return features

    def sparse_input(self, values: Any) -> SparseInput:
        """As `features_of`, for a sparse matrix."""
        values = values.tocsr().astype(np.float64)
        node = SparseInput.of(values[self._passes[0]], self._axes_of(values), self._shape)
        found, expected = node.at(self.cells[-_CHECKED_CELLS:]), values[-_CHECKED_CELLS:].toarray()
        if not np.array_equal(found, expected, equal_nan=True):
            raise NotLowered(_MIXES)
        return node

    def input_for(self, values: np.ndarray | Features) -> nodes.Node:
        """An `Input` of its own for these features, or this table of them, until `joined` replaces it."""
        features = values if isinstance(values, Features) else self.features_of(values)
        refuse_stand_ins(features.with_stand_ins()[1])
        return self._inputs.setdefault(features.fingerprint, (nodes.Input(len(features.axes)), features))[0]

    def joined(self, graph: nodes.Graph) -> tuple[nodes.Graph, Features]:
        """The graph with one `Input`, and the features that it stands for."""
        graph = self._without_sparse_inputs(graph)
        used = [pair for pair in self._inputs.values() if pair[0] in graph.nodes]
        if len(used) == 1:
            return graph, used[0][1]
        stops = np.cumsum([node.width for node, _ in used]).tolist()
        whole = nodes.Input(stops[-1])
        slices = {
            n: nodes.Slice(whole, stop - n.width, stop) for (n, _), stop in zip(used, stops, strict=True)
        }
        axes, values = (sum((getattr(part, name) for _, part in used), ()) for name in ("axes", "values"))
        return rewired(graph, dict(slices)), Features(axes, values)

    def _without_sparse_inputs(self, graph: nodes.Graph) -> nodes.Graph:
        """A linear layer looks up what each cell adds to it. Any other reader needs every column."""
        replaced: dict[nodes.Node, nodes.Node] = {}
        for node in graph.nodes:
            if isinstance(node, nodes.Affine) and isinstance(node.source, SparseInput):
                features, weights = node.source.for_layer(node.weights)
                replaced[node] = affine(self.input_for(features), weights, node.bias)
                continue
            for source in node.sources:
                if isinstance(source, SparseInput) and source not in replaced:
                    replaced[source] = self.input_for(source.features(np.arange(source.width)))
        return rewired(graph, replaced) if replaced else graph

    def _axes_of(self, values: Any) -> np.ndarray:
        """A column that never changes is put on the first axis."""
        changes = np.array([_changes(values[rows]) for rows in self._passes])
        ranks = (1 << np.arange(len(changes) - 1)) @ changes[1:]
        return np.where(changes[0], self._ranked.take(ranks, mode="clip"), 0)


def _changes(rows: Any) -> np.ndarray:
    """Whether each column has several values."""
    if isinstance(rows, np.ndarray):
        return ((rows != rows[0]) & ~(np.isnan(rows) & np.isnan(rows[0]))).any(axis=0)
    rows = rows.tocsc()
    rows.data = np.nan_to_num(rows.data, nan=np.inf)
    return floats(rows.max(axis=0)).ravel() != floats(rows.min(axis=0)).ravel()


@dataclass(frozen=True)
class Columns:
    """The table that a step is given, for as long as each of its columns follows one axis."""

    table: Any  # the real array, DataFrame or sparse matrix, with a row for each of the tracer's cells
    tracer: AxisTracer
    stands_for_dense: bool = False  # whether the table is sparse only because the real one would be too large

    def through(self, transformer: Any) -> Self:
        # A transformer with copy=False writes into its input, which other members share.
        return replace(self, table=call(transformer.transform, self.table.copy()))

    def taking(self, columns: Any) -> Self:
        named = isinstance(self.table, pd.DataFrame)
        return replace(self, table=self.table.iloc[:, columns] if named else self.table[:, columns])

    @property
    def is_sparse(self) -> bool:
        return hasattr(type(self.table), "nnz")

    @cached_property
    def traced(self) -> Features | SparseInput:
        if self.is_sparse and are_many(self.table.shape[1]):
            return self.tracer.sparse_input(self.table)
        try:
            values = floats(self.table) if self.is_sparse else np.asarray(self.table, np.float64)
        except (TypeError, ValueError):
            raise NotLowered("its estimator is given text") from None
        return self.tracer.features_of(values)

    @property
    def node(self) -> nodes.Node:
        return self.traced if isinstance(self.traced, SparseInput) else self.tracer.input_for(self.traced)


Source = Columns | nodes.Node


def as_node(x: Source) -> nodes.Node:
    """The source as a node, for a step that computes in the type of its input and so needs float64."""
    if isinstance(x, nodes.Node):
        return x
    types = set(x.table.dtypes) if isinstance(x.table, pd.DataFrame) else {x.table.dtype}
    if types & {np.dtype(np.float32), np.dtype(np.float16)} and np.dtype(np.float64) not in types:
        raise NotLowered("a step makes it compute in less than float64")
    return x.node
