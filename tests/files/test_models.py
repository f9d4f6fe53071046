import os
import subprocess
import sys
from fractions import Fraction

import joblib
import numpy as np
import pytest
import safetensors.numpy
import skops.io
import torch
from sklearn import ensemble, neighbors, svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_digits, load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.tree import DecisionTreeClassifier

import edcap_dist as ed
from edcap_dist.classifiers.members.tensor_file import read_tensors, write_tensors

X, Y = load_iris(return_X_y=True)
TABLE = load_iris(as_frame=True).data.assign(soil=np.where(X[:, 1] > 3, "sand", "löss"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def saved(path):
    ed.save_model(ed.RMAggNet(m=2, epochs=2).fit(X, Y), path)
    return path


@pytest.mark.parametrize(
    "model",
    [
        ed.EnAE(layers=((3,), (4, 2), (3,), (5,)), activation="sigmoid"),
        ed.MLP(layers=(), random_state=None),
        ed.RMAggNet(r=2, correct=np.int64(0), tau=0.4, reject_label="?"),
        ed.Ensemble(n_members=3, agreement=1, validation_fraction=0.2),
        ed.CCAT(confidence=0.4, attack_steps=1),
    ],
    ids=lambda model: model.kind,
)
def test_a_saved_model_is_the_same_model(model, path):
    model.set_params(epochs=20).fit(TABLE, np.array(["x", "y", "z"])[Y])
    ed.save_model(model, path)
    loaded = ed.load_model(path)
    assert (type(loaded), loaded.get_params()) == (type(model), model.get_params())
    assert vars(loaded).keys() == vars(model).keys()
    assert loaded.to_graph().fingerprint == model.to_graph().fingerprint
    np.testing.assert_array_equal(loaded.predict(TABLE), model.predict(TABLE), strict=True)


def test_a_saved_image_model_keeps_its_batch_statistics(path):
    images, digits = load_digits().images[:40], load_digits().target[:40]
    model = ed.Ensemble(network="cifar10", n_members=2, epochs=2).fit(images, digits)
    ed.save_model(model, path)
    np.testing.assert_array_equal(ed.load_model(path).member_outputs(images), model.member_outputs(images))


def test_a_users_module_is_saved_but_loads_only_on_trust(path):
    model = ed.Ensemble(network=lambda shape, outputs: torch.nn.Linear(*shape, outputs), epochs=2).fit(X, Y)
    ed.save_model(model, path)
    with pytest.raises(ed.InputError, match="--trust"):
        ed.load_model(path)
    np.testing.assert_array_equal(ed.load_model(path, trust=True).member_outputs(X), model.member_outputs(X))


def test_a_dense_model_is_used_without_torch_or_ray(saved):
    script = (
        "import sys, edcap_dist as ed; model = ed.load_model(sys.argv[1]); model.predict([[5, 3, 1, 0]]);"
        "model.to_graph(); print([name for name in ('torch', 'ray', 'skops') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", script, saved], text=True).strip() == "[]"


def test_no_flipped_bit_or_cut_gives_a_wrong_model(saved):
    contents, right = saved.read_bytes(), ed.load_model(saved).to_graph().fingerprint
    places, refused = range(0, len(contents), 23), 0
    for place in places:
        saved.write_bytes(
            contents[:place] + bytes([contents[place] ^ 1 << place % 8]) + contents[place + 1 :]
        )
        try:
            assert ed.load_model(saved).to_graph().fingerprint == right
        except ed.InputError:
            refused += 1
    assert refused > 0.99 * len(places)
    for length in (0, 5, 100, len(contents) - 1):
        saved.write_bytes(contents[:length])
        with pytest.raises(ed.InputError, match="damaged"):
            ed.load_model(saved)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header, arrays: header.update(version=4, extra=1), "format 4.*Upgrade"),
        (lambda header, arrays: header.update(kind="fence"), "no classifier of the kind 'fence'"),
        (lambda header, arrays: header.update(classes=[0, 1]), "do not fit its classes"),
        (lambda header, arrays: header.update(feature_names=["a"]), "do not fit its features"),
        (lambda header, arrays: header.update(classes_dtype="<U99999999"), "cannot have the type"),
        (lambda header, arrays: header.update(reject_label=1), "do not fit its classes"),
        (lambda header, arrays: header["parameters"].update(tau=3), "tau cannot be 3"),
        (lambda header, arrays: header["members"].pop(), "Cannot load"),
        (lambda header, arrays: arrays.pop("shift_"), "lacks 'shift_'"),
        (lambda header, arrays: arrays.update(scale_=np.ones(1)), "do not fit its features"),
        (lambda header, arrays: arrays.update(scale_=np.full(4, np.nan)), "not finite"),
        (lambda header, arrays: arrays.update({"member1/bias0": np.zeros((1, 1))}), "shapes of its layers"),
    ],
)
def test_a_whole_file_that_is_not_a_model_of_this_version_is_refused(saved, change, message):
    header, arrays = read_tensors(saved)
    change(header, arrays)
    write_tensors(saved, header, arrays)
    with pytest.raises(ed.InputError, match=message):
        ed.load_model(saved)


