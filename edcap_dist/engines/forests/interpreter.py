"""Runs a circuit on listed cells. Its one kernel serves every forest, so no tree adds to the compiling."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from edcap_dist.engines.codegen.memory import Records
from edcap_dist.engines.codegen.program import I32, SCALAR, Index, Integer, Program
from edcap_dist.engines.codegen.words import WORD_BITS, ByteLookup, Words, WordsVariable
from edcap_dist.engines.devices.base import Device, Workspace, compiled_once
from edcap_dist.engines.forests.circuit import circuit_of
from edcap_dist.engines.forests.indexing import FixedPoint
from edcap_dist.engines.forests.instructions import (
    FEWEST_INDEX_BITS,
    FIELDS,
    INPUTS,
    MOST_INDEX_BITS,
    ONES,
    ZEROS,
    Operation,
)
from edcap_dist.engines.lists import BLOCK, CellList
from edcap_dist.graph.features import Features
from edcap_dist.graph.forests import Forest

_WORKSPACE = Workspace()
# The words of a GPU's slots and sums, for each cell that it could label at once.
_GPU_CELLS_A_WORD = 16


class _Arguments(NamedTuple):
    """The first six are the circuit's."""

    word_starts: Any
    packing: Any
    rounds: Any
    code: Any
    outputs: Any
    tables: Any
    indices: Any  # of a `CellList`
    slots: Any  # scratch memory
    sums: Any  # out: (units, stride)
    words: Any
    sum_slots: Any
    round_count: Any
    units: Any
    stride: Any  # of the indices too
    tasks: Any


