"""The branching kernel of one graph, ready to run on lists of boxes."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from edcap_dist.engines.compiled.device import Device, widest_layer
from edcap_dist.engines.compiled.executable import Executable
from edcap_dist.engines.compiled.program import Dialect
from edcap_dist.engines.compiled.specification import Specification
from edcap_dist.engines.faults import SpotCheck
from edcap_dist.engines.pruning import branching
from edcap_dist.graph import members, nodes, reference

_SAMPLED_POINTS = 128
_NARROW = 24
# A device has room for its most boxes of up to so many axes, at each level of the search.
_USUAL_AXES = 16


class Branching(NamedTuple):
    """Lists of boxes are on the device."""

    counts: np.ndarray  # by label, of the cells of the proved boxes
    children: Any
    leaves: Any
    proved: Any  # if they were asked for


class Prover:
    def __init__(self, specification: Specification, device: Device, axes: int, check: SpotCheck) -> None:
        self._device, self._classes, self.check = device, specification.graph.classes, check
        dialect = dialect_for(specification, device)
        assert dialect is not None, "`can_prune` lets no such graph through"
        program, layout = branching.build(specification, dialect, axes, sensitivities(specification))
        self._dialect, self._executable = dialect, Executable(program, layout, device)
        work = members.work(*specification.graph.nodes) * (len(specification.features.axes) + 3)
        most_boxes = device.most_boxes * _USUAL_AXES // max(_USUAL_AXES, axes)
        self.batch_boxes = int(np.clip(device.most_work // (8 * work), 256, most_boxes))

    def branch(self, boxes: Any, leaf_cells: int, keep_proved: bool = False) -> Branching:
        device, lanes, (rows, count) = self._device, self._dialect.lanes, boxes.shape
        padded = device.empty((rows, count + lanes), "int32")
        # Lanes skip a member only together, so boxes with the same members settled go side by side.
        padded[:, :count] = boxes[:, boxes[-1].argsort(stable=True)] if boxes[-1].any() else boxes
        lists = [device.empty((rows, count * room), "int32") for room in (2, 1, keep_proved)]
        totals = device.zeros(3 + (self._classes + 1) * self._dialect.stripes, "int64")
        self._executable.launch(
            branching.BranchArguments(
                pool=self._executable.pool,
                directory=self._executable.directory({}),
                boxes=padded,
                children=lists[branching.CHILDREN],
                leaves=lists[branching.LEAVES],
                proved=lists[branching.PROVED] if keep_proved else 0,
                lengths=totals[:3],
                counts=totals[3:],
                box_stride=count + lanes,
                stride=count,
                box_count=count,
                leaf_cells=leaf_cells,
                tasks=-(-count // lanes),
            )
        )
        totals = device.to_host(totals)
        halves, leaves = totals[:2].tolist()
        is_possible = min(halves, leaves) >= 0 and halves // 2 + leaves <= count
        self.check.require(is_possible, "it lost or gained boxes")
        filled = (each[:, :length] for each, length in zip(lists, totals[:3].tolist(), strict=True))
        return Branching(totals[3:].reshape(self._classes + 1, -1).sum(axis=1), *filled)


def dialect_for(specification: Specification, device: Device) -> Dialect | None:
    """The usual one, with fewer lanes where that is faster or the forms need it; None if they overflow the stack."""
    graph, dialect = (
        specification.graph,
        device.bounds_dialect(specification.precision.bits, specification.graph),
    )
    units = members.working_units(graph) + sum(node.width for node in graph.nodes if members.streams(node))
    lane_bytes = units * (len(specification.features.axes) + 8) * dialect.bits // 8
    fewest = min(dialect.lanes, 16 if dialect.avx512 else 8)
    # Only a wide layer gains from sharing its weights among several registers. Fewer boxes skip more members.
    lanes = dialect.lanes if widest_layer(graph) > _NARROW else fewest
    while lanes > fewest and lanes * lane_bytes > device.most_stack_bytes:
        lanes //= 2
    if lanes * lane_bytes > device.most_stack_bytes:
        return None
    return replace(dialect, lanes=lanes, accumulators=dialect.accumulators * dialect.lanes // lanes)


def sensitivities(specification: Specification) -> np.ndarray:
    """For each feature, how much the scores move for each unit that it moves, at random points."""
    graph, features = specification.graph, specification.features
    half_range, random = features.hull[1] - features.origin, np.random.default_rng(0)
    points, others = random.uniform(-half_range, half_range, (2, _SAMPLED_POINTS, len(half_range)))
    moved = [
        np.where(np.arange(len(half_range)) == feature, others, points) for feature in range(len(half_range))
    ]
    roots: list[nodes.Node] = [graph.scores] if graph.gate is None else [graph.gate]
    scores = reference.evaluate(np.vstack([points, *moved]), *roots)[0].reshape(len(moved) + 1, -1)
    change = abs(scores[1:] - scores[0]).mean(axis=1)
    # A feature that mattered at none of these points may matter elsewhere.
    return (change / (change.max() or 1) + 0.05) / np.where(half_range > 0, half_range, 1)
