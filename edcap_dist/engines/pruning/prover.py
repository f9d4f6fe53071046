"""The proving kernel, one step of branch and bound: it counts the boxes that bounds prove, and halves the others."""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from edcap_dist.engines.codegen.memory import Buffer, MemoryLayout, Operands
from edcap_dist.engines.codegen.program import I32, I64, CodegenConfig, Integer, Program, as_value
from edcap_dist.engines.codegen.vectors import Mask, Vector
from edcap_dist.engines.compiled.cells import Boxes, feature_at, look_up
from edcap_dist.engines.compiled.specification import KernelSpec
from edcap_dist.engines.devices.base import Device, Executable, widest_layer
from edcap_dist.engines.faults import TOO_LARGE, SpotCheck
from edcap_dist.engines.pruning.bounds import UNDECIDED, Proof, emit_proof
from edcap_dist.graph import members, reference

CHILDREN, LEAVES, PROVED = range(3)
# Where no feature has a priority, the feature that matters most is cut.
_LEAST_PRIORITY = 1e-3

_SAMPLED_POINTS = 128
_NARROW = 24
# A device has room for its most boxes of up to so many axes, at each level of the search.
_USUAL_AXES = 16


class BranchArguments(NamedTuple):
    """The proving kernel's arguments. Lists of boxes are as `cells.Boxes` describes them."""

    pool: Any
    directory: Any
    boxes: Any  # with room to read a whole last vector
    children: Any  # out
    leaves: Any  # out
    proved: Any  # out, with the label in place of the proof flags; or null
    lengths: Any  # out: int64, of those three lists
    counts: Any  # out: int64 (labels, stripes) cells of the proved boxes
    box_stride: Any
    stride: Any  # of the leaves and the proved; the children's is twice this
    box_count: Any
    leaf_cells: Any  # an undecided box with no more cells is a leaf
    tasks: Any


def build(
    spec: KernelSpec, config: CodegenConfig, axes: int, sensitivities: np.ndarray
) -> tuple[Program, MemoryLayout]:
    """`sensitivities`: how much each feature matters for each unit that it changes."""
    arrays, layout = (config.real, I64, I32, I32, I32, I32, I64, I64), MemoryLayout()
    integers = len(BranchArguments._fields) - len(arrays)
    with Program.kernel("branch", config, arrays, integers) as (program, given, task):
        given[0].attributes.align = 16
        arguments = BranchArguments(*given)
        operands = Operands(program, layout, arguments.pool, arguments.directory)
        _BranchWriter(program, spec, arguments, operands, axes, sensitivities).emit_task(task)
    return program, layout