class Interpreter:
    """Gives the sums of some forests at listed cells, in fixed point."""

    def __init__(
        self, forests: Sequence[Forest], points: Sequence[FixedPoint], features: Features, device: Device
    ) -> None:
        circuit = circuit_of(forests, points, features, device.byte_lookup is not None)
        self._forests, self._device, self._gpu = forests, device, device.name == "cuda"
        self._arrays = device.finished(
            [device.upload(getattr(circuit, name)) for name in _Arguments._fields[:6]]
        )
        self._units, self._slots = len(circuit.outputs), circuit.slots
        self._launch = compiled_once(build, device, device.byte_lookup)
        self._sizes = len(circuit.word_starts) - 1, circuit.sums, len(circuit.rounds), self._units
        words = _GPU_CELLS_A_WORD * (self._units + self._slots // WORD_BITS) if self._gpu else self._units
        self.most_cells = max(BLOCK, device.most_cells // words)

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


def build(gpu: bool, lookup: ByteLookup | None = None) -> Program:
    config, arrays = replace(SCALAR, gpu=gpu, lanes=_lanes(gpu)), [I32] * 5 + [ir.IntType(8)] + [I32] * 3
    with Program.kernel("run_circuit", config, arrays, 6) as (program, given, task):
        _TaskWriter(program, _Arguments(*given), task, lookup).emit()
    return program


@dataclass(frozen=True)
class _TaskWriter:
    """A task takes `WORD_BITS` rows of cells. A slot's word has one bit from each row, all from the same lane."""

    program: Program
    given: _Arguments
    task: Integer
    lookup: ByteLookup | None
    first_lane: Index = 0  # if the program's vectors are only a part of a slot

    def __getitem__(self, slot: Index) -> Words:
        return Words.load(self.program, self.given.slots, self._place(slot))

    def __setitem__(self, slot: Index, words: Words | int) -> None:
        Words.of(self.program, words).store(self.given.slots, self._place(slot))

    def emit(self) -> None:
        program, given = self.program, self.given
        self[ZEROS], self[ONES] = 0, -1
        with program.loop(given.sum_slots) as slot:
            self[given.words * WORD_BITS + slot + INPUTS] = 0
        with program.loop_if_any(given.words) as word:
            self._pack(word)
            self._transpose(word * WORD_BITS + INPUTS)
        self._run()
        outputs = Records(program, given.outputs, 3)
        with program.loop(given.units) as unit:
            first, offset = outputs[unit, 0], Words.of(program, outputs[unit, 2])
            with program.builder.if_then(outputs[unit, 1] >= 1):
                self._transpose(first)
            with program.loop(WORD_BITS) as row:
                (self[first + row] + offset).store(given.sums, unit * given.stride + self._first_cell(row))

    def _pack(self, word: Integer) -> None:
        program, given = self.program, self.given
        starts, packing = Records(program, given.word_starts), Records(program, given.packing, 2)
        first, count = starts[word], starts[word + 1] - starts[word]
        with program.loop(WORD_BITS) as row:
            packed = WordsVariable(program)
            with program.loop(count) as number:
                place = packing[first + number, 0] * given.stride + self._first_cell(row)
                packed.set(
                    packed.get() | Words.load(program, given.indices, place) << packing[first + number, 1]
                )
            self[word * WORD_BITS + row + INPUTS] = packed.get()

    def _run(self) -> None:
        program, done = self.program, self.program.variable(0)
        rounds, code = Records(program, self.given.rounds, len(Operation)), Records(program, self.given.code)
        with program.loop(self.given.round_count) as number:
            for operation in [*Operation][: None if self.lookup else Operation.LOOK_UP_16]:
                carried = WordsVariable(program)
                with program.loop_if_any(rounds[number, operation.value]):
                    first = done.get()
                    done.add(FIELDS[operation])
                    self._execute(
                        operation, [code[first + field] for field in range(FIELDS[operation])], carried
                    )

    def _execute(self, operation: Operation, fields: list[Integer], carried: WordsVariable) -> None:
        match operation, fields:
            case Operation.SELECT, [result, condition, if_set, if_not]:
                otherwise = self[if_not]
                self[result] = self[condition] & (self[if_set] ^ otherwise) ^ otherwise
            case Operation.XOR, [result, continues, a, b, c, d]:
                carried.set(self[a] ^ self[b] ^ self[c] ^ self[d] ^ carried.get() & continues)
                self[result] = carried.get()
            case Operation.ADD, [total, term]:
                before, added, carry = self[total], self[term], carried.get()
                self[total] = before ^ added ^ carry
                carried.set(before & added | carry & (before ^ added))
            case Operation.COLLECT, [tallies, sums]:
                with self._by_register() as narrow:
                    narrow._collect(tallies, sums)
            case _, [tallies, table, *index]:
                with self._by_register() as narrow:
                    narrow._look_up(tallies, table, index)

    @contextmanager
    def _by_register(self) -> Iterator["_TaskWriter"]:
        """A loop over the parts of a slot that one lookup takes."""
        assert self.lookup is not None
        lanes = self.lookup.width // 4
        with self.program.loop(_lanes(gpu=False) // lanes) as part:
            yield replace(self, program=self.program.with_lanes(lanes), first_lane=part * lanes)

    def _look_up(self, tallies: Integer, table: Integer, index: list[Integer]) -> None:
        """Rows 8 apart share a word, a byte each. Each 8 rows have four tallies, whose sums have 16 bits.

        Two are for the values' low bytes and two for the high. One of each pair adds up its words as they are, and
        the other their odd bytes alone.
        """
        nibbles, higher = [self[slot] for slot in index[:FEWEST_INDEX_BITS]], index[FEWEST_INDEX_BITS:]
        for low, high in ((0, 2), (1, 3), (0, 1), (2, 3)):
            nibbles[low], nibbles[high] = _swapped(nibbles[low], nibbles[high], high - low)
        program, kind = self.program, nibbles[0].value.type
        held = program.allocate(kind, len(nibbles))
        for place, words in enumerate(nibbles):
            program.store(words.value, held, place)
        # A loop takes a quarter of the time to compile.
        with program.loop(len(nibbles)) as number:
            both = Words(program, program.load(held, number))
            upper = [self[slot] << number * -1 + 3 for slot in higher]
            self._tally(tallies + number * 4, table, both & 0x0F0F0F0F, [each << 4 for each in upper])
            self._tally(tallies + number * 4 + 16, table, both >> 4 & 0x0F0F0F0F, upper)

    def _tally(self, first: Integer, table: Integer, nibbles: Words, signs: list[Words]) -> None:
        """Each byte's index is its nibble, below the highest bits of its bytes in `signs`."""
        assert self.lookup is not None
        for half in range(2):
            starts = [(half << MOST_INDEX_BITS) + 16 * part for part in range(1 << len(signs))]
            found = [self.lookup.bytes_at(self.given.tables, table + start, nibbles) for start in starts]
            for sign in signs:
                found = [sign.choose_bytes(b, a) for a, b in zip(found[::2], found[1::2], strict=True)]
            self[first + 2 * half] += found[0]
            self[first + 2 * half + 1] += found[0].odd_bytes()

    def _collect(self, tallies: Integer, sums: Integer) -> None:
        with self.program.loop(8) as row:
            low, odd_low, high, odd_high = (self[tallies + row * 4 + part] for part in range(4))
            pairs = (low - (odd_low << 8), high - (odd_high << 8)), (odd_low, odd_high)
            for byte, (low, high) in enumerate(pairs):
                self[sums + row + 8 * byte] += (low & 0xFFFF) + ((high & 0xFFFF) << 8)
                self[sums + row + 8 * (byte + 2)] += (low >> 16) + (high >> 16 << 8)
            for part in range(4):
                self[tallies + row * 4 + part] = 0

    def _transpose(self, first: Integer) -> None:
        """Bit j of slot i changes places with bit i of slot j, by swapping ever smaller blocks."""
        for step in (16, 8, 4, 2, 1):
            with self.program.loop(WORD_BITS // 2) as pair:
                slot = first + pair // step * step + pair
                self[slot], self[slot + step] = _swapped(self[slot], self[slot + step], step)

    def _place(self, slot: Index) -> Index:
        """A CPU's tasks take turns in the same memory. A GPU's neighbouring threads use neighbouring words."""
        if self.program.config.gpu:
            return self.given.tasks * slot + self.task
        return slot * _lanes(gpu=False) + self.first_lane

    def _first_cell(self, row: Integer) -> Integer:
        config = self.program.config
        return row * self.given.tasks + self.task if config.gpu else self.task * BLOCK + row * config.lanes


def _swapped(low: Words, high: Words, step: int) -> tuple[Words, Words]:
    """In runs of `step` bits, the odd runs of one change places with the even runs of the other."""
    moved = (low >> step ^ high) & sum(1 << bit for bit in range(WORD_BITS) if not bit & step)
    return low ^ moved << step, high ^ moved
