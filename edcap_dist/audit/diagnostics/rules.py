"""A few short rules for where a change lies, by sequential covering.

Each rule is a box that is grown one condition at a time, to the highest gain. As in FOIL, that is the share of the
change that it covers, times the logarithm of how much denser the change is there than overall.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edcap_dist.core.axis import Axis

MOST_RULES, LEAST_SHARE = 5, 0.02
# A rule has more conditions only if they cost none of the change, as the sides of a true box do not.
_MOST_CONDITIONS, _NO_COST = 4, 0.995
# Unless a box is pure, a side that keeps this share of its axis adds only words.
_WIDEST_SIDE = 0.9
# A condition must add this share to the gain, and so many nats over all the cells that the rule covers.
_LEAST_GAIN, _LEAST_EVIDENCE = 0.05, 12
# Past this share of the change, a rule's breadth counts only to this power. Or it would hold for few of its points.
_ENOUGH_SHARE, _BREADTH = 0.15, 0.35
# In nats. A rule that always holds says much more than one that mostly does.
_PURE_BONUS = 2
# A condition names at most so many levels, or all but so many.
_MOST_LEVELS = 4
_CUTS, _MOST_STEPS = 24, 200
# A sample says little of a box that has fewer of its points than this.
_PRIOR_POINTS = 10

# For some axes, which of their cells are inside.
Region = dict[int, np.ndarray]


def inside(region: Region, cells: np.ndarray) -> np.ndarray:
    """Which of the `(n, axes)` cells the region holds."""
    holds = np.ones(len(cells), bool)
    for axis, mask in region.items():
        holds &= mask[cells[:, axis]]
    return holds


def _log_size(region: Region) -> float:
    return sum(math.log(mask.mean()) for mask in region.values())


@dataclass(frozen=True)
class Changed:
    """An even sample of the cells that have one label."""

    cells: np.ndarray  # (n, axes)
    share: float  # of all the change
    log_rate: float  # the logarithm of their share of all the points


class Found(NamedTuple):
    label: int
    region: Region
    share: float


def cover(axes: Sequence[Axis], changes: Mapping[int, Changed], among: np.ndarray | None) -> Iterator[Found]:
    """Rules, the widest first. The changed cells are some of those `among`, or else some of the whole grid."""
    left = {label: each.cells for label, each in changes.items()}

    def next_rule(label: int) -> Found:
        change, cells = changes[label], left[label]
        part = len(cells) / len(change.cells)
        if part * change.share < LEAST_SHARE:
            return Found(label, {}, 0.0)
        enough = min(0.5, _ENOUGH_SHARE / (part * change.share))
        region = _Search(axes, cells, among, change.log_rate + math.log(part), enough).best()
        return Found(label, region, change.share * part * float(inside(region, cells).mean()))

    offers = {label: next_rule(label) for label in changes}
    for turn in range(MOST_RULES):
        if not offers or (rule := max(offers.values(), key=lambda each: each.share)).share < LEAST_SHARE:
            return
        yield rule
        left[rule.label] = left[rule.label][~inside(rule.region, left[rule.label])]
        if turn + 1 < MOST_RULES:
            offers[rule.label] = next_rule(rule.label)


class _Offer(NamedTuple):
    gain: float
    covered: float
    axis: int
    mask: np.ndarray


@dataclass(frozen=True)
class _Search:
    """Coordinate ascent over the sides of one box."""

    axes: Sequence[Axis]
    cells: np.ndarray
    among: np.ndarray | None
    log_rate: float
    enough: float  # of the cells

    def best(self) -> Region:
        region: Region = {}
        gain, covered = 0.0, 1.0
        for _ in range(_MOST_STEPS):
            others = [axis for axis, each in enumerate(self.axes) if axis not in region and each.cells > 1]
            worthy = (
                each for each in self._offers(region, others) if self._earns(each, gain, covered, len(region))
            )
            if (offer := max(worthy, key=lambda each: each.gain, default=None)) is None:
                break
            region[offer.axis], gain, covered = offer.mask, offer.gain, offer.covered
            for axis in list(region)[:-1]:
                rest = {other: mask for other, mask in region.items() if other != axis}
                if (offer := next(self._offers(rest, [axis]))).gain > gain:
                    region[axis], gain, covered = offer.mask, offer.gain, offer.covered
        log_purity = self.log_rate + math.log(covered) - _log_size(region)
        widest = _WIDEST_SIDE if self.among is None and log_purity < math.log(_NO_COST) else 1
        return {axis: mask for axis, mask in sorted(region.items()) if mask.mean() < widest}

    def _earns(self, offer: _Offer, gain: float, covered: float, conditions: int) -> bool:
        if (offer.gain - gain) * len(self.cells) < _LEAST_EVIDENCE:
            return False
        is_side = self.among is None and offer.covered >= _NO_COST * covered
        return is_side or (conditions < _MOST_CONDITIONS and offer.gain > (1 + _LEAST_GAIN) * gain)

    def _offers(self, region: Region, axes: Sequence[int]) -> Iterator[_Offer]:
        """For each of these axes, the best condition to add to the region."""
        cells = self.cells[inside(region, self.cells)]
        among = None if self.among is None else self.among[inside(region, self.among)]
        log_size = _log_size(region)
        for axis in axes:
            length = self.axes[axis].cells
            hits = np.bincount(cells[:, axis], minlength=length) / len(self.cells)
            if among is None or self.among is None:
                room, log_unit, least = np.ones(length), log_size - math.log(length), 0
            else:
                room = np.bincount(among[:, axis], minlength=length).astype(float)
                log_unit, least = -math.log(len(self.among)), _PRIOR_POINTS
            yield self._best_along(axis, hits, room, log_unit, least)

    def _best_along(
        self, axis: int, hits: np.ndarray, room: np.ndarray, log_unit: float, least: int
    ) -> _Offer:
        def gains(covered: np.ndarray, size: np.ndarray) -> np.ndarray:
            worth = np.minimum(covered * self.enough ** (_BREADTH - 1), covered**_BREADTH)
            with np.errstate(all="ignore"):
                # No box is purer than pure, whatever a small sample suggests.
                log_lift = np.minimum(np.log(covered / (size + least)) - log_unit, -self.log_rate)
                purity = np.exp(log_lift + self.log_rate)
                return np.where(covered > 0, worth * (log_lift + _PURE_BONUS * purity**2), -np.inf)

        own, mask = self.axes[axis], np.zeros(len(hits), bool)
        if not own.is_ordered:
            order = np.argsort(-hits / room.clip(min=1), kind="stable")
            found = gains(hits[order].cumsum(), room[order].cumsum())
            found[_MOST_LEVELS : max(_MOST_LEVELS, len(found) - _MOST_LEVELS - 1)] = -np.inf
            mask[order[: found.argmax() + 1]] = True
            return _Offer(found.max(), hits[mask].sum(), axis, mask)
        present = own.present_cells
        sums = [np.append(0, each[:present].cumsum()) for each in (hits, room)]
        gaps = [np.array([0, each[-1]][: 1 + own.missing])[:, None, None] for each in (hits, room)]

        def best_among(starts: np.ndarray, stops: np.ndarray) -> tuple[float, int, int, int]:
            totals = (
                (each[stops] - each[starts, None]).clip(min=0) + gap
                for each, gap in zip(sums, gaps, strict=True)
            )
            found = gains(*totals)
            missing, first, last = np.unravel_index(found.argmax(), found.shape)
            return found.max(), int(missing), starts[first], stops[last]

        # An end that leaves out a few empty cells by chance would only lengthen the rule, so open ends come first.
        held = np.flatnonzero(hits[:present])
        step = 1 + len(held) // _CUTS
        starts, stops = np.r_[0, held[::step], present], np.r_[present, held[::-step] + 1]
        gain, missing, start, stop = best_among(starts, stops)
        if step > 1:
            near = [
                held[max(0, at - step) : at + step + 1] for at in np.searchsorted(held, [start, stop - 1])
            ]
            gain, missing, start, stop = best_among(np.r_[start, near[0]], np.r_[stop, near[1] + 1])
        for ends in ((0, present), (0, stop), (start, present)):
            opened = best_among(*(np.array([end]) for end in ends))
            if start < stop and (gain - opened[0]) * len(self.cells) < _LEAST_EVIDENCE:
                gain, missing, start, stop = opened
                break
        mask[start:stop], mask[present:] = True, missing
        return _Offer(gain, hits[mask].sum(), axis, mask)
