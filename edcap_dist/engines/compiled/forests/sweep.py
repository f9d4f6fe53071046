"""The kernel that turns corners into sums: it goes down a box's rows with a running sum for each leading axis."""

from dataclasses import replace

from llvmlite import ir

from edcap_dist.engines.compiled.forests.corners import CORNER_FIELDS, FIRST_COLUMN, LAST_COLUMN, VALUE
from edcap_dist.engines.compiled.forests.scalars import SCALAR, Records, each
from edcap_dist.engines.compiled.program import I32, Index, Integer, Program, as_value

# The rows of the running sums that hold zeros, and whatever will not be read.
ZEROS, DISCARDED = 0, 1


def sweeping(gpu: bool, lanes: int) -> ir.Module:
    """A task takes one unit, and `blocks` vectors of columns. Sums wrap around, and so are exact.

    `columns` holds each column as a packed cell, and `guards` the bit above each field of that word.
    `links`, `(rows, levels, 2)`, names the row of `running` that each running sum is read from and
    written to. A row's last vector spills into the next row, which is written later.
    """
    with Program.kernel("sweep_rows", replace(SCALAR, gpu=gpu), [I32] * 6, 11) as (program, given, task):
        starts, corners, links = map(Records, [program] * 3, given, (1, len(CORNER_FIELDS), 2))
        columns, running, field = given[3:6]
        guards, rows, levels, length, blocks, groups, running_stride, first_cell, stride, pitch, _ = given[6:]
        builder, vector = program.builder, ir.VectorType(I32, lanes)
        unit, first_column = task // groups, task % groups * blocks * lanes
        running, total = program.address(running, unit * running_stride), program.allocate(vector)

        def splat(number: Integer) -> ir.Value:
            one = builder.insert_element(vector(ir.Undefined), builder.trunc(as_value(number), I32), I32(0))
            return builder.shuffle_vector(one, vector(ir.Undefined), vector(None))

        def at(pointer: ir.Value, index: Index) -> ir.Value:
            return builder.bitcast(program.address(pointer, index), vector.as_pointer())

        def add_corner(corner: Integer, cells: ir.Value) -> None:
            # A field that goes below zero borrows its guard bit, so this compares on all axes at once.
            after = builder.sub(cells, splat(corners[corner, FIRST_COLUMN] - guards))
            before = builder.sub(splat(corners[corner, LAST_COLUMN] + guards), cells)
            borrowed = builder.and_(builder.not_(builder.and_(after, before)), guard_bits)
            inside, so_far = builder.icmp_unsigned("==", borrowed, vector(None)), builder.load(total)
            added = builder.add(so_far, splat(corners[corner, VALUE]))
            builder.store(builder.select(inside, added, so_far), total)

        guard_bits = splat(guards)
        with program.loop(blocks) as block:
            builder.store(vector(None), at(running, pitch * ZEROS + first_column + block * lanes), align=4)
        with program.loop(rows) as row, program.loop(blocks) as block:
            column, line = first_column + block * lanes, unit * rows + row
            builder.store(vector(None), total)
            cells, first = builder.load(at(columns, column), align=4), starts[line]
            with each(program, starts[line + 1] - first) as corner:
                add_corner(first + corner, cells)
            with each(program, levels) as level:
                source, target = (links[row * levels + level, end] * pitch + column for end in (0, 1))
                summed = builder.add(builder.load(total), builder.load(at(running, source), align=4))
                builder.store(summed, total)
                builder.store(summed, at(running, target), align=4)
            place = unit * stride + first_cell + row * length + column
            builder.store(builder.load(total), at(field, place), align=4)
    return program.module
