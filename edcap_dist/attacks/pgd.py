"""Projected gradient descent, in any distance and towards any goal."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from math import cos, pi
from typing import Self

import numpy as np
import torch
from torch import Tensor

from edcap_dist.attacks.gradients import differentiable
from edcap_dist.attacks.search import Batch, Search, Trials
from edcap_dist.errors import InputError

# By distance: the papers' steps, and their length as a share of epsilon.
_STEPS = {"linf": 40, "l2": 50}
_PAPER_STEP_SIZE = {"linf": 1 / 30, "l2": 0.025}
# Our own schedule starts near the row with long steps, which then shrink to nothing.
_FIRST_REACH, _FIRST_STEP_SIZE, _MOMENTUM = 0.1, 0.2, 0.5


@dataclass(frozen=True)
class _Rows:
    """A batch on the device, with the best change found for each row so far."""

    unit: Tensor
    truth: Tensor
    free: Tensor  # (features,) 1 or 0
    best: Tensor
    merit: Tensor
    done: Tensor


class ProjectedGradient(Search):
    settings = ("epsilons", "steps", "step_size", "restarts")
    uses_model = True

    def prepare(self) -> None:
        options, name = self.options, self.distance.name
        if options.objective == "paper" and options.restarts:
            raise InputError("The papers' PGD keeps its last point, so restarts need the objective aware.")
        self._steps = options.steps or _STEPS[name]
        self._step_size = options.step_size or (
            _PAPER_STEP_SIZE[name] if options.objective == "paper" else None
        )
        self._model = differentiable(self.victim, options.objective, self.transfer)
        self.can_use_gpu = self._model.can_use_gpu

    def on(self, device: str) -> Self:
        moved = copy.copy(self)
        moved._model = self._model.on(device)
        return moved

    def run(self, batch: Batch) -> Iterator[Trials]:
        """Budgets rise, and a row that fools the model within one is not attacked again."""
        if self.options.objective == "paper" and (batch.truth == len(self.victim.classes)).any():
            raise InputError(
                "The papers' PGD needs each row's class. For rows of none, use the objective aware."
            )
        unit, free = self._tensor(self.space.unit(batch.points)), self._tensor(self.space.free)
        truth = torch.tensor(batch.truth, device=unit.device)
        merit, done, _ = self._model.assess(unit, truth, elapsed=1)
        rows = _Rows(unit, truth, free, torch.zeros_like(unit), merit, done)
        for position, epsilon in enumerate(self.epsilons):
            for run in range(1 + self.options.restarts if epsilon else 0):
                reach = epsilon if run or self._step_size else _FIRST_REACH * epsilon
                self._climb(rows, self._tensor(self.distance.draw(batch.random, unit.shape)) * reach, epsilon)
            changes = self.distance.within(rows.best.cpu().numpy().astype(np.float64), epsilon)
            yield Trials(position, self.space.moved(batch.points, changes), np.arange(len(changes)))

    def _climb(self, rows: _Rows, starts: Tensor, epsilon: float) -> None:
        active = (~rows.done).nonzero()[:, 0]
        unit, change, heading = rows.unit[active], starts[active], torch.zeros_like(starts[active])
        lowest, highest = -unit * rows.free, (1 - unit) * rows.free
        for step in range(self._steps + 1 if len(active) else 0):
            change = change.clamp_(lowest, highest)
            merit, done, slope = self._model.assess(unit + change, rows.truth[active], step / self._steps)
            better = done | (merit >= rows.merit[active])
            rows.best[active[better]], rows.merit[active[better]] = change[better], merit[better]
            rows.done[active] = done
            if step == self._steps or done.all():
                return
            if done.any():
                going = (~done).nonzero()[:, 0]
                active, unit, change, heading, lowest, highest, slope = (
                    each.index_select(0, going)
                    for each in (active, unit, change, heading, lowest, highest, slope)
                )
            if self._step_size:
                size, heading = self._step_size, self.distance.steepest(slope.mul_(rows.free))
            else:
                # A feature that is pressed against the box would use up a Euclidean step for nothing.
                slope = slope.mul_(((slope > 0) & (change < highest)) | ((slope < 0) & (change > lowest)))
                size = _FIRST_STEP_SIZE * (1 + cos(pi * step / self._steps)) / 2
                heading = self.distance.steepest(slope).add_(heading, alpha=_MOMENTUM)
            change = self.distance.within(change.add_(heading, alpha=size * epsilon), epsilon)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, dtype=torch.float32, device=self._model.device)
