"""Times whole scans, first calls included, as a model or its data grow: rows, features, classes, members and trees.

python -m benchmarks.width                           # a tiny, a usual and a tenfold case of each kind
python -m benchmarks.width --models forest knn --sizes limit

The data are Gaussian blobs. Each scan has about a million cells. "Listed" is the time for 50,000 random cells, as an
estimate labels them after those scans. The model's own `predict` is timed on 3,000 of those, and scaled up.
"""

import argparse
import warnings
from typing import NamedTuple

import numpy as np
from sklearn import decomposition, ensemble, linear_model, naive_bayes, neighbors, neural_network, svm
from sklearn.pipeline import make_pipeline
from threadpoolctl import threadpool_limits

import edcap_dist as ed
from benchmarks.scan import timed
from edcap_dist.core.options import ScanOptions
from edcap_dist.lowering.prepared import prepare

CELLS, LISTED_CELLS, PREDICTED_CELLS = 10**6, 50_000, 3000
# Other models than the neighbours are fitted to at most so many of the rows.
FITTED_ROWS = 20_000


class Size(NamedTuple):
    rows: int
    features: int
    classes: int
    members: int


SIZES = {
    "tiny": Size(100, 3, 2, 1),
    "usual": Size(1000, 7, 3, 10),
    "tenfold": Size(10_000, 20, 30, 100),
    "limit": Size(10**6, 7, 1000, 3),
}
MODELS = {
    "linear": lambda _: linear_model.RidgeClassifier(),
    "bayes": lambda _: naive_bayes.GaussianNB(),
    "mlp": lambda _: neural_network.MLPClassifier((64,), max_iter=5, learning_rate_init=0.02, random_state=0),
    "knn": lambda _: neighbors.KNeighborsClassifier(),
    "forest": lambda members: ensemble.RandomForestClassifier(members, random_state=0),
    "pca-forest": lambda members: make_pipeline(decomposition.PCA(3), MODELS["forest"](members)),
    "svc": lambda _: svm.SVC(),
    "bagged-linear": lambda members: ensemble.BaggingClassifier(MODELS["linear"](1), members, random_state=0),
}


def blobs(size):
    """Neighbouring classes overlap a little."""
    random, y = np.random.default_rng(0), np.arange(size.rows) % size.classes
    centres = random.normal(size=(size.classes, size.features))
    return centres[y] + random.normal(size=(size.rows, size.features)) * size.classes ** (
        -1 / size.features
    ), y


def shape_of(features):
    shape = np.full(features, int(CELLS ** (1 / features)))
    while shape.prod() < CELLS:
        shape[shape.argmin()] += 1
    return shape.tolist()


def row(name, size):
    (X, y), fitted = blobs(size), size.rows if name == "knn" else FITTED_ROWS
    model, grid = (
        MODELS[name](size.members).fit(X[:fitted], y[:fitted]),
        ed.Grid.from_data(X, shape_of(size.features)),
    )
    (first, report), (again, _) = (
        timed(lambda: ed.scan(model, X, y, grid=grid, threads=1), 1) for _ in range(2)
    )
    prepared, cells = prepare(model, grid, None, y, ScanOptions())[0], grid.sample(LISTED_CELLS)
    listed, labels = timed(lambda: prepared.label_cells(cells), 1)
    seconds, expected = timed(lambda: model.predict(prepared.labeller.feed.at(cells[:PREDICTED_CELLS])), 1)
    assert np.array_equal(labels[:PREDICTED_CELLS], expected)
    own = seconds / PREDICTED_CELLS
    return (
        f"| {name} | {size.rows:,} | {size.features} | {size.classes:,} | {report.engine} | {first:.2f} | {again:.2f} "
        f"| {own * grid.cells:.2f} | {listed:.2f} | {own * LISTED_CELLS:.2f} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*MODELS])
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=[*SIZES][:3])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    ed.scan(lambda points: points, grid=ed.Grid([(0, 1)] * 2, 2))  # for the imports
    print("Seconds on one thread.\n")
    print("| model | rows | features | classes | engine | first scan | again | predict | listed | predict |")
    print("|---" * 10 + "|")
    with threadpool_limits(1):
        for name in arguments.models:
            for size in arguments.sizes:
                print(row(name, SIZES[size]), flush=True)


if __name__ == "__main__":
    main()
