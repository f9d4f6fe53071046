"""One labelling kernel, at one precision and in one form, ready to run."""

import math
import time
from typing import Any, NamedTuple

import numpy as np

from edcap_dist.core.box import Box
from edcap_dist.engines.compiled import kernel
from edcap_dist.engines.compiled.device import Device
from edcap_dist.engines.compiled.executable import Executable
from edcap_dist.engines.compiled.forests.painter import Painter
from edcap_dist.engines.compiled.specification import Specification
from edcap_dist.engines.compiled.tables import Tables
from edcap_dist.engines.compiled.tally import KernelCosts
from edcap_dist.engines.faults import SpotCheck
from edcap_dist.graph import members


class LaunchResult(NamedTuple):
    counts: np.ndarray  # by label, of the cells that the kernel was sure of
    unsure: Any  # the places of the others, on the device; None if there were too many to list
    doubted: int  # how many others there were


class Stage:
    """Each method is for one form. `labels` has room for every place, and is filled unless it is None."""

    def __init__(
        self, specification: Specification, device: Device, form: kernel.Form, axes: int, check: SpotCheck
    ) -> None:
        features, self.check = specification.features, check
        self._device, self._graph, self.precision = device, specification.graph, specification.precision
        self._dialect = device.dialect(specification.precision.bits, self._graph)
        program, layout = kernel.build(specification, self._dialect, form, axes)
        self.tables = Tables(layout.tabled, features, self._dialect, device, members.work(*self._graph.nodes))
        self.quantised, self.tally = bool(specification.quantised), KernelCosts()
        self._executable = Executable(program, layout, device)
        self._painters = {forest: Painter(forest, features, device) for forest in self._executable.forests}
        # Several forests share the memory that one would take.
        shares = (max(1, each.batch_cells // len(self._painters)) for each in self._painters.values())
        self.most_cells = min([device.most_cells, *shares])

    def run_tables(self, box: Box, split: int, labels: Any) -> LaunchResult:
        rows, (row_table, column_table) = math.prod(box.shape[:split]), self.tables.of(box, split)
        painted = {forest: painter.paint(box) for forest, painter in self._painters.items()}
        columns = box.cells // rows
        segment = self._segment(rows, columns)
        return self._run(
            box.cells, rows, columns, segment, labels, painted, row_table=row_table, column_table=column_table
        )

    def run_boxes(self, boxes: Any, columns: int, labels: Any) -> LaunchResult:
        """The boxes have at most `columns` cells each."""
        count, cells = boxes.shape[1], int(boxes[len(boxes) // 2 : -1].prod(0).sum())
        return self._run(cells, count, columns, columns, labels, {}, boxes=boxes, box_stride=count)

    def run_list(self, boxes: Any, columns: int, places: Any, labels: Any) -> LaunchResult:
        """The cells at these places of boxes. The outcome's places, and the labels', are positions in the list."""
        given = {"boxes": boxes, "box_stride": boxes.shape[1], "box_columns": columns, "listed": places}
        return self._run(len(places), 1, len(places), self._segment(1, len(places)), labels, {}, **given)

    def _segment(self, rows: int, columns: int) -> int:
        lanes = self._dialect.lanes
        segments = -(-columns // self._device.segment(self._dialect, self.tables.units, rows * columns))
        return -(-columns // (segments * lanes)) * lanes

    def _run(
        self, cells: int, rows: int, columns: int, segment: int, labels: Any, painted: Any, **given: Any
    ) -> LaunchResult:
        device, last = self._device, kernel.possible_labels(self._graph) - 1
        counters = device.zeros((last + 2, self._dialect.stripes), "int64")
        unsure = device.empty(min(cells, device.most_unsure), "int32")
        began = time.thread_time()
        self._executable.launch(
            kernel.Arguments(*[0] * len(kernel.Arguments._fields))._replace(
                pool=self._executable.pool,
                directory=self._executable.directory(painted),
                labels=0 if labels is None else labels,
                counts=counters,
                unsure=unsure,
                capacity=len(unsure),
                units=self.tables.units,
                rows=rows,
                columns=columns,
                segment=segment,
                tasks=rows * -(-columns // segment),
                **given,
            )
        )
        counts, totals = np.zeros(self._graph.classes + 1, np.int64), device.to_host(counters.sum(1))
        doubted, visited = totals[last:].tolist()
        self.tally.add(cells, doubted, time.thread_time() - began)
        counts[:last], counts[last] = totals[:last], cells - totals[:-1].sum()
        is_possible = visited == cells and min(doubted, counts.min()) >= 0
        self.check.require(is_possible, "its counts do not add up to its cells")
        return LaunchResult(counts, unsure[:doubted] if doubted <= len(unsure) else None, doubted)
