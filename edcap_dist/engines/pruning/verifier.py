"""Launches the kernels that prove and paint boxes, and checks their results."""

from functools import partial
from typing import Any

import numpy as np

from edcap_dist.core.box import Box, unravelled
from edcap_dist.engines.base import device_label_type
from edcap_dist.engines.compiled.engine import CompiledEngine
from edcap_dist.engines.compiled.verifier import labels_counted
from edcap_dist.engines.faults import SpotCheck
from edcap_dist.engines.pruning import painting
from edcap_dist.engines.pruning.prover import Branching, Prover

# The prover is first tried on boxes of up to 2 ** this many cells, and on some generations of their halves.
_LARGEST_TEST_BOX, _TEST_GENERATIONS, _TEST_LEAF_CELLS = 20, 6, 2
_TEST_PARENT_CELLS, _PAINTED_SAMPLE = 4096, 256


class PruningVerifier:
    def __init__(self, dense: CompiledEngine, prover: Prover, axes: int) -> None:
        self._verifier, self._kernels, self._device = dense.verifier, dense.kernels, dense.kernels.device
        self._prover, self._axes, self._random = prover, axes, dense.verifier.random

    def branch(self, boxes: Any, leaf_cells: int, keep_proved: bool = False) -> Branching:
        prover, compare = self._prover, partial(self._verifier.compare, self._prover.check)

        def check(result: Branching) -> set[int]:
            again = result if keep_proved else prover.branch(boxes, leaf_cells, True)
            return compare(*self._corners(self._proved(boxes, result.counts, again)))

        def check_tests() -> set[int]:
            return compare(*self._corners(self._test_proofs()))

        launch = partial(prover.branch, boxes, leaf_cells, keep_proved)
        return prover.check.run(launch, labels_counted, check_tests, check)

    def paint(self, labels: Any, parent: Box, boxes: Any, sources: Any = None, columns: int = 0) -> None:
        """As `painting.paint`."""
        if not boxes.shape[1]:
            return
        device, copying = self._device, sources is not None
        key = "painting", self._axes, copying
        check = self._kernels.once(key, lambda: self._kernels.new_check("painting", "integer"))

        def test() -> set[int]:
            small = next(parent.slabs(_TEST_PARENT_CELLS))[0]
            parts = [part for part, _ in small.slabs(small.cells // 5)][::2]
            classes, most = self._kernels.graph.classes, parts[0].cells
            listed = device.upload(np.array([[*part.start, *part.shape, 1] for part in parts], np.int32).T)
            dtype = device_label_type(classes)
            values = self._random.integers(1, classes + 1, len(parts) * most).astype(dtype)
            given = device.zeros(small.cells, dtype), small, listed
            arguments = (*given, device.upload(values) if copying else None, most)
            painting.paint(device, *arguments)
            return self._check_painted(check, *arguments)

        arguments = labels, parent, boxes, sources, columns
        launch = partial(painting.paint, device, *arguments)
        check.run(launch, lambda _: (), test, lambda _: self._check_painted(check, *arguments))

    def _test_proofs(self) -> np.ndarray:
        """Halves that are proved only just, beside a boundary, are where unsound bounds show."""
        device, count = self._device, self._verifier.sample_size // 2
        sizes = 2 ** self._random.integers(_LARGEST_TEST_BOX + 1, size=count)
        boxes, proved = self._verifier.test_boxes(self._axes, sizes), []
        for _ in range(_TEST_GENERATIONS):
            listed = device.upload(boxes)
            counts = self._prover.branch(listed, _TEST_LEAF_CELLS).counts
            result = self._prover.branch(listed, _TEST_LEAF_CELLS, True)
            proved.append(self._proved(listed, counts, result))
            boxes = self._random.permutation(device.to_host(result.children), axis=1)[:, :count]
            if not boxes.size:
                break
        return np.hstack(proved)

    def _proved(self, boxes: Any, counts: np.ndarray, result: Branching) -> np.ndarray:
        """The proved boxes. They must have these counts, and make up the boxes with the halves and the leaves."""
        check, classes = self._prover.check, self._kernels.graph.classes
        given, proved, *others = map(self._device.to_host, (boxes, result.proved, *result[1:3]))
        # A survey's boxes can have over 2**63 cells. Both sides of each equation then wrap alike.
        cells = [each[self._axes : -1].prod(axis=0, dtype=np.int64) for each in (given, proved, *others)]
        check.require(cells[0].sum() == np.concatenate(cells[1:]).sum(), "it lost or gained cells")
        counted = np.zeros(classes + 1, np.int64)
        np.add.at(counted, proved[-1].clip(0, classes), cells[1])
        check.require(np.array_equal(counted, counts), "its counts are not those of its boxes")
        return proved

    def _corners(self, proved: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Corners of some of the boxes, where a wrong proof is likeliest to fail, and their proved labels."""
        size = 2 * self._verifier.sample_size if proved.size else 0
        # Rare labels get as many corners as common ones.
        _, owners, boxes_of_label = np.unique(proved[-1], return_inverse=True, return_counts=True)
        chances = 1 / (boxes_of_label[owners] * len(boxes_of_label))
        chosen = proved[:, self._random.choice(len(chances), size, p=chances) if size else []]
        starts, lengths = np.split(chosen[:-1], 2)
        return (starts + (lengths - 1) * self._random.integers(2, size=lengths.shape)).T, chosen[-1]

    def _check_painted(
        self, check: SpotCheck, labels: Any, parent: Box, boxes: Any, sources: Any, columns: int
    ) -> set[int]:
        device, owners = self._device, self._random.integers(boxes.shape[1], size=_PAINTED_SAMPLE)
        chosen = device.to_host(boxes[:, device.upload(owners)])
        starts, lengths = np.split(chosen[:-1], 2)
        offsets = self._random.integers(lengths.prod(axis=0))
        places = (starts.T + unravelled(offsets, lengths) - parent.start) @ painting.strides_of(parent)
        wanted = chosen[-1]
        if sources is not None:
            wanted = device.to_host(sources[device.upload(owners * columns + offsets)])
        same = np.array_equal(device.to_host(labels[device.upload(places)]), wanted)
        check.require(same, "it put labels in the wrong cells")
        return set()
