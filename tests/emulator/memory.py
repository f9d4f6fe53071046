"""The emulated GPU's memory: torch tensors whose addresses only a kernel can follow."""

import itertools
import weakref

import numpy as np
import torch

# Arrays lie 2 ** 40 bytes apart, so that no stray index reaches from one into another.
REGION_BITS = 40
# The device address, size and host address of each array whose address was taken. Row 0 stands for the stack.
REGIONS = np.zeros((1 << 22, 3), np.uint64)
_ROWS = itertools.count(1)
_GARBAGE = 0x6B


class DeviceTensor(torch.Tensor):
    """The result of an operation on one is another, as with a tensor on a GPU."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.numpy, torch.Tensor.__array__):
            raise TypeError("A tensor on the GPU must be copied to the host before NumPy can read it.")
        result = super().__torch_function__(function, types, args, kwargs)
        # A copy leaves its destination where it was, which may be on the host.
        return args[0] if function is torch.Tensor.copy_ else result

    def data_ptr(self):
        """An address that is valid for this view's elements alone, until their memory is freed."""
        assert self.is_contiguous(), "A kernel was given a tensor with gaps."
        if not self.numel():
            return 0
        row = next(_ROWS)
        start = (row << REGION_BITS) + self.storage_offset() * self.itemsize
        REGIONS[row] = start, self.nbytes, super().data_ptr()
        weakref.finalize(self.untyped_storage(), REGIONS.__setitem__, row, 0)
        return start


def spoiled(tensor):
    """The tensor, full of garbage."""
    tensor.untyped_storage().fill_(_GARBAGE)
    return tensor
