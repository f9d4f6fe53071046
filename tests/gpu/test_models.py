import pytest
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier

import edcap_dist as ed
from tests.lowering import zoo
from tests.lowering.cell_by_cell import Y, assert_own_labels
from tests.lowering.test_zoo import MODELS, ON_TIES, ROWS


@pytest.mark.parametrize("name", MODELS)
def test_the_zoo_has_its_own_labels_on_a_gpu(name, tmp_path):
    model = clone(MODELS[name]).fit(ROWS, Y // 2 if name in zoo.BINARY else Y)
    assert_own_labels(model, tmp_path, grid=ON_TIES, engine_name="compiled (cuda)", device="cuda")


@pytest.mark.parametrize("gate", ["gaussian", "autoencoder", "svm"])
def test_a_guarded_forest_has_its_own_labels_on_a_gpu(gate, tmp_path):
    model = ed.Guard(RandomForestClassifier(10, random_state=0), gate=gate).fit(ROWS, Y)
    assert_own_labels(model, tmp_path, grid=ON_TIES, engine_name="compiled (cuda)", device="cuda")
