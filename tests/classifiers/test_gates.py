"""What the gates promise, on rows whose distribution is known."""

import numpy as np
import pytest
from scipy import stats
from sklearn.covariance import EllipticEnvelope
from sklearn.datasets import load_iris, load_wine, make_moons
from sklearn.ensemble import RandomForestClassifier
from sklearn.neighbors import LocalOutlierFactor

import edcap_dist as ed
from edcap_dist.classifiers.gates.coordinates import LogTransform
from edcap_dist.graph import reference
from edcap_dist.lowering import guarded

X, Y = load_iris(return_X_y=True)


def guard(rows, labels=None, **parameters):
    labels = np.zeros(len(rows), int) if labels is None else labels
    return ed.Guard(lambda points: np.full(len(points), labels[0]), **parameters).fit(rows, labels)


def clouds(random, rows, features=5):
    """Three skewed, heavy-tailed classes of different sizes and spreads."""
    labels = random.choice(3, rows, p=[0.6, 0.3, 0.1])
    noise = random.standard_t(5, (rows, features)) + random.exponential(1, (rows, 1))
    return noise * (1 + labels[:, None]) + 9 * labels[:, None], labels


@pytest.mark.parametrize("gate", ["gaussian", "svm", "autoencoder"])
def test_new_rows_are_accepted_at_the_chosen_recall(gate):
    random = np.random.default_rng(0)
    model, (new, _) = guard(*clouds(random, 900), gate=gate), clouds(random, 5000)
    for recall in (0.5, 0.9, 0.99):
        assert model.at(recall).accepts(new).mean() == pytest.approx(recall, abs=0.1 * (1 - recall) ** 0.5)


@pytest.mark.parametrize("features", [20, 100])
def test_so_they_are_where_few_rows_would_flatter_a_gate(features):
    random, shares = np.random.default_rng(0), []
    for _ in range(12):
        model = guard(*clouds(random, 45, features), recall=0.8, log_scale=False)
        shares.append(model.accepts(clouds(random, 300, features)[0]).mean())
    assert 0.76 < np.mean(shares) < 0.9


def test_a_gaussian_gate_is_the_true_ellipsoid():
    random = np.random.default_rng(0)
    mixing = random.normal(size=(4, 4)) * [1, 1e3, 1e-3, 1]
    model = guard(random.normal(size=(6000, 4)) @ mixing + 1e4, recall=0.9, gate="gaussian")
    standard = random.normal(size=(3000, 4)) * 1.5
    squares, accepted = (
        np.square(standard).sum(axis=1) / stats.chi2.ppf(0.9, 4),
        model.accepts(standard @ mixing + 1e4),
    )
    assert accepted[squares < 0.85].all()
    assert not accepted[squares > 1.15].any()


def test_a_power_law_is_followed_on_a_logarithmic_scale():
    random = np.random.default_rng(0)
    sides = random.uniform(1, 2, (400, 2))
    rows = np.c_[sides, sides[:, 0] * sides[:, 1] ** 2 * random.normal(1, 0.002, 400)]
    box = random.uniform(rows.min(0), rows.max(0), (30_000, 3))
    bent, straight = (guard(rows[:200], log_scale=choice) for choice in (True, False))
    assert bent.accepts(rows[200:]).mean() > 0.92
    assert 0 < bent.accepts(box).mean() < straight.accepts(box).mean() / 5


def test_the_bend_is_the_logarithm_near_its_middle_and_rises_everywhere():
    bend, values = LogTransform(np.zeros(1), np.ones(1)), np.linspace(-50, 50, 10_001)[:, None]
    bent, near = bend.apply(values)[:, 0], abs(values[:, 0] - 1) < 0.3
    assert np.ptp(bent[near] - np.log(values[near, 0])) < 1e-3
    np.testing.assert_allclose(
        np.log(np.gradient(bent, 0.01))[near], bend.log_slopes(values)[near], atol=1e-3
    )
    assert (np.diff(bent) > 0).all()


@pytest.mark.parametrize("gate", ["svm", "autoencoder"])
def test_the_chosen_start_follows_a_shape_that_no_gaussian_has(gate):
    rows, labels = make_moons(900, noise=0.05, random_state=0)
    box = np.random.default_rng(0).uniform(rows.min(0), rows.max(0), (3000, 2))
    model, round_one = (guard(rows[:400], labels[:400], gate=each) for each in (gate, "gaussian"))
    assert model.accepts(rows[400:]).mean() > 0.94
    assert model.accepts(box).mean() < 0.65 * round_one.accepts(box).mean()


