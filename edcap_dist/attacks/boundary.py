"""The Boundary attack of Brendel, Rauber and Bethge, which needs nothing of a model but its labels.

From a point that fools the model, it walks along the decision boundary towards the row.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Self

import numpy as np
from scipy.spatial.distance import cdist

from edcap_dist.attacks.distances import lengths
from edcap_dist.attacks.search import Batch, Search, Trials
from edcap_dist.classifiers.thresholded import ThresholdedClassifier

_STEPS = {"aware": 2_000, "paper": 25_000}
_NEIGHBOURS, _NOISE_TRIES, _HALVINGS = 8, 50, 12
_FIRST_STRIDE, _LONGEST_STRIDE, _SHORTEST_STRIDE = 0.01, 0.5, 1e-7
# A stride grows after a success and shrinks after a failure, which balances at one success in four.
_GROWTH = 1.12
# A sideways step alone is tried this often, to learn which of the two strides is too long.
_SIDEWAYS_EVERY = 5

# Whether these rows of the batch fool the model after these changes.
Fooled = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Boundary(Search):
    settings = ("epsilons", "steps")
    uses_model = True

    def prepare(self) -> None:
        self._stand_in, self.can_use_gpu = None, getattr(self.victim.model, "can_use_gpu", False)
        if self.options.objective == "paper" and isinstance(self.victim.estimator, ThresholdedClassifier):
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
            return self._succeeds(answers, batch.truth[rows])

        changes, started = self._start(batch, fooled)
        self._walk(batch, fooled, changes, np.flatnonzero(started))
        for position, epsilon in enumerate(self.epsilons):
            points = self.space.moved(batch.points, self.distance.within(changes, epsilon))
            yield Trials(position, points, np.arange(len(points)), ~started)

    def _answers(self, points: np.ndarray) -> np.ndarray:
        if self._stand_in is None:
            return self.victim.answers(points)
        return self._stand_in.answers(self.space.unit(points))

    def _succeeds(self, answers: np.ndarray, truth: np.ndarray) -> np.ndarray:
        rejection_counts = self.options.objective == "paper"
        return (answers != truth) & (rejection_counts | (answers < len(self.victim.classes)))

    def _start(self, batch: Batch, fooled: Fooled) -> tuple[np.ndarray, np.ndarray]:
        """Changes that only just fool the model, and the rows that have one. The others' are 0."""
        changes = np.zeros_like(batch.points)
        started = fooled(np.arange(len(changes)), changes)
        for candidates in self._candidates(batch):
            if not len(rows := np.flatnonzero(~started)):
                break
            trial = self.space.changes(batch.points[rows], candidates[rows]) * self.space.free
            found = fooled(rows, trial)
            changes[rows[found]], started[rows[found]] = trial[found], True
        rows = np.flatnonzero(changes.any(axis=1))
        short, long = np.zeros((len(rows), 1)), np.ones((len(rows), 1))
        for _ in range(_HALVINGS if len(rows) else 0):
            middle = (short + long) / 2
            found = fooled(rows, changes[rows] * middle)[:, None]
            short, long = np.where(found, short, middle), np.where(found, middle, long)
        changes[rows] *= long
        return changes, started

    def _candidates(self, batch: Batch) -> Iterator[np.ndarray]:
        """A rejecting model accepts little noise, so the nearest rows that it gives another class come first."""
        if self.options.objective == "aware":
            apart = cdist(self.space.unit(batch.points), self.space.unit(self.others))
            apart[~self._succeeds(self._answers(self.others)[None], batch.truth[:, None])] = np.inf
            yield from (self.others[nearest] for nearest in apart.argsort(axis=1).T[:_NEIGHBOURS])
        yield from (self.space.draw(batch.random, len(batch.points)) for _ in range(_NOISE_TRIES))

    def _walk(self, batch: Batch, fooled: Fooled, changes: np.ndarray, rows: np.ndarray) -> None:
        """Shortens `changes`. A row stops once it is within every budget, or no longer gains."""
        unit, free = self.space.unit(batch.points), self.space.free
        lowest, highest = -unit * free, (1 - unit) * free
        sideways, inwards = np.full((2, len(changes), 1), _FIRST_STRIDE)
        for step in range(self.options.steps or _STEPS[self.options.objective]):
            size = lengths(changes[rows])
            going = ((size > max(self.epsilons[0], _SHORTEST_STRIDE)) & (inwards[rows] > _SHORTEST_STRIDE))[
                :, 0
            ]
            rows, size = rows[going], size[going]
            if not len(rows):
                return
            outwards = changes[rows] / size
            noise = batch.random.standard_normal(outwards.shape, np.float32) * free
            noise = noise - outwards * (noise * outwards).sum(axis=1, keepdims=True)
            turned = outwards + noise * (sideways[rows] / lengths(noise))
            only_sideways = step % _SIDEWAYS_EVERY == 0
            reach = size if only_sideways else size * (1 - inwards[rows])
            trial = (turned * (reach / lengths(turned))).clip(lowest[rows], highest[rows])
            found = fooled(rows, trial)
            changes[rows[found]] = trial[found]
            strides = sideways if only_sideways else inwards
            factors = np.where(found, _GROWTH**3, 1 / _GROWTH)[:, None]
            strides[rows] = (strides[rows] * factors).clip(max=_LONGEST_STRIDE)
