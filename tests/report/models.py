"""Models whose regions are known by construction, and the rows that they are audited on."""

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.datasets import load_iris
from sklearn.model_selection import train_test_split

REJECT = -1
X, X_TEST, Y, Y_TEST = train_test_split(
    *load_iris(return_X_y=True), test_size=0.2, stratify=np.arange(150) // 50, random_state=0
)
LOW, SPAN = X.min(axis=0), np.ptp(X, axis=0)
ON_IRIS = {"X": X, "y": Y, "test": (X_TEST, Y_TEST), "reject_label": REJECT}


def near_rows(radius):
    """The class of the nearest training row, if there is one within the radius."""

    def predict(points):
        distances = cdist(points / SPAN, X / SPAN)
        return np.where(distances.min(axis=1) < radius, Y[distances.argmin(axis=1)], REJECT)

    return predict


def near_means(radius):
    """The class of the nearest mean, if that is within the radius."""
    means = np.array([((X - LOW) / SPAN)[label == Y].mean(axis=0) for label in range(3)])

    def predict(points):
        distances = cdist((points - LOW) / SPAN, means)
        return np.where(distances.min(axis=1) < radius, distances.argmin(axis=1), REJECT)

    return predict


def honest_only_at_centres(honest, cells):
    """Rejects what `honest` does, but only within a tenth of a cell of the centres."""

    def predict(points):
        off_centre = abs((points - LOW) / SPAN * cells % 1 - 0.5).max(axis=1) > 0.1
        return np.where(off_centre, near_means(np.inf)(points), honest(points))

    return predict
