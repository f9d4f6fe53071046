import pytest
import torch

needs_a_real_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


def few_on_the_emulator(names, *few):
    """All the names on a real GPU. The emulator takes a good part of a second to compile each kernel."""
    assert set(few) <= set(names)
    return list(names if torch.cuda.is_available() else few)
