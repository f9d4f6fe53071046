"""An estimate's figures, from the sample and from the cells that were counted exactly."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from edcap_dist.core import criterion
from edcap_dist.core.criterion import Counts, TrainingCells
from edcap_dist.estimation.tally import MISS, Interval, Sample, upper_bound


@dataclass(frozen=True)
class Size:
    """A number of cells, with its 95% interval."""

    low: int
    value: int
    high: int
    effective_hits: float | None = None
    rough: bool = False  # the upper end is no better than the bound from the uniform draws


@dataclass(frozen=True)
class EstimatedCounts:
    regions: list[Size]
    accepted: Size
    unseen_cells: int
    counts: list[Counts] | None  # None without labelled rows
    any_class: Counts | None
    # Of the intervals of overall Excess and Approx; None where undefined. An enclosure adds "excess_enclosed".
    ends: dict[str, Fraction | None]

    @property
    def excess_bound(self) -> Fraction | None:
        """A 95% upper bound that, unlike the interval, also holds for regions that no sample found."""
        if not self.counts or (high := self.ends.get("excess_high")) is None:
            return None
        if (enclosed := self.ends.get("excess_enclosed")) is not None:
            return enclosed
        value = criterion.exact_aggregate(self.counts)["excess"] or Fraction(0)
        # No hit weighs more than a uniform draw.
        unseen = Fraction(self.unseen_cells, min(counts.training_cells for counts in self.counts))
        return max(high, upper_bound(value, unseen))


@dataclass(frozen=True)
class Estimate:
    figures: EstimatedCounts
    samples: int
    random_state: int
    evaluations: int
    engine: str


def census(counts: Sequence[int], training: TrainingCells | None) -> EstimatedCounts:
    """The figures of a grid whose every cell was labelled. The last count is of rejected cells."""
    *regions, accepted = (Size(count, count, count) for count in (*counts[:-1], sum(counts[:-1])))
    per_class, any_class = _count(training, regions, accepted)
    overall = criterion.exact_aggregate(per_class) if per_class else {}
    ends = {f"{name}_{end}": value for name, value in overall.items() for end in ("low", "high")}
    return EstimatedCounts(regions, accepted, 0, per_class, any_class, ends)


class Sizer:
    """Adds the `known` cells of each label to what the sample says of the rest. The last label is "rejected"."""

    def __init__(self, sample: Sample, known: Sequence[int], cells: int) -> None:
        self._sample, self._known, self._cells = sample, known, cells
        self._classes, self._unknown = range(len(known) - 1), cells - sum(known)

    def figures(self, training: TrainingCells | None) -> EstimatedCounts:
        regions, accepted = [self._region(label) for label in self._classes], self._accepted()
        per_class, any_class = _count(training, regions, accepted)
        defined = per_class and all(counts.training_cells for counts in per_class)
        ends = self._excess(per_class) | self._approx(per_class, regions) if per_class and defined else {}
        return EstimatedCounts(regions, accepted, math.ceil(self._sample.unseen), per_class, any_class, ends)

    def _region(self, label: int, miss: float = MISS) -> Size:
        hits = self._sample.labels[label]
        low, value, high = self._whole(self._sample.interval({label: Fraction(1)}, miss), self._known[label])
        return Size(low, value, high, round(hits.all.effective_hits, 1), hits.rough)

    def _accepted(self) -> Size:
        """Of "accepted" and "rejected", the smaller is known more precisely, and gives the other."""
        rejected, cells = self._region(len(self._classes)), self._cells
        if 2 * rejected.value < cells:
            return Size(cells - rejected.high, cells - rejected.value, cells - rejected.low)
        sampled = self._sample.interval(dict.fromkeys(self._classes, Fraction(1)))
        low, value, high = self._whole(sampled, sum(self._known[:-1]))
        return Size(low, value, high)

    def _excess(self, per_class: Sequence[Counts]) -> dict[str, Fraction | None]:
        factors = {label: Fraction(1, counts.training_cells) for label, counts in enumerate(per_class)}
        exact = sum(
            factors[label] * (self._known[label] - per_class[label].covered_cells) for label in factors
        )
        sampled, value = self._sample.interval(factors), criterion.exact_aggregate(per_class)["excess"] or 0
        # The value is summed from sizes that were rounded to whole cells.
        low, high = min(exact + sampled.low, Fraction(value)), max(exact + sampled.high, Fraction(value))
        if (enclosed := self._sample.enclosed_bound(factors)) is None:
            return {"excess_low": low, "excess_high": high}
        bound = max(exact + enclosed, Fraction(value))
        return {"excess_low": low, "excess_high": min(high, bound), "excess_enclosed": bound}

    def _approx(self, per_class: Sequence[Counts], regions: Sequence[Size]) -> dict[str, Fraction | None]:
        # The least of many noisy ratios is too low, so for the upper end the classes share the chance of a miss.
        least = [self._region(label, MISS / len(regions)).low for label in self._classes]
        sizes = {"approx_low": [region.high for region in regions], "approx_high": least}
        return {
            name: min(
                (Fraction(c.training_cells, n) for c, n in zip(per_class, ends, strict=True) if n),
                default=None,
            )
            for name, ends in sizes.items()
        }

    def _whole(self, sampled: Interval, known: int) -> list[int]:
        ends = math.floor(sampled.low), round(sampled.value), math.ceil(sampled.high)
        return [known + min(end, self._unknown) for end in ends]


def _count(
    training: TrainingCells | None, regions: Sequence[Size], accepted: Size
) -> tuple[list[Counts] | None, Counts | None]:
    if training is None:
        return None, None
    per_class = criterion.count_classes(training, [region.value for region in regions])
    return per_class, criterion.count_any_class(training, len(regions), accepted.value)
