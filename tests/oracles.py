"""Brute force over every cell, with Python sets and none of the package's grid or criterion."""

import itertools
import math

import numpy as np
import zarr


def centres(bounds, cells):
    """Every cell's centre, in C order."""
    axes = [
        [low + (i + 0.5) / n * (high - low) for i in range(n)]
        for (low, high), n in zip(bounds, cells, strict=True)
    ]
    return np.array(list(itertools.product(*axes)))


def stored_labels(store):
    return zarr.open_array(store / "labels", mode="r")[:].ravel()


def files_in(folder):
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()
    }


def edcap(predict, X, y, cells):
    """For each class, and for "any class", the sizes and measures as the paper defines them."""
    bounds = list(zip(X.min(axis=0), X.max(axis=0), strict=True))
    every_cell = list(itertools.product(*map(range, cells)))
    labels = predict(centres(bounds, cells)).tolist()

    def cell_of(row):
        return tuple(
            min(math.floor((value - low) / (high - low) * n), n - 1)
            for value, (low, high), n in zip(row, bounds, cells, strict=True)
        )

    classes = sorted(set(y.tolist()))
    training = {c: {cell_of(row) for row in X[y == c]} for c in classes}
    region = {
        c: {cell for cell, label in zip(every_cell, labels, strict=True) if label == c} for c in classes
    }

    def measures(T, D, A):
        return {
            "training_cells": len(T),
            "region_cells": len(D),
            "covered_cells": len(T & D),
            "excess": len(D - T) / len(T),
            "deficit": len(T - D) / len(T),
            "coating": len(T & D) / len(T),
            "approx": len(T) / len(D) if D else math.nan,
            "pref": len(A & D) / len(A) if A else 0.0,
        }

    def shared(c):
        return training[c] & set().union(*(training[other] for other in classes if other != c))

    any_class = measures(set().union(*training.values()), set().union(*region.values()), set())
    return {c: measures(training[c], region[c], shared(c)) for c in classes}, any_class
