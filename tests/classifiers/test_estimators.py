"""The classifiers as scikit-learn estimators, on the data that people have."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits, load_iris
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from torch import nn

import edcap_dist as ed
from edcap_dist.graph import reference
from tests.classifiers import literal_rules as literal

X, Y = load_iris(return_X_y=True)
IMAGES, DIGITS = load_digits().images[:600], load_digits().target[:600]
FAR = X[:3] + 100


@parametrize_with_checks(
    [
        ed.EnAE(epochs=5, starts=2, recall=1 - 1e-12),
        ed.MLP(epochs=40),
        ed.RMAggNet(epochs=60, learning_rate=0.05),
        ed.Ensemble(epochs=40, n_members=3, agreement=0, learning_rate=0.05),
        ed.CCAT(epochs=30, attack_steps=1, confidence=0),
    ],
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_a_search_over_a_pipeline_takes_numpy_parameters():
    choices = {"rmaggnet__correct": np.arange(2), "rmaggnet__tau": np.array([0.5], np.float32)}
    search = GridSearchCV(
        make_pipeline(StandardScaler(), ed.RMAggNet(epochs=500)), choices, cv=2, error_score="raise"
    )
    assert search.fit(X, Y).best_score_ > 0.85


@pytest.mark.parametrize(
    ("classes", "reject_label"),
    [
        (np.array(["a", "b", "c"]), "rejected"),
        (np.array(["kept", "rejected", "rejected_"], object), "rejected__"),
        (np.array([-2, -1, 40]), -3),
        (np.array([0, 1, 255], np.uint8), -1),
        (np.array([0, 1, 2**64 - 1], np.uint64), -1),
        (np.array([0, 1, 2**62 + 1], np.uint64), -1),
        (np.array([-1.0, 2.0, 5.0]), -2),
        (np.array([False, True, True]), -1),
    ],
    ids=str,
)
def test_labels_stay_the_users_and_the_reject_label_is_none_of_them(classes, reject_label, tmp_path):
    ed.save_model(ed.EnAE(member="gaussian").fit(X, classes[Y]), tmp_path / "model")
    model = ed.load_model(tmp_path / "model")
    assert model.reject_label_ == reject_label
    assert model.classes_.dtype == classes.dtype
    assert model.predict(np.vstack([X[[0, 60, 140]], FAR[0]])).tolist() == [*classes.tolist(), reject_label]


@pytest.mark.parametrize("label", ["none", 1000, 0.5])
def test_the_user_may_choose_the_reject_label(label):
    model = ed.EnAE(member="gaussian", reject_label=label).fit(X, Y.astype(np.int8))
    assert model.predict(np.vstack([X[0], FAR[0]])).tolist() == [0, label]


def test_units_do_not_matter_and_a_constant_column_is_fine():
    whole = np.c_[np.round(X * 10), np.full(len(X), 3)]
    near, far = (ed.MLP(epochs=50).fit(rows, Y).predict_proba(rows) for rows in (whole, whole + 1e9))
    np.testing.assert_array_equal(near, far)
    assert np.mean(far.argmax(axis=1) == Y) > 0.9


@pytest.fixture
def mixed():
    colours = np.array(["red", "green", "blue"])[Y]
    sizes = pd.Categorical(np.where(X[:, 1] > 3, 10, 5), categories=[10, 7, 5])
    return pd.DataFrame({"a": X[:, 0], "colour": colours, "b": X[:, 1], "long": X[:, 0] > 6, "size": sizes})


def test_text_columns_are_one_hot_inside_the_graph(mixed):
    model = ed.MLP(epochs=50).fit(mixed, Y)
    assert model.feature_levels_ == {1: ["blue", "green", "red"], 4: [10, 5]}
    scaled = mixed[["a", "b"]].apply(lambda column: (column - column.min()) / np.ptp(column))
    small = mixed["size"] == 5
    unit = np.c_[scaled.a, np.eye(3)[2 - Y], scaled.b, mixed["long"], ~small, small].astype(float)
    expected = literal.forward(model.members_[0], unit)
    np.testing.assert_allclose(model.member_outputs(mixed)[:, 0], expected, atol=1e-9)
    points = mixed.assign(colour=2 - Y, size=small).to_numpy(float)
    np.testing.assert_allclose(reference.evaluate(points, model.to_graph().scores)[0], expected, atol=1e-9)


def test_penguins(shared):
    table = pd.read_csv(shared / "tables" / "penguins.csv")
    with pytest.raises(ed.InputError, match=r"'bill_length_mm' has a missing value \(NaN\) in row 3"):
        ed.RMAggNet().fit(table.iloc[:, 1:], table["species"])
    train, test = table.dropna()[::2], table.dropna()[1::2]
    assert (
        ed.RMAggNet().fit(train.iloc[:, 1:], train["species"]).score(test.iloc[:, 1:], test["species"]) > 0.95
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.assign(colour="pink"), "'colour' has 'pink' in row 0"),
        (
            lambda rows: rows.assign(b=rows.b.where(rows.index != 7)),
            r"'b' has a missing value \(NaN\) in row 7",
        ),
        (lambda rows: rows.assign(a=np.inf), "'a' has an infinite value"),
        (lambda rows: rows.drop(columns="a"), "feature names should match"),
        (lambda rows: rows.iloc[:, ::-1], "same order"),
    ],
)
def test_rows_that_do_not_fit_the_model_are_named(mixed, change, message):
    with pytest.raises(ed.InputError, match=message):
        ed.MLP(epochs=1).fit(mixed, Y).predict(change(mixed))


@pytest.mark.parametrize(
    ("model", "rows", "labels", "message"),
    [
        (ed.MLP(epochs=0), X, Y, "epochs cannot be 0"),
        (ed.MLP(activation="swish"), X, Y, "activation cannot be 'swish'.*'tanh'"),
        (ed.MLP(random_state=-1), X, Y, "random_state cannot be -1"),
        (ed.Ensemble(agreement=70), X, Y, "agreement cannot be 70"),
        (ed.CCAT(confidence=float("nan")), X, Y, "confidence cannot be nan"),
        (ed.EnAE(reject_label=2), X, Y, "reject_label 2 is one of the classes"),
        (ed.EnAE(layers=[3, (4, 2), 3, 3]), X, Y, "layers cannot be"),
        (ed.EnAE(member="svm", layers=[3]), X, Y, "are for auto-encoders"),
        (ed.EnAE(synthesis=False, recall=0.9), X, Y, "recall and starts need synthesis"),
        (ed.RMAggNet(network="mnist"), X, Y, "Flat rows need input_shape"),
        (ed.RMAggNet(network="vgg"), X, Y, "network cannot be 'vgg'"),
        (ed.RMAggNet(network="mnist", layers=(4,)), X, Y, "describe dense members"),
        (ed.RMAggNet(input_shape=(1, 8, 8)), X, Y, r"rows have shape \(4,\)"),
        (ed.RMAggNet(augment=True), X, Y, "augment needs images"),
        (ed.RMAggNet(), X, Y * 0, "one class"),
        (ed.MLP(), X, X[:, 0], "Unknown label type"),
        (ed.MLP(), X, Y[1:], "inconsistent numbers of samples"),
        (ed.MLP(), X[:3], np.array(["a", None, "b"], object), "label of row 1 is missing"),
        (ed.MLP(), X[:3], np.array(["a", 1, "b"], object), "mix of text and other"),
        (ed.MLP(), [[-1e308], [1e308]], [0, 1], "cannot be scaled"),
        (ed.MLP(), pd.DataFrame({"day": pd.date_range("2020", periods=2)}), [0, 1], "'day' holds datetime"),
    ],
)
def test_bad_parameters_and_data_are_named(model, rows, labels, message):
    with pytest.raises(ed.InputError, match=message):
        model.fit(rows, labels)


def test_a_failed_fit_leaves_the_fitted_model_as_it_was():
    model = ed.MLP(epochs=20).fit(X, Y)
    before = model.predict(X)
    with pytest.raises(ed.RunError, match="diverged"):
        model.set_params(learning_rate=1e30).fit(X[:, :2], Y + 5)
    np.testing.assert_array_equal(model.predict(X), before)


def test_the_seed_decides_the_members():
    graphs = [ed.RMAggNet(epochs=2, random_state=seed).fit(X, Y).to_graph() for seed in (0, 0, 1, None, None)]
    assert graphs[0].fingerprint == graphs[1].fingerprint
    assert len({graph.fingerprint for graph in graphs}) == 4


@pytest.mark.parametrize("random_state", [0, None])
def test_checkpoints_are_used_only_for_the_same_call(tmp_path, random_state):
    def progress_of(rows):
        seen = []
        model = ed.Ensemble(n_members=2, epochs=40, random_state=random_state)
        model.fit(rows, Y, checkpoints=tmp_path, progress=lambda *counts: seen.append(counts))
        assert seen == sorted(seen)
        return seen[0], seen[-1]

    assert progress_of(X) == ((0, 80), (80, 80))
    assert progress_of(X) == ((40, 80), (80, 80))
    assert progress_of(X**2) == ((0, 80), (80, 80))


def test_image_members_take_any_shape_of_the_same_pixels():
    model = ed.Ensemble(network="mnist", n_members=2, epochs=6).fit(IMAGES[:400], DIGITS[:400])
    assert model.to_graph() is None
    assert model.score(IMAGES[400:], DIGITS[400:]) > 0.7
    expected = literal.ensemble(list(model.member_outputs(IMAGES).swapaxes(0, 1)), 0.7)
    assert -1 in expected
    for shape in ((8, 8), (1, 8, 8), (64,)):
        np.testing.assert_array_equal(model.predict(IMAGES.reshape(-1, *shape)), expected)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(IMAGES), expected)
    with pytest.raises(ed.InputError, match=r"shape \(4, 16\)"):
        model.predict(IMAGES.reshape(-1, 4, 16))


@pytest.mark.parametrize("network", ["mnist", "cifar10", "resnet18"])
def test_flat_rows_with_a_shape_train_as_the_images_do(network):
    model = ed.CCAT(network=network, epochs=1, attack_steps=1, augment=True, device="cpu")
    from_images = model.fit(IMAGES[:20], DIGITS[:20]).member_outputs(IMAGES[:5])
    model.set_params(input_shape=(1, 8, 8)).fit(IMAGES[:20].reshape(20, -1), DIGITS[:20])
    np.testing.assert_array_equal(model.member_outputs(IMAGES[:5]), from_images)


def test_the_users_module_is_copied_for_each_member():
    template = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 1))
    before = template[0].weight.clone()
    model = ed.RMAggNet(m=2, network=template, epochs=200, learning_rate=0.05).fit(X, Y)
    assert model.score(X, Y) > 0.9
    assert len({member.loss for member in model.members_}) == 4
    assert template[0].weight.equal(before)
