"""The regions' sizes with their confidence intervals, from sums of importance weights.

Sizes are logarithms until they become fractions.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from edcap_dist.core import criterion
from edcap_dist.core.criterion import Counts, TrainingCells, log10
from edcap_dist.estimation.proposals import log_sum
from edcap_dist.store.results import EstimatedCounts, Size

# The chance that the truth lies outside an interval.
MISS = 0.05
# With fewer effective hits than this, a few weights decide the sum and say nothing of those not drawn.
_ENOUGH_HITS, _ENOUGH_HEAVY_HITS = 30, 100
# The number of weights that the tail's index comes from, the index that counts as heavy, and its cap.
_TAIL, _HEAVY_TAIL, _HEAVIEST_TAIL = 64, 0.7, 0.9
# In a gate's region, the tail that so many hits show is taken to go on for so many nats, up to this index.
_TELLING_HITS, _UNMET_NATS, _HEAVIEST_SMOOTH_TAIL = 100, 8, 1.5
# Walkers cannot cross every gap, and their weights hide that. So an unmet hit weighs at least this share of the sum
# over the root of the draws, up to a limit.
_UNWALKED, _MOST_UNWALKED = 80, 0.11
# A stray is a training cell in the region that would weigh more than any hit, and this share of the whole.
_STRAY_WEIGHT = 0.01
# This share of strays, beyond what the interval allows for, shows that the proposal neglects part of the region.
_STRAYS = 0.05
# With this many uniform hits, a neglected part of any consequence would have had some of them.
_TELLING_UNIFORM_HITS = 5
_UNEXPLAINED = 1e-3
_DIGITS = 6


class Interval(NamedTuple):
    low: Fraction
    value: Fraction
    high: Fraction


@dataclass(frozen=True)
class WeightSums:
    """Some hits, and the logarithms of their weights' sum, of the sum of squares, and of the largest weights."""

    hits: int = 0
    total: float = -math.inf
    squares: float = -math.inf
    largest: tuple[float, ...] = ()

    @classmethod
    def of(cls, weights: np.ndarray) -> Self:
        if not len(weights):
            return cls()
        largest = tuple(np.sort(weights)[::-1][:_TAIL].tolist())
        return cls(len(weights), float(log_sum(weights)), float(log_sum(2 * weights)), largest)

    @classmethod
    def of_equal(cls, hits: int, weight: float) -> Self:
        return cls(hits, math.log(hits) + weight, math.log(hits) + 2 * weight, (weight,)) if hits else cls()

    def __add__(self, other: "WeightSums") -> "WeightSums":
        return WeightSums(
            self.hits + other.hits,
            float(np.logaddexp(self.total, other.total)),
            float(np.logaddexp(self.squares, other.squares)),
            tuple(sorted(self.largest + other.largest, reverse=True)[:_TAIL]),
        )

    def scaled(self, log_factor: float) -> "WeightSums":
        largest = tuple(weight + log_factor for weight in self.largest)
        return WeightSums(self.hits, self.total + log_factor, self.squares + 2 * log_factor, largest)

    @property
    def effective_hits(self) -> float:
        return math.exp(2 * self.total - self.squares) if self.hits else 0.0

    @property
    def tail(self) -> float:
        """Hill's index of the weights' tail. From 1/2 up such weights have no variance, and from 1 no mean."""
        logs = self.largest[: max(2, self.hits // 5)]
        return float(np.mean(logs[:-1]) - logs[-1]) if len(logs) > 1 else 0.0


@dataclass(frozen=True)
class Hits:
    """What the draws say of one label."""

    uniform: WeightSums
    guided: WeightSums = WeightSums()
    guided_draws: int = 0
    unreached: bool = False  # its proposal is known to neglect part of the region
    is_smooth: bool = False  # it lies in a gate's region, and shares that region's proposal

    @cached_property
    def all(self) -> WeightSums:
        return self.uniform + self.guided

    @property
    def may_neglect(self) -> bool:
        is_guided = bool(self.guided_draws and self.all.hits) and not self.is_smooth
        return is_guided and self.uniform.hits < _TELLING_UNIFORM_HITS

    def annealed(self, uniform_weight: float) -> Self:
        """These hits, as those of a class in a gate's region. More uniform ones than its size explains show neglect."""
        from scipy.special import gammainc

        expected = math.exp(min(np.logaddexp(self.all.total, self.all.squares / 2) - uniform_weight, 100))
        neglected = self.uniform.hits > 0 and gammainc(self.uniform.hits, expected) < _UNEXPLAINED
        return replace(self, is_smooth=True, unreached=bool(neglected))

    def checked_against(self, weights: np.ndarray) -> Self:
        """These hits, marked if the weights that known cells of the region would have had show neglect."""
        heaviest = max(self.all.total + math.log(_STRAY_WEIGHT), self.all.largest[0])
        allowed = _STRAYS + 2 * math.exp(self.log_unmet - self.all.total)
        neglected = np.sum(weights > heaviest) > 1 + allowed * len(weights)
        return replace(self, unreached=bool(neglected))

    @property
    def rough(self) -> bool:
        """Whether the weights say too little for an interval of their own."""
        # Uniform draws alone have equal weights, so their interval holds however few the hits are.
        if not (self.guided_draws and self.all.hits):
            return not self.all.hits
        enough = _ENOUGH_HITS if self.all.tail < _HEAVY_TAIL else _ENOUGH_HEAVY_HITS
        return self.unreached or self.all.effective_hits < enough

    @property
    def is_bounded(self) -> bool:
        """Whether the weights give an upper end. A smooth region's do even if they are uneven."""
        is_telling = self.all.hits >= _TELLING_HITS and self.all.tail < _HEAVIEST_SMOOTH_TAIL
        return not self.rough or (self.is_smooth and is_telling and not self.unreached)

    @property
    def log_unmet(self) -> float:
        """The weight to allow for hits heavier than any drawn: their expected sum, and at least one like it."""
        # The index is noisy, so it is taken one standard error higher.
        tail = self.all.tail * (1 + _TAIL**-0.5)
        times = max(1, 1 / (1 - min(tail, _HEAVIEST_TAIL)) - 1)
        if self.is_smooth and tail > _HEAVIEST_TAIL:
            from scipy.special import exprel

            # Such a Pareto tail has a vast mean or none, so it is summed over a fixed stretch.
            times = max(times, _UNMET_NATS * exprel(_UNMET_NATS * (1 - 1 / tail)))
        return self.all.largest[0] + math.log(times)


class Enclosed(NamedTuple):
    """What the draws from an enclosure say, which may be the whole box."""

    sizes: list[float]  # of each class, in units of that weight
    log_weight: float  # the most that any accepted cell would weigh


@dataclass(frozen=True)
class Sample:
    """All the draws of an estimate. Its intervals are of cells that were not counted exactly."""

    labels: list[Hits]
    uniform_draws: int
    uniform_weight: float
    enclosed: Enclosed | None = None

    @property
    def unseen(self) -> Fraction:
        """A region of this size would have had a uniform hit, but for a chance of `MISS`."""
        return _number(self.uniform_weight, -math.log(MISS))

    def enclosed_bound(self, factors: Mapping[int, Fraction]) -> Fraction | None:
        """`upper_bound` of the sum of these classes' sizes, each times its factor, if there is an enclosure."""
        if self.enclosed is None:
            return None
        sizes, weight = self.enclosed
        value = _number(weight, sum(sizes[label] * factor for label, factor in factors.items()))
        return upper_bound(value, _number(weight, -math.log(MISS)) * max(factors.values()))

    def interval(self, factors: Mapping[int, Fraction], miss: float = MISS) -> Interval:
        """The interval of the sum of these labels' sizes, each times its factor."""
        terms = [(self.labels[label], factor) for label, factor in factors.items()]
        interval = self._weighed([term for term in terms if term[0].all.hits], miss)
        if not (rough := [term for term in terms if not term[0].is_bounded]):
            return interval
        # Whatever the proposals missed, the uniform draws still bound it.
        hits = 1 + sum(each.uniform.hits for each, _ in rough)
        most_cells = _number(self.uniform_weight, _gamma_quantile(hits, hits, 1 - miss / 2))
        if (gate := self._gate) is not None and not any(each.unreached for each, _ in rough):
            # So do the draws from the gate's proposal, whose unmet hits may be of any class.
            total = sum(math.exp(each.all.total - gate.log_unmet) for each, _ in rough)
            most_cells = min(
                most_cells, _number(gate.log_unmet, _gamma_quantile(total + 1, total + 1, 1 - miss / 2))
            )
        bound = most_cells * max(factor for _, factor in rough)
        firm = self._weighed([term for term in terms if term[0].is_bounded], miss)
        return interval._replace(high=max(interval.high, firm.high + bound))

    @cached_property
    def _gate(self) -> Hits | None:
        """The hits of all classes together, if they share a gate's region and bound its size."""
        classes = self.labels[:-1]
        if not classes[0].is_smooth:
            return None
        whole = Hits(WeightSums(), sum((each.all for each in classes), WeightSums()), 1, is_smooth=True)
        return whole if whole.is_bounded else None

    def _weighed(self, terms: list[tuple[Hits, Fraction]], miss: float) -> Interval:
        """The gamma interval for a weighted sum of counts, whose upper end allows for one more heavy hit."""
        if not terms:
            return Interval(*[Fraction(0)] * 3)
        logs = np.array([(e.uniform.total, e.guided.total, e.all.squares / 2, e.log_unmet) for e, _ in terms])
        logs += np.log([[float(factor)] for _, factor in terms])
        unit = float(logs[:, -1].max())
        if walked := [each.guided_draws for each, _ in terms if each.is_smooth]:
            share = min(_MOST_UNWALKED, _UNWALKED / math.sqrt(min(walked)))
            unit = max(unit, float(log_sum(logs[:, :2].ravel())) + math.log(share))
        uniform, guided, roots, _ = np.exp(logs - unit).T
        total, guided_draws = uniform.sum() + guided.sum(), [each.guided_draws or 1 for each, _ in terms]
        variance = max(
            0, roots @ roots - uniform.sum() ** 2 / self.uniform_draws - np.sum(guided**2 / guided_draws)
        )
        # Where nearly every draw hits, what is rare is a miss, so the lower end allows for one more of those.
        spare = sum(each.uniform.hits for each, _ in terms) / self.uniform_draws
        low = _gamma_quantile(total - spare, variance + 2 * spare**2, miss / 2)
        high = _gamma_quantile(total + 1, variance + 1, 1 - miss / 2)
        return Interval(*(_number(unit, end) for end in (low, total, high)))


def excess_bound(figures: EstimatedCounts) -> Fraction | None:
    """A 95% upper bound of Excess that, unlike the interval, also holds for regions that no sample found."""
    if not figures.counts or (high := figures.ends.get("excess_high")) is None:
        return None
    if (enclosed := figures.ends.get("excess_enclosed")) is not None:
        return enclosed
    value = criterion.exact_aggregate(figures.counts)["excess"] or Fraction(0)
    # No hit weighs more than a uniform draw.
    unseen = Fraction(figures.unseen_cells, min(counts.training_cells for counts in figures.counts))
    return max(high, upper_bound(value, unseen))


def precision_of(figures: EstimatedCounts) -> float:
    """The largest relative half-width, among the intervals of Excess and of the regions that were hit."""
    found = [size for size in figures.regions if size.effective_hits]
    if not found or any(size.rough for size in found):
        return math.inf
    widths = [Fraction(size.high - size.low, 2 * max(1, size.value)) for size in found]
    low, high = (figures.ends.get(name) for name in ("excess_low", "excess_high"))
    if figures.counts and low is not None and high is not None and len(found) == len(figures.regions):
        widths.append((high - low) / 2 / (criterion.exact_aggregate(figures.counts)["excess"] or 1))
    return criterion.as_float(max(widths))


def upper_bound(total: Fraction, unseen: Fraction) -> Fraction:
    """Chernoff's bound on the expected sum of independent weights, which fails with a chance of `MISS` at most.

    It assumes only that no weight, drawn or not, passes `unseen / -log(MISS)`, so it holds for a region of any shape.
    """
    if not total or not unseen:
        return total + unseen
    return total + unseen + _number(log10(2 * total * unseen) * math.log(10) / 2, 1)


def _gamma_quantile(mean: float, variance: float, share: float) -> float:
    # Imported here, so that a scan does not wait for SciPy to load.
    from scipy.special import gammaincinv

    if mean <= 0 or variance <= 0:
        return max(mean, 0)
    return float(gammaincinv(mean**2 / variance, share) * variance / mean)


def _number(log_unit: float, units: float) -> Fraction:
    """A few digits of a number of any size. Further ones would only tell one processor from another."""
    if units <= 0:
        return Fraction(0)
    digits = (log_unit + math.log(units)) / math.log(10)
    exponent = math.floor(digits) - _DIGITS + 1
    return round(10 ** (digits - exponent)) * Fraction(10) ** exponent


def census(counts: Sequence[int], training: TrainingCells | None) -> EstimatedCounts:
    """The figures of a grid whose every cell was labelled. The last count is of rejected cells."""
    *regions, accepted = (Size(count, count, count) for count in (*counts[:-1], sum(counts[:-1])))
    per_class, any_class = _count(training, regions, accepted)
    overall = criterion.exact_aggregate(per_class) if per_class else {}
    ends = {f"{name}_{end}": value for name, value in overall.items() for end in ("low", "high")}
    return EstimatedCounts(regions, accepted, 0, per_class, any_class, ends)


class SizeEstimator:
    """Adds the `known` cells of each label to what the sample says of the rest. The last label is "rejected"."""

    def __init__(self, sample: Sample, known: Sequence[int], cells: int) -> None:
        self._sample, self._known, self._cells = sample, known, cells
        self._classes, self._unknown = range(len(known) - 1), cells - sum(known)

    def figures(self, training: TrainingCells | None) -> EstimatedCounts:
        regions, accepted = [self._region(label) for label in self._classes], self._accepted()
        per_class, any_class = _count(training, regions, accepted)
        defined = per_class and all(counts.training_cells for counts in per_class)
        ends = self._excess(per_class) | self._approx(per_class, regions) if per_class and defined else {}
        if (bound := self._sample.enclosed_bound(dict.fromkeys(self._classes, Fraction(1)))) is not None:
            ends["accepted_enclosed"] = (sum(self._known[:-1]) + bound) / self._cells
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
