"""The three kernels that paint a forest over a box. The first two run on the host, whatever the device.

1. The box is cut into patches. A patch is a box of cells with a value, and a tree is the sum of its patches.
   The first is the whole box, with the value of the leaf at its first cell. Each cut on the way to that leaf
   starts another patch, for the cells beyond the cut, which adds what the leaf at its own first cell differs by.
2. The patches' corners are listed, row by row. Along each leading axis of the box, a patch starts with its
   value, and ends with the opposite just past its last cell. This is a difference array.
3. A sweep goes down the rows with a running (prefix) sum for each leading axis, which gives the patches back.

A cell is packed into one word, with a field for each axis that holds its index within the box.
"""

from dataclasses import replace

from llvmlite import ir

from edcap_dist.engines.codegen.memory import Records
from edcap_dist.engines.codegen.program import I32, I64, SCALAR, Index, Integer, Program, as_value
from edcap_dist.engines.forests.traversal import leaf_of

# An axis: its field in a word, its length in the box, and the rows that one step along it spans.
_AXIS_FIELDS = _SHIFT, _MASK, _STEP, _LENGTH, _ROWS = range(5)
# A patch: its first and last cell, the patch that it lies on, and its node, which ends as its leaf.
PATCH_FIELDS = _FIRST, _LAST, _BENEATH, _NODE = range(4)
# A split: its two children, its axis, and the place of its first cut.
AXIS, CUTS = 2, 3

# A corner: the first and last column that it covers, its value, and its line, which is a row of one unit.
CORNER_FIELDS = _FIRST_COLUMN, _LAST_COLUMN, _VALUE, _LINE = range(4)

# The rows of the running sums that hold zeros, and whatever will not be read.
ZEROS, DISCARDED = 0, 1


def _index_on(axes: Records, axis: Integer, cell: Integer) -> Integer:
    return cell.bit_field(axes[axis, _SHIFT], axes[axis, _MASK])


def build_patches() -> ir.Module:
    """A task is a tree. `total` starts at 1, for a patch on the leaf of zeros, and may pass `capacity`.

    `cuts` points into `indices`, which has each cut's index within the box.
    """
    with Program.kernel("cut_patches", SCALAR, [I32] * 3 + [I64] * 4, 3) as (program, given, tree):
        sizes = 1, 4, 1, 1, len(_AXIS_FIELDS), len(PATCH_FIELDS), 1
        roots, splits, cuts, indices, axes, patches, total = map(Records, [program] * 7, given, sizes)
        last_cell, capacity, _ = given[7:]
        count, patch = program.variable(total[0]), program.variable(total[0])

        def append(wanted: Index, *fields: Index) -> None:
            # Writing either way spares a branch that cannot be predicted. There is one spare record.
            slot = count.get().minimum(capacity)
            for field, value in enumerate(fields):
                patches[slot, field] = value
            count.add(wanted)

        append(1, 0, last_cell, 0, roots[tree])
        with program.loop_while(lambda: patch.get() < count.get().minimum(capacity)):
            first = patches[patch.get(), _FIRST]
            last, node = (program.variable(patches[patch.get(), field]) for field in (_LAST, _NODE))
            with program.loop_while(lambda: node.get() >= 0):
                split = node.get()
                axis, cut = splits[split, AXIS], program.variable(splits[split, CUTS])
                low, high = (_index_on(axes, axis, cell) for cell in (first, last.get()))
                # Most splits have one cut, which is passed without a branch.
                cut.add(program.unsigned(low >= indices[cuts[cut.get()]]))
                with program.loop_while(lambda: low >= indices[cuts[cut.get()]]):
                    cut.add(1)
                beyond, step = indices[cuts[cut.get()]].minimum(high + 1), axes[axis, _STEP]
                is_cut = program.unsigned(high >= beyond)
                append(is_cut, first + (beyond - low) * step, last.get(), patch.get(), split)
                last.set(last.get() - (high + 1 - beyond) * step)
                node.set(splits[split, (cut.get() - splits[split, CUTS]).bit_field(0, 1)])
            patches[patch.get(), _NODE] = leaf_of(node.get())
            patch.add(1)
        total[0] = count.get()
    return program.module


