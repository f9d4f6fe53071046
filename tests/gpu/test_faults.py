"""What can go wrong on a GPU, brought about without one."""

import sys

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits, load_iris
from sklearn.naive_bayes import GaussianNB
from torch import nn

import edcap_dist as ed
from edcap_dist.classifiers.members import networks
from edcap_dist.core import hardware
from edcap_dist.core.options import ScanOptions
from edcap_dist.lowering.prepared import prepare
from edcap_dist.lowering.pytorch.devices import is_recurrent
from edcap_dist.scanning import worker
from tests.emulator.machine import fresh_devices
from tests.gpu.pretend import pretended_gpu

X, Y = load_iris(return_X_y=True)
IMAGES, DIGITS = (load_digits().images[:60, None] / 16).astype("float32"), load_digits().target[:60]
BLACK_BOX = {"cells": 6, "engine": "black-box", "details": False}
FELL_BACK = "The work runs on the CPU, since it failed on the GPU: "


@pytest.fixture(autouse=True)
def _any_work_is_worth_a_gpu(monkeypatch):
    monkeypatch.setattr(worker, "_WORTH_A_GPU", 0)


class Plain(nn.Module):
    """Holds tensors and a device that `to` does not move, and makes a tensor without naming one."""

    def __init__(self, shape=(4,), outputs=3):
        super().__init__()
        self.layer, self.mean, self.more = (
            nn.Linear(*shape, outputs),
            torch.tensor([5.8, 3, 3.8, 1.2]),
            [torch.ones(4)],
        )
        self.device = torch.device("cpu")

    def forward(self, rows):
        return self.layer((rows.to(self.device) - self.mean) * self.more[0] + torch.zeros(4))


class Homebound(Plain):
    def forward(self, rows):
        return super().forward(rows * torch.from_numpy(np.ones(4, "float32")))


def exported():
    return torch.export.export(Plain(), (torch.zeros(2, 4),))


def counts(report):
    return report.per_class.region_cells.tolist()


@pytest.mark.parametrize("make", [Plain, exported])
def test_plain_tensors_and_devices_move_with_a_module(make, caplog):
    torch.manual_seed(0)
    expected = ed.scan(module := make(), X, Y, device="cpu", **BLACK_BOX)
    with pretended_gpu():
        report = ed.scan(module, X, Y, **BLACK_BOX)
    assert (
        report.engine == "black box (meta)"
        and counts(report) == counts(expected)
        and FELL_BACK not in caplog.text
    )


def test_they_move_for_an_attack_too():
    torch.manual_seed(0)
    expected = ed.attack(module := Plain(), X, Y, steps=3, device="cpu")
    with pretended_gpu() as seen:
        assert ed.attack(module, X, Y, steps=3, device="cuda").equals(expected) and "sign" in seen


def test_a_module_that_cannot_leave_the_cpu_stays_there_with_a_note(caplog):
    expected = ed.scan(module := Homebound(), X, Y, device="cpu", **BLACK_BOX)
    with pretended_gpu():
        report = ed.scan(module, X, Y, **BLACK_BOX)
        with pytest.raises(ed.RunError, match="same device"):
            ed.scan(module, X, Y, device="cuda", **BLACK_BOX)
    assert report.engine == "black box (cpu)" and counts(report) == counts(expected)
    assert [FELL_BACK in each and "same device" in each for each in caplog.messages] == [True]


def test_a_network_of_ones_own_is_tried_before_it_is_trained_or_asked(caplog):
    with pretended_gpu() as seen:
        model = ed.Ensemble(n_members=1, epochs=1, network=Homebound).fit(X, Y)
        assert np.array_equal(model.predict(X), model.predict(X)) and "addmm" not in seen
    assert [FELL_BACK in each for each in caplog.messages] == [True, True]
    model = ed.Ensemble(n_members=1, epochs=1, network=Plain, device="cpu").fit(X, Y)
    expected = model.member_outputs(X)
    with pretended_gpu() as seen:
        assert np.array_equal(model.set_params(device="auto").member_outputs(X), expected) and "addmm" in seen


@pytest.fixture(scope="module")
def image_classifier():
    return (
        ed.Ensemble(n_members=1, network="mnist", epochs=1, device="cpu")
        .fit(IMAGES, DIGITS)
        .set_params(device="auto")
    )


def test_an_image_classifier_keeps_to_the_device_of_its_attack(image_classifier):
    networks._PLACED.clear()
    with pretended_gpu() as seen:
        ed.attack(image_classifier, IMAGES, DIGITS, method="noise", device="cpu")
        assert not seen
        ed.attack(image_classifier, IMAGES, DIGITS, method="noise")
    networks._PLACED.clear()
    assert seen["convolution"] == {"ieee"}


