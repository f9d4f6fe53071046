import sys

import pytest
from sklearn.datasets import load_iris
from sklearn.naive_bayes import GaussianNB

import edcap_dist as ed
from edcap_dist.core.errors import InputError


def test_a_gpu_scan_without_the_cuda_bindings_names_the_package(emulator, monkeypatch):
    monkeypatch.delitem(sys.modules, "edcap_dist.engines.devices.cuda")
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    X, y = load_iris(return_X_y=True)
    with pytest.raises(InputError, match="pip install cuda-bindings"):
        ed.scan(GaussianNB().fit(X, y), X, y, cells=8, device="cuda")
