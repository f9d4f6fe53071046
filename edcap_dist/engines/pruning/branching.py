"""The kernel around the bounds: it counts the boxes that they prove, and halves the others or lists them as leaves."""

from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from edcap_dist.engines.compiled.cells import Boxes, feature_at, look_up
from edcap_dist.engines.compiled.operands import MemoryLayout, Operands
from edcap_dist.engines.compiled.program import I32, I64, Dialect, Integer, Program, as_value
from edcap_dist.engines.compiled.specification import Specification
from edcap_dist.engines.compiled.vectors import Buffer, Mask, Vector
from edcap_dist.engines.pruning.bounds import UNDECIDED, Proof, emit_proof

CHILDREN, LEAVES, PROVED = range(3)
# Where nothing is to blame, the feature that matters most is cut.
_LEAST_BLAME = 1e-3


class BranchArguments(NamedTuple):
    """Lists of boxes are as `cells.Boxes` describes them."""

    pool: Any
    directory: Any
    boxes: Any  # with room to read a whole last vector
    children: Any  # out
    leaves: Any  # out
    proved: Any  # out, with the label in place of the settled bits; or null
    lengths: Any  # out: int64, of those three lists
    counts: Any  # out: int64 (labels, stripes) cells of the proved boxes
    box_stride: Any
    stride: Any  # of the leaves and the proved; the children's is twice this
    box_count: Any
    leaf_cells: Any  # an undecided box with no more cells is a leaf
    tasks: Any


def build(
    specification: Specification, dialect: Dialect, axes: int, sensitivities: np.ndarray
) -> tuple[Program, MemoryLayout]:
    """`sensitivities`: how much each feature matters for each unit that it changes."""
    arrays, layout = (dialect.real, I64, I32, I32, I32, I32, I64, I64), MemoryLayout()
    with Program.kernel("branch", dialect, arrays, len(BranchArguments._fields) - len(arrays)) as (
        program,
        given,
        task,
    ):
        given[0].attributes.align = 16
        arguments = BranchArguments(*given)
        operands = Operands(program, layout, arguments.pool, arguments.directory)
        _Kernel(program, specification, arguments, operands, axes, sensitivities).emit_task(task)
    return program, layout


@dataclass(frozen=True)
class _Kernel:
    program: Program
    specification: Specification
    arguments: BranchArguments
    operands: Operands
    axes: int
    sensitivities: np.ndarray

    def emit_task(self, task: Integer) -> None:
        program, arguments, builder = self.program, self.arguments, self.program.builder
        first = task * program.dialect.lanes
        present = Vector.lane_numbers(program).compare(
            "<", Vector.count(program, arguments.box_count - first)
        )

        def read(row: int) -> Vector:
            # Spare lanes repeat the first, so they never keep a member from being skipped.
            values = Vector.load_whole(program, arguments.boxes, arguments.box_stride * row + first)
            return present.choose(values, Vector.splat(program, values.lane(0)))

        centres, radii = self._features(Boxes.read(read, self.axes))
        proof = emit_proof(
            self.specification, self.operands, centres.__getitem__, radii.__getitem__, read(2 * self.axes)
        )
        boxes, undecided = Boxes.read(read, self.axes), proof.label.compare("==", UNDECIDED)
        self._count(present & ~undecided, boxes, proof.label, task % program.dialect.stripes)
        with builder.if_then(builder.icmp_unsigned("!=", arguments.proved, arguments.proved.type(None))):
            self._append(PROVED, present & ~undecided, Boxes(boxes.starts, boxes.lengths, proof.label))
        cells = reduce(Vector.__mul__, boxes.lengths)
        small = cells.compare("<=", Vector.count(program, arguments.leaf_cells))
        self._append(LEAVES, present & undecided & small, Boxes(boxes.starts, boxes.lengths, proof.settled))
        with builder.if_then((large := present & undecided & ~small).any()):
            for half in self._halves(boxes, proof, radii):
                self._append(CHILDREN, large, half)

    def _features(self, boxes: Boxes) -> tuple[Buffer, Buffer]:
        """Each feature's centre and radius over the centres of a box's cells."""
        features, roundoff = self.specification.features, self.specification.precision.roundoff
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
            low, high = (
                extent.multiply_add(-0.5, middle).maximum(-limit),
                extent.multiply_add(0.5, middle).minimum(limit),
            )
            centres[feature], radii[feature] = (low + high) * 0.5, (high - low).multiply_add(0.5, error)
        return centres, radii

    def _halves(self, boxes: Boxes, proof: Proof, radii: Buffer) -> tuple[Boxes, Boxes]:
        """Cut across the axis that is most to blame for the doubt."""
        program, axes = self.program, self.specification.features.axes
        reaches = [radii[feature] * float(weight) for feature, weight in enumerate(self.sensitivities)]
        total = reduce(Vector.__add__, reaches) + self.specification.precision.underflow
        share = (proof.blame(len(axes)) + _LEAST_BLAME) / total
        most, chosen = Vector.of(program, -1.0), Vector.of(program, 0.0)
        for axis, length in enumerate(boxes.lengths):
            parts = [
                reaches[f].multiply_add(share, proof.blame(f)) for f, own in enumerate(axes) if own == axis
            ]
            blame = reduce(Vector.__add__, parts, Vector.of(program, 0.0))
            # Not "greater", so that bounds which overflowed into NaN still choose an axis.
            better = length.compare(">", 1.0) & ~blame.compare("<=", most)
            most, chosen = better.choose(blame, most), better.choose(axis, chosen)
        cuts = [chosen.compare("==", a).choose((n * 0.5).floor(), 0.0) for a, n in enumerate(boxes.lengths)]
        lower = [
            cut.compare(">", 0.0).choose(cut, length) for cut, length in zip(cuts, boxes.lengths, strict=True)
        ]
        return Boxes(boxes.starts, lower, proof.settled), Boxes(
            [start + cut for start, cut in zip(boxes.starts, cuts, strict=True)],
            [length - cut for length, cut in zip(boxes.lengths, cuts, strict=True)],
            proof.settled,
        )

    def _count(self, proved: Mask, boxes: Boxes, labels: Vector, stripe: Integer) -> None:
        program, builder = self.program, self.program.builder
        wide = ir.VectorType(I64, program.dialect.lanes)
        cells, owners = program.allocate(wide), Buffer(program, 1)
        builder.store(
            reduce(builder.mul, (builder.zext(length.whole(), wide) for length in boxes.lengths)), cells
        )
        owners[0] = labels

        def count(lane: Integer) -> None:
            label = Integer(builder, builder.fptosi(owners.lane(0, lane), I64))
            counter = program.address(self.arguments.counts, label * program.dialect.stripes + stripe)
            program.add_to(counter, program.load(builder.bitcast(cells, I64.as_pointer()), lane))

        proved.each_lane(count)

    def _append(self, which: int, chosen: Mask, boxes: Boxes) -> None:
        program, arguments = self.program, self.arguments
        target = (arguments.children, arguments.leaves, arguments.proved)[which]
        stride = arguments.stride * (2 if which == CHILDREN else 1)
        with program.builder.if_then(chosen.any()):
            slot = program.add_to(program.address(arguments.lengths, which), as_value(chosen.count()))
            chosen.pack(
                [row.whole() for row in boxes.rows],
                program.address(target, Integer(program.builder, slot)),
                stride,
            )
