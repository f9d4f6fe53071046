"""Launches the labelling kernels, and checks their labels and counts against the reference."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from edcap_dist.core.box import Box
from edcap_dist.engines.base import Labeller, count_labels, device_label_type
from edcap_dist.engines.compiled.cells import box_of, cells_at
from edcap_dist.engines.compiled.kernels import KernelCache, LabellingKernel, LaunchResult
from edcap_dist.engines.faults import SpotCheck
from edcap_dist.engines.lists import CellList
from edcap_dist.graph import members

# The reference labels about so much arithmetic in one check, within these numbers of cells.
_WORK_OF_A_CHECK, _SAMPLED_CELLS = 10**7, (64, 512)
# A dense kernel is first tried on so many boxes, of up to so much arithmetic and so many cells each.
_TEST_BOXES, _WORK_OF_A_TEST_BOX, _TEST_BOX_CELLS = 12, 10**7, (256, 1 << 15)
_SMALL_BOX_CELLS = 128
# A GPU's launch can have two billion labels, so they are counted and searched in parts.
_WINDOW = 1 << 22


class _Launch(NamedTuple):
    run: Callable[[Any], LaunchResult]  # takes the array for the labels, or None
    places: int  # the length of that array
    columns: int  # from the first place of one box to that of the next
    cells_at: Callable[[np.ndarray], np.ndarray]  # from places to `(n, axes)` indices


class Verifier:
    def __init__(self, kernels: KernelCache, labeller: Labeller, row_cells: np.ndarray | None) -> None:
        """Test inputs lie at random, and at the `(n, axes)` cells of some rows, which is where a model accepts."""
        self._features, self._device, self._labeller = kernels.features, kernels.device, labeller
        self._row_cells, self._classes = row_cells, kernels.graph.classes
        work = members.work(*kernels.graph.nodes)
        self.sample_size = int(np.clip(_WORK_OF_A_CHECK // work, *_SAMPLED_CELLS))
        self._test_box_cells = int(np.clip(_WORK_OF_A_TEST_BOX // work, *_TEST_BOX_CELLS))
        # Not seeded by chance, so that a kernel which fails its first check does so in every process.
        self.random = np.random.default_rng(0)

    def run_tables(self, kernel: LabellingKernel, box: Box, split: int, labels: Any) -> LaunchResult:
        def launch(box: Box, split: int) -> _Launch:
            return _Launch(partial(kernel.run_tables, box, split), box.cells, box.cells, box.indices)

        def test_launch(box: Box) -> _Launch:
            split = kernel.tables.split(box)
            return test_launch(next(box.slabs(box.cells // 2))[0]) if split is None else launch(box, split)

        def tests() -> list[_Launch]:
            sizes = np.full(_TEST_BOXES, min(self._test_box_cells, kernel.most_cells))
            return [test_launch(box_of(column)) for column in self.test_boxes(len(box.shape), sizes).T]

        return self._run(kernel.check, launch(box, split), labels, tests)

    def run_boxes(self, kernel: LabellingKernel, boxes: Any, columns: int, labels: Any) -> LaunchResult:
        def launch(boxes: Any, columns: int) -> _Launch:
            locate = partial(self._cells_at, boxes, columns)
            places = boxes.shape[1] * columns
            return _Launch(partial(kernel.run_boxes, boxes, columns), places, columns, locate)

        def tests() -> list[_Launch]:
            sizes = np.full(self.sample_size // 4, _SMALL_BOX_CELLS)
            return [launch(self._device.upload(self.test_boxes(len(boxes) // 2, sizes)), _SMALL_BOX_CELLS)]

        return self._run(kernel.check, launch(boxes, columns), labels, tests)

    def run_list(self, kernel: LabellingKernel, cells: CellList, labels: Any) -> LaunchResult:
        device = self._device

        def launch(cells: CellList) -> _Launch:
            def locate(positions: np.ndarray) -> np.ndarray:
                return cells.on_host(device.upload(positions)).T.astype(np.int64)

            return _Launch(partial(kernel.run_list, cells), cells.count, 1, locate)

        def tests() -> list[_Launch]:
            axes = len(cells.indices)
            starts = self.test_boxes(axes, np.ones(self.sample_size))[:axes]
            return [launch(CellList.of(device, starts))]

        return self._run(kernel.check, launch(cells), labels, tests)

    def test_boxes(self, axes: int, sizes: np.ndarray) -> np.ndarray:
        """Random boxes of at most these sizes, as `cells.Boxes` lays them out. Half start at a row's cell."""
        shape, random = np.ones(axes, np.int64), self.random
        shape[list(self._features.axes)] = [len(values) for values in self._features.values]
        starts = random.integers(shape, size=(len(sizes), axes))
        if self._row_cells is not None and len(self._row_cells):
            half = len(sizes) // 2
            starts[:half] = self._row_cells[np.linspace(0, len(self._row_cells) - 1, half).astype(int)]
        odds = shape.clip(max=2)
        sides = 2 ** random.multinomial(np.log2(sizes).astype(int), odds / odds.sum())
        lengths = np.minimum(random.integers(sides // 2, sides) + 1, (shape - starts).clip(min=1))
        return np.vstack([starts.T, lengths.T, np.zeros(len(sizes))]).astype(np.int32)

    def compare(self, check: SpotCheck, cells: np.ndarray, labels: np.ndarray) -> set[int]:
        """Requires that the reference gives these labels at these `(n, axes)` cells."""
        for wrong in cells[self._labeller.label_cells(cells) != labels][:1] if len(cells) else ():
            check.require(False, f"its label for the cell {wrong.tolist()} is not the model's")
        return set(labels.tolist())

    def _run(
        self, check: SpotCheck, launch: _Launch, labels: Any, tests: Callable[[], list[_Launch]]
    ) -> LaunchResult:
        def check_tests() -> set[int]:
            launches = tests()
            size = self.sample_size // len(launches) + 1
            samples = [self._sample(check, each, each.run(None), None, size) for each in launches]
            return self.compare(check, *map(np.concatenate, zip(*samples, strict=True)))

        def check_launch(result: LaunchResult) -> set[int]:
            return self.compare(check, *self._sample(check, launch, result, labels, self.sample_size))

        return check.run(partial(launch.run, labels), labels_counted, check_tests, check_launch)

    def _sample(
        self, check: SpotCheck, launch: _Launch, result: LaunchResult, labels: Any, size: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Some cells that the launch was sure of, and their labels. It runs again, to show what it counted."""
        device, unset = self._device, self._classes + 1
        again = device.empty(launch.places, device_label_type(self._classes))
        again[:] = unset
        counts, unsure, _ = launch.run(again)
        check.require(np.array_equal(counts, result.counts), "it counted the same cells differently")
        if unsure is None:  # Then the launch is discarded.
            return launch.cells_at(np.empty(0, np.int64)), np.empty(0, np.int64)
        again[unsure] = unset
        parts = (again[start : start + _WINDOW] for start in range(0, launch.places, _WINDOW))
        counted = sum(count_labels(part, counts, device.arrays) for part in parts)
        check.require(np.array_equal(counted, counts), "its counts are not those of its labels")
        places = self._places(again, launch.columns, size)
        found = device.to_host(again[device.upload(places)])
        places, found = places[found != unset], found[found != unset]
        if labels is not None:
            same = np.array_equal(device.to_host(labels[device.upload(places)]), found)
            check.require(same, "it labelled the same cells differently")
        return launch.cells_at(places), found

    def _places(self, labels: Any, columns: int, size: int) -> np.ndarray:
        """The first cells of boxes, random cells, the first of each label, and cells on both sides of a boundary."""
        random, part = self.random, size // 4 + 1
        start = int(random.integers(max(1, len(labels) - _WINDOW)))
        window = self._device.to_host(labels[start : start + _WINDOW])
        runs = np.r_[0, np.flatnonzero(window[1:] != window[:-1]) + 1]
        firsts = random.permutation(runs[np.unique(window[runs], return_index=True)[1]])[:part]
        edges, boxes = random.choice(runs, part), np.arange(0, min(len(labels), part * columns), columns)
        in_window = np.r_[firsts, edges, (edges - 1).clip(min=0)]
        return np.unique(np.r_[boxes, random.integers(len(labels), size=part), start + in_window])

    def _cells_at(self, boxes: Any, columns: int, places: np.ndarray) -> np.ndarray:
        return cells_at(self._device, boxes, columns, self._device.upload(places))


def labels_counted(result: Any) -> list[int]:
    return np.flatnonzero(result.counts).tolist()
