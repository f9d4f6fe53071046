"""Members as torch modules: the papers' image networks, the user's own, and stacks of dense ones."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import sqrt
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from edcap_dist.classifiers.members.plan import (
    ACTIVATION_ARGUMENTS,
    Architecture,
    Device,
    FittedMember,
)
from edcap_dist.classifiers.members.tensor_file import checksum
from edcap_dist.core import hardware
from edcap_dist.core.errors import InputError, RunError
from edcap_dist.lowering.calling.labellers import call
from edcap_dist.lowering.pytorch.devices import (
    cudnn_unless,
    deciding_on,
    is_recurrent,
    making_tensors_on,
    move,
)

Shape = tuple[int, ...]
_ALIGNMENT = 8

# Scales of the first weights that keep a signal's size from layer to layer.
_GAINS = {"tanh": 1.0, "sigmoid": 4.0}
_RECTIFIER_GAIN = sqrt(2)

_BATCH_ROWS = 500


def choose_device(wanted: Device, worthwhile: bool, network: Architecture) -> torch.device:
    """A GPU is tried first, with the user's own network on it. If that fails, "auto" says so and takes the CPU."""
    if wanted == "cuda" and not torch.cuda.is_available():
        raise InputError("device is 'cuda', but torch finds no CUDA device. Use 'cpu' or 'auto'.")
    if wanted == "cuda" or (wanted == "auto" and worthwhile and torch.cuda.is_available()):
        trial = None if network.is_built_in else Single(network, 0, bfloat16=False)
        try:
            device = torch.device(hardware.current_gpu())
            if trial is not None:
                call(move(trial, device).eval(), torch.zeros(1, 2, *network.input_shape, device=device))
            return device
        except (RunError, torch.OutOfMemoryError) as error:
            if wanted == "cuda":
                raise
            hardware.say_fallback(hardware.fallback_note(error))
    return torch.device("cpu")


class _FirstConvolution(nn.Conv2d):
    """A convolution that multiplies patches where cuDNN has no fast kernel: one channel in half precision."""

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
    """ResNet-18 with a first convolution of 5x5 and stride 1, which suits small images."""
    layers: list[nn.Module] = [_normalised(shape[0], 64, 5), nn.ReLU(), nn.MaxPool2d(3, stride=2, padding=1)]
    for channels, wide in ((64, 64), (64, 128), (128, 256), (256, 512)):
        layers += [_Residual(channels, wide), _Residual(wide, wide)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, outputs))


class _Residual(nn.Module):
    def __init__(self, channels: int, wide: int) -> None:
        super().__init__()
        stride = wide // channels
        first = _normalised(channels, wide, 3, stride)
        self.body = nn.Sequential(first, nn.ReLU(), _normalised(wide, wide, 3))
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
    """Seeds torch's global generator, which modules draw from, and gives it back as it was."""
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
        module = move(module, "cpu").float().eval()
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


class DenseStack(nn.Module):
    """Dense members of one shape. A layer of all of them is one batched product."""

    def __init__(
        self, network: Architecture, generators: Sequence[torch.Generator], last_gain: float = 1.0
    ) -> None:
        super().__init__()
        self.network, self.generators = network, generators
        self.activation = getattr(functional, network.activation)
        self.arguments = ACTIVATION_ARGUMENTS.get(network.activation, ())
        # Stored as (members, outputs, inputs), so that the long axis of rows is the contiguous one.
        self.layers: list[tuple[Tensor, Tensor]] = []
        for depth, (inputs, outputs) in enumerate(network.layer_shapes):
            limit = _GAINS.get(network.activation, _RECTIFIER_GAIN) * sqrt(6 / (inputs + outputs))
            limit *= last_gain if depth == len(network.hidden) else 1
            weights = (2 * self._uniform(outputs, inputs) - 1) * limit
            # Inputs that lie around a half start every unit on its slope, not flat or dead.
            centre = 0.5 if depth == 0 or network.activation == "sigmoid" else 0.0
            layer = nn.Parameter(weights), nn.Parameter(-centre * weights.sum(2, keepdim=True))
            self.register_parameter(f"weights{depth}", layer[0])
            self.register_parameter(f"bias{depth}", layer[1])
            self.layers.append(layer)

    def forward(self, inputs: Tensor) -> Tensor:
        signal = inputs.mT
        for weights, bias in self.layers[:-1]:
            signal = self.activation(torch.baddbmm(bias, weights, signal), *self.arguments)
            if self.training and self.network.dropout:
                noise = torch.rand_like(signal) if signal.is_cuda else self._uniform(*signal.shape[1:])
                signal = signal * ((noise >= self.network.dropout) / (1 - self.network.dropout)).float()
        weights, bias = self.layers[-1]
        return torch.baddbmm(bias, weights, signal).mT

    def by_member(self, tensor: Tensor) -> Tensor:
        return tensor

    def _uniform(self, *shape: int) -> Tensor:
        draws = [torch.rand(shape, generator=each, dtype=torch.float32) for each in self.generators]
        return torch.stack(draws)


