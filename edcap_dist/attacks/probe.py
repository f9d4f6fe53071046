"""The probe of Gurina and Eliseev: each feature in turn is moved by evenly spaced offsets."""

from collections.abc import Iterator

import numpy as np

from edcap_dist.attacks.search import Batch, Search, Trials
from edcap_dist.core.errors import InputError

_OFFSETS = 10
_VALUES_AT_ONCE = 1 << 22


class OneFeature(Search):
    settings = ("epsilons", "steps")

    def prepare(self) -> None:
        if self.options.steps == 1:
            raise InputError("The probe's offsets run from -epsilon to epsilon, so steps must be at least 2.")

    @property
    def points_a_row(self) -> int:
        return len(self.epsilons) * int(self.space.free.sum()) * (self.options.steps or _OFFSETS)

    def run(self, batch: Batch) -> Iterator[Trials]:
        space, (rows, width) = self.space, batch.points.shape
        features, offsets = np.flatnonzero(space.free), np.linspace(-1, 1, self.options.steps or _OFFSETS)
        total, at_once = rows * len(features) * len(offsets), max(1, _VALUES_AT_ONCE // width)
        for position, epsilon in enumerate(self.epsilons):
            for first in range(0, total, at_once):
                numbers = np.arange(first, min(total, first + at_once))
                sources, feature, offset = np.unravel_index(numbers, (rows, len(features), len(offsets)))
                points, column = batch.points[sources], features[feature]
                points[np.arange(len(points)), column] += epsilon * offsets[offset] * space.span[column]
                yield Trials(
                    position, points.clip(space.low, space.high) if space.is_closed else points, sources
                )
