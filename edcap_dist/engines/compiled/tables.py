"""Builds the row and column tables of a box, as `operands` describes them."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from edcap_dist.box import Box
from edcap_dist.engines.compiled.device import Device
from edcap_dist.engines.compiled.operands import Layout
from edcap_dist.engines.compiled.program import Dialect

# What it costs to build one entry of a table and to start one row, in cells labelled.
_ENTRY_COST, _ROW_COST = 0.5, 16


class Tables:
    def __init__(
        self, layout: Layout, offsets: Sequence[np.ndarray], dialect: Dialect, device: Device
    ) -> None:
        """`offsets`: for each axis, its centres less the origin."""
        self._dialect, self._device = dialect, device
        self.units = len(layout.exponential)
        self._weights = device.upload(np.hstack([layer.weights for layer in layout.first_layers]))
        self._bias = device.upload(np.hstack([layer.bias for layer in layout.first_layers]))
        self._exponential = device.upload(np.array(layout.exponential)) if any(layout.exponential) else None
        self._offsets = [device.upload(axis) for axis in offsets]
        # Boxes that follow each other mostly share their trailing axes.
        self._columns = lru_cache(4)(
            lambda spans: device.finished(self._table(spans, dialect.lanes, biased=False))
        )

    def split(self, box: Box) -> int | None:
        """How many leading axes had best be the rows, or None if any choice makes the tables too large."""
        lanes, costs = self._dialect.lanes, {}
        for split in range(len(box.shape) + 1):
            rows = math.prod(box.shape[:split])
            columns = -(-box.cells // rows // lanes) * lanes
            if (rows + columns) * self.units <= self._device.most_table_entries or box.cells == 1:
                padded_rows = max(rows, self._dialect.row_block)
                costs[split] = (
                    padded_rows * (columns + _ROW_COST) + (rows + columns) * self.units * _ENTRY_COST
                )
        return min(costs, key=costs.__getitem__, default=None)

    def of(self, box: Box, split: int) -> tuple[Any, Any]:
        spans = tuple(zip(range(len(box.start)), box.start, box.stop, strict=True))
        rows = self._table(spans[:split], self._dialect.row_block, biased=True)
        return rows, self._columns(spans[split:])

    def _table(self, spans: tuple[tuple[int, int, int], ...], block: int, biased: bool) -> Any:
        arrays = self._device.arrays
        sums = self._bias[None] * float(biased)
        for axis, start, stop in spans:
            terms = self._offsets[axis][start:stop, None] * self._weights[axis]
            sums = (sums[:, None] + terms).reshape(-1, self.units)
        if self._exponential is not None:
            sums = arrays.where(self._exponential, arrays.exp2(sums * self._exponential), sums)
        whole, rest = divmod(len(sums), block)
        table = self._device.empty((whole + bool(rest), self.units, block), f"float{self._dialect.bits}")
        entries = table.swapaxes(1, 2)
        entries[:whole] = sums[: whole * block].reshape(whole, block, self.units)
        if rest:
            # Spare lanes repeat a real cell, so that they stay within the proven bounds.
            entries[whole] = sums[-1]
            entries[whole, :rest] = sums[whole * block :]
        return table
