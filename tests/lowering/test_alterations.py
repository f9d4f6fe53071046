"""The user's code makes a model a black box, wherever in the model it is."""

import functools
from unittest import mock

import lightgbm
import numpy as np
import pytest
import xgboost
from sklearn import calibration, ensemble, multiclass, preprocessing, tree
from sklearn.base import clone
from sklearn.feature_selection import SelectFromModel
from sklearn.linear_model._base import LinearClassifierMixin
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.utils.metaestimators import available_if

import edcap_dist as ed
from edcap_dist.classifiers.gates.fitted import Gate
from tests.lowering import tree_zoo, zoo
from tests.lowering.cell_by_cell import GRID, X, Y, assert_own_labels

# So few random cells fall here that comparing a graph with its model would not show a change.
CORNER = np.array([axis.centres[-1] for axis in GRID.axes])


def cornered(method):
    """Takes the corner for the first row."""

    @functools.wraps(method)
    def patch(self, x, *more, **named):
        in_the_corner = np.isclose(x, CORNER).all(axis=1, keepdims=True)
        return method(self, np.where(in_the_corner, X[0], x).astype(x.dtype), *more, **named)

    return patch


def passing(method):
    return functools.wraps(method)(lambda *given, **named: method(*given, **named))


def forest():
    return ensemble.RandomForestClassifier(3, random_state=0)


def calibrated():
    return calibration.CalibratedClassifierCV(GaussianNB(), cv=2)


def assert_black_box(model, blamed):
    report = ed.scan(model, grid=ed.Grid.from_data(X, 2))
    assert report.engine.startswith("black box") and "gates are compiled" not in str(report.notes)
    assert blamed in report.notes[0]


@pytest.mark.parametrize(
    ("model", "owner", "name"),
    [
        (GaussianNB(), GaussianNB, "predict"),
        (GaussianNB(), GaussianNB, "_joint_log_likelihood"),
        (zoo.logistic(), LinearClassifierMixin, "decision_function"),
        (make_pipeline(zoo.SVC()), Pipeline, "predict"),
        (forest(), tree.DecisionTreeClassifier, "predict_proba"),
        (tree_zoo.xgb(), xgboost.XGBClassifier, "predict"),
        (tree_zoo.lgbm(), lightgbm.Booster, "predict"),
    ],
)
def test_a_patched_class_decides_the_one_cell_that_it_changes(model, owner, name, tmp_path, monkeypatch):
    model = clone(model).fit(X, Y)
    before = model.predict(CORNER[None])
    assert ed.scan(model, grid=GRID).engine.startswith("compiled")
    monkeypatch.setattr(owner, name, cornered(getattr(owner, name)))
    assert model.predict(CORNER[None]) != before
    assert_own_labels(model, tmp_path, engine_name="black box")


class Cornered(tree.DecisionTreeClassifier):
    predict_proba = cornered(tree.DecisionTreeClassifier.predict_proba)


@pytest.mark.parametrize("model", [forest(), ensemble.BaggingClassifier(n_estimators=3, random_state=0)])
@pytest.mark.parametrize("subclass", [False, True])
def test_altered_trees_between_sound_ones(model, subclass, tmp_path):
    model = clone(model).set_params(n_estimators=7).fit(X, Y)
    for member, columns in zip(
        model.estimators_[1:-1], getattr(model, "estimators_features_", [range(4)] * 7)[1:-1], strict=True
    ):
        assert list(columns) == [0, 1, 2, 3]
        if subclass:
            member.__class__ = Cornered
        else:
            member.predict_proba = Cornered.predict_proba.__get__(member)
    assert model.predict(CORNER[None]) == Y[0]
    assert_own_labels(model, tmp_path, engine_name="black box")


