"""The members that are torch modules: the papers' image networks, and the user's own."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from edcap_dist.classifiers.members.plan import Architecture
from edcap_dist.classifiers.members.tensor_file import checksum
from edcap_dist.core.errors import InputError

Shape = tuple[int, ...]
_ALIGNMENT = 8


class _FirstConvolution(nn.Conv2d):
    """cuDNN has no fast half-precision kernel for one channel, so there it is a product with the patches."""

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if self.in_channels > 1 or not torch.is_autocast_enabled(images.device.type):
            return super().forward(images)
        size = self.kernel_size[0]
        # Tensor cores want rows of a multiple of 8. The patches' spare columns meet zero weights.
        margin, spare = size // 2, -size % _ALIGNMENT
        padded = functional.pad(images[:, 0], (margin, margin + spare, margin, margin))
        patches = padded.unfold(1, size, 1).unfold(2, size + spare, 1)
        rows = patches.to(torch.bfloat16, memory_format=torch.contiguous_format).flatten(3)
        weights = functional.pad(self.weight[:, 0], (0, spare)).flatten(1)
        return functional.linear(rows, weights, self.bias).permute(0, 3, 1, 2)


def mnist(shape: Shape, outputs: int) -> nn.Module:
    channels, height, width = shape
    # Pooling before the ReLU gives the same values for a quarter of the ReLU's work.
    return nn.Sequential(
        *(_FirstConvolution(channels, 32, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(32, 64, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(64 * (height // 4) * (width // 4), 1024), nn.ReLU()),
        nn.Linear(1024, outputs),
    )


def cifar10(shape: Shape, outputs: int) -> nn.Module:
    channels, height, width = shape
    layers: list[nn.Module] = []
    for wide, dropout in ((32, 0.4), (64, 0.5), (128, 0.6)):
        layers += [_normalised(channels, wide, 5), nn.ReLU(), _normalised(wide, wide, 5), nn.ReLU()]
        layers += [nn.MaxPool2d(2), nn.Dropout(dropout)]
        channels = wide
    return nn.Sequential(
        *layers,
        *(nn.Flatten(), nn.Linear(128 * (height // 8) * (width // 8), 512), nn.ReLU(), nn.Dropout(0.7)),
        *(nn.Linear(512, 256), nn.ReLU(), nn.Dropout(0.8)),
        nn.Linear(256, outputs),
    )


def resnet18(shape: Shape, outputs: int) -> nn.Module:
    """With a first convolution of 5x5 and stride 1, which suits small images."""
    layers: list[nn.Module] = [_normalised(shape[0], 64, 5), nn.ReLU(), nn.MaxPool2d(3, stride=2, padding=1)]
    for channels, wide in ((64, 64), (64, 128), (128, 256), (256, 512)):
        layers += [_Residual(channels, wide), _Residual(wide, wide)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, outputs))


class _Residual(nn.Module):
    def __init__(self, channels: int, wide: int) -> None:
        super().__init__()
        stride = wide // channels
        self.body = nn.Sequential(
            _normalised(channels, wide, 3, stride), nn.ReLU(), _normalised(wide, wide, 3)
        )
        self.shortcut = nn.Identity() if stride == 1 else _normalised(channels, wide, 1, stride)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.body(images) + self.shortcut(images))


def _normalised(channels: int, wide: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(channels, wide, size, stride, size // 2, bias=False), nn.BatchNorm2d(wide))


_BUILT_IN: dict[str, Callable[[Shape, int], nn.Module]] = {
    "mnist": mnist,
    "cifar10": cifar10,
    "resnet18": resnet18,
}


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Modules draw from torch's global generator, which the caller gets back as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def build(network: Architecture, seed: int) -> nn.Module:
    """A float32 module on the CPU with fresh weights. A copied module keeps its frozen layers."""
    with seeded(seed):
        if isinstance(network.kind, nn.Module):
            module = copy.deepcopy(network.kind).cpu()
            for layer in module.modules():
                trainable = any(parameter.requires_grad for parameter in layer.parameters())
                if trainable and hasattr(layer, "reset_parameters"):
                    layer.reset_parameters()  # type: ignore[operator]
        else:
            builder = _BUILT_IN[network.kind] if network.is_built_in else network.kind
            try:
                module = builder(network.input_shape, network.outputs)
            except TypeError as error:
                raise InputError(f"network is called with (input_shape, outputs): {error}") from error
            if not isinstance(module, nn.Module):
                raise InputError(f"network gave a {type(module).__name__}, not a torch module.")
        module = module.cpu().float().eval()
        _check_shapes(module, network)  # Also gives lazy layers their weights.
    return module


def _check_shapes(module: nn.Module, network: Architecture) -> None:
    try:
        with torch.no_grad():
            result = module(torch.zeros(2, *network.input_shape, dtype=torch.float32))
    except (RuntimeError, ValueError) as error:
        raise InputError(f"The network cannot take rows of shape {network.input_shape}: {error}") from error
    if not isinstance(result, torch.Tensor) or result.numel() != 2 * network.outputs:
        found = result.numel() // 2 if isinstance(result, torch.Tensor) else f"a {type(result).__name__}"
        raise InputError(
            f"The network must give {network.outputs} output(s) for each row, and gives {found}."
        )
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise InputError("The network has no weights to train.")


def behaviour_of(network: Architecture, rows: np.ndarray) -> str:
    """A hash of a user's module that is the same in every process, which its pickle is not."""
    module = build(network, 0)
    arrays = {name: tensor.numpy().copy() for name, tensor in module.state_dict().items()}
    with seeded(0), torch.no_grad():
        # Its printed form does not show what `forward` does. Half precision hides the thread count.
        arrays["outputs"] = module.train()(torch.tensor(rows)).half().numpy()
    frozen = [name for name, parameter in module.named_parameters() if not parameter.requires_grad]
    return checksum(f"{module} {frozen}", arrays)
