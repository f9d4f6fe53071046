"""The rows that each member of a stack sees, in batches of one fixed shape."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from edcap_dist.classifiers.members.augmentation import flip_and_turn
from edcap_dist.classifiers.members.plan import Training

# Inputs (members, rows, *input_shape), targets (members, rows) and each row's weight in its member's loss.
Batch = tuple[Tensor, Tensor, Tensor]
_VALIDATION_ROWS = {"cpu": 512, "cuda": 2048}


class Batches:
    """A member with too few rows to fill a batch or an epoch goes round its rows again."""

    def __init__(self, training: Training, indices: Sequence[int], inputs: Tensor) -> None:
        self._inputs, self._augment, device = inputs, training.augment, inputs.device
        rows, validation_rows = zip(*(training.rows_of(index) for index in indices), strict=True)
        targets = [training.members[index].targets for index in indices]
        self._targets = None if None in targets else torch.tensor(targets, device=device)
        self._labels = torch.tensor(training.labels, device=device)
        self._rows = [torch.from_numpy(each) for each in rows]
        self._validation = _padded(validation_rows, max(map(len, validation_rows)), device)

        steps, size = training.steps_per_epoch, training.batch_size
        self._order = torch.zeros((steps, len(indices), size), dtype=torch.int64, device=device)
        self._laps = [torch.arange(steps * size) % len(each) for each in rows]
        # On the device, so that a recorded step moves on to the next batch by itself.
        self._position = torch.zeros(1, dtype=torch.int64, device=device)
        self._weights = torch.full((len(indices), size), 1 / size, dtype=torch.float32, device=device)
        self._whole: Batch | None = None
        if steps == 1 and training.adversary is None:
            self._whole = self._take(*_padded(rows, size, device))

    def shuffle(self, generators: Sequence[torch.Generator]) -> None:
        """Starts an epoch."""
        if self._whole is None:
            orders = [
                rows.take(torch.randperm(len(rows), generator=generator).take(laps))
                for rows, laps, generator in zip(self._rows, self._laps, generators, strict=True)
            ]
            self._order.copy_(torch.stack(orders).view(len(orders), len(self._order), -1).transpose(0, 1))
            self._position.zero_()

    def next(self) -> Batch:
        if self._whole is None:
            rows = self._order.index_select(0, self._position).squeeze(0)
            self._position.add_(1)
            inputs, targets, weights = self._take(rows, self._weights)
        else:
            inputs, targets, weights = self._whole
        return flip_and_turn(inputs) if self._augment else inputs, targets, weights

    def rewind(self) -> None:
        self._position.zero_()

    def validation(self) -> Iterator[Batch]:
        size = _VALIDATION_ROWS[self._inputs.device.type]
        for rows, weights in zip(*(each.split(size, 1) for each in self._validation), strict=True):
            yield self._take(rows, weights)

    def _take(self, rows: Tensor, weights: Tensor) -> Batch:
        inputs = self._inputs.index_select(0, rows.flatten()).unflatten(0, rows.shape)
        targets = rows if self._targets is None else self._targets.gather(1, self._labels.take(rows))
        return inputs, targets, weights


def _padded(rows: Sequence[np.ndarray], length: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each member's rows repeated to one length, and weights that count each row once."""
    repeated = np.array([np.resize(each, length) for each in rows])
    weights = np.array([(np.arange(length) < len(each)) / len(each) for each in rows], np.float32)
    return torch.tensor(repeated, device=device), torch.tensor(weights, device=device)