@pytest.mark.parametrize(
    ("model", "part", "name"),
    [
        (ensemble.AdaBoostClassifier(n_estimators=3), lambda m: m.estimators_[0], "predict"),
        (ensemble.IsolationForest(n_estimators=3), lambda m: m.estimators_[1], "apply"),
        (ensemble.GradientBoostingClassifier(n_estimators=2), lambda m: m._loss, "predict_proba"),
        (ensemble.HistGradientBoostingClassifier(max_iter=2), lambda m: m._predictors[1][2], "predict"),
        (calibrated(), lambda m: m.calibrated_classifiers_[1], "predict_proba"),
        (zoo.scaled(calibrated()), lambda m: m[1].calibrated_classifiers_[1].calibrators[2], "predict"),
        (ensemble.VotingClassifier(zoo.named(zoo.LDA())), lambda m: m.le_, "inverse_transform"),
        (
            multiclass.OneVsRestClassifier(zoo.scaled(forest())),
            lambda m: m.estimators_[2][1].estimators_[1],
            "_validate_X_predict",
        ),
        (make_pipeline(preprocessing.PowerTransformer(), zoo.LDA()), lambda m: m[0]._scaler, "transform"),
        (GridSearchCV(forest(), {}, cv=2), lambda m: m.best_estimator_.estimators_[0], "predict_proba"),
        (tree_zoo.xgb(), lambda m: m.get_booster(), "inplace_predict"),
        (tree_zoo.lgbm(), lambda m: m.booster_, "predict"),
        (ed.Guard(zoo.LDA()), lambda m: m, "_accepts"),
    ],
)
@pytest.mark.parametrize("whole_class", [False, True])
def test_a_patched_part_at_any_depth(model, part, name, whole_class, monkeypatch):
    model = clone(model).fit(X, Y)
    owner = type(part(model)) if whole_class else part(model)
    monkeypatch.setattr(owner, name, passing(getattr(owner, name)))
    assert_black_box(model, "black box, because a patched")


@pytest.mark.parametrize("model", [ed.Guard(zoo.LDA()), ed.EnAE(member="gaussian")])
def test_our_own_classifiers_with_patched_gates(model, monkeypatch):
    model = clone(model).fit(X, Y)
    monkeypatch.setattr(Gate, "strangeness", passing(Gate.strangeness))
    assert_black_box(model, "a patched Gate")


@pytest.mark.parametrize(
    "disguise",
    [
        lambda own: available_if(bool)(passing(own)),
        lambda own: property(lambda self: own.__get__(self)),
        functools.partialmethod,
        lambda own: mock.create_autospec(own, side_effect=own),
    ],
)
def test_a_patch_of_any_form(disguise, monkeypatch):
    model = GaussianNB().fit(X, Y)
    monkeypatch.setattr(GaussianNB, "_joint_log_likelihood", disguise(GaussianNB._joint_log_likelihood))
    assert_black_box(model, "a patched GaussianNB")


def test_a_calibrator_of_the_users_own():
    class Flat:
        a_, b_ = -1.0, 0.0

        def predict(self, support):
            return 1 / (1 + np.exp(-support))

    model = calibrated().fit(X, Y)
    model.calibrated_classifiers_[0].calibrators[1] = Flat()
    assert_black_box(model, "Flat")


def test_members_that_were_added_or_relabelled_by_hand():
    bagging = ensemble.BaggingClassifier(n_estimators=3, random_state=0).fit(X, Y)
    assert_black_box(bagging.set_params(n_estimators=2), "n_estimators")
    boosting = ensemble.AdaBoostClassifier(n_estimators=3, random_state=0).fit(X, Y)
    boosting.estimators_[2].classes_ = np.array([2, 1, 0])
    assert_black_box(boosting, "other classes")


def test_code_that_only_the_fit_ran_leaves_a_model_compiled(tmp_path):
    class Folds(KFold):
        pass

    selector = SelectFromModel(Cornered(random_state=0), threshold=0, max_features=3)
    model = make_pipeline(selector, calibrated().set_params(cv=Folds(2, shuffle=True, random_state=0)))
    assert_own_labels(model.fit(X, Y), tmp_path)
