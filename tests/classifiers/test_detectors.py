"""Outlier detectors as gates and as models, whichever way their scores point."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from pyod.models.cof import COF
from pyod.models.ecod import ECOD
from pyod.models.iforest import IForest
from pyod.models.knn import KNN
from pyod.models.lof import LOF
from pyod.models.ocsvm import OCSVM
from sklearn.base import BaseEstimator, OutlierMixin
from sklearn.datasets import load_iris
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.neighbors import LocalOutlierFactor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import edcap_dist as ed

ROWS, LABELS = load_iris(return_X_y=True)
X, Y, NEW = ROWS[::2], LABELS[::2], ROWS[1::2]
NOISE = np.random.default_rng(0).uniform(X.min(axis=0), X.max(axis=0), (100, 4))
LDA = LinearDiscriminantAnalysis()


class Distance(OutlierMixin, BaseEstimator):
    """With the sign -1 it follows scikit-learn. With 1, its scores and its labels are inverted."""

    def __init__(self, sign=-1):
        self.sign = sign

    def fit(self, rows, y=None):
        self.mean_ = rows.mean(axis=0)
        self.radius_ = np.quantile(np.linalg.norm(rows - self.mean_, axis=1), 0.9)
        return self

    def decision_function(self, rows):
        return self.sign * (np.linalg.norm(rows - self.mean_, axis=1) - self.radius_)

    def predict(self, rows):
        return np.where(self.decision_function(rows) > 0, 1, -1)


def test_pyods_detector_makes_the_gates_that_scikit_learns_does(caplog):
    twins = LOF(n_neighbors=5), LocalOutlierFactor(5, novelty=True)
    pyods, scikits = (ed.Guard(LDA, gate=each).fit(X, Y).strangeness(NOISE) for each in twins)
    np.testing.assert_allclose(pyods, scikits)
    assert not caplog.text


@pytest.mark.parametrize(
    "gate", [KNN(), ECOD(), make_pipeline(StandardScaler(), OCSVM())], ids=["knn", "ecod", "pipeline"]
)
def test_a_pyod_gate_takes_rows_and_refuses_noise_and_is_saved(gate, tmp_path, caplog):
    guard = ed.Guard(LDA, gate=gate, recall=0.9).fit(X, Y)
    assert guard.accepts(NEW).mean() > 0.8 and guard.accepts(NOISE).mean() < 0.2 and not caplog.text
    ed.save_model(guard, tmp_path / "guard")
    with pytest.raises(ed.InputError, match="--trust"):
        ed.load_model(tmp_path / "guard")
    loaded = ed.load_model(tmp_path / "guard", trust=True)
    alone = np.vstack([loaded.strangeness(row[None]) for row in NEW[:9]])
    np.testing.assert_allclose(alone, guard.strangeness(NEW)[:9])


@pytest.mark.parametrize("make", [lambda gate: ed.Guard(LDA, gate=gate), lambda gate: ed.EnAE(member=gate)])
def test_the_rows_set_a_gates_direction(make, caplog):
    usual = make(Distance(-1)).fit(X, Y)
    assert not caplog.text
    np.testing.assert_allclose(make(Distance(1)).fit(X, Y).strangeness(NOISE), usual.strangeness(NOISE))
    assert caplog.text.count("reverse its scores") == 1


def test_a_detector_that_prefers_new_rows_to_its_own_is_refused():
    class Contrary(Distance):
        def fit(self, rows, y=None):
            self.rows_ = rows
            return super().fit(rows)

        def decision_function(self, rows):
            is_new = ~(rows[:, None] == self.rows_).all(axis=2).any(axis=1)
            return super().decision_function(rows) + 1.5 * self.radius_ * is_new

    with pytest.raises(ed.InputError, match="new rows far more usual"):
        ed.Guard(LDA, gate=Contrary()).fit(X, Y)


def test_a_file_with_inverted_gates_is_refused(tmp_path):
    guard = ed.Guard(LDA, gate=IForest(n_estimators=5)).fit(X, Y)
    inverted = [replace(each, body=replace(each.body, slope=-each.body.slope)) for each in guard.gates_.each]
    guard.gates_ = replace(guard.gates_, each=tuple(inverted))
    ed.save_model(guard, tmp_path / "guard")
    with pytest.raises(ed.InputError, match=r"wrong way round\. Fit it again"):
        ed.load_model(tmp_path / "guard", trust=True)


@pytest.mark.filterwarnings("ignore")
def test_a_detector_that_cannot_score_one_row_is_refused():
    with pytest.raises(ed.InputError, match="each row alone"):
        ed.Guard(LDA, gate=COF(n_neighbors=5)).fit(X, Y)
    with pytest.raises(ed.EdcapError, match="each row alone"):
        ed.scan(COF(n_neighbors=5).fit(X), X)


@pytest.mark.parametrize("detector", [KNN(), ECOD()], ids=["knn", "ecod"])
def test_a_pyod_model_accepts_what_it_calls_an_inlier(detector):
    rows, new = X[:, 2:], NEW[:, 2:]
    detector.fit(rows)

    def inliers(points):
        return sum(detector.predict(np.array([point]))[0] == 0 for point in points)

    report = ed.scan(detector, rows, test=(new, np.zeros(len(new), int)), cells=6)
    assert (report.classes, report.reject_label) == ([0], 1) and "inverted" not in report.verdict.warnings
    assert report.per_class.region_cells[0] == inliers(product(*(axis.centres for axis in report.grid.axes)))
    assert report.recall == inliers(new) / len(new)


def test_rows_that_pyod_labels_as_outliers_are_no_training_rows():
    detector, marked = KNN().fit(X), np.r_[np.zeros(len(X), int), np.ones(len(NOISE), int)]
    assert (
        ed.scan(detector, np.vstack([X, NOISE]), marked, cells=5).excess
        == ed.scan(detector, X, cells=5).excess
    )


def test_an_inverted_model_is_named():
    assert "inverted" in ed.scan(Distance(1).fit(X), X).verdict.warnings
    assert "inverted" not in ed.scan(Distance(-1).fit(X), X).verdict.warnings
    detector = KNN().fit(X)
    scored = ed.scan(detector.decision_function, X, classes=["usual"], threshold=float(detector.threshold_))
    assert "It looks inverted" in repr(scored)
