"""The kernel that lists the patches' corners, row by row. It runs on the host, whatever the device.

Along each leading axis of the box, a patch starts with its value, and ends with the opposite just past its
last cell. Running sums along those axes give the patch back.
"""

from llvmlite import ir

from edcap_dist.engines.compiled.forests import patches
from edcap_dist.engines.compiled.forests.scalars import SCALAR, Records, add, bits, each
from edcap_dist.engines.compiled.program import I32, I64, Integer, Program, as_value

# A corner: the first and last column that it covers, its value, and its line, which is a row of one unit.
CORNER_FIELDS = FIRST_COLUMN, LAST_COLUMN, VALUE, _LINE = range(4)


def cornering() -> ir.Module:
    """One task fills `ordered`, unless `total` passes `capacity`.

    `starts` comes as zeros, two more than there are lines, and leaves with the first corner of each line.
    """
    with Program.kernel("list_corners", SCALAR, [I64] * 3 + [I32] * 5, 8) as (program, given, _):
        sizes = len(patches.AXIS_FIELDS), len(patches.PATCH_FIELDS), 1, 1, 1, 1, *[len(CORNER_FIELDS)] * 2
        axes, found, total, leaves, offsets, starts, listed, ordered = map(
            Records, [program] * 8, given, sizes
        )
        patch_count, span, levels, rows, lines, column_mask, capacity, _ = given[8:]
        builder, count = program.builder, program.variable(0)

        with program.loop(patch_count) as patch:
            first, last = found[patch, patches.FIRST], found[patch, patches.LAST]
            row, corners = _rows_of_corners(program, axes, levels, first, last, offsets)
            own, beneath = (
                found[p, patches.NODE] * (span + 1) for p in (patch, found[patch, patches.BENEATH])
            )
            with program.loop(span) as unit:
                value = leaves[own + unit + 1] - leaves[beneath + unit + 1]
                with builder.if_then(builder.icmp_signed("!=", as_value(value), I64(0))):
                    start, first_line = count.get(), (leaves[own] + unit) * rows + row
                    add(count, corners)
                    with builder.if_then(count.get() < capacity + 1), program.loop(corners) as corner:
                        line, opposite = first_line + offsets[corner], _parity(corner)
                        listed[start + corner, FIRST_COLUMN] = bits(first, 0, column_mask)
                        listed[start + corner, LAST_COLUMN] = bits(last, 0, column_mask)
                        listed[start + corner, VALUE] = value * (opposite * -2 + 1)
                        listed[start + corner, _LINE] = line
                        starts[line + 2] += 1

        total[0] = count.get()
        with builder.if_then(count.get() < capacity + 1):
            running = program.variable(0)
            with program.loop(lines) as line:
                add(running, starts[line + 2])
                starts[line + 2] = running.get()
            with each(program, count.get()) as corner:
                line = listed[corner, _LINE]
                slot = starts[line + 1]
                starts[line + 1] = slot + 1
                for field in (FIRST_COLUMN, LAST_COLUMN, VALUE):
                    ordered[slot, field] = listed[corner, field]
    return program.module


def _rows_of_corners(
    program: Program, axes: Records, levels: Integer, first: Integer, last: Integer, offsets: Records
) -> tuple[Integer, Integer]:
    """The row of the patch's first corner, and how many it has. `offsets` gets each one's distance from that row."""
    row, count = program.variable(0), program.variable(1)
    offsets[0] = 0
    with each(program, levels) as level:
        low, past = patches.index_on(axes, level, first), patches.index_on(axes, level, last) + 1
        add(row, low * axes[level, patches.ROWS])
        with program.builder.if_then(past < axes[level, patches.LENGTH]):
            # Each corner so far gets an opposite, whose number has one more bit set.
            with program.loop(count.get()) as corner:
                offsets[count.get() + corner] = offsets[corner] + (past - low) * axes[level, patches.ROWS]
            add(count, count.get())
    return row.get(), count.get()


def _parity(number: Integer) -> Integer:
    return bits(Integer(number.builder, number.builder.ctpop(as_value(number))), 0, 1)
