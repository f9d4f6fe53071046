"""The losses. Each maps a stack, its inputs and its `(members, rows)` targets to `(members, rows)` values."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from edcap_dist.classifiers.members.networks import Stack
from edcap_dist.classifiers.members.plan import Adversary, Training

Loss = Callable[[Stack, Tensor, Tensor], Tensor]

_MOMENTUM, _BACKTRACK = 0.9, 1.5
# How fast CCAT's target turns from one-hot to uniform with the size of the perturbation.
_TRANSITION_POWER = 12
# Negatives lie this far from their rows, plus twice the blur. The push on them fades past an error of about 1.
_SCATTER, _PUSH = 0.3, 4.0


def loss_of(training: Training, indices: Sequence[int], device: torch.device) -> Loss:
    if training.loss == "contrast":
        blurs = [training.members[index].blur for index in indices]
        return partial(contrast, blurs=torch.tensor(blurs, device=device)[:, None, None])
    if training.adversary is not None:
        return partial(calibrated, adversary=training.adversary)
    return {"reconstruction": reconstruction, "bit": bit, "cross_entropy": cross_entropy}[training.loss]


def reconstruction(stack: Stack, inputs: Tensor, _: Tensor) -> Tensor:
    # The tiny term keeps the gradient finite at a perfect reconstruction.
    return ((stack(inputs).mT - inputs.mT).square().sum(1) + 1e-20).sqrt()


def contrast(stack: Stack, inputs: Tensor, _: Tensor, blurs: Tensor) -> Tensor:
    """Rows with a little noise are to be reconstructed, and negatives that are scattered around them are not.

    All members share the noise, so a member does not depend on the others in its stack.
    """
    rows, width = inputs.shape[1:]
    noise, scatter = torch.randn(2, width, rows, device=inputs.device) / width**0.5
    scatter *= 2 * torch.rand(rows, device=inputs.device)
    given = inputs.mT.contiguous()
    both = torch.cat([given.addcmul(blurs, noise), given.addcmul(_SCATTER + 2 * blurs, scatter)], 2)
    near, far = (stack(both.mT).mT - both).square().sum(1).chunk(2, 1)
    return near + _PUSH * (far / -2).exp()


def bit(stack: Stack, inputs: Tensor, targets: Tensor) -> Tensor:
    return functional.mse_loss(stack(inputs).squeeze(2).sigmoid(), targets.float(), reduction="none")


def cross_entropy(stack: Stack, inputs: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(stack(inputs).mT, targets, reduction="none")


def calibrated(stack: Stack, inputs: Tensor, targets: Tensor, adversary: Adversary) -> Tensor:
    """CCAT's loss: every other row is attacked, and the further it moved, the flatter its target."""
    change = torch.zeros_like(inputs)
    change[:, ::2] = attack(stack, inputs[:, ::2], targets[:, ::2], adversary)
    size = change.flatten(2).abs().amax(2)
    trust = (1 - (size / adversary.epsilon).clamp(max=1)) ** _TRANSITION_POWER
    logs = stack(inputs + change).log_softmax(2)
    return -trust * logs.gather(2, targets[..., None]).squeeze(2) - (1 - trust) * logs.mean(2)


def attack(stack: Stack, inputs: Tensor, targets: Tensor, adversary: Adversary) -> Tensor:
    """The change within epsilon and the unit box that best raises the likeliest wrong class."""

    def per_row(values: Tensor) -> Tensor:
        return values.view(*targets.shape, *[1] * (inputs.ndim - 2))

    @torch.enable_grad()
    def assess(change: Tensor) -> tuple[Tensor, Tensor]:
        moved = (inputs + change).requires_grad_()
        # The logarithm has the probability's order and gradient signs, and does not underflow.
        wrong = stack(moved).log_softmax(2).scatter(2, targets[..., None], -torch.inf).amax(2)
        return per_row(wrong.detach()), torch.autograd.grad(wrong.sum(), moved)[0].sign()

    was_training = stack.training
    stack.eval()
    low, high = (-inputs).clamp(min=-adversary.epsilon), (1 - inputs).clamp(max=adversary.epsilon)
    # Half of the rows start where they are, the others at a random distance.
    reach = per_row(torch.rand(targets.shape, device=inputs.device, dtype=inputs.dtype) * 2 - 1).clamp(min=0)
    change = ((torch.rand_like(inputs) * 2 - 1) * reach * adversary.epsilon).clamp(low, high)
    best, gradient = assess(change)
    direction, step = torch.zeros_like(inputs), torch.full_like(best, adversary.step_size)
    for _ in range(adversary.steps):
        direction = direction.lerp(gradient, 1 - _MOMENTUM)
        trial = change.addcmul(step, direction).clamp(low, high)
        value, trial_gradient = assess(trial)
        better = value >= best
        change, gradient = trial.where(better, change), trial_gradient.where(better, gradient)
        best = value.maximum(best)
        step = step.where(better, step / _BACKTRACK)
    stack.train(was_training)
    return change
