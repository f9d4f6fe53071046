"""A second torch device without a GPU. Its tensors hold real values, and refuse to mix with the CPU's as CUDA's do."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from edcap_dist.core import hardware

DEVICE, CPU = torch.device("meta"), torch.device("cpu")
_MAY_MIX = ("copy_", "index", "index_put", "index_put_", "_index_put_impl_", "_to_copy")


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {
            "strides": values.stride(),
            "storage_offset": values.storage_offset(),
            "dtype": values.dtype,
        }
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        tensor.held = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        raise NotImplementedError("The pretended GPU is gone.")


class _Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = {}  # the precision of cuDNN's convolutions during each kind of operation on the device

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.overloadpacket.__name__
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        held = {id(each.held): each for each in tensors if isinstance(each, Elsewhere)}
        if held and name not in _MAY_MIX and any(each.is_cpu and each.ndim for each in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        if held:
            self.seen.setdefault(name, set()).add(torch.backends.cudnn.conv.fp32_precision)
        target = kwargs.get("device") or (DEVICE if held and (name != "copy_" or args[0].is_meta) else CPU)
        args, kwargs = tree_map_only(Elsewhere, lambda each: each.held, (args, kwargs))
        result = function(*args, **kwargs | ({"device": CPU} if "device" in kwargs else {}))
        if target != DEVICE:
            return result
        return tree_map_only(
            torch.Tensor, lambda each: held[id(each)] if id(each) in held else Elsewhere(each), result
        )


class _Factories(TorchFunctionMode):
    """`torch.tensor`, and a list as an index, would drop their values before any operation is dispatched."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.tensor and torch.device((kwargs or {}).get("device") or CPU) == DEVICE:
            return function(*args, **kwargs | {"device": CPU}).to(DEVICE)
        if function is torch.Tensor.__getitem__ and isinstance(args[1], tuple):
            args = args[0], tuple(torch.tensor(each) if isinstance(each, list) else each for each in args[1])
        return function(*args, **kwargs or {})


@contextmanager
def pretended_gpu():
    """Gives the operations that have run on it."""
    with pytest.MonkeyPatch.context() as patch, _Factories(), _Operations() as operations:
        patch.setattr(hardware, "has_gpu", lambda: True)
        patch.setattr(hardware, "current_gpu", lambda: DEVICE.type)
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "mem_get_info", lambda *_: (1 << 30, 1 << 30))
        patch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
        patch.setattr(torch, "is_autocast_enabled", lambda *_: False)
        yield operations.seen
