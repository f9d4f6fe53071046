"""Members that train as one computation: their weights, their optimiser and their best checkpoint."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from edcap_dist.classifiers.members.batches import Batches
from edcap_dist.classifiers.members.losses import loss_of
from edcap_dist.classifiers.members.plan import Arrays, Snapshot, Training
from edcap_dist.classifiers.members.stacks import DenseStack, Single, Stack
from edcap_dist.classifiers.members.tensor_file import prefixed
from edcap_dist.core.errors import RunError

# The functional form: the class takes a second to import, and adds overhead to every small step.
_adam = partial(
    adam, fused=True, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0, amsgrad=False, maximize=False
)
# An auto-encoder that starts with outputs near 0 starts as the Gaussian of its frame.
_QUIET = 0.05


class MemberBatch:
    """Dense members of one shape, or one member of any other kind."""

    def __init__(self, training: Training, indices: Sequence[int], inputs: Tensor) -> None:
        self.training, self.indices, self.device = training, indices, inputs.device
        self.network = training.members[indices[0]].network
        self.epoch = 0
        seeds = [training.seed_of(index) for index in indices]
        self._generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        self._stack: Stack = (
            DenseStack(self.network, self._generators, _QUIET if training.loss == "contrast" else 1.0)
            if self.network.is_dense
            else Single(
                self.network, seeds[0], bfloat16=inputs.is_cuda and torch.cuda.is_bf16_supported(False)
            )
        )
        self._stack.to(self.device).train()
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
            torch.default_generator.manual_seed(
                int(torch.randint(1 << 31, (), generator=self._generators[0]))
            )

    def step(self) -> None:
        """One batch for every member. It never waits for the device, so a CUDA graph can record it."""
        inputs, targets, row_weights = self._batches.next()
        losses = self._loss(self._stack, inputs, targets)
        # Members share no weights, so one backward pass gives each the gradient of its own loss.
        raw = torch.autograd.grad((losses * row_weights).sum(), self._parameters, materialize_grads=True)
        gradients = [_laid_out_like(*pair) for pair in zip(raw, self._parameters, strict=True)]
        with torch.no_grad():
            _adam(self._parameters, gradients, self._means, self._squares, [], self._steps, lr=self._rate)

    def rehearse(self) -> None:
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
        parts = [
            (self._loss(self._stack, x, y) * weights).sum(1) for x, y, weights in self._batches.validation()
        ]
        self._stack.train()
        # An infinite weight can hide behind a saturated unit.
        extremes = [self._stack.by_member(each).flatten(1).abs().amax(1) for each in self._parameters]
        losses, largest = (
            torch.stack([torch.stack(parts).sum(0), torch.stack(extremes).amax(0)]).cpu().numpy()
        )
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
            resume = _arrays(self._state, position) | {
                "generator": self._generators[position].get_state().numpy()
            }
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
    """Fused Adam walks both through memory in step."""
    return (
        gradient if gradient.stride() == parameter.stride() else torch.empty_like(parameter).copy_(gradient)
    )


def _arrays(tensors: dict[str, Tensor], position: int) -> Arrays:
    return {
        name: tensor[position].contiguous().to("cpu", copy=True).numpy() for name, tensor in tensors.items()
    }
