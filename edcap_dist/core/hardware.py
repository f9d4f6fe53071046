"""What this process has to compute with."""

import ctypes
import os
import sys
from functools import cache


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@cache
def has_gpu() -> bool:
    # Importing torch takes seconds, so first see whether there is a driver at all.
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    import torch

    return torch.cuda.is_available()


def gpu_is_started() -> bool:
    return "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized()


def current_gpu() -> str:
    import torch

    return f"cuda:{torch.cuda.current_device()}"
