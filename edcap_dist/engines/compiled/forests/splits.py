"""A forest's splits in a kernel's memory, and which way they send a vector of intervals."""

from collections.abc import Callable

import numpy as np
from llvmlite import ir

from edcap_dist.engines.compiled.forests.scalars import Records
from edcap_dist.engines.compiled.program import Index, Integer, Program
from edcap_dist.engines.compiled.vectors import Buffer, Mask, Vector
from edcap_dist.engines.compiled.walk import Units
from edcap_dist.graph.forests import Forest, rounded_down

# Gives the address of an array of int32, or of the kernel's floats, in the device's memory.
Table = Callable[[np.ndarray], ir.Value]
_FEATURE, _FIRST_CUT = 2, 3


class Splits:
    def __init__(self, program: Program, forest: Forest, table: Table) -> None:
        self._one_cut_each = len(forest.cuts) == len(forest.features)
        # One more record ends the last split's cuts.
        splits = np.zeros((len(forest.cut_starts), 4), np.int32)
        splits[:-1, :_FEATURE], splits[:-1, _FEATURE] = forest.children, forest.features
        splits[:, _FIRST_CUT] = forest.cut_starts
        self._splits = Records(program, table(splits), 4)
        real = np.float32 if program.dialect.bits == 32 else np.float64
        self._cuts = table(rounded_down(np.append(forest.cuts, np.inf), real))

    def child(self, split: Integer, side: Index) -> Integer:
        return self._splits[split, side]

    def feature(self, split: Integer) -> Integer:
        return self._splits[split, _FEATURE]

    def sides(self, split: Integer, lows: Units, highs: Units) -> tuple[Mask, Mask]:
        """The lanes that can take the first child, and those that can take the second."""
        feature = self.feature(split)
        low, high = lows(feature), highs(feature)
        program = low.program
        if self._one_cut_each:
            cut = Vector.read(program, self._cuts, split)
            return low.compare("<=", cut), high.compare(">", cut)
        # The sign is that of the side that the low end takes; 0 once a cut lies between the ends.
        sign, first_cut = Buffer(program, 1), self._splits[split, _FIRST_CUT]
        sign[0] = -1.0
        with program.loop(self._splits[split + 1, _FIRST_CUT] - first_cut) as offset:
            cut = Vector.read(program, self._cuts, first_cut + offset)
            unless_passed = high.compare(">", cut).choose(0.0, sign[0])
            sign[0] = low.compare(">", cut).choose(sign[0] * -1.0, unless_passed)
        return sign[0].compare("<=", 0.0), sign[0].compare(">=", 0.0)
