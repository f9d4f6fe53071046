"""Members that train as one computation: their batches, weights, optimiser and best checkpoint."""

from collections.abc import Iterator, Sequence
from functools import partial
from math import radians

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.optim.adam import adam

from edcap_dist.classifiers.members.losses import loss_of
from edcap_dist.classifiers.members.networks import DenseStack, Single, Stack
from edcap_dist.classifiers.members.plan import Arrays, Snapshot, Training
from edcap_dist.classifiers.members.tensor_file import prefixed
from edcap_dist.core.errors import RunError
from edcap_dist.lowering.pytorch.devices import move

# Inputs (members, rows, *input_shape), targets (members, rows) and each row's weight in its member's loss.
Batch = tuple[Tensor, Tensor, Tensor]
_VALIDATION_ROWS = {"cpu": 512, "cuda": 2048}

# The functional form: the class takes a second to import, and adds overhead to every small step.
_adam = partial(
    adam, fused=True, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0, amsgrad=False, maximize=False
)
# An auto-encoder that starts with outputs near 0 starts as the Gaussian of its class.
_SMALL_GAIN = 0.05

_LARGEST_TURN = radians(10)


class Batches:
    """The rows that each member of a stack sees, in batches of one fixed shape.

    A member with too few rows to fill a batch or an epoch goes round its rows again.
    """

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


class MemberBatch:
    """Dense members of one shape, or one member of any other kind."""

    def __init__(self, training: Training, indices: Sequence[int], inputs: Tensor) -> None:
        self.training, self.indices, self.device = training, indices, inputs.device
        self.network = training.members[indices[0]].network
        self.epoch = 0
        seeds = [training.seed_of(index) for index in indices]
        self._generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        if self.network.is_dense:
            last_gain = _SMALL_GAIN if training.loss == "contrast" else 1.0
            self._stack: Stack = DenseStack(self.network, self._generators, last_gain)
        else:
            bfloat16 = inputs.is_cuda and torch.cuda.is_bf16_supported(False)
            self._stack = Single(self.network, seeds[0], bfloat16)
        move(self._stack, self.device).train()
        self._batches = Batches(training, indices, inputs)
        self._loss = loss_of(training, indices, self.device)

        self._parameters: list[Tensor] = [each for each in self._stack.parameters() if each.requires_grad]
        self._means = [torch.zeros_like(each) for each in self._parameters]
        self._squares = [torch.zeros_like(each) for each in self._parameters]
        self._steps = [inputs.new_zeros(()) for _ in self._parameters]
        self._rate = inputs.new_zeros(())

        # From here on, tensors have a first axis of members.
        by_member = self._stack.by_member
        self._weights = {name: by_member(tensor) for name, tensor in self._stack.state_dict().items()}
        moments = {str(number): by_member(each) for number, each in enumerate(self._means + self._squares)}
        self._state = prefixed("weights", self._weights) | prefixed("moments", moments)
        self._best = {name: tensor.clone() for name, tensor in self._weights.items()}
        self._best_loss, self._best_epoch = np.full(len(indices), np.inf), np.zeros(len(indices), int)
        self._validates = bool(training.held_out.any())

    def start_epoch(self) -> None:
        self._rate.fill_(self.training.rate_at(self.epoch))
        self._batches.shuffle(self._generators)
        if self.training.loss == "contrast":
            torch.default_generator.manual_seed(self.training.seed + self.epoch)
        elif not self.network.is_dense or self.training.adversary is not None:
            # Modules, augmentation and the attack draw from the global generator; such members train alone.
            seed = torch.randint(1 << 31, (), generator=self._generators[0])
            torch.default_generator.manual_seed(int(seed))

    def step(self) -> None:
        """One batch for every member. It never waits for the device, so a CUDA graph can record it."""
        inputs, targets, row_weights = self._batches.next()
        losses = self._loss(self._stack, inputs, targets)
        # Members share no weights, so one backward pass gives each the gradient of its own loss.
        raw = torch.autograd.grad((losses * row_weights).sum(), self._parameters, materialize_grads=True)
        gradients = [_laid_out_like(*pair) for pair in zip(raw, self._parameters, strict=True)]
        with torch.no_grad():
            _adam(self._parameters, gradients, self._means, self._squares, [], self._steps, lr=self._rate)

    def warm_up(self) -> None:
        """A step that leaves no trace, so that libraries choose their kernels before one is recorded."""
        changing = [*self._state.values(), *self._steps]
        before = [tensor.clone() for tensor in changing]
        self.step()
        self._batches.rewind()
        for tensor, value in zip(changing, before, strict=True):
            tensor.copy_(value)

    @torch.no_grad()
    def validate(self) -> None:
        """Keeps each member's weights if they are its best; without validation rows, the latest are."""
        self._stack.eval()
        batches = self._batches.validation()
        parts = [(self._loss(self._stack, x, y) * weights).sum(1) for x, y, weights in batches]
        self._stack.train()
        # An infinite weight can hide behind a saturated unit.
        extremes = [self._stack.by_member(each).flatten(1).abs().amax(1) for each in self._parameters]
        both = torch.stack([torch.stack(parts).sum(0), torch.stack(extremes).amax(0)])
        losses, largest = both.cpu().numpy()
        if not (sound := np.isfinite(losses) & np.isfinite(largest)).all():
            raise RunError(
                f"Member {self.indices[sound.argmin()]} diverged by epoch {self.epoch}: its loss or weights"
                f" are not finite. Try a learning_rate below {self.training.learning_rate:g}."
            )
        better = np.flatnonzero((losses < self._best_loss) | (not self._validates))
        self._best_loss[better], self._best_epoch[better] = losses[better], self.epoch
        positions = torch.tensor(better, device=self.device)
        for name, tensor in self._weights.items():
            self._best[name][positions] = tensor[positions]

    def snapshot(self, position: int) -> Snapshot:
        resume: Arrays = {}
        if self.epoch < self.training.epochs:
            resume = _arrays(self._state, position)
            resume["generator"] = self._generators[position].get_state().numpy()
        best_epoch, best_loss = int(self._best_epoch[position]), float(self._best_loss[position])
        return Snapshot(self.epoch, best_epoch, best_loss, _arrays(self._best, position), resume)

    def restore(self, position: int, snapshot: Snapshot) -> None:
        self.epoch = snapshot.epoch
        self._best_epoch[position], self._best_loss[position] = snapshot.best_epoch, snapshot.best_loss
        self._generators[position].set_state(torch.tensor(snapshot.resume["generator"]))
        for tensors, arrays in ((self._state, snapshot.resume), (self._best, snapshot.best_weights)):
            for name, tensor in tensors.items():
                tensor[position] = torch.tensor(arrays[name])
        for count in self._steps:
            count.fill_(self.epoch * self.training.steps_per_epoch)


