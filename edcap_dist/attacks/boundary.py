"""The Boundary attack of Brendel, Rauber and Bethge, which needs nothing of a model but its labels.

From a point that fools the model, it walks along the decision boundary towards the row.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Self

import numpy as np
from scipy.spatial.distance import cdist

from edcap_dist.attacks.search import Batch, Search, Trials, lengths
from edcap_dist.classifiers.neural import ThresholdedClassifier

_STEPS = {"aware": 2_000, "paper": 25_000}
_NEIGHBOURS, _NOISE_TRIES, _HALVINGS = 4, 50, 12
_FIRST_STRIDE, _LONGEST_STRIDE, _SHORTEST_STRIDE = 0.01, 0.5, 1e-7
# A stride grows after a success and shrinks after a failure, which balances at one success in four.
_GROWTH = 1.12
# A sideways step alone is tried this often, to learn which of the two strides is too long.
_SIDEWAYS_EVERY = 5
# Of the two kinds of direction, the one that gains less still gets this share of the steps.
_LEAST_SHARE = 0.05

# At how many thresholds these rows of the batch fool the model after these changes.
Fooled = Callable[[np.ndarray, np.ndarray], np.ndarray]


class _Nearest:
    """For each row and level, the shortest change seen that reaches the level.

    Level 0 fools the model at its most permissive threshold, and each further level at one more.
    """

    def __init__(self, batch: Batch, levels: int, fooled: Fooled) -> None:
        self._fooled = fooled
        self.changes = np.zeros((len(batch.points), levels, batch.points.shape[1]))
        self.sizes = np.full(self.changes.shape[:2], np.inf)

    def reached(self, rows: np.ndarray, changes: np.ndarray) -> np.ndarray:
        """Tries the changes, and gives the highest level of each, or -1."""
        level, size = self._fooled(rows, changes) - 1, np.linalg.norm(changes, axis=1)
        within_reach = np.arange(self.sizes.shape[1]) <= level[:, None]
        better, at = np.nonzero(within_reach & (size[:, None] <= self.sizes[rows] * (1 + 1e-12)))
        self.changes[rows[better], at], self.sizes[rows[better], at] = changes[better], size[better]
        return level

    def shorten(self, rows: np.ndarray, changes: np.ndarray, level: int) -> None:
        """Looks for the border of the level between the rows and these changes."""
        short, long = np.zeros((len(rows), 1)), np.ones((len(rows), 1))
        for _ in range(_HALVINGS if len(rows) else 0):
            middle = (short + long) / 2
            found = self.reached(rows, changes * middle)[:, None] >= level
            short, long = np.where(found, short, middle), np.where(found, middle, long)

    def best_within(self, epsilon: float) -> np.ndarray:
        """The changes of the highest level that the budget allows, or else of the lowest."""
        return self.changes[np.arange(len(self.sizes)), ((self.sizes <= epsilon).sum(axis=1) - 1).clip(0)]


class Boundary(Search):
    settings = ("epsilons", "steps")
    uses_model = True

    def prepare(self) -> None:
        self._stand_in, self.can_use_gpu = None, getattr(self.victim.model, "can_use_gpu", False)
        self._aware = self.options.objective == "aware"
        if not self._aware and isinstance(self.victim.estimator, ThresholdedClassifier):
            from edcap_dist.attacks.gradients import differentiable

            self._stand_in = differentiable(self.victim, "paper", transfer=False)
            self.can_use_gpu = self._stand_in.can_use_gpu

    def on(self, device: str) -> Self:
        moved = copy.copy(self)
        moved.victim, moved._stand_in = self.victim.on(device), self._stand_in and self._stand_in.on(device)
        return moved

    def run(self, batch: Batch) -> Iterator[Trials]:
        def fooled(rows: np.ndarray, changes: np.ndarray) -> np.ndarray:
            answers = self._answers(self.space.moved(batch.points[rows], changes))
            return self._successes(answers, batch.truth[rows])

        nearest = _Nearest(batch, len(self._answers(batch.points[:1])), fooled)
        self._start(batch, nearest)
        self._walk(batch, nearest)
        for position, epsilon in enumerate(self.epsilons):
            changes = self.distance.within(nearest.best_within(epsilon), epsilon)
            points = self.space.moved(batch.points, changes)
            yield Trials(position, points, np.arange(len(points)), np.isinf(nearest.sizes[:, 0]))

    def _answers(self, points: np.ndarray) -> np.ndarray:
        """`(thresholds, rows)`. The papers' form follows no sweep."""
        if self._stand_in is not None:
            return self._stand_in.answers(self.space.unit(points))[None]
        return self.victim.sweep(points) if self._aware else self.victim.answers(points)[None]

    def _successes(self, answers: np.ndarray, truth: np.ndarray) -> np.ndarray:
        """At how many thresholds each row fools the model. To the papers, a rejection does."""
        return ((answers != truth) & ((answers < len(self.victim.classes)) | (not self._aware))).sum(axis=0)

    def _start(self, batch: Batch, nearest: _Nearest) -> None:
        """Finds starting points. A rejecting model accepts little noise, so near rows of other classes come first."""
        everyone, top = np.arange(len(batch.points)), nearest.sizes.shape[1] - 1
        nearest.reached(everyone, np.zeros_like(batch.points))

        def towards(rows: np.ndarray, points: np.ndarray) -> np.ndarray:
            return self.space.changes(batch.points[rows], points) * self.space.free

        if self._aware:
            apart = cdist(*map(self._filled, (batch.points, self.others)))
            successes = self._successes(self._answers(self.others)[:, None], batch.truth[:, None])
            for donors in np.lexsort((apart, -successes)).T[:_NEIGHBOURS]:
                nearest.reached(everyone, towards(everyone, self.others[donors]))
        for _ in range(_NOISE_TRIES):
            if len(rows := np.flatnonzero(np.isinf(nearest.sizes[:, 0]))):
                nearest.reached(rows, towards(rows, self.space.draw(batch.random, len(rows))))
        for level in sorted({top, top // 2, 0}, reverse=True):
            rows = np.flatnonzero(np.isfinite(nearest.sizes[:, level]) & (nearest.sizes[:, level] > 0))
            nearest.shorten(rows, nearest.changes[rows, level], level)
        if self._aware:  # Far from the data, CCAT's classes are even, and a permissive threshold is near.
            rows = np.flatnonzero(nearest.sizes[:, 0] > 0)
            nearest.shorten(rows, towards(rows, self.space.draw(batch.random, len(rows))), 0)

    def _walk(self, batch: Batch, nearest: _Nearest) -> None:
        """Shortens the changes. The levels take turns from the highest down, so each gains from those above it.

        A row passes a turn on if that level is out of its reach, is within every budget, or no longer gains.
        """
        (lowest, highest), movable = self.space.room(batch.points), self.space.movable(batch.points)
        steps, levels = self.options.steps or _STEPS[self.options.objective], nearest.sizes.shape[1]
        sideways, inwards = np.full((2, len(movable), levels, 1 + self._aware), _FIRST_STRIDE)
        enough, directions = max(self.epsilons[0], _SHORTEST_STRIDE), self._directions(batch.random)
        for step in range(steps):
            gaining = inwards.max(2) > _SHORTEST_STRIDE
            going = np.isfinite(nearest.sizes) & (nearest.sizes > enough) & gaining
            if not len(rows := np.flatnonzero(going.any(axis=1))):
                return
            turn = levels - 1 - step * levels // steps
            level = np.where(going[rows], abs(np.arange(levels) - turn), levels).argmin(axis=1)
            size = nearest.sizes[rows, level, None]
            kind = _chosen_kinds(inwards[rows, level], batch.random)
            outwards, aside = nearest.changes[rows, level] / size, directions(kind) * movable[rows]
            aside = aside - outwards * (aside * outwards).sum(axis=1, keepdims=True)
            turned = outwards + aside * (sideways[rows, level, kind, None] / lengths(aside))
            only_sideways = step % _SIDEWAYS_EVERY == 0
            reach = size if only_sideways else size * (1 - inwards[rows, level, kind, None])
            trial = (turned * (reach / lengths(turned))).clip(lowest[rows], highest[rows])
            factors = np.where(nearest.reached(rows, trial) >= level, _GROWTH**3, 1 / _GROWTH)
            strides = sideways if only_sideways else inwards
            strides[rows, level, kind] = (strides[rows, level, kind] * factors).clip(max=_LONGEST_STRIDE)

    def _directions(self, random: np.random.Generator) -> Callable[[np.ndarray], np.ndarray]:
        """Draws directions: white noise (kind 0), or a difference of two rows, to which many models respond more."""
        others = self._filled(self.others).astype(np.float32)

        def draw(kinds: np.ndarray) -> np.ndarray:
            directions, white = np.empty((len(kinds), others.shape[1]), np.float32), kinds == 0
            directions[white] = random.standard_normal((white.sum(), others.shape[1]), np.float32)
            directions[~white] = np.subtract(*others[random.integers(len(others), size=(2, kinds.sum()))])
            return directions

        return draw

    def _filled(self, points: np.ndarray) -> np.ndarray:
        """Unit points, with the middle of the range for a missing value."""
        return np.nan_to_num(self.space.unit(points), nan=0.5)


def _chosen_kinds(inwards: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A kind of direction for each row. Both succeed equally often, so the longer inward stride gains more."""
    if inwards.shape[1] == 1:
        return np.zeros(len(inwards), int)
    share = inwards[:, 1] / inwards.sum(axis=1)
    return (random.random(len(share)) < share.clip(_LEAST_SHARE, 1 - _LEAST_SHARE)).astype(int)
