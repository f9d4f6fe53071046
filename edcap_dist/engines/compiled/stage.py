"""One compiled kernel with its weights and tables, ready to run on boxes."""

import math
from typing import Any, NamedTuple

import numpy as np

from edcap_dist.box import Box
from edcap_dist.engines.compiled import kernel
from edcap_dist.engines.compiled.device import Device
from edcap_dist.engines.compiled.specification import Specification
from edcap_dist.engines.compiled.tables import Tables
from edcap_dist.graph.features import Features


class Outcome(NamedTuple):
    counts: np.ndarray  # by label, of the cells that the kernel was sure of
    unsure: Any  # the places of the others, on the device; None if there were too many to list


class Stage:
    def __init__(
        self, specification: Specification, features: Features, device: Device, listed: bool
    ) -> None:
        self._device, self._graph = device, specification.graph
        self._dialect = device.dialect(specification.precision.bits, self._graph)
        module, layout = kernel.build(specification, self._dialect, listed)
        self._launch = device.compile(module)
        self._pool = device.upload(np.concatenate([*layout.pool, [0.0]]).astype(f"float{self._dialect.bits}"))
        offsets = [axis - origin for axis, origin in zip(features.values, specification.origin, strict=True)]
        self.tables = Tables(layout, offsets, self._dialect, device)

    def run(self, box: Box, split: int, labels: Any, listed: Any = None) -> Outcome:
        """Label the box, or its cells at the `listed` offsets. `labels` is filled unless it is None."""
        device, lanes = self._device, self._dialect.lanes
        table_columns = math.prod(box.shape[split:])
        rows, columns = (box.cells // table_columns, table_columns) if listed is None else (1, len(listed))
        segments = -(-columns // device.segment(self._dialect, self.tables.units, rows * columns))
        segment = -(-columns // (segments * lanes)) * lanes
        last = kernel.possible_labels(self._graph) - 1
        counters = device.arrays.zeros(
            (last + 1, self._dialect.stripes), dtype=device.arrays.int64, device=device.place
        )
        unsure = device.empty(min(rows * columns, device.most_unsure), "int32")
        row_table, column_table = self.tables.of(box, split)
        self._launch(
            kernel.Arguments(
                pool=self._pool,
                row_table=row_table,
                column_table=column_table,
                listed=0 if listed is None else listed,
                labels=0 if labels is None else labels,
                counts=counters,
                unsure=unsure,
                capacity=len(unsure),
                units=self.tables.units,
                table_columns=table_columns,
                rows=rows,
                columns=columns,
                segment=segment,
                tasks=rows * -(-columns // segment),
            )
        )
        counts = np.zeros(self._graph.classes + 1, np.int64)
        counts[: last + 1] = device.to_host(counters.sum(1))
        unsure_cells = int(counts[last])
        counts[last] = rows * columns - counts.sum()
        return Outcome(counts, unsure[:unsure_cells] if unsure_cells <= len(unsure) else None)