def test_an_image_classifier_asks_ray_for_a_gpu(image_classifier):
    grid = ed.Grid([(0, 1)] * 64, 2)
    assert prepare(image_classifier, grid, None, None, ScanOptions())[0].can_use_gpu


def test_convolutions_that_decide_labels_are_not_in_tf32():
    module = nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 3, 4), nn.Flatten())
    before = torch.backends.cudnn.conv.fp32_precision
    with pretended_gpu() as seen:
        ed.scan(module, X, Y, **BLACK_BOX)
        ed.attack(module, X, Y, steps=2, device="cuda")
    assert seen["convolution"] == {"ieee"} and torch.backends.cudnn.conv.fp32_precision == before == "tf32"
    assert torch.backends.cudnn.allow_tf32


class AsUnderCudnn(nn.LSTM):
    def forward(self, steps):
        outputs, state = super().forward(steps)
        if outputs.requires_grad and torch.backends.cudnn.enabled and not self.training:
            outputs.register_hook(
                lambda _: pytest.fail("cudnn RNN backward can only be called in training mode")
            )
        return outputs, state


class Recurrent(nn.Module):
    def __init__(self, shape=(4,), outputs=3, kind=AsUnderCudnn):
        super().__init__()
        self.steps = kind(1, outputs, batch_first=True)

    def forward(self, rows):
        return self.steps(rows[:, :, None])[0][:, -1]


def test_gradients_of_a_recurrent_module_avoid_cudnn():
    model = ed.CCAT(network=Recurrent, epochs=1, device="cpu").fit(X, Y)
    for each in (Recurrent(), model):
        assert len(ed.attack(each, X, Y, steps=2, objective="paper", device="cpu"))
    assert torch.backends.cudnn.enabled


@pytest.mark.filterwarnings("ignore")
def test_recurrent_layers_are_seen_in_scripts_and_exported_programs():
    module, rows = Recurrent(kind=nn.GRU), torch.zeros(2, 4)
    forms = (
        torch.jit.script(module),
        torch.jit.trace(module, rows),
        torch.export.export(module, (rows,)).module(),
    )
    assert all(map(is_recurrent, forms)) and not is_recurrent(exported().module())


def too_old(patch):
    def fail(*_, **__):
        raise RuntimeError(
            "CUDA error: no kernel image is available for execution on the device\nMore lines."
        )

    patch.setattr(torch.cuda, "current_device", fail)


def full(patch):
    ones = torch.ones
    patch.setattr(torch, "ones", lambda *shape, device=None, **more: ones(*shape, **more))
    for name, value in {
        "current_device": 0,
        "mem_get_info": (5 << 20, 0),
        "memory_reserved": 0,
        "memory_allocated": 0,
    }.items():
        patch.setattr(torch.cuda, name, lambda *_, value=value: value)


def without_bindings(patch):
    patch.setattr(hardware, "current_gpu", lambda: "cuda:0")
    patch.delitem(sys.modules, "edcap_dist.engines.devices.cuda", raising=False)
    patch.setitem(sys.modules, "cuda.bindings", None)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(too_old, "no kernel image"), (full, "only 5 MiB"), (without_bindings, "pip install cuda-bindings")],
)
def test_auto_tries_the_gpu_and_cuda_names_what_is_wrong(fault, cause, monkeypatch, caplog):
    expected = ed.scan(model := GaussianNB().fit(X, Y), X, Y, cells=8, device="cpu", details=False)
    monkeypatch.setattr(hardware, "has_gpu", lambda: True)
    fault(monkeypatch)
    with fresh_devices():
        report = ed.scan(model, X, Y, cells=8, details=False)
        with pytest.raises(ed.EdcapError, match=cause):
            ed.scan(model, X, Y, cells=8, device="cuda", details=False)
    assert report.engine == expected.engine and counts(report) == counts(expected)
    [note] = caplog.messages
    assert note.startswith(FELL_BACK) and cause in note and "\n" not in note


def test_auto_leaves_a_driver_that_refuses_the_kernels(emulator, monkeypatch, caplog):
    driver = emulator._driver
    monkeypatch.setattr(driver, "cuModuleLoadData", lambda _: (driver.CUresult.CUDA_ERROR_INVALID_VALUE,))
    assert "cpu" in ed.scan(GaussianNB().fit(X, Y), X, Y, cells=8, details=False).engine
    assert "CUDA_ERROR_INVALID_VALUE" in caplog.text


def test_training_leaves_a_gpu_that_is_too_old(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    too_old(monkeypatch)
    ed.Ensemble(n_members=1, epochs=1, network=Plain).fit(X, Y)
    assert "too old" in caplog.text
