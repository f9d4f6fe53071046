"""Where the rows' numbers gather, as a mixture of Gaussians with diagonal covariance.

A real anomaly often keeps every relation between the columns, and merely lies where few rows do.
"""

import numpy as np

_MOST_CLUSTERS, _ROWS_A_CLUSTER, _FEWEST_ROWS, _MOST_ROWS, _ROUNDS = 64, 10, 3, 8192, 6
# A cluster's variances borrow so many rows from those of all clusters, and gain this share of their mean.
_BORROWED_ROWS, _RIDGE = 3, 0.3


def fit_clusters(values: np.ndarray) -> np.ndarray:
    """From shuffled `(rows, values)`, the weights of each cluster's negative log-density.

    They act on the values, their squares and 1.
    """
    rows = values[:_MOST_ROWS]
    spreads = rows.std(axis=0)
    if not (used := spreads > 0).any():
        return np.zeros((1, 2 * len(used) + 1))
    x = rows[:, used] / spreads[used]
    centres = x[: np.clip(len(x) // _ROWS_A_CLUSTER, 1, _MOST_CLUSTERS)]
    for _ in range(_ROUNDS):
        nearest = (np.square(centres).sum(axis=1) / 2 - x @ centres.T).argmin(axis=1)
        members = 1.0 * (np.unique(nearest)[:, None] == nearest)
        counts = members.sum(axis=1, keepdims=True)
        centres = members @ x / counts
    scatter = np.maximum(members @ x**2 - counts * centres**2, 0)
    shared = scatter.sum(axis=0) / len(x)
    variances = (
        (scatter + _BORROWED_ROWS * shared) / (counts + _BORROWED_ROWS) + _RIDGE * shared.mean() + 1e-3
    )
    weights = np.zeros((len(centres), 2 * len(used) + 1))
    weights[:, np.flatnonzero(used)] = -centres / variances / spreads[used]
    weights[:, np.flatnonzero(used) + len(used)] = 0.5 / variances / spreads[used] ** 2
    weights[:, -1] = (centres**2 / variances + np.log(variances)).sum(axis=1) / 2 - np.log(counts[:, 0])
    return weights[counts[:, 0] >= min(_FEWEST_ROWS, counts.max())]


def remoteness(clusters: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each column of `values`, its negative log-density in its likeliest cluster."""
    return (clusters @ np.vstack([values, values * values, np.ones(values.shape[1])])).min(axis=0)
