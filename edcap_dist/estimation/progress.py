"""How far an estimate has come: all that a store keeps, so that a later call can go on from there."""

import operator
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct, field

from edcap_dist.estimation.intervals import WeightSums
from edcap_dist.store.findings import require

Whole = Annotated[int, Meta(ge=0)]


class Tally(Struct):
    """What some draws from one proposal gave."""

    draws: Whole = 0
    evaluations: Whole = 0
    totals: list[Annotated[float, Meta(ge=0)]] = field(default_factory=list)  # by label: hits, or sizes
    sums: dict[Whole, WeightSums] = field(default_factory=dict)  # of the labels that have a proposal
    following: Whole = 0  # the number of the next draw

    def add(self, later: "Tally") -> None:
        self.draws += later.draws
        self.evaluations += later.evaluations
        self.totals = list(map(operator.add, self.totals, later.totals)) if self.totals else later.totals
        self.sums |= {label: self.sums.get(label, WeightSums()) + own for label, own in later.sums.items()}
        self.following = later.following


class Screening(Struct):
    hits: list[Whole]  # by class
    numbers: dict[Whole, list[Whole]]  # of the draws that hit each rare class first
    evaluations: Whole


class Answer(NamedTuple):
    """The model's labels for some cells of a pilot, which draws the same cells again if it gets the same answers."""

    checksum: int  # of the cells
    labels: bytes  # compressed


class Progress(Struct):
    seed: Whole
    planned: Annotated[int, Meta(ge=1000)]  # the samples that the screening and the pilots were sized for
    favours_common: bool  # whether a rare class gets few draws beside a common one
    target: Whole = 0  # the samples that are spent at the end of the current round
    spent: Whole = 0
    is_rough: bool = False  # whether the last round left a region that a longer pilot could size better
    engines: set[str] = field(default_factory=set)
    screening: Screening | None = None
    answers: dict[str, list[Answer]] = field(default_factory=dict)  # by pilot
    tallies: dict[str, Tally] = field(default_factory=dict)  # by proposal

    def check(self, classes: int) -> None:
        """Raises ValueError if a stored one does not fit its model."""
        if self.screening is not None:
            require(len(self.screening.hits) == classes and max(self.screening.numbers, default=0) < classes)
            require(all(max(own, default=0) < self.planned for own in self.screening.numbers.values()))
        for tally in self.tallies.values():
            require(len(tally.totals) in (0, classes + 1) and max(tally.sums, default=0) < classes)
            require(all(sums.hits > 0 and len(sums.largest) > 0 for sums in tally.sums.values()))
