"""Projected gradient descent, in any distance and towards any goal."""

import copy
from collections.abc import Iterator
from math import cos, pi
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from edcap_dist.attacks.gradients import differentiable
from edcap_dist.attacks.search import Batch, Search, Trials
from edcap_dist.core.errors import InputError

# By distance: the papers' steps, and their length as a share of epsilon.
_STEPS = {"linf": 40, "l2": 50}
_PAPER_STEP_SIZE = {"linf": 1 / 30, "l2": 0.025}
# Our own schedule starts near the row with long steps, which then shrink to nothing.
_FIRST_REACH, _FIRST_STEP_SIZE, _MOMENTUM = 0.1, 0.2, 0.5


class _Rows(NamedTuple):
    """A batch on the device, and the changes that keep it in the box."""

    unit: Tensor
    truth: Tensor
    lowest: Tensor
    highest: Tensor

    def only(self, chosen: Tensor) -> "_Rows":
        return _Rows(*(each.index_select(0, chosen) for each in self))

    def inside(self, changes: Tensor) -> Tensor:
        return changes.clamp_(self.lowest, self.highest)


class _Best(NamedTuple):
    """The best point of each row so far."""

    change: Tensor
    merit: Tensor
    done: Tensor


class ProjectedGradient(Search):
    settings = ("epsilons", "steps", "step_size", "restarts")
    uses_model = True

    def prepare(self) -> None:
        options = self.options
        if options.objective == "paper" and options.restarts:
            raise InputError("The papers' PGD keeps its last point, so restarts need the objective aware.")
        self._steps = options.steps or _STEPS[self.distance.name]
        self._model = differentiable(self.victim, options.objective, self.transfer)
        self.can_use_gpu = self._model.can_use_gpu

    def on(self, device: str) -> Self:
        moved = copy.copy(self)
        moved._model = self._model.on(device)
        if moved._model is not self._model:
            # Only running it shows whether a module can leave the CPU.
            rows = moved._tensor(np.zeros((2, len(self.space.free))))
            moved._model.assess(rows, rows.new_zeros(2, dtype=torch.int64), elapsed=0)
        return moved

    def run(self, batch: Batch) -> Iterator[Trials]:
        unit, room = self._tensor(self.space.unit(batch.points)), self.space.room(batch.points)
        rows = _Rows(unit, torch.tensor(batch.truth, device=unit.device), *map(self._tensor, room))
        search = self._last_points if self.options.objective == "paper" else self._best_points
        for position, found in enumerate(search(rows, batch.random)):
            changes = self.distance.within(found.cpu().numpy().astype(np.float64), self.epsilons[position])
            yield Trials(position, self.space.moved(batch.points, changes), np.arange(len(changes)))

    def _last_points(self, rows: _Rows, random: np.random.Generator) -> Iterator[Tensor]:
        """The papers' form: the changes at each epsilon."""
        if (rows.truth == len(self.victim.classes)).any():
            raise InputError(
                "The papers' PGD needs each row's class. For rows of none, use the objective aware."
            )
        size = self.options.step_size or _PAPER_STEP_SIZE[self.distance.name]
        free = rows.highest > rows.lowest
        all_free = free.all().item()
        for epsilon in self.epsilons:
            change = rows.inside(self._tensor(self.distance.draw(random, rows.unit.shape)) * epsilon)
            for step in range(self._steps if epsilon else 0):
                gradient = self._model.assess(rows.unit + change, rows.truth, step / self._steps).gradient
                heading = self.distance.steepest(gradient if all_free else gradient.mul_(free))
                change.add_(heading, alpha=size * epsilon)
                change = rows.inside(self.distance.within(change, epsilon))
            yield change

    def _best_points(self, rows: _Rows, random: np.random.Generator) -> Iterator[Tensor]:
        """The aware form: the changes at each epsilon. A row that fools the model is not attacked again."""
        merit, done, _ = self._model.assess(rows.unit, rows.truth, elapsed=1)
        best = _Best(torch.zeros_like(rows.unit), merit, done)
        for epsilon in self.epsilons:
            for run in range(1 + self.options.restarts if epsilon else 0):
                reach = epsilon if run or self.options.step_size else _FIRST_REACH * epsilon
                starts = self._tensor(self.distance.draw(random, rows.unit.shape)) * reach
                self._climb(rows, best, starts, epsilon)
            yield best.change

    def _climb(self, everyone: _Rows, best: _Best, starts: Tensor, epsilon: float) -> None:
        active = (~best.done).nonzero()[:, 0]
        rows, change = everyone.only(active), starts[active]
        heading = torch.zeros_like(change)
        for step in range(self._steps + 1 if len(active) else 0):
            change = rows.inside(change)
            merit, done, gradient = self._model.assess(rows.unit + change, rows.truth, step / self._steps)
            better = (done | (merit >= best.merit[active])).nonzero()[:, 0]
            best.change.index_copy_(0, active[better], change.index_select(0, better))
            best.merit[active[better]], best.done[active] = merit[better], done
            if step == self._steps or done.all():
                return
            if done.any():
                rows = rows.only(going := (~done).nonzero()[:, 0])
                active, change, heading, gradient = (
                    each.index_select(0, going) for each in (active, change, heading, gradient)
                )
            # A feature that is pressed against the box would use up a Euclidean step for nothing.
            gradient = gradient.mul_(rows.inside(gradient.sign().add_(change)).sub_(change).sign_().abs_())
            momentum = 0 if self.options.step_size else _MOMENTUM
            heading = self.distance.steepest(gradient).add_(heading, alpha=momentum)
            size = self.options.step_size or _FIRST_STEP_SIZE * (1 + cos(pi * step / self._steps)) / 2
            change = self.distance.within(change.add_(heading, alpha=size * epsilon), epsilon)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, dtype=torch.float32, device=self._model.device)