class Single(nn.Module):
    """One member that is a module of its own."""

    def __init__(self, network: Architecture, seed: int, bfloat16: bool) -> None:
        super().__init__()
        self.module = build(network, seed)
        # A user's module may view its tensors in ways that only the usual layout and precision allow.
        self.layout = torch.channels_last if network.is_built_in else torch.contiguous_format
        self.is_own, self.is_recurrent = not network.is_built_in, is_recurrent(self.module)
        self.mixed_precision = network.is_built_in and bfloat16
        if network.is_built_in:
            self.module.to(memory_format=self.layout)  # type: ignore[call-overload]

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.squeeze(0).contiguous(memory_format=self.layout)
        if self.is_own:
            # CCAT's attack takes gradients in evaluation mode.
            with making_tensors_on(rows.device), cudnn_unless(self.is_recurrent and not self.training):
                return self.module(rows).float().reshape(1, len(rows), -1)
        with torch.autocast(rows.device.type, torch.bfloat16, self.mixed_precision, cache_enabled=False):
            return self.module(rows).float().reshape(1, len(rows), -1)

    def by_member(self, tensor: Tensor) -> Tensor:
        """A view of one of the stack's tensors with a first axis of members."""
        return tensor[None]


# Both take `(members, rows, *input_shape)`, and give `(members, rows, outputs)`.
Stack = DenseStack | Single


# Modules stay between calls, on the CPU and on the device that "auto" chose. Here they are not pickled with the model.
_LOADED: WeakKeyDictionary[FittedMember, Single] = WeakKeyDictionary()
_PLACED: WeakKeyDictionary[FittedMember, Single] = WeakKeyDictionary()


@torch.no_grad()
def module_outputs(members: list[FittedMember], inputs: np.ndarray, wanted: Device) -> np.ndarray:
    """The `(rows, members, outputs)` results for `(rows, features)` float32 inputs."""
    modules = (
        list(map(module_of, members)) if wanted == "cpu" or hardware.is_kept_to_cpu() else _placed(members)
    )
    device, results = next(modules[0].parameters()).device, []
    for rows in torch.from_numpy(inputs).split(_BATCH_ROWS):
        batch = rows.to(device).reshape(1, -1, *members[0].network.input_shape)
        with deciding_on(device):
            results.append(torch.stack([module(batch)[0] for module in modules], 1).cpu())
    return torch.cat(results).double().numpy()


def _placed(members: list[FittedMember]) -> list[Single]:
    if not all(member in _PLACED for member in members):
        # A model trained on a GPU must still predict on a machine without one.
        device = choose_device("auto", True, members[0].network)
        for member in members:
            module = module_of(member)
            _PLACED[member] = module if device.type == "cpu" else move(copy.deepcopy(module), device)
    return [_PLACED[member] for member in members]


def module_of(member: FittedMember) -> Single:
    if member not in _LOADED:
        module = Single(member.network, 0, bfloat16=False)
        module.load_state_dict({name: torch.tensor(array) for name, array in member.weights.items()})
        _LOADED[member] = module.eval()
    return _LOADED[member]
