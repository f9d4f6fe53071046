"""Each rule's nodes, evaluated by the reference, against the numbers that the model's own methods give."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.datasets import make_classification

import edcap_dist as ed
from edcap_dist.graph import nodes, reference
from edcap_dist.lowering.blocks.basics import Heads
from edcap_dist.lowering.blocks.columns import AxisTracer, Columns
from edcap_dist.lowering.calling.inputs import feed_for
from edcap_dist.lowering.scikit.estimators import heads_of
from tests.lowering import zoo

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
CASES = [
    (name, classes)
    for models, counts in [(zoo.CLASSIFIERS, (2, 4)), (zoo.MULTICLASS, (4,)), (zoo.BINARY, (2,))]
    for name in models
    for classes in counts
]
WITHOUT = {
    ("SGD with Huber's loss", 4): {"predict_proba"},
    ("neighbours against the rest", 4): {"predict_proba"},
}


def rows(classes, dtype):
    X, y = make_classification(
        120,
        4,
        n_informative=4,
        n_redundant=0,
        n_classes=classes,
        weights=[1.2 / classes] * (classes - 1),
        random_state=1,
    )
    return (X - X.min(axis=0) + 0.1).astype(dtype), y


def evaluator(model, X):
    """The model's heads, a function that evaluates one at some cells, and the model's input at those cells."""
    grid = ed.Grid.from_data(X, [7, 11, 5, 9])
    tracer, feed, cells = AxisTracer(grid), feed_for(model, grid, None), grid.sample(200, seed=1)

    def values(node):
        graph, features = tracer.joined(nodes.Graph(node, 0))
        return reference.evaluate(features.at(cells), graph.scores)[0]

    return heads_of(model, Columns(feed.at(tracer.cells), tracer)), values, feed.at(cells)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(("name", "classes"), CASES)
def test_heads_give_the_models_numbers(name, classes, dtype):
    X, y = rows(classes, dtype)
    model = clone((zoo.CLASSIFIERS | zoo.MULTICLASS | zoo.BINARY)[name]).fit(X, y)
    heads, values, points = evaluator(model, X)
    scores = values(heads.scores)
    chosen = scores[np.arange(len(points)), model.predict(points)]
    np.testing.assert_allclose(chosen, scores.max(axis=1), rtol=1e-12, atol=1e-12)
    for method in {"predict_proba", "decision_function"} - WITHOUT.get((name, classes), set()):
        if hasattr(model, method) and not (name.startswith("bag") and method == "decision_function"):
            expected = getattr(model, method)(points).reshape(len(points), -1)
            np.testing.assert_allclose(values(heads.method(method)), expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize(
    "model", [zoo.CLASSIFIERS["SGD with log loss"], zoo.CLASSIFIERS["one against the rest"]]
)
def test_probabilities_where_every_sigmoid_underflows(model):
    if model is zoo.CLASSIFIERS["SGD with log loss"]:
        pytest.importorskip("sklearn", minversion="1.9")  # Before that, its own probabilities are NaN there.
    X, y = rows(4, np.float64)
    model = clone(model).fit(X, y)
    for member in [each[-1] for each in model.estimators_] if hasattr(model, "estimators_") else [model]:
        member.coef_ = np.sign(member.coef_) * 40
        member.intercept_[:] = -780
    heads, values, points = evaluator(model, X)
    vanished = (model.decision_function(points) < -710).all(axis=1)
    assert vanished.any() and not vanished.all()
    np.testing.assert_allclose(values(heads.probabilities), model.predict_proba(points), atol=1e-10)


def test_a_cut_splits_fractions_as_the_probability_would():
    for denominator in range(1, 60):
        fractions = np.arange(denominator + 1) / denominator
        for probability in [*fractions, *np.nextafter(fractions, 2), *np.arange(101) / 100]:
            cut = Heads(nodes.Input(1), denominator=denominator).cut(probability)
            assert np.array_equal(fractions > cut, fractions >= probability)
            assert abs(fractions - cut).min() > 0.4 / denominator
