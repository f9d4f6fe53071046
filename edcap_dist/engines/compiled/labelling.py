"""Writes the labelling kernel around the emitter's code: which cells a task takes, and what it stores and counts."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import reduce
from typing import Any, NamedTuple

from llvmlite import ir

from edcap_dist.engines.base import label_type
from edcap_dist.engines.codegen.memory import Buffer, MemoryLayout, Operands
from edcap_dist.engines.codegen.program import I32, I64, CodegenConfig, Index, Integer, Program, as_value
from edcap_dist.engines.codegen.vectors import Mask, Vector
from edcap_dist.engines.compiled.cells import BoxedCells, Boxes, Cells, ListedCells, TabledCells
from edcap_dist.engines.compiled.emitter import emit_labels
from edcap_dist.engines.compiled.specification import KernelSpec
from edcap_dist.graph.nodes import Graph

# Up to this many labels are counted in registers; more go to memory cell by cell.
_REGISTER_COUNTERS = 12
_NOT_COUNTED = -1.0


class KernelKind(Enum):
    """How a labelling kernel is given its cells, as rows by columns. A cell's place is `row * columns + column`."""

    TABLES = "dense"  # the leading and the trailing axes of one box
    BOXES = "box"  # a row is a small box, which may have fewer cells than there are columns
    LIST = "list"  # one row, of cells by their indices


class Arguments(NamedTuple):
    """The labelling kernel's arguments. A task labels one segment of one row."""

    pool: Any
    row_table: Any  # (rows / row_block, units, row_block)
    column_table: Any  # (columns / lanes, units, lanes)
    directory: Any
    boxes: Any  # as `cells.Boxes` describes them
    listed: Any  # the indices of a `CellList`
    labels: Any  # out: one for each place, or null
    # Out: int64 (labels + 1, stripes). The last label is left to subtraction, so the last two rows count the
    # unsure cells and all cells.
    counts: Any
    unsure: Any  # out: int32 places of the cells that were too near a tie to count
    capacity: Any  # of `unsure`
    units: Any
    stride: Any  # from one row of `boxes` or `listed` to the next
    rows: Any
    columns: Any
    segment: Any  # columns a task, a multiple of the lanes
    tasks: Any


def possible_labels(graph: Graph) -> int:
    return graph.scores.width if graph.gate is None else graph.classes + 1


def build(
    spec: KernelSpec, config: CodegenConfig, kind: KernelKind, axes: int
) -> tuple[Program, MemoryLayout]:
    real, label = config.real, ir.IntType(8 * label_type(spec.graph.classes).itemsize)
    arrays, layout = (real, real, real, I64, I32, I32, label, I64, I32), MemoryLayout()
    integers = len(Arguments._fields) - len(arrays)
    with Program.kernel("label_cells", config, arrays, integers) as (program, given, task):
        for table in given[:3]:
            table.attributes.align = 16
        arguments = Arguments(*given)
        operands = Operands(program, layout, arguments.pool, arguments.directory)
        _TaskWriter(program, spec, arguments, operands, axes).emit_task(kind, task)
    return program, layout


@dataclass(frozen=True)
class _Task:
    row: Index
    first: Index  # column
    length: Integer
    cells: Callable[[Integer], Cells]  # of each turn


