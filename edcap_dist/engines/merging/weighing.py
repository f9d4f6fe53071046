"""Counts labelled merged cells by the cells that they hold, exactly, however large the totals."""

import math
from functools import cache, reduce
from typing import Any

import numpy as np
from llvmlite import ir

from edcap_dist.core.box import MergedBox
from edcap_dist.engines.codegen.memory import Records
from edcap_dist.engines.codegen.program import I64, SCALAR, Integer, Program
from edcap_dist.engines.devices.base import Launch
from edcap_dist.engines.devices.cpu import HOST

# The kernel reads whole vectors, so the labels need this much room after them.
LANES = 16
_MOST_COLUMNS, _LARGEST_SUM = 2048, 2**63 - 1


def weighed(box: MergedBox, labels: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Python integers by label, given the labels and the counts of the box's merged cells."""
    found, totals = np.flatnonzero(counts), np.zeros(len(counts), object)
    if box.cells == box.unmerged.cells:
        return totals + counts
    if len(found) > 1:
        sides = [
            (np.diff(box.borders[axis]), box.unmerged.shape[axis])
            for axis in np.flatnonzero(np.array(box.shape) > 1)
        ]
        factor = box.unmerged.cells // math.prod(cells for _, cells in sides)
        totals[found[:-1]] = _contracted(labels, sides, found[:-1]) * factor
    totals[found[-1]] = box.unmerged.cells - totals.sum()
    return totals


def _contracted(labels: np.ndarray, sides: list[tuple[np.ndarray, int]], wanted: np.ndarray) -> np.ndarray:
    """Each side has its merged cells' weights and their total. The kernel sums over the last few sides."""
    columns, total = sides.pop()
    while (
        sides and len(columns) * len(sides[-1][0]) <= _MOST_COLUMNS and total * sides[-1][1] <= _LARGEST_SUM
    ):
        weights, cells = sides.pop()
        columns, total = np.multiply.outer(weights, columns).ravel(), total * cells
    rows = math.prod(len(weights) for weights, _ in sides)
    sums: Any = np.empty((len(wanted), rows), np.int64)
    padded = np.append(columns, np.zeros(LANES, np.int64))
    _kernel(labels.itemsize)((labels, padded, wanted, sums, len(wanted), len(columns), rows))
    for weights, cells in reversed(sides):
        total *= cells
        kind = np.int64 if total <= _LARGEST_SUM else object
        sums = sums.reshape(-1, len(weights)).astype(kind, copy=False) @ weights.astype(kind, copy=False)
    return sums.ravel().astype(object)


def weighed_slowly(box: MergedBox, labels: np.ndarray, classes: int) -> np.ndarray:
    """The same without the kernel, to check it."""
    weights = reduce(
        lambda a, b: np.outer(a, b).ravel(), (np.diff(each).astype(object) for each in box.borders)
    )
    totals = np.zeros(classes + 1, object)
    np.add.at(totals, labels[: box.cells], weights)
    return totals


@cache
def _kernel(label_bytes: int) -> Launch:
    """A task sums one row's weights for each wanted label."""
    label = ir.IntType(8 * label_bytes)
    with Program.kernel("weigh_rows", SCALAR, [label, I64, I64, I64], 3) as (program, given, row):
        (labels, weights, wanted, sums, count, columns, rows), builder = given, program.builder
        wide, narrow = ir.VectorType(I64, LANES), ir.VectorType(label, LANES)
        total = program.allocate(wide)
        with program.loop(count) as number:
            one = builder.insert_element(wide(ir.Undefined), program.load(wanted, number), I64(0))
            sought = builder.shuffle_vector(
                one, wide(ir.Undefined), ir.VectorType(ir.IntType(32), LANES)(None)
            )
            builder.store(wide(None), total)
            with program.loop((columns + (LANES - 1)) // LANES) as block:
                found = builder.load(
                    program.address_as(narrow, labels, row * columns + block * LANES), align=1
                )
                weight = builder.load(program.address_as(wide, weights, block * LANES), align=8)
                matches = builder.sext(builder.icmp_unsigned("==", builder.zext(found, wide), sought), wide)
                builder.store(builder.add(builder.load(total), builder.and_(weight, matches)), total)
            summed = program.call(f"llvm.vector.reduce.add.v{LANES}i64", I64, builder.load(total))
            Records(program, sums)[number * rows + row] = Integer(builder, summed)
    return HOST.compile(program.module)