@pytest.mark.parametrize("gate", ["gaussian", "svm", "autoencoder"])
def test_tiny_classes_repeated_rows_and_constant_columns(gate):
    rows = np.c_[np.vstack([X[:50], X[[60]], X[[120, 121]], X[[80] * 20]]), np.full(73, 123456.7)]
    model = guard(rows, np.repeat([0, 1, 2, 3], [50, 1, 2, 20]), gate=gate)
    assert model.accepts(rows[50:].astype(np.float32)).all()
    # Not even the widest gates open to everything, though an SVM's function levels off.
    far = np.vstack([rows[:1] + 30, rows[:1] * 1e300])
    assert not model.at(1 - 1e-6).accepts(far).any()


def test_a_mistyped_row_does_not_open_the_gates():
    mistyped, box = X.copy(), np.random.default_rng(0).uniform(X.min(0), X.max(0), (20_000, 4))
    mistyped[70, 2] *= 100
    clean, spoilt = (guard(rows, Y) for rows in (X, mistyped))
    assert spoilt.accepts(box).mean() == pytest.approx(clean.accepts(box).mean(), rel=0.3)
    assert not spoilt.accepts(mistyped)[70]


def test_one_row_is_enough():
    model = ed.EnAE().fit(X[:1])
    assert model.predict(X[:2]).tolist() == [1, -1]
    with pytest.raises(ed.InputError, match="curve takes"):
        ed.recall_curve(model, X, cells=3)


@pytest.mark.parametrize(
    "member",
    [
        "autoencoder",
        "gaussian",
        "svm",
        EllipticEnvelope(support_fraction=1),
        LocalOutlierFactor(novelty=True),
    ],
    ids=lambda member: str(member)[:8],
)
def test_enae_has_the_papers_rule_with_any_member(member, tmp_path):
    ed.save_model(ed.EnAE(member=member, epochs=40).fit(X, Y), tmp_path / "model")
    model = ed.load_model(tmp_path / "model").at(0.9)
    points = np.vstack([X + np.random.default_rng(0).normal(0, spread, X.shape) for spread in (0.1, 0.3)])
    ratios = model.strangeness(points) / model.level
    classes_accept = (ratios[:, 1:] <= 1).any(axis=1)
    assert (classes_accept & (ratios[:, 0] > 1)).any(), "the common member has a say"
    expected = np.where(classes_accept & (ratios[:, 0] <= 1), ratios[:, 1:].argmin(axis=1), -1)
    np.testing.assert_array_equal(model.predict(points), expected)
    assert model.score(X, Y) > 0.85
    if (graph := model.to_graph()) is None:
        assert isinstance(member, LocalOutlierFactor)
    else:
        np.testing.assert_array_equal(reference.labels(graph, points), expected % 4)


def test_enae_keeps_new_rows_of_a_wide_table():
    rows, labels = load_wine(return_X_y=True)
    held_out = np.arange(len(rows)) % 4 == 0
    model = ed.EnAE().fit(rows[~held_out], labels[~held_out])
    assert model.score(rows[held_out], labels[held_out]) > 0.88
    box = np.random.default_rng(0).uniform(rows.min(0), rows.max(0), (5000, 13))
    assert np.mean(model.predict(box) != -1) < 0.08


def test_enae_takes_more_features_than_rows():
    random = np.random.default_rng(0)
    labels = np.arange(300) % 2
    rows = random.normal(size=(300, 3)) @ random.normal(size=(3, 90)) + random.normal(
        labels[:, None], 0.1, (300, 90)
    )
    model = ed.EnAE(starts=2, epochs=20).fit(rows[:80], labels[:80])
    assert model.score(rows[80:], labels[80:]) > 0.9
    assert set(model.predict(random.permuted(rows, axis=0))) == {-1}


def test_pruned_scans_of_a_guard_agree_with_the_dense_one(always_prune, monkeypatch):
    monkeypatch.setattr(guarded, "_WORTH_PRUNING", 0)
    rows = np.exp(X / 2)
    forest = RandomForestClassifier(20, random_state=0).fit(rows, Y)
    model, black_box = (
        ed.Guard(each).fit(rows, Y) for each in (forest, lambda points: forest.predict(points))
    )
    assert model.gates_.bend.middles.any()
    dense, *others = (
        ed.scan(each, rows, Y, cells=30, prune=prune)
        for each, prune in ((model, False), (model, True), (black_box, True))
    )
    assert ["pruned" in dense.engine, "pruned" in others[0].engine] == [False, True]
    for other in others:
        assert other.per_class.region_cells.tolist() == dense.per_class.region_cells.tolist()