@dataclass(frozen=True)
class _BranchWriter:
    program: Program
    spec: KernelSpec
    arguments: BranchArguments
    operands: Operands
    axes: int
    sensitivities: np.ndarray

    def emit_task(self, task: Integer) -> None:
        program, arguments, builder = self.program, self.arguments, self.program.builder
        first = task * program.config.lanes
        present = Mask.first_lanes(program, arguments.box_count - first)

        def read(row: int) -> Vector:
            # Spare lanes repeat the first, so they never keep a member from being skipped.
            values = Vector.load_whole(program, arguments.boxes, arguments.box_stride * row + first)
            return present.choose(values, Vector.splat(program, values.lane(0)))

        centres, radii = self._features(Boxes.read(read, self.axes))
        flags = read(2 * self.axes)
        proof = emit_proof(self.spec, self.operands, centres.__getitem__, radii.__getitem__, flags)
        boxes, undecided = Boxes.read(read, self.axes), proof.label.compare("==", UNDECIDED)
        self._count(present & ~undecided, boxes, proof.label, task % program.config.stripes)
        with builder.if_then(builder.icmp_unsigned("!=", arguments.proved, arguments.proved.type(None))):
            self._append(PROVED, present & ~undecided, Boxes(boxes.starts, boxes.lengths, proof.label))
        cells = reduce(Vector.__mul__, boxes.lengths)
        small = cells.compare("<=", Vector.count(program, arguments.leaf_cells))
        self._append(LEAVES, present & undecided & small, Boxes(boxes.starts, boxes.lengths, proof.flags))
        with builder.if_then((large := present & undecided & ~small).any()):
            for half in self._halves(boxes, proof, radii):
                self._append(CHILDREN, large, half)

    def _features(self, boxes: Boxes) -> tuple[Buffer, Buffer]:
        """Each feature's centre and radius over the centres of a box's cells."""
        features, roundoff = self.spec.features, self.spec.precision.roundoff
        centres, radii = (Buffer(self.program, len(features.axes)) for _ in range(2))
        for feature, axis in enumerate(features.axes):
            ends = boxes.starts[axis], boxes.starts[axis] + boxes.lengths[axis] - 1
            first, last = (feature_at(self.operands, features, feature, end) for end in ends)
            extent, changes = abs(last - first), np.diff(features.values[feature])
            if changes.min(initial=0) < 0 < changes.max(initial=0):
                # A feature that turns cannot stray farther than the way that it travels.
                travel = np.r_[0, np.cumsum(abs(changes))]
                before, after = (look_up(self.operands, travel, end) for end in ends)
                extent = after - before + 4 * roundoff * travel[-1]
            half_range = features.hull[1][feature] - features.origin[feature]
            error = features.line_error[feature] + 16 * roundoff * half_range
            middle, limit = (first + last) * 0.5, half_range + error
            low = extent.multiply_add(-0.5, middle).maximum(-limit)
            high = extent.multiply_add(0.5, middle).minimum(limit)
            centres[feature], radii[feature] = (low + high) * 0.5, (high - low).multiply_add(0.5, error)
        return centres, radii

    def _halves(self, boxes: Boxes, proof: Proof, radii: Buffer) -> tuple[Boxes, Boxes]:
        """Cut across the axis with the highest priority."""
        program, axes = self.program, self.spec.features.axes
        reaches = [radii[feature] * float(weight) for feature, weight in enumerate(self.sensitivities)]
        total = reduce(Vector.__add__, reaches) + self.spec.precision.underflow
        share = (proof.priorities(len(axes)) + _LEAST_PRIORITY) / total
        most, chosen = Vector.of(program, -1.0), Vector.of(program, 0.0)
        for axis, length in enumerate(boxes.lengths):
            on_axis = (feature for feature, own in enumerate(axes) if own == axis)
            parts = [reaches[f].multiply_add(share, proof.priorities(f)) for f in on_axis]
            priority = reduce(Vector.__add__, parts, Vector.of(program, 0.0))
            # Not "greater", so that bounds which overflowed into NaN still choose an axis.
            better = length.compare(">", 1.0) & ~priority.compare("<=", most)
            most, chosen = better.choose(priority, most), better.choose(axis, chosen)
        cuts = [chosen.compare("==", a).choose((n * 0.5).floor(), 0.0) for a, n in enumerate(boxes.lengths)]
        lower = [cut.compare(">", 0.0).choose(cut, n) for cut, n in zip(cuts, boxes.lengths, strict=True)]
        starts = [start + cut for start, cut in zip(boxes.starts, cuts, strict=True)]
        upper = [length - cut for length, cut in zip(boxes.lengths, cuts, strict=True)]
        return Boxes(boxes.starts, lower, proof.flags), Boxes(starts, upper, proof.flags)

    def _count(self, proved: Mask, boxes: Boxes, labels: Vector, stripe: Integer) -> None:
        program, builder = self.program, self.program.builder
        wide = ir.VectorType(I64, program.config.lanes)
        cells, owners = program.allocate(wide), Buffer(program, 1)
        lengths = (builder.zext(length.whole(), wide) for length in boxes.lengths)
        builder.store(reduce(builder.mul, lengths), cells)
        owners[0] = labels

        def count(lane: Integer) -> None:
            label = Integer(builder, builder.fptosi(owners.lane(0, lane), I64))
            counter = program.address(self.arguments.counts, label * program.config.stripes + stripe)
            program.add_to(counter, program.load(builder.bitcast(cells, I64.as_pointer()), lane))

        proved.each_lane(count)

    def _append(self, which: int, chosen: Mask, boxes: Boxes) -> None:
        program, arguments = self.program, self.arguments
        target = (arguments.children, arguments.leaves, arguments.proved)[which]
        stride = arguments.stride * (2 if which == CHILDREN else 1)
        with program.builder.if_then(chosen.any()):
            slot = program.add_to(program.address(arguments.lengths, which), as_value(chosen.count()))
            rows = [row.whole() for row in boxes.rows]
            chosen.pack(rows, program.address(target, Integer(program.builder, slot)), stride)


class Branching(NamedTuple):
    """The result of one step. Lists of boxes are on the device."""

    counts: np.ndarray  # by label, of the cells of the proved boxes
    children: Any
    leaves: Any
    proved: Any  # if they were asked for


