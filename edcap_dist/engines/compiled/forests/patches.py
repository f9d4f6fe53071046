"""The two kernels that always run on the host: they cut a box into patches, and list the patches' corners.

A patch is a box of cells with a value, and a tree is the sum of its patches. The first is the whole box,
with the value of the leaf at its first cell. Each cut on the way to that leaf starts another patch, for
the cells beyond the cut, which adds what the leaf at its own first cell differs by; and so on.

A cell is packed into one word, with a field for each axis that holds its index within the box.
"""

from llvmlite import ir

from edcap_dist.engines.compiled.forests.scalars import (
    Records,
    add,
    at_least,
    bits,
    each,
    leaf_of,
    one_if,
)
from edcap_dist.engines.compiled.program import I32, I64, Dialect, Integer, Program, as_value

_SCALAR = Dialect(gpu=False, bits=32, lanes=1, accumulators=1, unrolled=0, row_block=1, stripes=1)
# An axis: its field in a word, its length in the box, and the rows that one step along it spans.
AXIS_FIELDS = _SHIFT, _MASK, _STEP, _LENGTH, _ROWS = range(5)
# A patch: its first and last cell, the patch that it lies on, and its node, which ends as its leaf.
PATCH_FIELDS = _FIRST, _LAST, _BENEATH, _NODE = range(4)
# A corner: the next one in its row, the first and last column that it covers, and its value.
CORNER_FIELDS = NEXT, FIRST_COLUMN, LAST_COLUMN, VALUE = range(4)
_AXIS, _CUTS = 2, 3


def cutting() -> ir.Module:
    """A task is a tree. `count` starts at 1, for a patch on the leaf of zeros, and passes `capacity` if need be."""
    with Program.kernel("cut_patches", _SCALAR, [I32, I32, I32, I64, I64, I64, I64], 3) as (
        program,
        given,
        tree,
    ):
        sizes = 1, 4, 1, 1, len(AXIS_FIELDS), len(PATCH_FIELDS), 1
        roots, splits, cuts, starts, axes, patches, total = map(Records, [program] * 7, given, sizes)
        last_cell, capacity, _ = given[7:]
        count, patch = program.variable(total[0]), program.variable(total[0])

        def append(condition: ir.Value, *fields: Integer | int) -> None:
            # Writing either way spares a branch that cannot be predicted. There is one spare record.
            slot = count.get().minimum(capacity)
            for field, value in enumerate(fields):
                patches[slot, field] = value
            add(count, one_if(program, condition))

        append(ir.IntType(1)(1), 0, last_cell, 0, roots[tree])
        with program.loop_while(lambda: patch.get() < count.get().minimum(capacity)):
            first = patches[patch.get(), _FIRST]
            last, node = (program.variable(patches[patch.get(), field]) for field in (_LAST, _NODE))
            with program.loop_while(lambda: at_least(node.get(), 0)):
                split = node.get()
                axis, cut = splits[split, _AXIS], program.variable(splits[split, _CUTS])
                low, high = (
                    bits(cell, axes[axis, _SHIFT], axes[axis, _MASK]) + starts[axis]
                    for cell in (first, last.get())
                )
                add(cut, one_if(program, at_least(low, cuts[cut.get()])))
                with program.loop_while(lambda: at_least(low, cuts[cut.get()])):
                    add(cut, 1)
                beyond, step = cuts[cut.get()].minimum(high + 1), axes[axis, _STEP]
                append(at_least(high, beyond), first + (beyond - low) * step, last.get(), patch.get(), split)
                last.set(last.get() - (high + 1 - beyond) * step)
                node.set(splits[split, bits(cut.get() - splits[split, _CUTS], 0, 1)])
            patches[patch.get(), _NODE] = leaf_of(node.get())
            add(patch, 1)
        total[0] = count.get()
    return program.module


def cornering() -> ir.Module:
    """A task is a patch. Over the box's leading axes, the patch is the running sum of its corners.

    `heads` holds the first corner of each unit and row, or 0. `count` is as for the patches.
    """
    with Program.kernel("list_corners", _SCALAR, [I32, I64, I64, I32, I32, I32, I64], 6) as (
        program,
        given,
        patch,
    ):
        span, levels, rows, column_mask, capacity, _ = given[7:]
        leaves = Records(program, given[0])
        sizes = len(AXIS_FIELDS), len(PATCH_FIELDS), 1, 1, len(CORNER_FIELDS), 1
        axes, patches, offsets, heads, corners, total = map(Records, [program] * 6, given[1:], sizes)
        builder, first, last = program.builder, patches[patch, _FIRST], patches[patch, _LAST]
        leaf, beneath = (patches[p, _NODE] * (span + 1) for p in (patch, patches[patch, _BENEATH]))

        row, count = program.variable(0), program.variable(1)
        offsets[0] = 0
        with each(program, levels) as level:
            low, high = (bits(cell, axes[level, _SHIFT], axes[level, _MASK]) for cell in (first, last))
            add(row, low * axes[level, _ROWS])
            with builder.if_then(high + 1 < axes[level, _LENGTH]):
                # Each corner so far gets an opposite, just past the patch's end.
                with program.loop(count.get()) as corner:
                    offsets[count.get() + corner] = offsets[corner] + (high + 1 - low) * axes[level, _ROWS]
                add(count, count.get())

        with program.loop(span) as unit:
            value = leaves[leaf + unit + 1] - leaves[beneath + unit + 1]
            with builder.if_then(builder.icmp_signed("!=", as_value(value), I64(0))):
                start, first_head = total[0], (leaves[leaf] + unit) * rows + row.get()
                total[0] = start + count.get()
                with builder.if_then(start + count.get() < capacity), program.loop(count.get()) as corner:
                    head, slot = first_head + offsets[corner], start + corner
                    opposite = bits(Integer(builder, builder.ctpop(as_value(corner))), 0, 1)
                    corners[slot, NEXT], heads[head] = heads[head], slot
                    corners[slot, FIRST_COLUMN] = bits(first, 0, column_mask)
                    corners[slot, LAST_COLUMN] = bits(last, 0, column_mask)
                    corners[slot, VALUE] = value * (opposite * -2 + 1)
    return program.module
