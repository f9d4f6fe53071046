"""Methods without a search: the rows as they are, and rows from outside their distribution."""

from collections.abc import Iterator

import numpy as np

from edcap_dist.attacks.search import Batch, Search, Trials


class Clean(Search):
    def run(self, batch: Batch) -> Iterator[Trials]:
        yield Trials(0, batch.points, np.arange(len(batch.points)))


class Noise(Search):
    keeps_labels = False

    def run(self, batch: Batch) -> Iterator[Trials]:
        yield Trials(0, self.space.draw(batch.random, len(batch.points)), np.arange(len(batch.points)))


class Shuffled(Search):
    """Each feature comes from another row, so every value is plausible and their combination is not."""

    keeps_labels = False

    def run(self, batch: Batch) -> Iterator[Trials]:
        donors = batch.random.integers(len(self.others), size=batch.points.shape)
        yield Trials(0, np.take_along_axis(self.others, donors, axis=0), np.arange(len(donors)))
