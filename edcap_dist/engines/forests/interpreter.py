"""Runs a circuit on listed cells. Its one kernel serves every forest, so no tree adds to the compiling."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from edcap_dist.engines.codegen.memory import Records
from edcap_dist.engines.codegen.program import I32, SCALAR, Index, Integer, Program
from edcap_dist.engines.codegen.words import WORD_BITS, Words, WordsVariable
from edcap_dist.engines.devices.base import Device, Workspace, compiled_once
from edcap_dist.engines.forests.circuit import FIELDS, INPUTS, ONES, ZEROS, Operation, circuit_of
from edcap_dist.engines.forests.indexing import FixedPoint
from edcap_dist.engines.lists import BLOCK, CellList
from edcap_dist.graph.features import Features
from edcap_dist.graph.forests import Forest

_WORKSPACE = Workspace()
# The words of a GPU's slots and sums, for each cell that it could label at once.
_GPU_CELLS_A_WORD = 16


class _Arguments(NamedTuple):
    packing: Any
    runs: Any
    instructions: Any
    offsets: Any
    indices: Any  # of a `CellList`
    slots: Any  # scratch memory
    sums: Any  # out: (units, stride)
    packed_axes: Any
    words: Any
    run_count: Any
    units: Any
    stride: Any  # of the indices too
    tasks: Any


class Interpreter:
    """Gives the sums of some forests at listed cells, in fixed point."""

    def __init__(
        self, forests: Sequence[Forest], points: Sequence[FixedPoint], features: Features, device: Device
    ) -> None:
        circuit = circuit_of(forests, points, features)
        self._forests, self._device, self._gpu = forests, device, device.name == "cuda"
        arrays = circuit.packing, circuit.runs, circuit.instructions, circuit.offsets
        self._arrays = [device.finished(device.upload(array)) for array in arrays]
        self._units, self._slots, self._launch = (
            len(circuit.offsets),
            circuit.slots,
            compiled_once(build, device),
        )
        self._sizes = len(circuit.packing), circuit.words, len(circuit.runs), self._units
        if self._gpu:
            most = device.most_cells // _GPU_CELLS_A_WORD // (self._units + self._slots // WORD_BITS)
        else:
            most = device.most_cells // self._units
        self.most_cells = max(BLOCK, most)

    def sums(self, cells: CellList) -> dict[Forest, Any]:
        """Each forest's `(width, stride)` sums, which last until this thread asks for others."""
        device, lanes, stride = self._device, _lanes(self._gpu), cells.stride
        tasks = -(-cells.count // BLOCK) * BLOCK // (lanes * WORD_BITS)
        slots = _WORKSPACE.array("slots", self._slots * (tasks if self._gpu else lanes), device)
        sums = _WORKSPACE.array("sums", self._units * stride, device).reshape(self._units, stride)
        self._launch((*self._arrays, cells.indices, slots, sums, *self._sizes, stride, tasks))
        stops = np.cumsum([forest.width for forest in self._forests]).tolist()
        return {each: sums[stop - each.width : stop] for each, stop in zip(self._forests, stops, strict=True)}


def _lanes(gpu: bool) -> int:
    """The words of a slot."""
    return 1 if gpu else BLOCK // WORD_BITS


def build(gpu: bool) -> Program:
    config = replace(SCALAR, gpu=gpu, lanes=_lanes(gpu))
    with Program.kernel("run_circuit", config, [I32] * 7, 6) as (program, given, task):
        _TaskWriter(program, _Arguments(*given), task).emit()
    return program


@dataclass(frozen=True)
class _TaskWriter:
    """A task takes `WORD_BITS` rows of cells. A slot's word has one bit from each row, all from the same lane."""

    program: Program
    given: _Arguments
    task: Integer

    def __getitem__(self, slot: Index) -> Words:
        return Words.load(self.program, self.given.slots, self._place(slot))

    def __setitem__(self, slot: Index, words: Words | int) -> None:
        Words.of(self.program, words).store(self.given.slots, self._place(slot))

    def emit(self) -> None:
        program, given = self.program, self.given
        with program.loop((given.words + given.units) * WORD_BITS) as slot:
            self[slot + INPUTS] = 0
        self[ZEROS], self[ONES] = 0, -1
        packing = Records(program, given.packing, 3)
        with program.loop_if_any(given.packed_axes) as number:
            axis, word, shift = (packing[number, field] for field in range(3))
            with program.loop(WORD_BITS) as row:
                indices = Words.load(program, given.indices, axis * given.stride + self._first_cell(row))
                self[word * WORD_BITS + row + INPUTS] |= indices << shift
        with program.loop_if_any(given.words) as word:
            self._transpose(word * WORD_BITS + INPUTS)
        self._run()
        with program.loop(given.units) as unit:
            self._transpose(first := (given.words + unit) * WORD_BITS + INPUTS)
            offset = Words.read(program, given.offsets, unit)
            with program.loop(WORD_BITS) as row:
                (self[first + row] + offset).store(given.sums, unit * given.stride + self._first_cell(row))

    def _run(self) -> None:
        program, done = self.program, self.program.variable(0)
        runs, code = (
            Records(program, self.given.runs, len(Operation)),
            Records(program, self.given.instructions, FIELDS),
        )
        with program.loop_if_any(self.given.run_count) as run:
            for operation in sorted(Operation):
                count, first, carried = runs[run, operation.value], done.get(), WordsVariable(program)
                done.add(count)
                with program.loop_if_any(count) as number:
                    self._execute(
                        operation, [code[first + number, field] for field in range(FIELDS)], carried
                    )

    def _execute(self, operation: Operation, fields: list[Integer], carried: WordsVariable) -> None:
        match operation, fields:
            case Operation.SELECT, [result, condition, if_set, if_not, *_]:
                otherwise = self[if_not]
                self[result] = self[condition] & (self[if_set] ^ otherwise) ^ otherwise
            case Operation.XOR, [result, continues, a, b, c, d]:
                carried.set(self[a] ^ self[b] ^ self[c] ^ self[d] ^ carried.get() & continues)
                self[result] = carried.get()
            case Operation.SPLIT, [node, condition, first, second, *_]:
                cells = self[node]
                passing = cells & self[condition]
                self[first], self[second] = cells ^ passing, passing
            case Operation.ADD, [total, term, *_]:
                before, added, carry = self[total], self[term], carried.get()
                self[total] = before ^ added ^ carry
                carried.set(before & added | carry & (before ^ added))

    def _transpose(self, first: Integer) -> None:
        """Bit j of slot i changes places with bit i of slot j, by swapping ever smaller blocks."""
        for step in (16, 8, 4, 2, 1):
            mask = sum(1 << bit for bit in range(WORD_BITS) if not bit & step)
            with self.program.loop(WORD_BITS // 2) as pair:
                slot = first + pair // step * step + pair
                low, high = self[slot], self[slot + step]
                moved = (low >> step ^ high) & mask
                self[slot], self[slot + step] = low ^ moved << step, high ^ moved

    def _place(self, slot: Index) -> Index:
        """A CPU's tasks take turns in the same memory. A GPU's neighbouring threads use neighbouring words."""
        config = self.program.config
        return self.given.tasks * slot + self.task if config.gpu else slot * config.lanes

    def _first_cell(self, row: Integer) -> Integer:
        config = self.program.config
        return row * self.given.tasks + self.task if config.gpu else self.task * BLOCK + row * config.lanes
