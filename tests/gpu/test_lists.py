"""Drawing, labelling and weighing on a GPU, which must give the CPU's very cells and figures."""

import numpy as np
import pytest
from sklearn.datasets import load_wine
from sklearn.ensemble import HistGradientBoostingClassifier

import edcap_dist as ed
from tests.engines import test_lists as on_any_device


def test_a_circuit_gives_each_cell_its_sums(gpu):
    on_any_device.test_a_circuit_gives_each_cell_its_sums((1000, 70, 5000, 2, 999, 64), gpu)


def test_one_hot_inputs_are_looked_up(gpu):
    on_any_device.test_the_first_pass_labels_nearly_all_cells_of_a_one_hot_network(6, 2, 9, gpu)


def test_a_draw_depends_on_its_number_alone(gpu, monkeypatch):
    on_any_device.test_a_draw_depends_on_its_number_alone(monkeypatch, gpu)


def test_an_estimate_is_that_of_the_cpu(gpu):
    X, y = load_wine(return_X_y=True)
    model = ed.Guard(HistGradientBoostingClassifier(max_iter=8), gate="gaussian").fit(X[:, :6], y)
    options = {
        "grid": ed.Grid([(x.min() - np.ptp(x), x.max() + np.ptp(x)) for x in X.T[:6]], 30),
        "samples": 20_000,
    }
    on_cpu, on_gpu = (ed.estimate(model, X[:, :6], y, device=name, **options) for name in ("cpu", "cuda"))
    assert on_gpu.engine == "compiled (cuda)" and on_gpu.scanned_cells == on_cpu.scanned_cells
    for column in ("region_low", "region_cells", "region_high"):
        assert on_gpu.per_class[column].tolist() == pytest.approx(on_cpu.per_class[column].tolist(), rel=1e-5)
    assert {"draw_uniform", "draw_sheared", "weigh_sheared", "run_circuit", "list 32"} <= gpu.launched
