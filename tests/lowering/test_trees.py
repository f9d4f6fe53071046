import numpy as np
import pytest
from sklearn import ensemble, linear_model, tree

from edcap_dist.core.errors import InputError
from edcap_dist.graph import nodes, reference
from edcap_dist.graph.forests import Forest
from edcap_dist.lowering import trees
from edcap_dist.lowering.blocks.basics import NotLowered
from tests.lowering.tree_zoo import CASES, around, data, fitted, lgbm, thresholds, xgb

# Zero, what LightGBM takes for zero, and the edges of the categories.
SPECIAL = [0, -1e-35, 1e-35, -1, -0.5, 1, 2, 3, 4, 4.5, 5, 8, 40, 41, 1e9]


def turning_points(model, X, most=6000):
    """Rows of the data in which one feature is at or next to a threshold."""
    rng, values = np.random.default_rng(0), np.unique(thresholds(model))
    points = X[rng.integers(len(X), size=most)]
    for feature, (column, part) in enumerate(zip(X.T, np.array_split(points, X.shape[1]), strict=True)):
        within = values[(column.min() <= values) & (values <= column.max())]
        part[: len(part) // 2, feature] = rng.choice(around([*within, 0]), len(part) // 2)
        part[-400:, feature] = rng.choice(around(SPECIAL), 400)
    return points


@pytest.mark.parametrize(("name", "classes"), [case for case in CASES if case[0] != "histogram categories"])
def test_the_graph_is_the_model_on_and_beside_each_threshold(name, classes):
    model = fitted(name, classes)
    points, heads = turning_points(model, data(classes)[0]), trees.rule_for(model)(model, nodes.Input(4))
    (forest,) = (node for node in nodes.walk(heads.scores) if isinstance(node, Forest))
    (scores,), labels = reference.evaluate(points, heads.scores), model.predict(points).astype(int)
    chosen = scores[np.arange(len(points)), (labels < 0) * 1 if "isolation" in name else labels]
    assert np.all(scores.max(axis=1) - chosen <= 4 * forest.error.max())
    if forest.grain and not forest.blur:
        assert np.array_equal(scores.argmax(axis=1), labels)
    if heads.probabilities is not None:
        (probabilities,) = reference.evaluate(points, heads.probabilities)
        assert abs(probabilities - model.predict_proba(points)).max() <= forest.error.max() + 2e-16
    if heads.decision is not None:
        (decision,) = reference.evaluate(points, heads.decision)
        assert np.all(abs(decision - model.decision_function(points).reshape(decision.shape)) <= forest.error)
    assert forest.error.max() < (1e-4 if "XGBoost" in name else 1e-11)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_zoo_has_the_splits_and_stops_that_it_is_named_for(classes):
    stopped = fitted("XGBoost stopped early", classes)
    assert stopped.best_iteration + 1 < stopped.get_booster().num_boosted_rounds()
    assert fitted("LightGBM stopped early", classes).best_iteration_ < 8
    for name in ("XGBoost categories", "XGBoost missing 0", "LightGBM categories", "LightGBM missing 0"):
        model = fitted(name, classes)
        *_, forest = nodes.walk(trees.rule_for(model)(model, nodes.Input(4)).scores)
        assert np.diff((forest if classes > 2 else forest.parts[1]).cut_starts).max() > 2


@pytest.mark.parametrize(
    "model",
    [
        xgb(booster="gblinear").set_params(max_depth=None),
        lgbm(linear_tree=True),
        lgbm(pred_early_stop=True),
        ensemble.GradientBoostingClassifier(n_estimators=2, init=linear_model.LogisticRegression()),
        ensemble.AdaBoostClassifier(linear_model.RidgeClassifier(), n_estimators=2),
    ],
    ids=["linear booster", "linear leaves", "stops as it predicts", "starts from a model", "boosts no trees"],
)
def test_what_is_no_sum_of_leaves_is_refused(model):
    X, y = data(2)
    model.fit(X / X.std(axis=0), y)
    with pytest.raises(NotLowered):
        trees.rule_for(model)(model, nodes.Input(4))


@pytest.mark.parametrize(
    ("field", "value"),
    [("children_left", 0), ("children_right", 10**6), ("children_right", 1), ("feature", 4)],
)
def test_a_damaged_tree_never_reaches_a_kernel(field, value):
    model = tree.DecisionTreeClassifier(max_depth=3).fit(*data(2))
    getattr(model.tree_, field)[0] = value
    with pytest.raises(InputError, match="damaged"):
        trees.rule_for(model)(model, nodes.Input(4))
