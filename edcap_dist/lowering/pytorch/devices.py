"""Running a user's torch module on a GPU, though it was written for the CPU."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import fx, nn

Module = TypeVar("Module", bound=nn.Module)
_TORCHS_OWN = frozenset(vars(nn.Module()))
_RECURRENT = re.compile(r"\b(lstm|gru|rnn)(_tanh|_relu)?\b", re.IGNORECASE)


def move(module: Module, device: str | torch.device) -> Module:
    """As `module.to(device)`, which misses plain tensors, and the devices in attributes and in an exported graph."""

    def moved(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(device)
        if type(value) in (list, tuple):
            return type(value)(map(moved, value))
        if type(value) is dict:
            return {key: moved(item) for key, item in value.items()}
        return torch.device(device) if isinstance(value, torch.device) else value

    for part in module.to(device).modules():
        attributes = vars(part)
        for name, value in attributes.items():
            if name == "device" and isinstance(value, str) and re.fullmatch(r"cpu|cuda(:\d+)?", value):
                attributes[name] = str(device)
            elif name not in _TORCHS_OWN and _has_a_device(value):
                attributes[name] = moved(value)
        if isinstance(part, fx.GraphModule):
            for node in part.graph.nodes:
                node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), moved)
            part.recompile()
    return module


def _has_a_device(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return any(map(_has_a_device, value.values() if isinstance(value, dict) else value))
    return isinstance(value, torch.Tensor | torch.device)


def making_tensors_on(device: torch.device) -> AbstractContextManager[object]:
    """A `forward` that makes tensors, and names no device, gets them where its input is."""
    return nullcontext() if device.type == "cpu" else device


@contextmanager
def deciding_on(device: torch.device) -> Iterator[None]:
    """For scores that decide labels. By default cuDNN computes in TF32, which keeps 10 of float32's 23 bits."""
    backends: Any = torch.backends
    with making_tensors_on(device), ExitStack() as stack:
        for each in (
            () if device.type == "cpu" else (backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul)
        ):
            stack.callback(setattr, each, "fp32_precision", each.fp32_precision)
            each.fp32_precision = "ieee"
        yield


def is_recurrent(module: nn.Module) -> bool:
    """Whether it has an LSTM, GRU or RNN: as a layer, in TorchScript or in an exported graph."""
    for part in module.modules():
        if isinstance(part, nn.RNNBase) or _RECURRENT.fullmatch(getattr(part, "original_name", "")):
            return True
        if isinstance(part, fx.GraphModule) and any(
            _RECURRENT.search(str(n.target)) for n in part.graph.nodes
        ):
            return True
    return False


@contextmanager
def cudnn_unless(recurrent: bool) -> Iterator[None]:
    """cuDNN refuses the backward pass of a recurrent layer in evaluation mode, and torch's own kernels do not."""
    with ExitStack() as stack:
        if recurrent:
            stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False
        yield