@dataclass(frozen=True)
class _TaskWriter:
    program: Program
    spec: KernelSpec
    arguments: Arguments
    operands: Operands
    axes: int

    def emit_task(self, kind: KernelKind, number: Integer) -> None:
        program, arguments, lanes = self.program, self.arguments, self.program.config.lanes
        start = self._in_box if kind is KernelKind.BOXES else self._in_list
        task = self._in_tables(number) if kind is KernelKind.TABLES else start(number)
        counted, stripe = possible_labels(self.spec.graph) - 1, number % program.config.stripes
        in_registers = range(counted if counted <= _REGISTER_COUNTERS else 0)
        counters, countable = Buffer(program, len(in_registers)), Buffer(program, 1)
        for label in in_registers:
            counters[label] = 0.0

        with program.loop((task.length + (lanes - 1)) // lanes) as turn:
            place, room = task.row * arguments.columns + task.first + turn * lanes, task.length - turn * lanes
            labels, slack = emit_labels(self.spec, self.operands, task.cells(turn))
            self._store(labels, place, room)
            countable[0], doubtful = labels, slack.compare("<", 0.0)
            with program.builder.if_then(program.builder.or_(doubtful.any(), room < lanes), likely=False):
                self._list_unsure(Mask.first_lanes(program, room) & doubtful, place, counted)
                countable[0] = (Mask.first_lanes(program, room) & ~doubtful).choose(labels, _NOT_COUNTED)
            labels = countable[0]
            for label in in_registers:
                counters[label] = labels.compare("==", label).choose(counters[label] + 1, counters[label])
            if counted > _REGISTER_COUNTERS:
                chosen = labels.compare(">=", 0.0) & labels.compare("<", counted)
                chosen.each_lane(lambda lane: self._count(self._whole(labels.lane(lane)), stripe, 1))
        for label in in_registers:
            self._count(label, stripe, self._whole(counters[label].total()))
        self._count(counted + 1, stripe, task.length)

    def _in_tables(self, task: Integer) -> _Task:
        program, arguments, config = self.program, self.arguments, self.program.config
        # Neighbouring tasks share a segment of the column table, which then stays in the cache.
        row, first = task % arguments.rows, task // arguments.rows * arguments.segment
        block = config.row_block
        rows = program.address(arguments.row_table, row // block * arguments.units * block + row % block)
        columns = program.builder.bitcast(arguments.column_table, program.vector.as_pointer())

        def cells(turn: Integer) -> Cells:
            entries = program.address(columns, (first // config.lanes + turn) * arguments.units)
            return TabledCells(program, rows, entries, row * arguments.columns + first + turn * config.lanes)

        return _Task(row, first, (arguments.columns - first).minimum(arguments.segment), cells)

    def _in_box(self, task: Integer) -> _Task:
        program = self.program
        boxes = Boxes.read(lambda row: Vector.splat(program, self._field(row, task)), self.axes)
        size = reduce(Vector.__mul__, boxes.lengths)
        boxed = BoxedCells(self.operands, self.spec.features, boxes)

        def cells(turn: Integer) -> Cells:
            offsets = Vector.lane_numbers(program) + Vector.count(program, turn * program.config.lanes)
            boxed.move_to(offsets.minimum(size - 1))
            return boxed

        return _Task(task, 0, self._whole(size.lane(0)), cells)

    def _in_list(self, task: Integer) -> _Task:
        arguments, lanes = self.arguments, self.program.config.lanes
        first = task * arguments.segment

        def cells(turn: Integer) -> Cells:
            place = first + turn * lanes
            return ListedCells(self.operands, self.spec.features, arguments.listed, arguments.stride, place)

        return _Task(0, first, (arguments.columns - first).minimum(arguments.segment), cells)

    def _field(self, row: int, box: Integer) -> ir.Value:
        value = self.program.load(self.arguments.boxes, self.arguments.stride * row + box)
        return self.program.builder.sitofp(value, self.program.real)

    def _store(self, labels: Vector, place: Integer, room: Integer) -> None:
        builder, lanes, pointer = self.program.builder, self.program.config.lanes, self.arguments.labels
        with builder.if_then(builder.icmp_unsigned("!=", pointer, pointer.type(None))):
            narrow = ir.VectorType(pointer.type.pointee, lanes)
            values, start = builder.trunc(labels.whole(), narrow), self.program.address(pointer, place)

            def store_lane(lane: Index) -> None:
                self.program.store(builder.extract_element(values, as_value(lane)), start, lane)

            with builder.if_else(room < lanes, likely=False) as (partly, wholly):
                with partly:
                    Mask.first_lanes(self.program, room).each_lane(store_lane)
                with wholly:
                    target = builder.bitcast(start, narrow.as_pointer())
                    builder.store(values, target, align=narrow.element.width // 8)

    def _list_unsure(self, unsure: Mask, place: Integer, counter: int) -> None:
        builder = self.program.builder

        def append(lane: Index) -> None:
            slot = self._count(counter, 0, 1)
            with builder.if_then(slot < self.arguments.capacity):
                self.program.store(builder.trunc(as_value(place + lane), I32), self.arguments.unsure, slot)

        unsure.each_lane(append)

    def _count(self, label: Index, stripe: Index, amount: Index) -> Integer:
        counter = self.program.address(self.arguments.counts, label * self.program.config.stripes + stripe)
        return Integer(self.program.builder, self.program.add_to(counter, as_value(amount)))

    def _whole(self, scalar: ir.Value) -> Integer:
        return Integer(self.program.builder, self.program.builder.fptosi(scalar, I64))
