"""The kernel around the emitted labels: which cells a task takes, and what it stores and counts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from llvmlite import ir

from edcap_dist.engines.base import label_type
from edcap_dist.engines.compiled.emitter import emit_labels
from edcap_dist.engines.compiled.operands import Layout, Operands
from edcap_dist.engines.compiled.program import I32, I64, Dialect, Index, Integer, Program, as_value
from edcap_dist.engines.compiled.specification import Specification
from edcap_dist.engines.compiled.vectors import Buffer, Mask, Vector
from edcap_dist.graph.nodes import Graph

NAME = "label_cells"
# Up to this many labels are counted in registers; more go to memory cell by cell.
_REGISTER_COUNTERS = 12
_NOT_COUNTED = -1.0


class Arguments(NamedTuple):
    """A task labels one segment of one row. A listed kernel sees its list as a single row."""

    pool: Any
    row_table: Any  # (rows / row_block, units, row_block)
    column_table: Any  # (columns / lanes, units, lanes)
    listed: Any  # int32 offsets of the cells to label, for a listed kernel
    labels: Any  # out: one for each cell, or null
    counts: Any  # out: int64 (labels, stripes). The last label is left to subtraction; its row counts unsure cells.
    unsure: Any  # out: int32 places of the cells that were too near a tie to count
    capacity: Any  # of `unsure`
    units: Any
    table_columns: Any
    rows: Any
    columns: Any
    segment: Any  # columns a task, a multiple of the lanes
    tasks: Any


def possible_labels(graph: Graph) -> int:
    return graph.scores.width if graph.gate is None else graph.classes + 1


def build(specification: Specification, dialect: Dialect, listed: bool) -> tuple[ir.Module, Layout]:
    """A kernel for every cell of a box or, if `listed`, for a list of its cells."""
    real, label = dialect.real, ir.IntType(8 * label_type(specification.graph.classes).itemsize)
    arrays, layout = (real, real, real, I32, label, I64, I32), Layout()
    with Program.kernel(NAME, dialect, arrays, len(Arguments._fields) - len(arrays)) as (
        program,
        given,
        task,
    ):
        for table in given[:3]:
            table.attributes.align = 16
        _Kernel(program, specification, Arguments(*given), layout, listed).emit_task(task)
    return program.module, layout


@dataclass(frozen=True)
class _Kernel:
    program: Program
    specification: Specification
    arguments: Arguments
    layout: Layout
    listed: bool

    def emit_task(self, task: Integer) -> None:
        program, arguments, lanes = self.program, self.arguments, self.program.dialect.lanes
        # Neighbouring tasks share a segment of the column table, which then stays in the cache.
        row, first = task % arguments.rows, task // arguments.rows * arguments.segment
        length = (arguments.columns - first).minimum(arguments.segment)
        counted, stripe = possible_labels(self.specification.graph) - 1, task % program.dialect.stripes
        in_registers = range(counted if counted <= _REGISTER_COUNTERS else 0)
        counters, countable = Buffer(program, len(in_registers)), Buffer(program, 1)
        for label in in_registers:
            counters[label] = 0.0

        with program.loop((length + (lanes - 1)) // lanes) as turn:
            column, room = first + turn * lanes, length - turn * lanes
            place = row * arguments.columns + column
            read = self._listed_reader(column) if self.listed else self._reader(row, first // lanes + turn)
            operands = Operands(program, self.layout, arguments.pool, read)
            labels, slack = emit_labels(program, self.specification, operands)
            self._store(labels, place, room)
            countable[0], doubtful = labels, slack.compare("<", 0.0)
            with program.builder.if_then(program.builder.or_(doubtful.any(), room < lanes), likely=False):
                self._list_unsure(self._present(room) & doubtful, place, counted)
                countable[0] = (self._present(room) & slack.compare(">=", 0.0)).choose(labels, _NOT_COUNTED)
            labels = countable[0]
            for label in in_registers:
                counters[label] = labels.compare("==", label).choose(counters[label] + 1, counters[label])
            if counted > _REGISTER_COUNTERS:
                chosen = labels.compare(">=", 0.0) & labels.compare("<", counted)
                self._each_lane(chosen, lambda lane: self._count(self._whole(labels.lane(lane)), stripe, 1))
        for label in in_registers:
            self._count(label, stripe, self._whole(counters[label].total()))

    def _present(self, room: Integer) -> Mask:
        """The lanes that hold a cell. The last vector of a row may have spare ones."""
        positions = self.program.vector(list(map(float, range(self.program.dialect.lanes))))
        return Vector(self.program, positions).compare("<", Vector.count(self.program, room))

    def _reader(self, row: Integer, column_block: Integer) -> Callable[[Index], tuple[Vector, Vector]]:
        program, arguments, dialect = self.program, self.arguments, self.program.dialect
        rows = self._entry(arguments.row_table, row, dialect.row_block)
        columns = program.builder.bitcast(arguments.column_table, program.vector.as_pointer())
        columns = program.address(columns, column_block * arguments.units)
        alignment = min(16, dialect.lanes * dialect.bits // 8)
        return lambda unit: (
            Vector.splat(program, program.load(rows, unit * dialect.row_block)),
            Vector(program, program.builder.load(program.address(columns, unit), align=alignment)),
        )

    def _listed_reader(self, first: Integer) -> Callable[[Index], tuple[Vector, Vector]]:
        program, arguments, dialect = self.program, self.arguments, self.program.dialect
        builder, rows, columns = program.builder, [], []
        width = builder.trunc(as_value(arguments.table_columns), I32)
        for lane in range(dialect.lanes):
            offset = program.load(arguments.listed, (first + lane).minimum(arguments.columns + -1))
            row, column = (
                Integer(builder, builder.zext(part(offset, width), I64))
                for part in (builder.udiv, builder.urem)
            )
            rows.append(self._entry(arguments.row_table, row, dialect.row_block))
            columns.append(self._entry(arguments.column_table, column, dialect.lanes))
        return lambda unit: (
            Vector.gather(program, [program.load(entry, unit * dialect.row_block) for entry in rows]),
            Vector.gather(program, [program.load(entry, unit * dialect.lanes) for entry in columns]),
        )

    def _entry(self, table: ir.Value, index: Integer, block: int) -> ir.Value:
        """The address of unit 0 for a row or column."""
        return self.program.address(table, index // block * self.arguments.units * block + index % block)

    def _store(self, labels: Vector, place: Integer, room: Integer) -> None:
        builder, lanes, pointer = self.program.builder, self.program.dialect.lanes, self.arguments.labels
        with builder.if_then(builder.icmp_unsigned("!=", pointer, pointer.type(None))):
            narrow = ir.VectorType(pointer.type.pointee, lanes)
            values = builder.trunc(builder.fptosi(labels.value, ir.VectorType(I32, lanes)), narrow)
            start = self.program.address(pointer, place)

            def store_lane(lane: Index) -> None:
                builder.store(
                    builder.extract_element(values, as_value(lane)), self.program.address(start, lane)
                )

            with builder.if_else(room < lanes, likely=False) as (partly, wholly):
                with partly:
                    self._each_lane(self._present(room), store_lane)
                with wholly:
                    builder.store(
                        values, builder.bitcast(start, narrow.as_pointer()), align=narrow.element.width // 8
                    )

    def _list_unsure(self, unsure: Mask, place: Integer, counter: int) -> None:
        builder = self.program.builder

        def append(lane: Index) -> None:
            slot = self._count(counter, 0, 1)
            with builder.if_then(slot < self.arguments.capacity):
                builder.store(
                    builder.trunc(as_value(place + lane), I32),
                    self.program.address(self.arguments.unsure, slot),
                )

        self._each_lane(unsure, append)

    def _each_lane(self, mask: Mask, body: Callable[[Index], object]) -> None:
        """Run the body for each true lane, by taking the lowest set bit in turn."""
        program, builder = self.program, self.program.builder
        bits = program.allocate(I64)
        packed = builder.bitcast(mask.value, ir.IntType(program.dialect.lanes))
        builder.store(builder.zext(packed, I64), bits)
        count = Integer(builder, builder.ctpop(builder.load(bits)))
        with builder.if_then(builder.not_(count < 1)), program.loop(count):
            left = builder.load(bits)
            builder.store(builder.and_(left, builder.sub(left, I64(1))), bits)
            body(Integer(builder, builder.cttz(left, ir.IntType(1)(1))))

    def _count(self, label: Index, stripe: Index, amount: Index) -> Integer:
        counter = self.program.address(self.arguments.counts, label * self.program.dialect.stripes + stripe)
        return Integer(self.program.builder, self.program.add_to(counter, as_value(amount)))

    def _whole(self, scalar: ir.Value) -> Integer:
        return Integer(self.program.builder, self.program.builder.fptosi(scalar, I64))
