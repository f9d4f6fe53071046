"""Whole scans and estimates on a GPU, against each model's own `predict`."""

from unittest import mock

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.kernel_approximation import Nystroem
from sklearn.naive_bayes import GaussianNB

import edcap_dist as ed
from edcap_dist.engines.codegen.memory import Operands
from tests import oracles
from tests.gpu.cases import few_on_the_emulator
from tests.lowering import zoo
from tests.lowering.cell_by_cell import X, Y, assert_own_labels
from tests.lowering.test_zoo import MODELS, ON_TIES, ROWS

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
DENSE = {"engine_name": "compiled (cuda)", "device": "cuda", "prune": False}
PRUNED = {"engine_name": "compiled and pruned (cuda)", "device": "cuda"}
PAINTED = ["random forest", "XGBoost", "the paper's vote"]
SVMS = ["RBF SVC", "SVC with probabilities", "polynomial NuSVC", "one-class SVM"]
NEIGHBOURS = ["4 neighbours", "Manhattan neighbours", "neighbours by distance"]
OTHERS = ["extra trees after PCA", "MLP", "splines", "stack"]
OURS = {
    "EnAE": ed.EnAE(layers=(16, 16)),
    "RMAggNet": ed.RMAggNet(m=3, layers=(16,)),
    "Ensemble": ed.Ensemble(n_members=12, layers=(16,)),
}


@pytest.mark.parametrize("name", few_on_the_emulator(MODELS, *PAINTED, *SVMS, *NEIGHBOURS, *OTHERS))
def test_the_zoo_has_its_own_labels(gpu, name, tmp_path):
    model = clone(MODELS[name]).fit(ROWS, Y // 2 if name in zoo.BINARY else Y)
    assert_own_labels(model, tmp_path, grid=ON_TIES, **DENSE)
    assert {"tables", "8-bit labels"} <= gpu.launched
    assert "sweep_rows" in gpu.launched or name not in PAINTED


@pytest.fixture
def member_loops():
    """Counts the loops that like members share. A GPU's kernel writes small members out instead."""
    with mock.patch.object(Operands, "in_loop", autospec=True, side_effect=Operands.in_loop) as spy:
        yield spy


def test_members_that_all_read_one_node(gpu, member_loops, tmp_path):
    model = zoo.scaled(PCA(3), Nystroem(n_components=40, random_state=0), GaussianNB()).fit(X, Y)
    assert_own_labels(model, tmp_path, **DENSE)
    assert "tables 32" in gpu.launched and member_loops.called


@pytest.mark.parametrize("gate", ["gaussian", "autoencoder", "svm"])
def test_a_guarded_forest_has_its_own_labels(gpu, gate, tmp_path):
    model = ed.Guard(RandomForestClassifier(10, random_state=0), gate=gate).fit(ROWS, Y)
    assert_own_labels(model, tmp_path, grid=ON_TIES, **DENSE)
    assert {"tables 32", "sweep_rows"} <= gpu.launched


@pytest.mark.usefixtures("always_prune")
@pytest.mark.parametrize("name", OURS)
def test_our_classifiers_have_their_own_labels_visited_and_pruned(gpu, member_loops, name, tmp_path):
    model = clone(OURS[name]).set_params(epochs=60, device="cpu").fit(X[:, 2:], Y)
    grid = ed.Grid.from_data(X[:, 2:], 100)
    assert_own_labels(model, tmp_path / "dense", grid=grid, **DENSE)
    assert "tables 32" in gpu.launched and "branch" not in gpu.launched and member_loops.called
    assert_own_labels(model, tmp_path / "pruned", grid=grid, **PRUNED)
    assert {"branch 32", "boxes 32", "paint"} <= gpu.launched


@pytest.mark.usefixtures("always_prune")
def test_more_than_255_classes_are_stored_in_16_bits(gpu, tmp_path):
    random = np.random.default_rng(0)
    rows = np.repeat(random.random((300, 2)), 2, axis=0) + random.normal(0, 0.01, (600, 2))
    model = zoo.LDA().fit(rows, np.arange(600) // 2)
    for name, options in (("dense", DENSE), ("pruned", PRUNED)):
        assert_own_labels(model, tmp_path / name, grid=ed.Grid([(0, 1)] * 2, 70), **options)
        assert oracles.stored_labels(tmp_path / name / "labels.zarr").max() > 255
    assert {"16-bit labels", "tables", "boxes", "paint"} <= gpu.launched


def test_an_estimate_holds_the_models_own_counts(gpu):
    model = clone(MODELS["QDA"]).fit(X, Y)
    rows = ed.estimate(model, X, Y, cells=28, samples=200_000, device="cuda").per_class
    points = np.stack(np.meshgrid(*(axis.centres for axis in ed.Grid.from_data(X, 28).axes)), -1).reshape(
        -1, 4
    )
    true, width = np.bincount(model.predict(points)), rows.region_high - rows.region_low
    # One true value in twenty lies outside its interval, but hardly any outside one twice as wide.
    assert (abs(rows.region_cells - true) <= width).all() and (width > 0).all() and (width < true / 10).all()
    assert "list 32" in gpu.launched
