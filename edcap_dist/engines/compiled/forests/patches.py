"""The kernel that cuts a box into patches. It runs on the host, whatever the device.

A patch is a box of cells with a value, and a tree is the sum of its patches. The first is the whole box,
with the value of the leaf at its first cell. Each cut on the way to that leaf starts another patch, for
the cells beyond the cut, which adds what the leaf at its own first cell differs by; and so on.

A cell is packed into one word, with a field for each axis that holds its index within the box.
"""

from llvmlite import ir

from edcap_dist.engines.compiled.forests.scalars import SCALAR, Records, add, at_least, bits, leaf_of, one_if
from edcap_dist.engines.compiled.program import I32, I64, Index, Integer, Program

# An axis: its field in a word, its length in the box, and the rows that one step along it spans.
AXIS_FIELDS = _SHIFT, _MASK, _STEP, LENGTH, ROWS = range(5)
# A patch: its first and last cell, the patch that it lies on, and its node, which ends as its leaf.
PATCH_FIELDS = FIRST, LAST, BENEATH, NODE = range(4)
_AXIS, _CUTS = 2, 3


def index_on(axes: Records, axis: Integer, cell: Integer) -> Integer:
    return bits(cell, axes[axis, _SHIFT], axes[axis, _MASK])


def cutting() -> ir.Module:
    """A task is a tree. `total` starts at 1, for a patch on the leaf of zeros, and may pass `capacity`."""
    with Program.kernel("cut_patches", SCALAR, [I32] * 3 + [I64] * 4, 3) as (program, given, tree):
        sizes = 1, 4, 1, 1, len(AXIS_FIELDS), len(PATCH_FIELDS), 1
        roots, splits, cuts, starts, axes, patches, total = map(Records, [program] * 7, given, sizes)
        last_cell, capacity, _ = given[7:]
        count, patch = program.variable(total[0]), program.variable(total[0])

        def append(wanted: Index, *fields: Index) -> None:
            # Writing either way spares a branch that cannot be predicted. There is one spare record.
            slot = count.get().minimum(capacity)
            for field, value in enumerate(fields):
                patches[slot, field] = value
            add(count, wanted)

        append(1, 0, last_cell, 0, roots[tree])
        with program.loop_while(lambda: patch.get() < count.get().minimum(capacity)):
            first = patches[patch.get(), FIRST]
            last, node = (program.variable(patches[patch.get(), field]) for field in (LAST, NODE))
            with program.loop_while(lambda: at_least(node.get(), 0)):
                split = node.get()
                axis, cut = splits[split, _AXIS], program.variable(splits[split, _CUTS])
                low, high = (index_on(axes, axis, cell) + starts[axis] for cell in (first, last.get()))
                # Most splits have one cut, which is passed without a branch.
                add(cut, one_if(program, at_least(low, cuts[cut.get()])))
                with program.loop_while(lambda: at_least(low, cuts[cut.get()])):
                    add(cut, 1)
                beyond, step = cuts[cut.get()].minimum(high + 1), axes[axis, _STEP]
                is_cut = one_if(program, at_least(high, beyond))
                append(is_cut, first + (beyond - low) * step, last.get(), patch.get(), split)
                last.set(last.get() - (high + 1 - beyond) * step)
                node.set(splits[split, bits(cut.get() - splits[split, _CUTS], 0, 1)])
            patches[patch.get(), NODE] = leaf_of(node.get())
            add(patch, 1)
        total[0] = count.get()
    return program.module
