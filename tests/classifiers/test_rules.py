import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits, load_wine

import edcap_dist as ed
from edcap_dist.classifiers.members.networks import DenseStack
from edcap_dist.graph import reference
from tests.classifiers import literal_rules as literal

X, Y = load_wine(return_X_y=True)
X = X[:, :7]
_random = np.random.default_rng(0)
# Near the data and far from it, so that every rule both accepts and rejects.
POINTS = np.vstack([X + _random.normal(size=X.shape) * X.std(0) * spread for spread in np.linspace(0, 2, 30)])
UNIT = (POINTS - X.min(0)) / np.ptp(X, axis=0)


def assert_rule(model, expected):
    assert set(expected) >= {0, 1, 2}
    np.testing.assert_array_equal(model.predict(POINTS), expected)
    np.testing.assert_array_equal(reference.labels(model.to_graph(), POINTS), expected % 4)


@pytest.mark.parametrize("activation", literal.FUNCTIONS)
def test_the_graph_computes_what_was_trained(activation):
    model = ed.MLP(layers=(7, 5, 3), activation=activation, dropout=0.1, epochs=100).fit(X, Y)
    [member] = model.members_
    trained = DenseStack(member.network, [torch.Generator()]).eval()
    trained.load_state_dict({name: torch.tensor(array)[None] for name, array in member.weights.items()})
    logits = trained(torch.tensor(UNIT, dtype=torch.float32)[None])[0].detach()
    np.testing.assert_allclose(model.predict_proba(POINTS), logits.softmax(1), atol=1e-4)
    assert_rule(model, literal.forward(member, UNIT).argmax(axis=1))
    assert not hasattr(model, "reject_label_")


@pytest.mark.parametrize("layers", [None, [(5, 3, 5), (4,), (6, 2, 6), (4,)]])
def test_plain_enae(layers):
    model = ed.EnAE(synthesis=False, layers=layers, epochs=300).fit(X, Y)
    assert [member.network.hidden for member in model.members_] == (layers or [(7, 5, 3, 5, 7)] * 4)
    errors = [np.linalg.norm((each - UNIT)[: len(X)], axis=1) for each in literal.outputs(model, UNIT)]
    worst = [errors[0].max(), *(errors[1 + index][index == Y].max() for index in range(3))]
    np.testing.assert_allclose(model.thresholds_, worst, rtol=1e-8)
    assert -1 in literal.enae(model, UNIT)
    assert_rule(model, literal.enae(model, UNIT))


@pytest.mark.parametrize(
    "y", [Y, None, ["only"] * len(Y), np.r_[7, Y[1:]]], ids=["three", "none", "one", "lone-row"]
)
@pytest.mark.parametrize("offset", [0, 1e9])
def test_plain_enae_accepts_every_training_row_alone_or_in_a_batch(y, offset):
    rows = np.tile(X, 6) + offset  # Wide enough for BLAS, which rounds batches differently.
    model = ed.EnAE(synthesis=False, epochs=100, validation_fraction=0.1).fit(rows, y)
    assert model.reject_label_ not in model.predict(rows)
    on_threshold = (abs(model.strangeness(rows) - 1) < 1e-6).any(axis=1)
    assert model.reject_label_ not in [model.predict([row])[0] for row in rows[on_threshold]]
    assert on_threshold.any()
    assert (model.predict(rows + 10 * rows.std(0)) == model.reject_label_).all()


def test_enae_refuses_layers_for_the_wrong_number_of_members():
    with pytest.raises(ed.InputError, match="describes 2 members, and there are 4"):
        ed.EnAE(layers=[(4,), (3,)]).fit(X, Y)


@pytest.mark.parametrize(("m", "r", "most"), [(4, 1, 3), (4, 2, 1), (5, 1, 7)])
def test_rmaggnet_at_every_threshold(m, r, most):
    model = ed.RMAggNet(m=m, r=r, epochs=300).fit(X, Y)
    logits = literal.outputs(model, UNIT)
    assert len(logits) == 2**m
    assert_rule(model, literal.rmaggnet(logits, model.codewords_, 0.5, most))
    for tau in (0.2, 0.5, 0.9):
        for correct in range(most + 1):
            model.set_params(tau=tau, correct=correct)
            assert_rule(model, literal.rmaggnet(logits, model.codewords_, tau, correct))
    assert model.set_params(correct=0).random_acceptance() == 3 / 2**2**m
    with pytest.raises(ed.InputError, match=f"corrects at most {most} bit"):
        model.set_params(correct=most + 1, m=None, r=0).predict(X)


