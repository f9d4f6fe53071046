"""Merged and rounded members, against the same members run one by one through plain torch."""

import pickle

import numpy as np
import pytest
import torch
from torch import nn

import edcap_dist as ed
from edcap_dist.attacks.goals import Confident
from edcap_dist.attacks.gradients import Differentiable
from edcap_dist.attacks.members import Convolution, Members
from edcap_dist.classifiers.members.networks import build, module_of
from edcap_dist.classifiers.members.plan import Architecture, FittedMember


def strided(shape, outputs):
    return nn.Sequential(
        *(nn.Conv2d(shape[0], 8, (3, 5), stride=2, padding=(0, 1), bias=False), nn.BatchNorm2d(8), nn.ELU()),
        *(nn.Conv2d(8, 8, 3, padding="same", groups=2), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(8 * 2 * 3, 1024), nn.Tanh(), nn.Linear(1024, outputs)),
    )


def mixing(shape, outputs):
    """Side by side, its members would share one softmax."""
    return nn.Sequential(
        nn.Conv2d(shape[0], 4, 3), nn.Softmax(1), nn.Flatten(), nn.Linear(4 * 9 * 11, outputs)
    )


def untrained(kind, shape, count):
    network, members = Architecture(kind, shape, 3), []
    for seed in range(count):
        state = build(network, seed).state_dict()
        weights = {
            f"module.{name}": (each + 0.1 * seed * ("running" in name)).numpy()
            for name, each in state.items()
        }
        members.append(FittedMember(network, weights, epoch=0, loss=0.0))
    return members


def check_against(plain, members, rows):
    """Both forms must survive the way to a cluster's workers, too."""
    exact = Members(members)
    wanted = torch.autograd.grad(plain.square().sum(), rows)[0].flatten(1)
    for form, tolerance, likeness in ((exact, 1e-4, 0.9999), (exact.rounded(), 0.05, 0.95)):
        if form is not None:
            ours = pickle.loads(pickle.dumps(form))(rows.flatten(1))
            slope = torch.autograd.grad(ours.square().sum(), rows)[0].flatten(1)
            assert (ours - plain).abs().max() <= tolerance * plain.abs().max()
            assert torch.cosine_similarity(slope, wanted, eps=0).min() > likeness
    return exact


@pytest.mark.parametrize(
    ("kind", "shape", "merges"),
    [("mnist", (1, 9, 10), True), (strided, (3, 11, 13), True), (mixing, (1, 11, 13), False)],
)
def test_modules_keep_their_outputs_and_gradients(kind, shape, merges):
    members = untrained(kind, shape, 3)
    rows = torch.rand(5, *shape, generator=torch.Generator().manual_seed(1), requires_grad=True)
    plain = torch.stack([module_of(member).module(rows) for member in members], 1)
    assert len(check_against(plain, members, rows).parts) == (1 if merges else 3)


@pytest.mark.parametrize("outputs", [1, 3])
def test_dense_members_keep_their_outputs_and_gradients(outputs):
    network, random = Architecture("dense", (300,), outputs, (64,), "tanh"), np.random.default_rng(0)
    shapes = network.weight_shapes.items()
    weights = [
        {name: random.normal(0, 0.1, shape).astype("float32") for name, shape in shapes} for _ in range(4)
    ]
    rows = torch.tensor(random.random((20, 300), np.float32), requires_grad=True)
    tensors = [list(map(torch.tensor, each.values())) for each in weights]
    plain = torch.stack([(w1 @ (w0 @ rows.T + b0).tanh() + b1).T for w0, b0, w1, b1 in tensors], 1)
    check_against(plain, [FittedMember(network, each, epoch=0, loss=0.0) for each in weights], rows)


@pytest.mark.parametrize(
    ("size", "stride", "padding"), [(5, 1, 2), (5, 2, 0), (1, 3, 0), (7, 2, 3), (4, 4, 1)]
)
def test_the_way_back_to_few_channels_is_the_convolutions_own(size, stride, padding):
    plain, images = nn.Conv2d(2, 3, size, stride, padding), torch.rand(2, 2, 14, 17, requires_grad=True)
    with torch.no_grad():
        ours = Convolution([plain])
    slopes = [torch.autograd.grad(each(images).square().sum(), images)[0] for each in (ours, plain)]
    assert torch.allclose(*slopes, atol=1e-4)


def test_no_row_is_done_on_the_word_of_the_rough_form():
    form = Differentiable(nn.Identity(), Confident(0.0), True, False, rough=nn.Threshold(0.5, 9.0))
    logits = torch.tensor([[1.0, 0.0], [1.0, 2.0], [2.0, 1.0]])
    assert form.assess(logits, torch.zeros(3, dtype=torch.int64), 0).done.tolist() == [False, True, False]


def test_members_that_are_modules_are_attacked_too(digits):
    def network(shape, outputs):
        return nn.Sequential(nn.Conv2d(1, 4, 3), nn.Flatten(), nn.Linear(144, outputs))

    model = ed.Ensemble(n_members=2, network=network, epochs=5, learning_rate=0.02).fit(*digits[2])
    table = ed.attack(model, *digits[:2], epsilons=[0, 0.2], steps=10, rows=100)
    assert table["correct"][0] > 0.7 and table["incorrect"][1] > 0.9
