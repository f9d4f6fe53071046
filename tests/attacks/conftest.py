import pytest
import torch
from sklearn.datasets import load_digits

import edcap_dist as ed

_TRAINING_ROWS = 1200


@pytest.fixture(scope="session")
def digits():
    """Held-out 8x8 images from 0 to 1, their labels, and the same for training."""
    data = load_digits()
    X, y = (data.images / 16).astype("float32")[:, None], data.target
    return X[_TRAINING_ROWS:][:300], y[_TRAINING_ROWS:][:300], (X[:_TRAINING_ROWS], y[:_TRAINING_ROWS])


@pytest.fixture(scope="session")
def trained(digits):
    models = {
        "rmaggnet": ed.RMAggNet(epochs=20),
        "ensemble": ed.Ensemble(n_members=8, epochs=15),
        "ccat": ed.CCAT(epochs=20, attack_steps=3),
        "enae": ed.EnAE(synthesis=False, layers=(8,), epochs=40),
        "mlp": ed.MLP(epochs=15, random_state=1),
    }
    return {name: model.fit(*digits[2]) for name, model in models.items()}


@pytest.fixture(autouse=True)
def _one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
