import pytest
import torch
from torch import nn

from edcap_dist.classifiers.members import networks
from edcap_dist.classifiers.members.member_batch import flip_and_turn
from edcap_dist.classifiers.members.plan import Architecture
from edcap_dist.core.errors import InputError


def weights_in(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_the_mnist_network_has_the_papers_layers():
    module = networks.build(Architecture("mnist", (1, 28, 28), 10), seed=0)
    assert weights_in(module) == (25 + 1) * 32 + (25 * 32 + 1) * 64 + (7 * 7 * 64 + 1) * 1024 + 1025 * 10


def test_resnet18_differs_from_the_published_one_only_in_its_first_kernel():
    module = networks.build(Architecture("resnet18", (3, 32, 32), 1000), seed=0)
    assert weights_in(module) == 11_689_512 - 3 * 64 * (7 * 7 - 5 * 5)


def test_the_cifar_network_drops_units_only_in_training():
    module, images = (
        networks.build(Architecture("cifar10", (3, 32, 32), 10), seed=0),
        torch.rand(4, 3, 32, 32),
    )
    assert [layer.p for layer in module.modules() if isinstance(layer, nn.Dropout)] == [
        0.4,
        0.5,
        0.6,
        0.7,
        0.8,
    ]
    assert torch.equal(module(images), module(images))
    assert not torch.equal(module.train()(images), module(images))


def test_the_half_precision_first_layer_is_the_same_convolution():
    layer = networks.build(Architecture("mnist", (1, 12, 20), 1), seed=0)[0]
    images = torch.rand(3, 1, 12, 20, generator=torch.Generator().manual_seed(0))
    exact = nn.functional.conv2d(images, layer.weight, layer.bias, padding=2)
    with torch.autocast("cpu", torch.bfloat16):
        by_patches = layer(images).float()
    torch.testing.assert_close(by_patches, exact, atol=0.02, rtol=0)
    gradients = [torch.autograd.grad(each.square().mean(), layer.weight)[0] for each in (by_patches, exact)]
    torch.testing.assert_close(*gradients, atol=5e-4, rtol=0.02)


def test_copies_of_a_module_get_fresh_weights_except_where_frozen():
    template = nn.Sequential(nn.Linear(4, 5).requires_grad_(False), nn.Linear(5, 2))
    first, again, second = (networks.build(Architecture(template, (4,), 2), seed) for seed in (1, 1, 2))
    assert torch.equal(first[0].weight, template[0].weight)
    assert torch.equal(first[1].weight, again[1].weight)
    assert not torch.equal(first[1].weight, second[1].weight)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (nn.Linear(4, 3), r"must give 2 output\(s\) for each row, and gives 3"),
        (nn.Linear(9, 2), r"cannot take rows of shape \(4,\)"),
        (nn.Linear(4, 2).requires_grad_(False), "no weights to train"),
        (lambda shape, outputs: "net", "gave a str"),
        (lambda: nn.Linear(4, 2), r"\(input_shape, outputs\)"),
    ],
)
def test_an_unsuitable_module_is_refused(kind, message):
    with pytest.raises(InputError, match=message):
        networks.build(Architecture(kind, (4,), 2), seed=0)


def test_augmentation_mirrors_half_and_turns_by_up_to_ten_degrees():
    images = torch.zeros(1, 400, 1, 31, 61)
    images[..., 14:17, 49:52] = 1  # 20 pixels right of the middle
    with networks.seeded(0):
        moved = flip_and_turn(images)[0, :, 0]
    mass = moved.sum((1, 2))
    across = (moved.sum(1) * (torch.arange(61) - 30)).sum(1) / mass
    down = (moved.sum(2) * (torch.arange(31) - 15)).sum(1) / mass
    torch.testing.assert_close(across.hypot(down), torch.full((400,), 20.0), atol=0.1, rtol=0)
    assert 9.5 < (down / across).atan().rad2deg().abs().max() < 10.2
    assert 0.4 < (across < 0).float().mean() < 0.6
