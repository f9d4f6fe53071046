"""The row and column tables of a box, as `codegen.memory` describes them."""

import itertools
import math
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from edcap_dist.core.box import Box
from edcap_dist.engines.codegen.memory import TableSection
from edcap_dist.engines.codegen.program import CodegenConfig
from edcap_dist.engines.devices.base import Device
from edcap_dist.graph import nodes
from edcap_dist.graph.features import Features

# What it costs to build one entry of a table and to start one row, in cells labelled, where a cell
# takes the usual work for each unit. A wide network's cells take far more.
_ENTRY_COST, _ROW_COST, _USUAL_WORK = 0.5, 16, 16

# For some axes, each one's number and the start and stop of its cells.
Spans = tuple[tuple[int, int, int], ...]


class Tables:
    """Builds the tables of one kernel for each box."""

    def __init__(
        self,
        tabled: Sequence[TableSection],
        features: Features,
        config: CodegenConfig,
        device: Device,
        work: int,
    ) -> None:
        """`work` is the arithmetic of one cell."""
        self._tabled, self._features, self._config, self._device = tabled, features, config, device
        widths = [each.node.width for each in tabled]
        self.units = sum(widths)
        self._cell_cost = max(1, work / (_USUAL_WORK * max(1, self.units)))
        self._bias = device.upload(np.hstack([[], *(_constant_part(each.node) for each in tabled)]))
        self._runs = _runs(tabled)
        kept = lru_cache(256 + len(features.axes))
        self._terms = kept(lambda *span: device.finished(device.upload(self._along(*span))))
        # Boxes that follow each other mostly share their trailing axes.
        self._columns = lru_cache(4)(
            lambda spans: device.finished(self._table(spans, config.lanes, biased=False))
        )

    def split(self, box: Box) -> int | None:
        """How many leading axes had best be the rows, or None if any choice makes the tables too large."""
        lanes, costs = self._config.lanes, {}
        rows_by_split = enumerate(itertools.accumulate(box.shape, operator.mul, initial=1))
        # Axes of one cell change nothing, and may be thousands. As rows, they leave the columns' table as it was.
        for rows, split in {rows: split for split, rows in rows_by_split}.items():
            columns = -(-box.cells // rows // lanes) * lanes
            if (rows + columns) * self.units <= self._device.most_table_entries or box.cells == 1:
                labelling = max(rows, self._config.row_block) * (columns * self._cell_cost + _ROW_COST)
                costs[split] = labelling + (rows + columns) * self.units * _ENTRY_COST
        return min(costs, key=costs.__getitem__, default=None)

    def of(self, box: Box, split: int) -> tuple[Any, Any]:
        spans = tuple(zip(range(len(box.start)), box.start, box.stop, strict=True))
        rows = self._table(spans[:split], self._config.row_block, biased=True)
        return rows, self._columns(spans[split:])

    def _table(self, spans: Spans, block: int, biased: bool) -> Any:
        # Only the last step is as large as the table, so it is done once, in the kernel's own floats.
        cut = max([0, *(position for position, span in enumerate(spans) if span[2] - span[1] > 1)])
        head, tail = self._sums(spans[:cut], biased)[:, None], self._sums(spans[cut:], biased=False)
        values = self._device.empty((len(head), len(tail), self.units), f"float{self._config.bits}")
        for (rate, least), units in self._runs:
            self._join(head[..., units], tail[:, units], rate, least, values[..., units])
        values = values.reshape(len(head) * len(tail), self.units)
        return values if block == 1 else self._interleaved(values, block)

    def _sums(self, spans: Spans, biased: bool) -> Any:
        sums = self._bias[None] * float(biased)
        for span in spans:
            sums = (sums[:, None] + self._terms(*span)).reshape(len(sums) * (span[2] - span[1]), self.units)
        return sums

    def _join(self, head: Any, tail: Any, rate: float, least: float, out: Any) -> None:
        arrays = self._device.arrays
        if least > -math.inf:
            # Neither factor is above 1, so raising one to the floor changes no product that is above it.
            factors = (arrays.exp2((part * rate).clip(least, None)) for part in (head, tail))
            arrays.multiply(*(arrays.asarray(factor, dtype=out.dtype) for factor in factors), out=out)
            arrays.clip(out, 2.0**least, None, out=out)
        elif rate:
            arrays.exp2((head + tail) * rate, out=out)
        else:
            arrays.add(head, tail, out=out)

    def _interleaved(self, values: Any, block: int) -> Any:
        whole, rest = divmod(len(values), block)
        table = self._device.empty((whole + bool(rest), self.units, block), f"float{self._config.bits}")
        entries = table.swapaxes(1, 2)
        entries[:whole] = values[: whole * block].reshape(whole, block, self.units)
        if rest:
            # Spare lanes repeat a real cell, so that they stay within the proven bounds.
            entries[whole] = values[-1]
            entries[whole, :rest] = values[whole * block :]
        return table

    def _along(self, axis: int, start: int, stop: int) -> np.ndarray:
        """What each of these cells of one axis adds to each unit."""
        features = self._features
        on_axis = [feature for feature, own in enumerate(features.axes) if own == axis]
        offsets = np.array([features.values[f][start:stop] - features.origin[f] for f in on_axis])
        offsets = offsets.reshape(len(on_axis), stop - start).T
        return np.hstack([offsets[:, :0], *(_terms(each.node, on_axis, offsets) for each in self._tabled)])


def _runs(tabled: Sequence[TableSection]) -> list[tuple[tuple[float, float], slice]]:
    """The units that have one rate and one floor, in order."""
    runs, start = [], 0
    for kind, run in itertools.groupby(tabled, lambda each: (each.rate, each.least)):
        stop = start + sum(each.node.width for each in run)
        runs.append((kind, slice(start, stop)))
        start = stop
    return runs


def _terms(node: Any, on_axis: list[int], offsets: np.ndarray) -> np.ndarray:
    if isinstance(node, nodes.Affine):
        return offsets @ node.weights[on_axis]
    weights = node.source.weights[on_axis]
    terms = np.zeros((len(offsets), node.width))
    for column in np.flatnonzero(weights.any(axis=0)):
        terms += abs(offsets @ weights[:, column, None] - node.points[:, column]) ** node.power
    return terms


def _constant_part(node: Any) -> np.ndarray:
    if isinstance(node, nodes.Affine):
        return node.bias
    return (abs(node.points[:, ~node.source.weights.any(axis=0)]) ** node.power).sum(axis=1)