def _laid_out_like(gradient: Tensor, parameter: Tensor) -> Tensor:
    """The gradient with the parameter's strides, since fused Adam walks both through memory in step."""
    alike = gradient.stride() == parameter.stride()
    return gradient if alike else torch.empty_like(parameter).copy_(gradient)


def _arrays(tensors: dict[str, Tensor], position: int) -> Arrays:
    return {
        name: tensor[position].contiguous().to("cpu", copy=True).numpy() for name, tensor in tensors.items()
    }


def flip_and_turn(inputs: Tensor) -> Tensor:
    """Mirrors half of the `(members, rows, channels, height, width)` images and turns each a little."""
    images = inputs.flatten(0, 1)
    height, width = images.shape[2:]
    angle, coin = torch.rand(2, len(images), 1, 1, device=images.device, dtype=images.dtype) * 2 - 1
    cos, sin = (angle * _LARGEST_TURN).cos(), (angle * _LARGEST_TURN).sin()
    # Pixel centres, measured from the middle of the image.
    across = (torch.arange(width, device=images.device, dtype=images.dtype) - (width - 1) / 2) * coin.sign()
    down = torch.arange(height, device=images.device, dtype=images.dtype)[:, None] - (height - 1) / 2
    sources = (across * cos - down * sin) * (2 / width), (across * sin + down * cos) * (2 / height)
    return functional.grid_sample(images, torch.stack(sources, 3), align_corners=False).reshape(inputs.shape)