def test_other_files_are_named_for_what_they_are(path, tmp_path):
    with pytest.raises(ed.InputError, match="No such file"):
        ed.load_model(path)
    safetensors.numpy.save_file({"weight": np.ones(3)}, path)
    with pytest.raises(ed.InputError, match="edcap-dist did not write"):
        ed.load_model(path)
    for name, message in {
        "rows.csv": r"by their ending: \.skops",
        "a.skops": "Cannot load",
        "a.toml": "train",
    }.items():
        (tmp_path / name).write_text("1,2,3")
        with pytest.raises(ed.InputError, match=message):
            ed.load_model(tmp_path / name)


def test_saving_replaces_only_what_it_may(saved, tmp_path):
    model, notes = ed.MLP(epochs=1).fit(X, Y), tmp_path / "notes.md"
    notes.write_text("mine")
    for target, overwrite in ((saved, False), (notes, None)):
        before = target.read_bytes()
        with pytest.raises(ed.InputError, match="exists already"):
            ed.save_model(model, target, overwrite=overwrite)
        assert target.read_bytes() == before
    for target, overwrite in ((saved, None), (notes, True), (tmp_path / "new" / "model", False)):
        ed.save_model(model, target, overwrite=overwrite)
        assert isinstance(ed.load_model(target), ed.MLP)


def test_a_failed_write_leaves_the_old_file_and_no_litter(saved, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ed.RunError, match="No space left"):
        ed.save_model(ed.MLP(epochs=1).fit(X, Y), saved)
    assert (saved.read_bytes(), list(saved.parent.iterdir())) == (before, [saved])


def test_what_cannot_be_saved_is_refused(path):
    with pytest.raises(ed.InputError, match="not fitted"):
        ed.save_model(ed.MLP(), path)
    with pytest.raises(ed.InputError, match=r"skops\.io\.dump"):
        ed.save_model(svm.SVC().fit(X, Y), path)
    with pytest.raises(ed.InputError, match="another format"):
        ed.save_model(ed.MLP(epochs=1).fit(X, Y), path.with_suffix(".pkl"))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(StandardScaler(), MLPClassifier((5,), max_iter=20)),
        ensemble.RandomForestClassifier(3),
        ensemble.BaggingClassifier(n_estimators=3, max_features=2),
        ensemble.GradientBoostingClassifier(n_estimators=3),
        ensemble.HistGradientBoostingClassifier(max_iter=3),
        ensemble.IsolationForest(n_estimators=3),
        CalibratedClassifierCV(svm.SVC(), cv=2),
        GridSearchCV(LogisticRegression(), {"C": [1, 2]}, cv=2),
        neighbors.KNeighborsClassifier(algorithm="ball_tree", p=1),
        ensemble.VotingClassifier(
            [
                ("svm", svm.SVC()),
                ("tree", DecisionTreeClassifier()),
                ("knn", neighbors.KNeighborsClassifier()),
            ]
        ),
    ],
    ids=lambda model: type(model).__name__,
)
def test_ordinary_scikit_learn_models_load_from_skops_without_trust(model, tmp_path):
    skops.io.dump(model.fit(X, Y), tmp_path / "model.skops")
    np.testing.assert_array_equal(ed.load_model(tmp_path / "model.skops").predict(X), model.predict(X))


def test_other_types_in_a_skops_file_need_trust(tmp_path):
    skops.io.dump(FunctionTransformer(Fraction), tmp_path / "model.skops")
    with pytest.raises(ed.InputError, match=r"fractions\.Fraction.*--trust"):
        ed.load_model(tmp_path / "model.skops")
    assert ed.load_model(tmp_path / "model.skops", trust=True).func is Fraction


@pytest.mark.parametrize(
    ("model", "indices", "wrong"),
    [
        (DecisionTreeClassifier(), lambda model: model.tree_.children_left, 999),
        (DecisionTreeClassifier(), lambda model: model.tree_.children_right, 0),
        (ensemble.RandomForestClassifier(2), lambda model: model.estimators_[1].tree_.feature, 4),
        (ensemble.GradientBoostingClassifier(n_estimators=1), lambda model: model[0][2].tree_.feature, -2),
        (
            ensemble.HistGradientBoostingClassifier(max_iter=1),
            lambda model: model._predictors[0][1].nodes["left"],
            99,
        ),
        (neighbors.KNeighborsClassifier(), lambda model: model._tree.get_arrays()[1], 150),
    ],
)
def test_a_tree_that_points_astray_is_refused(model, indices, wrong, tmp_path):
    indices(model.fit(X, Y))[0] = wrong
    skops.io.dump(make_pipeline(model), tmp_path / "model.skops")
    with pytest.raises(ed.InputError, match="points outside"):
        ed.load_model(tmp_path / "model.skops")


@pytest.mark.parametrize(
    ("name", "dump"), [("a.pkl", joblib.dump), ("a.JOBLIB", joblib.dump), ("a.pt", torch.save)]
)
def test_pickles_load_only_on_trust(name, dump, tmp_path):
    module = torch.nn.Linear(4, 3)
    dump(module, tmp_path / name)
    with pytest.raises(ed.InputError, match="--trust"):
        ed.load_model(tmp_path / name)
    assert ed.load_model(tmp_path / name, trust=True).weight.equal(module.weight)


def test_weights_without_their_module_are_refused(tmp_path):
    torch.save(torch.nn.Linear(4, 3).state_dict(), tmp_path / "weights.pt")
    with pytest.raises(ed.InputError, match="Save the whole module"):
        ed.load_model(tmp_path / "weights.pt", trust=True)
