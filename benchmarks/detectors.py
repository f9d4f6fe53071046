"""The outlier detectors that an engineer would put before a model, each behind a check of the table's schema."""

import warnings
from itertools import product

import numpy as np
from sklearn.ensemble import IsolationForest
from sklearn.mixture import GaussianMixture
from sklearn.neighbors import NearestNeighbors

from benchmarks import real_tables

PARTS, RIDGES = (1, 4, 16), (1e-4, 1e-2)


class Schema:
    """The training range, a tenth wider under 100 rows a column, the sign, and whole numbers."""

    def __init__(self, X):
        numbers = X.select_dtypes("number")
        self.names, low, high = numbers.columns, numbers.min().to_numpy(), numbers.max().to_numpy()
        slack = (high - low) / 10 * (len(X) < 100 * X.shape[1])
        self.low, self.high = np.where(low >= 0, np.maximum(low - slack, 0), low - slack), high + slack
        self.whole = ~(numbers % 1 > 0).any().to_numpy()

    def broken(self, X):
        values = X[self.names].to_numpy(float)
        return ((values < self.low) | (values > self.high) | (self.whole & (values % 1 > 0))).any(axis=1)


class Peer:
    """A detector that sees standardised numbers and one-hot text. `fit` takes those and returns its score."""

    def __init__(self, fit, X, schema=True):
        self.schema, self.columns = Schema(X) if schema else None, real_tables.one_hot(None)[0].fit(X)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.score = fit(self.columns.transform(X))

    def strangeness(self, X):
        scores = self.score(self.columns.transform(X))
        return scores if self.schema is None else np.where(self.schema.broken(X), np.inf, scores)


def isolation_forest(rows):
    forest = IsolationForest(random_state=0).fit(rows)
    return lambda new: -forest.score_samples(new)


def neighbours(rows):
    search = NearestNeighbors(n_neighbors=5, algorithm="brute").fit(rows)
    return lambda new: search.kneighbors(new)[0].mean(axis=1)


def mixture(rows):
    """The number of parts and the ridge are chosen on a fifth of the rows."""
    kept, held_out = np.split(rows, [len(rows) * 4 // 5])
    tried = (GaussianMixture(n, reg_covar=ridge, random_state=0) for n, ridge in product(PARTS, RIDGES))
    best = max(tried, key=lambda each: each.fit(kept).score(held_out)).fit(rows)
    return lambda new: -best.score_samples(new)


def pyod(module, name, **parameters):
    def fit(rows):
        detector = getattr(__import__(f"pyod.models.{module}", fromlist=[name]), name)
        return detector(**parameters).fit(rows).decision_function

    return fit


PEERS = {
    "IsolationForest": isolation_forest,
    "5 neighbours": neighbours,
    "mixture": mixture,
    "PyOD's LOF": pyod("lof", "LOF"),
}
