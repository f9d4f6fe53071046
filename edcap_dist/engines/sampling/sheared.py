"""Draws and weighs cells under a mixture of sheared distributions.

In each, an axis's index is a whole number from a table of bins, its remainder, plus a rounded linear function of other
axes. Slopes have few enough digits for their sums to be exact, so drawing and weighing round alike on any device.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from edcap_dist.engines.codegen.memory import Buffer, Records
from edcap_dist.engines.codegen.program import I32, Index, Integer, Program
from edcap_dist.engines.codegen.vectors import Vector
from edcap_dist.engines.codegen.words import WORD_BITS, Words, WordsVariable
from edcap_dist.engines.devices.base import Device, Workspace, compiled_once
from edcap_dist.engines.lists import BLOCK, CellList, batch_cells
from edcap_dist.engines.sampling import generator
from edcap_dist.engines.sampling.generator import STREAMS
from edcap_dist.graph.activations import LOG2_E

# A bin's chance is a whole number of these bits, when it is drawn and when it is weighed.
_CHANCE_BITS = 30
# The logarithm of 0, since kernels take no infinities.
_NEVER = -1e200
# The fields of a step, which deals with one axis of one part, and its numbers.
_AXIS, _BINS, _FIRST_BIN, _FIRST_TERM = range(4)
_OFFSET, _LOW, _BINS_A_SPAN, _INVERSE_SPAN = range(4)
_WORKSPACE, _REAL = Workspace(), ir.DoubleType()


class Sheared(NamedTuple):
    """One part of a mixture. Its bins are one number wide, or cut an axis's span as evenly as they can."""

    edges: np.ndarray  # (axes, bins + 1) of the remainders
    shares: np.ndarray  # (axes, bins)
    axes: np.ndarray  # those that depend on others, each after all that it depends on
    slopes: np.ndarray  # (len(axes), all axes)
    offsets: np.ndarray  # (len(axes), 1)


class _Tables(NamedTuple):
    """An axis's bins have one more at each end, for the numbers outside."""

    steps: Any  # int32
    ends: Any  # int32: by bin, the chance of it and those before
    sources: Any  # int32: by term of a linear function, its axis
    slopes: Any  # by term
    numbers: Any  # by step
    edges: Any  # by bin, its first number
    logs: Any  # by bin, of the chance of each of its numbers
    log_shares: Any  # by part


_TABLE_TYPES = [I32] * 3 + [_REAL] * 5


