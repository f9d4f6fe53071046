import numpy as np
import pytest
import torch
from torch import nn

from edcap_dist.classifiers.members import losses
from edcap_dist.classifiers.members.networks import DenseStack, seeded
from edcap_dist.classifiers.members.plan import Adversary, Architecture


@pytest.fixture
def batch():
    with seeded(0):
        yield torch.rand(1, 40, 5), torch.randint(2, (1, 40))


def network(outputs, hidden=()):
    return DenseStack(
        Architecture("dense", (5,), outputs, hidden, "tanh"), [torch.Generator().manual_seed(0)]
    )


def test_the_attack_finds_the_best_corner_for_a_linear_model(batch):
    inputs, targets = batch
    stack = network(2)
    weights = stack.layers[0][0][0].detach()
    towards_wrong = (weights[1 - targets] - weights[targets]).sign()
    change = losses.attack(stack, inputs, targets, Adversary(epsilon=0.1, steps=60, step_size=0.005))
    torch.testing.assert_close(inputs + change, (inputs + 0.1 * towards_wrong).clamp(0, 1))
    assert stack.training


def test_more_steps_never_give_a_weaker_attack(batch):
    inputs, targets = batch
    stack, strengths = network(4, (16, 16)), []
    for steps in range(1, 12):
        with seeded(1):  # Steps this long overshoot.
            change = losses.attack(stack, inputs, targets, Adversary(0.8, steps, step_size=3))
        wrong = stack(inputs + change).softmax(2).scatter(2, targets[..., None], 0).amax(2)
        strengths.append(wrong[0].detach().numpy())
    assert (np.diff(strengths, axis=0) >= -1e-6).all()
    assert strengths[-1].mean() > strengths[0].mean()


@pytest.mark.parametrize("size", [0.0, 0.01, 0.1, 0.3])
def test_ccats_target_goes_from_one_hot_to_uniform(batch, size, monkeypatch):
    inputs, targets = batch
    monkeypatch.setattr(losses, "attack", lambda _, rows, *__: torch.full_like(rows, size))
    stack = network(4, (8,))
    moved = torch.tensor([size, 0] * 20)[:, None]
    trust = (1 - moved / 0.3) ** 12
    wanted = trust * nn.functional.one_hot(targets[0], 4) + (1 - trust) / 4
    expected = nn.functional.cross_entropy(stack(inputs + moved)[0], wanted, reduction="none")
    torch.testing.assert_close(losses.calibrated(stack, inputs, targets, Adversary(0.3, 1, 0.1))[0], expected)


def test_contrast_rewards_an_auto_encoder_for_its_rows_and_against_points_beside_them(batch):
    rows, blurs = batch[0] * torch.tensor([1, 1, 1, 1, 0]), torch.zeros(1, 1, 1)

    def loss(network):
        with seeded(0):
            return losses.contrast(network, rows, batch[1], blurs).mean().item()

    copying, flattening = (
        loss(lambda points: points),
        loss(lambda points: points * torch.tensor([1, 1, 1, 1, -9])),
    )
    assert copying == pytest.approx(losses._PUSH)
    assert flattening < 0.8 * copying < copying < loss(lambda points: points + 9)
