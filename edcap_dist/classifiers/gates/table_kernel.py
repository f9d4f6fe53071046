"""The table gate's scores of many rows, from one float64 kernel that serves every gate.

A row has a lane of its own. The kernel finds each column's piece, works through all the gate's linear maps as one
sparse program over a list of units, and then adds up the columns.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from llvmlite import ir

from edcap_dist.classifiers.gates.pieces import BROKEN
from edcap_dist.classifiers.gates.predictors import INPUT_LIMIT, PRECISION_LIMIT, RESIDUAL_LIMIT
from edcap_dist.classifiers.gates.table_gate import LEAST_MISFIT, MOST_MISFIT, SUM_WEIGHT, TableGate
from edcap_dist.core.hardware import cores
from edcap_dist.engines.codegen.program import I64, SCALAR, Index, Integer, Program, as_value
from edcap_dist.engines.codegen.vectors import Vector
from edcap_dist.engines.devices.base import compiled_once
from edcap_dist.engines.devices.cpu import HOST
from edcap_dist.graph.activations import ACTIVATIONS, LOG2_E

# So many outputs share each load of an input, and their sums for all lanes fit in the registers.
_LANES, _BLOCK = 16, 2
# The kernel is compiled once a gate has been asked about so many values, which numpy takes as long for.
_WORTH_COMPILING, _BATCH_ROWS, _CHECKED_ROWS = 1 << 19, 2000, 16
_UNLIMITED = 1e300
# A column's units come first, and then those of the states and the outputs.
_PLAIN, _CURVED, _SQUARE, _RARITY, _BASELINE, _MEASURED, _STATE, _COLUMN_UNITS = range(8)
_PIECE_FIELDS, _COLUMN_FIELDS = 8, 4

_asked: WeakKeyDictionary[TableGate, int] = WeakKeyDictionary()
_operands: WeakKeyDictionary[TableGate, "_Operands | None"] = WeakKeyDictionary()


def strangeness(gate: TableGate, points: np.ndarray) -> np.ndarray:
    """`gate.strangeness`, by the kernel where that pays. A kernel that disagrees with it is not used again."""
    _asked[gate] = _asked.get(gate, 0) + points.size
    if _asked[gate] < _WORTH_COMPILING or len(points) <= _CHECKED_ROWS:
        return gate.strangeness(points)
    if gate not in _operands:
        _operands[gate] = _Operands(gate)
    if (operands := _operands[gate]) is not None:
        batches = np.array_split(points, -(-len(points) // _BATCH_ROWS))
        with ThreadPoolExecutor(min(cores(), len(batches))) as threads:
            surprise, remote, allowance = np.hstack([*threads.map(operands.run, batches)])
        found, checked = (
            (gate.blended(surprise, remote) - allowance) / gate.spread,
            len(points) // _CHECKED_ROWS,
        )
        if np.allclose(found[::checked], gate.strangeness(points[::checked]), rtol=1e-9, atol=0):
            return found
        _operands[gate] = None
    return gate.strangeness(points)


class _Operands:
    """One gate as the arrays that the kernel reads."""

    def __init__(self, gate: TableGate) -> None:
        tables, fitted, columns = gate.tables, gate.predictors, len(gate.weights)
        self._launch, states, count = (
            compiled_once(_build, HOST),
            len(tables.state_owners),
            len(tables.numeric),
        )
        # A column without states points at a spare one, whose odds are overwhelming.
        indicators, self._units = (
            columns * _COLUMN_UNITS + np.arange(states),
            columns * _COLUMN_UNITS + states + 1,
        )
        self._terms: list[np.ndarray] = []
        self._weights: list[np.ndarray] = []
        self._limits: list[np.ndarray] = []
        plain, curved, squares = (
            tables.numeric * _COLUMN_UNITS + each for each in (_PLAIN, _CURVED, _SQUARE)
        )
        values, by_column = np.r_[plain, curved], np.eye(columns)[:, tables.numeric]
        inputs = self._layer(values[fitted.targets], np.eye(count), 0, -INPUT_LIMIT, INPUT_LIMIT)
        hidden = self._layer(np.r_[indicators, inputs], fitted.first, fitted.first_bias, 0)
        second = np.c_[fitted.second, fitted.second_bias]
        odds = self._layer(hidden, np.r_[second[:states, :-1], [0 * hidden]], np.r_[second[:states, -1], 60])
        centres, precisions = (by_column @ each for each in np.split(second[states:], 2))
        known, linear = np.r_[indicators, values], by_column @ np.c_[fitted.linear, fitted.linear_bias]
        disorder = self._layer(known, gate.order_weights[:, :-1], gate.order_weights[:, -1], 0, 1)
        firsts = [
            self._layer(known, linear[:, :-1], linear[:, -1], -RESIDUAL_LIMIT, RESIDUAL_LIMIT)[0],
            self._layer(hidden, centres[:, :-1], centres[:, -1])[0],
            self._layer(hidden, precisions[:, :-1], precisions[:, -1], -PRECISION_LIMIT, PRECISION_LIMIT)[0],
            self._layer(disorder, gate.order_shares, 0)[0],
            self._layer(np.r_[plain, squares], gate.clusters[:, :-1], gate.clusters[:, -1])[0],
        ]
        own_states = np.where(tables.states < 0, states, tables.states)
        pieces = [tables.rarity, gate.baseline, tables.measured, gate.allowance, *tables.lines]
        arrays = [
            (
                tables.cuts,
                np.column_stack(pieces),
                np.c_[*tables.ranges, tables.whole * BROKEN, gate.weights],
            ),
            (np.concatenate(self._weights), np.concatenate(self._limits)),
        ]
        whole = (
            tables.starts,
            own_states,
            np.cumsum([0, *map(len, self._terms)]),
            np.concatenate(self._terms),
        )
        self._arrays = [np.ascontiguousarray(each, np.float64) for part in arrays for each in part]
        self._arrays += [np.ascontiguousarray(each, np.int64) for each in whole]
        self._sizes = [
            int(each)
            for each in (columns, states + 1, len(self._terms), len(gate.clusters), odds[0], *firsts)
        ]

    def run(self, points: np.ndarray) -> np.ndarray:
        """`(3, rows)`: the surprise, the remoteness and the allowance."""
        vectors = -(-len(points) // _LANES)
        x, found = np.zeros((points.shape[1], vectors * _LANES)), np.empty((3, vectors * _LANES))
        x[:, : len(points)] = points.T
        self._launch(
            [x, found, HOST.empty(self._units * _LANES, "float64"), *self._arrays, *self._sizes, vectors]
        )
        return found[:, : len(points)]

    def _layer(
        self,
        sources: np.ndarray,
        weights: np.ndarray,
        bias: Any,
        low: float = -_UNLIMITED,
        high: float = _UNLIMITED,
    ) -> np.ndarray:
        """Appends `clip(weights @ sources + bias)` to the program, and returns its units."""
        units, spare = self._units + np.arange(len(weights)), -len(weights) % _BLOCK
        weights, bias = np.pad(weights, ((0, spare), (0, 0))), np.pad(bias + np.zeros(len(units)), (0, spare))
        for start in range(0, len(weights), _BLOCK):
            read = np.flatnonzero(weights[start : start + _BLOCK].any(axis=0))
            self._terms.append(sources[read])
            self._weights.append(weights[start : start + _BLOCK, read].T.ravel())
            self._limits.append(np.r_[bias[start : start + _BLOCK], low, high])
        self._units += len(weights)
        return units


class _Vectors:
    """An array of floats, read and written a lane for each row."""

    def __init__(self, program: Program, pointer: ir.Value) -> None:
        self._program, self._pointer = program, pointer

    def __getitem__(self, index: Index) -> Vector:
        return Vector(self._program, self._program.builder.load(self._address(index), align=8))

    def __setitem__(self, index: Index, value: Vector | float) -> None:
        self._program.builder.store(Vector.of(self._program, value).value, self._address(index), align=8)

    def _address(self, index: Index) -> ir.Value:
        return self._program.address_as(self._program.vector, self._pointer, index * _LANES)


def _build(_gpu: bool) -> Program:
    config = replace(SCALAR, bits=64, lanes=_LANES)
    with Program.kernel("table_gate", config, [ir.DoubleType()] * 8 + [I64] * 4, 11) as (
        program,
        given,
        task,
    ):
        points, results, memory, cuts, pieces, facts, weights, limits, starts, states, blocks, terms = given[
            :12
        ]
        columns, state_count, block_count, clusters, odds, *firsts, first_cluster, tasks = given[12:]
        units, found, first_state = (
            _Vectors(program, memory),
            _Vectors(program, results),
            columns * _COLUMN_UNITS,
        )
        number, builder = partial(Vector.read, program), program.builder

        def integer(pointer: ir.Value, index: Index) -> Integer:
            return Integer(builder, program.load(pointer, index))

        with program.loop(state_count) as state:
            units[first_state + state] = 0.0
        found[tasks * 2 + task] = 0.0
        with program.loop(columns) as column:
            x, own = _Vectors(program, points)[column * tasks + task], column * _COLUMN_UNITS
            at = _search(program, cuts, integer(starts, column), integer(starts, column + 1), x)
            rarity, baseline, measured, allowance, *lines = (
                Vector.gather(program, [program.load(pieces, each * _PIECE_FIELDS + field) for each in at])
                for field in range(_PIECE_FIELDS)
            )
            low, high, fraction = (number(facts, column * _COLUMN_FIELDS + field) for field in range(3))
            offset = x.compare(">", low).choose(x.compare("<", high).choose(x, high), low) - low
            plain = offset.multiply_add(lines[1], lines[0])
            units[own + _PLAIN], units[own + _SQUARE] = plain, plain * plain
            units[own + _CURVED] = offset.multiply_add(lines[3], lines[2])
            rarity += x.floor().compare("<", x).choose(fraction, 0.0)
            units[own + _RARITY] = x.compare("==", np.inf).choose(BROKEN, rarity)
            units[own + _BASELINE], units[own + _MEASURED] = baseline, measured
            found[tasks * 2 + task] += allowance
            places = [integer(states, each) * _LANES + lane for lane, each in enumerate(at)]
            for place in places:
                program.store(program.real(1), memory, first_state * _LANES + place)
            places_as_floats = [builder.sitofp(as_value(place), program.real) for place in places]
            units[own + _STATE] = Vector.gather(program, places_as_floats)

        with program.loop(block_count) as block:
            start, outputs = integer(blocks, block), first_state + state_count + block * _BLOCK
            *biases, low, high = (number(limits, block * (_BLOCK + 2) + field) for field in range(_BLOCK + 2))

            def add_term(term: Index, sums: list[Vector]) -> list[Vector]:
                x, first = units[integer(terms, start + term)], (start + term) * _BLOCK
                return [x.multiply_add(number(weights, first + n), total) for n, total in enumerate(sums)]

            def write(sums: list[Vector]) -> None:
                for n, total in enumerate(sums):
                    units[outputs + n] = total.maximum(low).minimum(high)

            write(biases)
            with builder.if_then((count := integer(blocks, block + 1) - start) >= 1):
                write(program.reduce(count, biases, add_term))

        def add_column(column: Index, sums: list[Vector]) -> list[Vector]:
            own, softplus = column * _COLUMN_UNITS, ACTIVATIONS["softplus"].traced
            residual, centre, precision, disorder = (units[first + column] for first in firsts)
            error = (residual - centre) * (precision * LOG2_E).exp2(bounded=True)
            own_odds = Vector.look_up(
                program, program.address(memory, odds * _LANES), units[own + _STATE].whole()
            )
            loss = (softplus(error) * 2 - error - precision) * units[own + _MEASURED] + softplus(0 - own_odds)
            misfit = (loss - units[own + _BASELINE]) * number(facts, column * _COLUMN_FIELDS + 3)
            misfit = misfit.maximum(LEAST_MISFIT).minimum(MOST_MISFIT)
            surprise = (misfit + units[own + _RARITY] + disorder).maximum(0)
            return [surprise.multiply_add(surprise, sums[0]), sums[1] + (misfit - LEAST_MISFIT)]

        squares, total = program.reduce(columns, [Vector.of(program, 0)] * 2, add_column)
        found[task] = total.multiply_add(SUM_WEIGHT, squares.sqrt())
        found[tasks + task] = units[first_cluster]
        with program.loop(clusters) as cluster:
            found[tasks + task] = found[tasks + task].minimum(units[first_cluster + cluster])
    return program


def _search(program: Program, cuts: ir.Value, start: Integer, stop: Integer, x: Vector) -> list[Integer]:
    """Each lane's piece, by halving without a branch. NaN lies above every cut."""
    builder, left = program.builder, program.variable(stop - start)
    found, values = [program.variable(start) for _ in range(_LANES)], [x.lane(lane) for lane in range(_LANES)]
    with program.loop_while(lambda: left.get() >= 2):
        half = left.get() // 2
        for first, value in zip(found, values, strict=True):
            middle = first.get() + half
            below = builder.fcmp_unordered("<", program.load(cuts, middle + -1), value)
            first.add(program.unsigned(below) * half)
        left.set(left.get() - half)
    return [each.get() for each in found]
