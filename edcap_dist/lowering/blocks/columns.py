"""Tabulates the steps that work column by column, by running the real ones on each axis's centres.

The graph's features then hold the very bits that the estimator would be given, which a tree's splits need.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from edcap_dist.core.grid import Grid
from edcap_dist.graph import nodes
from edcap_dist.graph.features import Features
from edcap_dist.lowering.blocks.basics import NotLowered, floats, rewired
from edcap_dist.lowering.calling.labellers import call

_CHECKED_CELLS = 64


class AxisTracer:
    """Finds, from a few cells, which axis each column of a table follows, and its values along that axis.

    In the first pass all axes run through their cells together. In each further pass only those run whose
    number has one bit set, so the passes in which a column changes spell its axis.
    """

    def __init__(self, grid: Grid) -> None:
        self._shape, axes = grid.shape, np.arange(len(grid.shape))
        self._bits = np.arange(int(axes[-1]).bit_length())
        together = np.minimum.outer(np.arange(max(grid.shape)), np.array(grid.shape) - 1)
        passes = [together, *(together * (axes >> bit & 1) for bit in self._bits)]
        self.cells = np.vstack([*passes, grid.sample(_CHECKED_CELLS)])
        self._inputs: dict[str, tuple[nodes.Node, Features]] = {}

    def input_for(self, values: np.ndarray) -> nodes.Node:
        """An `Input` of its own for a table that has a row for each of `cells`, until `joined` replaces it."""
        passes = values[:-_CHECKED_CELLS].reshape(len(self._bits) + 1, max(self._shape), -1)
        changes = (passes[1:] != passes[1:, :1]).any(axis=1)
        axes = np.minimum((1 << self._bits) @ changes, len(self._shape) - 1).tolist()
        columns = (passes[0, : self._shape[axis], column].copy() for column, axis in enumerate(axes))
        features = Features(tuple(axes), tuple(columns))
        if not np.array_equal(features.at(self.cells), values):
            raise NotLowered("a step gives NaN, or does not work column by column")
        return self._inputs.setdefault(features.fingerprint, (nodes.Input(len(axes)), features))[0]

    def joined(self, graph: nodes.Graph) -> tuple[nodes.Graph, Features]:
        """The graph with one `Input`, and the features that it stands for."""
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


@dataclass(frozen=True)
class Columns:
    """The table that a step is given, for as long as each of its columns follows one axis."""

    table: Any  # the real array, DataFrame or sparse matrix, with a row for each of the tracer's cells
    tracer: AxisTracer

    def through(self, transformer: Any) -> Self:
        # A transformer with copy=False writes into its input, which other members share.
        return replace(self, table=call(transformer.transform, self.table.copy()))

    def taking(self, columns: Any) -> Self:
        named = isinstance(self.table, pd.DataFrame)
        return replace(self, table=self.table.iloc[:, columns] if named else self.table[:, columns])

    @cached_property
    def node(self) -> nodes.Node:
        try:
            return self.tracer.input_for(floats(self.table))
        except (TypeError, ValueError):
            raise NotLowered("its estimator is given text") from None


Source = Columns | nodes.Node


def as_node(x: Source) -> nodes.Node:
    """The source as a node, for a step that computes in the type of its input and so needs float64."""
    if isinstance(x, nodes.Node):
        return x
    types = set(x.table.dtypes) if isinstance(x.table, pd.DataFrame) else {x.table.dtype}
    if types & {np.dtype(np.float32), np.dtype(np.float16)} and np.dtype(np.float64) not in types:
        raise NotLowered("a step makes it compute in less than float64")
    return x.node
