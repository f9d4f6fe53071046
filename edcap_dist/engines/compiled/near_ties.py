"""The comparisons that decide a label, and how near rounding comes to changing one."""

import math

import numpy as np

from edcap_dist.engines.compiled.program import Index, Program
from edcap_dist.engines.compiled.vectors import Buffer, Operand, Vector
from edcap_dist.engines.compiled.walk import ELEMENTWISE_WORK, Bundle, Units, Walk
from edcap_dist.graph.rounding import FLOAT64


class NearTies:
    """Each lane's slack, which is negative once rounding could have changed its label."""

    def __init__(self, program: Program) -> None:
        self._slack = Buffer(program, 1)
        self._slack[0] = math.inf
        # For some forests, 0 in the lanes where their sums have no error.
        self.exact: dict[Bundle, Vector] = {}

    @property
    def slack(self) -> Vector:
        return self._slack[0]

    @slack.setter
    def slack(self, value: Vector) -> None:
        self._slack[0] = value

    def limit(self, slack: Vector) -> None:
        self.slack = self.slack.minimum(slack)

    def require(self, distance: Vector, margin: Operand) -> None:
        if margin != 0:
            self.limit(distance - margin)

    def argmax(self, walk: Walk[Units], bundle: Bundle) -> Vector:
        """The index of the first largest unit. Too small a lead uses up the slack."""
        scores, specification = walk.value(bundle), walk.specification
        # Where some units drift far more than others, each is raised by its own drift, and the winner pays for its own.
        uneven = bundle not in self.exact and any(
            specification.drift[node].min() < specification.drift[node].max() / 4 for node in bundle
        )
        reach = walk.parameter(
            [
                specification.reach(node) + FLOAT64.roundoff if uneven else np.zeros(node.width)
                for node in bundle
            ]
        )

        def step(before: Index, carried: list[Vector]) -> list[Vector]:
            (best, second, winner, own), score = carried, scores(before + 1) + reach(before + 1)
            ahead, loser = score.compare(">", best), best.minimum(score)
            return [
                best.maximum(score),
                loser if before == 0 else second.maximum(loser),
                ahead.choose(Vector.count(walk.program, before + 1), winner),
                ahead.choose(reach(before + 1), own) if uneven else own,
            ]

        initial = [scores(0) + reach(0), *map(walk.vector, (-specification.precision.largest, 0.0, reach(0)))]
        best, second, winner, own = walk.program.reduce(bundle[0].width - 1, initial, step, ELEMENTWISE_WORK)
        margin = own * 2 if uneven else walk.parameter([specification.margin(node) for node in bundle])(0)
        if bundle in self.exact:
            margin = self.exact[bundle].compare("==", 0.0).choose(0.0, margin)
        self.require(best - second, margin)
        return winner

    def signed(self, walk: Walk[Units], bundle: Bundle) -> Units:
        """Units whose sign is about to be tested. One too near zero uses up the slack."""
        units = walk.value(bundle)
        drift = walk.parameter([walk.specification.drift[node] for node in bundle])

        def checked(index: Index) -> Vector:
            value = units(index)
            self.require(abs(value), drift(index))
            return value

        return checked
