"""What this process has to compute with."""

import ctypes
import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from edcap_dist.core.errors import RunError

_LEAST_FREE_BYTES = 256 << 20
# The device that each call under way was given. A model's own code runs on any of this process's threads.
_asked_devices: list[str] = []


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def thread_seconds() -> float:
    """This thread's processor time. Windows counts that in steps of 16 ms, so there it is the time that has passed."""
    return time.perf_counter() if sys.platform == "win32" else time.thread_time()


@cache
def has_gpu() -> bool:
    # Importing torch takes seconds, so first see whether there is a driver at all.
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    import torch

    return torch.cuda.is_available()


def gpu_is_started() -> bool:
    return "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized()


def current_gpu() -> str:
    """Its name, once it has computed something. That torch finds a GPU does not mean that it works."""
    import torch

    try:
        name = f"cuda:{torch.cuda.current_device()}"
        torch.ones(1, device=name).add(1).item()
        free = (
            torch.cuda.mem_get_info(name)[0]
            + torch.cuda.memory_reserved(name)
            - torch.cuda.memory_allocated(name)
        )
    except RuntimeError as error:
        raise RunError(
            f"The GPU is too old for this torch, full or broken ({_first_line(error)})."
        ) from error
    if free < _LEAST_FREE_BYTES:
        raise RunError(f"The GPU has only {free >> 20} MiB of memory free.")
    return name


def fallback_note(error: Exception) -> str:
    return f"The work runs on the CPU, since it failed on the GPU: {_first_line(error)}"


def say_fallback(note: str) -> None:
    logging.getLogger(__name__).warning("%s", note)


@contextmanager
def asked_for(device: str) -> Iterator[None]:
    """While a call has device="cpu", our classifiers do not choose a GPU for themselves."""
    _asked_devices.append(device)
    try:
        yield
    finally:
        _asked_devices.remove(device)


def is_kept_to_cpu() -> bool:
    return "cpu" in _asked_devices


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