def build_corners() -> ir.Module:
    """One task fills `ordered`, unless `total` passes `capacity`.

    `starts` comes as zeros, two more than there are lines, and leaves with the first corner of each line.
    """
    with Program.kernel("list_corners", SCALAR, [I64] * 3 + [I32] * 5, 8) as (program, given, _):
        sizes = len(_AXIS_FIELDS), len(PATCH_FIELDS), 1, 1, 1, 1, *[len(CORNER_FIELDS)] * 2
        records = map(Records, [program] * 8, given, sizes)
        axes, found, total, leaves, offsets, starts, listed, ordered = records
        patch_count, span, levels, rows, lines, column_mask, capacity, _ = given[8:]
        builder, count = program.builder, program.variable(0)

        with program.loop(patch_count) as patch:
            first, last = found[patch, _FIRST], found[patch, _LAST]
            row, corners = _rows_of_corners(program, axes, levels, first, last, offsets)
            own, beneath = (found[p, _NODE] * (span + 1) for p in (patch, found[patch, _BENEATH]))
            with program.loop(span) as unit:
                value = leaves[own + unit + 1] - leaves[beneath + unit + 1]
                with builder.if_then(builder.icmp_signed("!=", as_value(value), I64(0))):
                    start, first_line = count.get(), (leaves[own] + unit) * rows + row
                    count.add(corners)
                    with builder.if_then(count.get() < capacity + 1), program.loop(corners) as corner:
                        line, opposite = first_line + offsets[corner], _parity(corner)
                        listed[start + corner, _FIRST_COLUMN] = first.bit_field(0, column_mask)
                        listed[start + corner, _LAST_COLUMN] = last.bit_field(0, column_mask)
                        listed[start + corner, _VALUE] = value * (opposite * -2 + 1)
                        listed[start + corner, _LINE] = line
                        starts[line + 2] += 1

        total[0] = count.get()
        with builder.if_then(count.get() < capacity + 1):
            running = program.variable(0)
            with program.loop(lines) as line:
                running.add(starts[line + 2])
                starts[line + 2] = running.get()
            with program.loop_if_any(count.get()) as corner:
                line = listed[corner, _LINE]
                slot = starts[line + 1]
                starts[line + 1] = slot + 1
                for field in (_FIRST_COLUMN, _LAST_COLUMN, _VALUE):
                    ordered[slot, field] = listed[corner, field]
    return program.module


def _rows_of_corners(
    program: Program, axes: Records, levels: Integer, first: Integer, last: Integer, offsets: Records
) -> tuple[Integer, Integer]:
    """The row of the patch's first corner, and how many it has. `offsets` gets each one's distance from that row."""
    row, count = program.variable(0), program.variable(1)
    offsets[0] = 0
    with program.loop_if_any(levels) as level:
        low, past = _index_on(axes, level, first), _index_on(axes, level, last) + 1
        row.add(low * axes[level, _ROWS])
        with program.builder.if_then(past < axes[level, _LENGTH]):
            # Each corner so far gets an opposite, whose number has one more bit set.
            with program.loop(count.get()) as corner:
                offsets[count.get() + corner] = offsets[corner] + (past - low) * axes[level, _ROWS]
            count.add(count.get())
    return row.get(), count.get()


def _parity(number: Integer) -> Integer:
    return Integer(number.builder, number.builder.ctpop(as_value(number))).bit_field(0, 1)


def build_sweep(gpu: bool, lanes: int) -> ir.Module:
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
            return program.address_as(vector, pointer, index)

        def add_corner(corner: Integer, cells: ir.Value) -> None:
            # A field that goes below zero borrows its guard bit, so this compares on all axes at once.
            after = builder.sub(cells, splat(corners[corner, _FIRST_COLUMN] - guards))
            before = builder.sub(splat(corners[corner, _LAST_COLUMN] + guards), cells)
            borrowed = builder.and_(builder.not_(builder.and_(after, before)), guard_bits)
            inside, so_far = builder.icmp_unsigned("==", borrowed, vector(None)), builder.load(total)
            added = builder.add(so_far, splat(corners[corner, _VALUE]))
            builder.store(builder.select(inside, added, so_far), total)

        guard_bits = splat(guards)
        with program.loop(blocks) as block:
            builder.store(vector(None), at(running, pitch * ZEROS + first_column + block * lanes), align=4)
        with program.loop(rows) as row, program.loop(blocks) as block:
            column, line = first_column + block * lanes, unit * rows + row
            builder.store(vector(None), total)
            cells, first = builder.load(at(columns, column), align=4), starts[line]
            with program.loop_if_any(starts[line + 1] - first) as corner:
                add_corner(first + corner, cells)
            with program.loop_if_any(levels) as level:
                source, target = (links[row * levels + level, end] * pitch + column for end in (0, 1))
                summed = builder.add(builder.load(total), builder.load(at(running, source), align=4))
                builder.store(summed, total)
                builder.store(summed, at(running, target), align=4)
            place = unit * stride + first_cell + row * length + column
            builder.store(builder.load(total), at(field, place), align=4)
    return program.module
