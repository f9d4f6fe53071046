"""The kernel that turns corners into sums: it goes down a box's rows with a running sum for each leading axis."""

from llvmlite import ir

from edcap_dist.engines.compiled.forests import patches
from edcap_dist.engines.compiled.forests.scalars import Records, at_least, each
from edcap_dist.engines.compiled.program import I32, Dialect, Index, Integer, Program, as_value

# The rows of the running sums that hold zeros, and whatever will not be read.
ZEROS, DISCARDED = 0, 1


def sweeping(gpu: bool, lanes: int) -> ir.Module:
    """A task takes one unit, and `blocks` vectors of columns. Sums wrap around, and so are exact.

    `columns` holds each column as a packed cell, and `guards` the bit above each field of that word.
    `links`, `(rows, levels, 2)`, names the row of `running` that each running sum is read from and
    written to. A row's last vector spills into the next row, which is written later.
    """
    dialect = Dialect(gpu, 32, lanes, accumulators=1, unrolled=0, row_block=1, stripes=1)
    with Program.kernel("sweep_rows", dialect, [I32] * 6, 11) as (program, given, task):
        heads, links = Records(program, given[0]), Records(program, given[2], 2)
        corners = Records(program, given[1], len(patches.CORNER_FIELDS))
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

        guard_bits = splat(guards)
        with program.loop(blocks) as block:
            builder.store(vector(None), at(running, pitch * ZEROS + first_column + block * lanes), align=4)
        with program.loop(rows) as row, program.loop(blocks) as block:
            column, corner = first_column + block * lanes, program.variable(heads[unit * rows + row])
            builder.store(vector(None), total)
            cells = builder.load(at(columns, column), align=4)
            with program.loop_while(lambda: at_least(corner.get(), 1)):
                first, last, value = (
                    corners[corner.get(), name]
                    for name in (patches.FIRST_COLUMN, patches.LAST_COLUMN, patches.VALUE)
                )
                # A field that goes below zero borrows its guard bit, so this compares on all axes at once.
                after = builder.sub(cells, splat(first - guards))
                within = builder.and_(after, builder.sub(splat(last + guards), cells))
                inside = builder.icmp_unsigned(
                    "==", builder.and_(builder.not_(within), guard_bits), vector(None)
                )
                so_far = builder.load(total)
                builder.store(builder.select(inside, builder.add(so_far, splat(value)), so_far), total)
                corner.set(corners[corner.get(), patches.NEXT])
            with each(program, levels) as level:
                source, target = (
                    at(running, links[row * levels + level, end] * pitch + column) for end in (0, 1)
                )
                builder.store(builder.add(builder.load(total), builder.load(source, align=4)), total)
                builder.store(builder.load(total), target, align=4)
            place = unit * stride + first_cell + row * length + column
            builder.store(builder.load(total), at(field, place), align=4)
    return program.module
