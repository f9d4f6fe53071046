import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

import edcap_dist as ed
from tests.gpu.cases import needs_a_real_gpu

pytestmark = needs_a_real_gpu
DIGITS = load_digits()
X, Y = (DIGITS.images / 16).astype("float32")[:, None], DIGITS.target


@pytest.mark.parametrize("objective", ["aware", "paper"])
@pytest.mark.parametrize(
    "model",
    [
        ed.RMAggNet(epochs=10),
        ed.Ensemble(n_members=3, network="mnist", epochs=2),
        ed.CCAT(epochs=5),
        torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10)),
    ],
    ids=lambda model: type(model).__name__,
)
def test_the_gpu_attacks_as_well_as_the_cpu(model, objective):
    model = model.fit(X, Y) if hasattr(model, "fit") else model
    options = {"rows": 300, "objective": objective, "epsilons": [0.05, 0.2], "sweep": True}
    on_cpu = ed.attack(model, X, Y, device="cpu", **options)
    torch.cuda.reset_peak_memory_stats()
    on_gpu = ed.attack(model, X, Y, device="cuda", **options)
    assert torch.cuda.max_memory_allocated() > torch.cuda.memory_allocated()
    assert np.allclose(on_gpu, on_cpu, atol=0.05)