class Prover:
    def __init__(self, spec: KernelSpec, device: Device, axes: int, check: SpotCheck) -> None:
        self._device, self._classes, self.check = device, spec.graph.classes, check
        config = config_for(spec, device)
        assert config is not None, "`can_prune` lets no such graph through"
        weights = sensitivities(spec)
        program, layout = build(spec, config, axes, weights)
        while program.stack_bytes > device.stack_limit and config.lanes > _fewest_lanes(config):
            config = _with_lanes(config, config.lanes // 2)
            program, layout = build(spec, config, axes, weights)
        check.require(program.stack_bytes <= device.stack_limit, TOO_LARGE)
        self._config, self._executable = config, Executable(program, layout, device)
        work = members.work(*spec.graph.nodes) * (len(spec.features.axes) + 3)
        most_boxes = device.most_boxes * _USUAL_AXES // max(_USUAL_AXES, axes)
        self.batch_boxes = int(np.clip(device.most_work // (8 * work), 256, most_boxes))

    def branch(self, boxes: Any, leaf_cells: int, keep_proved: bool = False) -> Branching:
        device, lanes, (rows, count) = self._device, self._config.lanes, boxes.shape
        padded = device.empty((rows, count + lanes), "int32")
        # Lanes skip a member only together, so boxes with the same members ruled out go side by side.
        padded[:, :count] = device.grouped(boxes) if boxes[-1].any() else boxes
        lists = [device.empty((rows, count * room), "int32") for room in (2, 1, keep_proved)]
        totals = device.zeros(3 + (self._classes + 1) * self._config.stripes, "int64")
        arguments = BranchArguments(
            pool=self._executable.pool,
            directory=self._executable.directory({}),
            boxes=padded,
            children=lists[CHILDREN],
            leaves=lists[LEAVES],
            proved=lists[PROVED] if keep_proved else 0,
            lengths=totals[:3],
            counts=totals[3:],
            box_stride=count + lanes,
            stride=count,
            box_count=count,
            leaf_cells=leaf_cells,
            tasks=-(-count // lanes),
        )
        self._executable.launch(arguments)
        totals = device.to_host(totals)
        halves, leaves = totals[:2].tolist()
        is_possible = min(halves, leaves) >= 0 and halves // 2 + leaves <= count
        self.check.require(is_possible, "it lost or gained boxes")
        filled = (each[:, :length] for each, length in zip(lists, totals[:3].tolist(), strict=True))
        return Branching(totals[3:].reshape(self._classes + 1, -1).sum(axis=1), *filled)


def config_for(spec: KernelSpec, device: Device) -> CodegenConfig | None:
    """The usual one, with fewer lanes where that is faster or the forms need it; None if they overflow the stack."""
    graph = spec.graph
    config = device.bounds_config(spec.precision.bits, spec.graph)
    units = members.working_units(graph) + sum(node.width for node in graph.nodes if members.streams(node))
    lane_bytes = units * (len(spec.features.axes) + 8) * config.bits // 8
    fewest = _fewest_lanes(config)
    # Only a wide layer gains from sharing its weights among several registers. Fewer boxes skip more members.
    lanes = config.lanes if widest_layer(graph) > _NARROW else fewest
    while lanes > fewest and lanes * lane_bytes > device.most_stack_bytes:
        lanes //= 2
    if lanes * lane_bytes > device.most_stack_bytes:
        return None
    return _with_lanes(config, lanes)


def _fewest_lanes(config: CodegenConfig) -> int:
    return min(config.lanes, 16 if config.avx512 else 8)


def _with_lanes(config: CodegenConfig, lanes: int) -> CodegenConfig:
    return replace(config, lanes=lanes, accumulators=config.accumulators * config.lanes // lanes)


def sensitivities(spec: KernelSpec) -> np.ndarray:
    """For each feature, how much the scores move for each unit that it moves, at random points."""
    graph, features = spec.graph, spec.features
    half_range, random = features.hull[1] - features.origin, np.random.default_rng(0)
    points, others = random.uniform(-half_range, half_range, (2, _SAMPLED_POINTS, len(half_range)))
    moved = [np.where(is_moved, others, points) for is_moved in np.eye(len(half_range), dtype=bool)]
    scores = reference.evaluate(np.vstack([points, *moved]), graph.roots[0])[0].reshape(len(moved) + 1, -1)
    change = abs(scores[1:] - scores[0]).mean(axis=1)
    # A feature that mattered at none of these points may matter elsewhere.
    return (change / (change.max() or 1) + 0.05) / np.where(half_range > 0, half_range, 1)