class ShearedMixture:
    def __init__(self, parts: Sequence[Sheared], shares: np.ndarray, device: Device) -> None:
        """The shares need not add up to 1."""
        self._device, self._axes, self._parts = device, len(parts[0].edges), len(parts)
        steps, *others = map(np.concatenate, zip(*map(_tables_of, parts), strict=True))
        # So far these two fields hold each step's own amounts. One more step ends the last one's terms.
        steps = np.vstack([steps, [0] * 4])
        steps[:, _FIRST_BIN:] = steps[:, _FIRST_BIN:].cumsum(axis=0) - steps[:, _FIRST_BIN:]
        arrays = zip([steps, *others, np.log(shares)], _TABLE_TYPES, strict=True)
        typed = (np.append(array, 0).astype(np.int32 if kind is I32 else float) for array, kind in arrays)
        self._tables = device.finished([device.upload(array) for array in typed])

    def lists(self, shape: np.ndarray, key: np.ndarray, draws: np.ndarray) -> Iterator[CellList]:
        """So many draws from each part, less those outside the grid. A list lasts until this thread draws the next."""
        device, blocks = self._device, -(-draws // BLOCK)
        starts, most = np.append(0, blocks.cumsum()), batch_cells(device, self._axes) // BLOCK
        fixed = *self._tables, device.upload(key), device.upload(shape.astype(np.int32))
        for first in range(0, starts[-1], most):
            numbers = np.arange(first, min(first + most, starts[-1]))
            parts = np.searchsorted(starts, numbers, "right") - 1
            counts = np.minimum(BLOCK, draws[parts] - (numbers - starts[parts]) * BLOCK)
            plan = device.upload(np.column_stack([parts, counts.cumsum() - counts, counts]).astype(np.int32))
            cells = CellList.empty(device, self._axes, int(counts.sum()), _WORKSPACE)
            inside, tasks = device.empty(cells.stride, "int32"), generator.tasks_for(device, len(numbers))
            launch = compiled_once(build_draws, device)
            launch((*fixed, plan, cells.indices, inside, self._axes, cells.stride, first, tasks))
            kept = device.positions(inside[: cells.count] > 0)
            yield cells if len(kept) == cells.count else cells.at(kept)

    def log_probability(self, cells: CellList) -> np.ndarray:
        """`(count,)` on the host: the sum over the parts of the share times the chance of the cell."""
        device, lanes = self._device, generator.config_for(self._device.name == "cuda").lanes
        if not cells.count:
            return np.empty(0)
        results, sizes = device.empty((2, cells.stride), "float64"), (self._axes, cells.stride, self._parts)
        compiled_once(build_weights, device)(
            (*self._tables, cells.indices, results, *sizes, -(-cells.count // lanes))
        )
        largest, total = results[:, : cells.count]
        logs = device.to_host(largest + device.arrays.log(total))
        return np.where(logs < _NEVER / 2, -math.inf, logs)


def _tables_of(part: Sheared) -> tuple[np.ndarray, ...]:
    axes, bins = part.shares.shape
    plain = np.delete(np.arange(axes), part.axes)
    order, (terms, sources) = np.append(plain, part.axes), np.nonzero(part.slopes)
    edges, cumulative = part.edges[order], part.shares[order].cumsum(axis=1)
    ends, logs, starts = (
        np.zeros((axes, bins + 2)),
        np.full((axes, bins + 2), _NEVER),
        np.zeros((axes, bins + 2)),
    )
    ends[:, 1:-1], starts[:, 1:] = np.rint(cumulative / cumulative[:, -1:] * 2**_CHANCE_BITS), edges
    chances, sizes = np.diff(ends[:, :-1]) / 2**_CHANCE_BITS, np.diff(edges)
    np.log(chances / np.maximum(sizes, 1), out=logs[:, 1:-1], where=chances > 0)

    steps, numbers = np.empty((axes, 4), np.int64), np.zeros((axes, 4))
    steps[:, _AXIS], steps[:, _BINS], steps[:, _FIRST_BIN] = order, bins, bins + 2
    steps[:, _FIRST_TERM] = np.bincount(terms + len(plain), minlength=axes)
    span = edges[:, -1] - edges[:, 0] if sizes.max() > 1 else bins
    numbers[len(plain) :, _OFFSET], numbers[:, _LOW] = part.offsets[:, 0], edges[:, 0]
    numbers[:, _BINS_A_SPAN], numbers[:, _INVERSE_SPAN] = bins, 1 / span
    return steps, ends.ravel(), sources, part.slopes[terms, sources], numbers, starts.ravel(), logs.ravel()


@dataclass(frozen=True)
class _Step:
    """One axis of one part, at the vector of cells from `position` on."""

    program: Program
    tables: _Tables
    number: Integer
    indices: ir.Value
    stride: Integer
    position: Integer

    def __getitem__(self, field: int) -> Integer:
        return Records(self.program, self.tables.steps, 4)[self.number, field]

    @property
    def place(self) -> Integer:
        return self[_AXIS] * self.stride + self.position

    def real(self, field: int) -> Vector:
        return Vector.read(self.program, self.tables.numbers, self.number * 4 + field)

    def of_bins(self, table: ir.Value, bins: ir.Value, offset: Index) -> Vector:
        return Vector.look_up(self.program, self.program.address(table, self[_FIRST_BIN] + offset), bins)

    def shift(self) -> Vector:
        """What the other axes add to the remainder."""
        program, total, first = self.program, Buffer(self.program, 1), self[_FIRST_TERM]
        total[0] = self.real(_OFFSET)
        with program.loop_if_any(self[_FIRST_TERM + 4] - first) as term:
            place = program.integer(self.tables.sources, first + term) * self.stride + self.position
            slope = Vector.read(program, self.tables.slopes, first + term)
            total[0] = Vector.load_whole(program, self.indices, place).multiply_add(slope, total[0])
        return total[0].floor()


def build_draws(gpu: bool) -> Program:
    """On a CPU a block's last vector may reach into the next block, which is written later."""
    config = generator.config_for(gpu)
    with Program.kernel("draw_sheared", config, _TABLE_TYPES + [I32] * 5, 4) as (program, given, task):
        tables, (key, shape, plan, indices, inside, axes, stride, first_block, _) = (
            _Tables(*given[:8]),
            given[8:],
        )
        block, stream = generator.block_and_stream(program, task)
        random = generator.Generator(program, key, first_block + block, stream)
        part, first, count = (Records(program, plan, 3)[block, field] for field in range(3))
        with program.loop_if_any((count + (STREAMS - 1) - stream) // STREAMS) as row:
            position, is_inside = first + row * STREAMS + stream, Buffer(program, 1)
            is_inside[0] = 1.0
            with program.loop(axes) as number:
                step = _Step(program, tables, part * axes + number, indices, stride, position)
                index = _remainder(step, random) + step.shift()
                last = Vector.count(program, program.integer(shape, step[_AXIS]) + -1)
                nearest = index.maximum(0.0).minimum(last)
                is_inside[0] = index.compare("==", nearest).choose(is_inside[0], 0.0)
                Words(program, nearest.whole()).store(indices, step.place)
            Words(program, is_inside[0].whole()).store(inside, position)
    return program


def _remainder(step: _Step, random: generator.Generator) -> Vector:
    program, bins, chance = (
        step.program,
        WordsVariable(step.program),
        random.words() >> WORD_BITS - _CHANCE_BITS,
    )
    ends = program.address(step.tables.ends, step[_FIRST_BIN])
    with program.loop(step[_BINS]) as before:
        bins.set(bins.get() + chance.reaches(Words.read(program, ends, before)))
    start, stop = (step.of_bins(step.tables.edges, bins.get().value, offset) for offset in (0, 1))
    within = (random.words() >> 1).real() * 2.0 ** (1 - WORD_BITS)
    return start + (within * (stop - start)).floor()


def build_weights(gpu: bool) -> Program:
    """Each cell's largest term, as a logarithm, and the sum of its terms in units of that."""
    config = generator.config_for(gpu)
    with Program.kernel("weigh_sheared", config, [*_TABLE_TYPES, I32, _REAL], 4) as (program, given, task):
        tables, (indices, results, axes, stride, parts, _) = _Tables(*given[:8]), given[8:]
        position, largest, total, term = task * config.lanes, *(Buffer(program, 1) for _ in range(3))
        largest[0], total[0] = _NEVER, 1.0
        with program.loop(parts) as part:
            term[0] = Vector.read(program, tables.log_shares, part)
            with program.loop(axes) as number:
                step = _Step(program, tables, part * axes + number, indices, stride, position)
                along = Vector.load_whole(program, indices, step.place) - step.shift() - step.real(_LOW)
                # The half keeps a quotient's rounding away from the whole numbers.
                bins = along.multiply_add(step.real(_BINS_A_SPAN), 0.5) * step.real(_INVERSE_SPAN)
                bins = bins.floor().maximum(-1.0).minimum(step.real(_BINS_A_SPAN))
                term[0] += step.of_bins(tables.logs, bins.whole(), 1)
            ratio = (abs(term[0] - largest[0]) * -LOG2_E).exp2()
            total[0] = term[0].compare(">", largest[0]).choose(total[0] * ratio + 1, total[0] + ratio)
            largest[0] = largest[0].maximum(term[0])
        for row, result in enumerate([largest, total]):
            target = program.address_as(program.vector, results, stride * row + position)
            program.builder.store(result[0].value, target, align=8)
    return program