def test_rmaggnet_refuses_before_training_what_its_code_cannot_do():
    def started(*_):
        raise AssertionError

    with pytest.raises(ed.InputError, match=r"correct is 4.*\[16,5,8\] corrects at most 3"):
        ed.RMAggNet(correct=4).fit(X, Y, progress=started)
    with pytest.raises(ed.InputError, match="too few for 40 classes"):
        ed.RMAggNet(m=4).fit(X, np.arange(len(X)) % 40, progress=started)


def test_ensemble_at_every_threshold():
    model = ed.Ensemble(n_members=25, epochs=60).fit(X, Y)
    for agreement in (0, 0.5, 0.56, 0.7, 0.96, 1.0):  # 0.56 * 25 is a little above 14 in floating point.
        assert_rule(
            model.set_params(agreement=agreement), literal.ensemble(literal.outputs(model, UNIT), agreement)
        )
    assert -1 in model.predict(POINTS)


def test_ccat_at_every_threshold():
    model = ed.CCAT(epochs=60, attack_steps=3).fit(X, Y)
    for confidence in (0, 0.5, 0.7):
        assert_rule(
            model.set_params(confidence=confidence), literal.ccat(literal.outputs(model, UNIT), confidence)
        )
    assert -1 in model.predict(POINTS)


def test_ccat_is_unsure_where_a_plain_network_is_fooled():
    images, digits = load_digits(return_X_y=True)
    plain = ed.MLP(layers=(32, 32), epochs=20).fit(images, digits)
    ccat = ed.CCAT(epochs=20, attack_steps=3).fit(images, digits)

    def confidently_wrong(model):
        """After one signed step of 0.1 against the true class, with the gradient from differences."""
        rows, truth = images[:200], digits[:200]

        def shares(points):
            return literal.softmax(model.member_outputs(points)[:, 0], axis=1)

        slopes = np.array(
            [(shares(rows + 0.01 * axis) - shares(rows))[np.arange(200), truth] for axis in np.eye(64)]
        )
        attacked = shares(np.clip(rows - 1.6 * np.sign(slopes.T), 0, 16))
        return np.mean((attacked.argmax(axis=1) != truth) & (attacked.max(axis=1) >= 0.7))

    assert confidently_wrong(ccat) < 0.03 < 0.2 < confidently_wrong(plain)


@pytest.mark.parametrize("model", [ed.RMAggNet(), ed.Ensemble(), ed.CCAT(attack_steps=2)], ids=repr)
def test_a_sweep_equals_predicting_at_each_threshold_but_runs_the_members_once(model, monkeypatch):
    names = np.array(["a", "b", "c"])
    model.set_params(epochs=30).fit(X, names[Y])
    truth, before, calls = np.tile(names[Y], 30), model.get_params(), []
    run_members = model._member_nodes
    monkeypatch.setattr(model, "_member_nodes", lambda: calls.append(1) or run_members())
    table = model.sweep(POINTS, truth)
    assert (len(calls), model.get_params()) == (1, before)
    assert table["correct"].is_monotonic_increasing
    assert table["rejected"].iloc[0] > table["rejected"].iloc[-1]
    for threshold, row in table.iterrows():
        answers = model.set_params(**{model.threshold_name: threshold}).predict(POINTS)
        shares = [np.mean(answers == truth), np.mean(answers == "rejected")]
        assert row.tolist() == pytest.approx([*shares, 1 - sum(shares)])
    assert model.sweep(POINTS)["incorrect"].tolist() == pytest.approx((1 - table["rejected"]).tolist())
    with pytest.raises(ed.InputError, match="No label, such as 0, is one of the classes"):
        model.sweep(X, Y)
