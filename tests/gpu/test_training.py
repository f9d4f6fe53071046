import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits, load_wine
from torch import nn

import edcap_dist as ed
from edcap_dist.classifiers.members import trainer
from tests.gpu.cases import needs_a_real_gpu

pytestmark = needs_a_real_gpu
IMAGES, DIGITS = load_digits().images, load_digits().target
WINE = load_wine(return_X_y=True)


@pytest.mark.parametrize("kind", ["EnAE", "RMAggNet", "Ensemble"])
def test_recorded_steps_give_the_members_that_the_cpu_gives(kind):
    settings = {"epochs": 10, "batch_size": 32, "activation": "tanh", "validation_fraction": 0.2}
    on_cpu, on_gpu = (getattr(ed, kind)(device=device, **settings).fit(*WINE) for device in ("cpu", "cuda"))
    np.testing.assert_allclose(on_gpu.member_outputs(WINE[0]), on_cpu.member_outputs(WINE[0]), atol=2e-3)


@pytest.mark.parametrize(
    "model",
    [
        ed.RMAggNet(network="mnist", m=5, epochs=8),
        ed.Ensemble(network="cifar10", n_members=3, agreement=0, epochs=400),
        ed.Ensemble(network="resnet18", n_members=2, agreement=0, epochs=20, augment=True),
        ed.CCAT(network="mnist", confidence=0, epochs=10, validation_fraction=0.1),
        ed.CCAT(confidence=0, epochs=20, dropout=0.1, device="cuda"),
    ],
    ids=["32-mnist", "cifar10", "resnet18-augmented", "ccat-mnist", "ccat-dense"],
)
def test_every_network_learns_and_predicts_the_same_on_the_cpu(model, tmp_path):
    model.fit(IMAGES[::2], DIGITS[::2])
    assert model.score(IMAGES[1::2], DIGITS[1::2]) > 0.85
    ed.save_model(model, tmp_path / "model.safetensors")
    on_cpu = ed.load_model(tmp_path / "model.safetensors").set_params(device="cpu")
    assert np.mean(on_cpu.predict(IMAGES[:200]) == model.predict(IMAGES[:200])) > 0.98


def test_python_logic_in_a_users_module_runs_at_every_step():
    batches = []

    class Watching(nn.Linear):
        def forward(self, rows):
            if self.training:
                batches.append((rows.is_cuda, rows.sum().item()))
            return super().forward(rows)

    model = ed.Ensemble(n_members=2, network=Watching(13, 3), epochs=30, learning_rate=0.1).fit(*WINE)
    assert len(batches) >= 2 * 30 * 3
    assert all(on_gpu for on_gpu, _ in batches)
    assert model.score(*WINE) > 0.9


def test_an_interrupted_training_continues_where_it_was(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "_SECONDS_BETWEEN_SAVES", 0)
    model = ed.Ensemble(epochs=40, activation="tanh", device="cuda")

    def interrupt(done, total):
        if done > total / 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        model.fit(*WINE, checkpoints=tmp_path, progress=interrupt)
    seen = []
    model.fit(*WINE, checkpoints=tmp_path, progress=lambda done, _: seen.append(done))
    resumed = model.member_outputs(WINE[0])
    assert seen[0] > 0
    np.testing.assert_allclose(resumed, model.fit(*WINE).member_outputs(WINE[0]), atol=1e-4)


def test_the_callers_cuda_generator_is_left_alone():
    before = torch.cuda.get_rng_state()
    ed.MLP(epochs=2, dropout=0.5, device="cuda").fit(*WINE)
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_two_ray_train_workers_share_a_gpu(cluster):
    model = ed.RMAggNet(network="mnist", epochs=8, device="cuda")
    assert model.fit(IMAGES[::2], DIGITS[::2], cluster=cluster).score(IMAGES[1::2], DIGITS[1::2]) > 0.9
