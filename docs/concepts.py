"""Draws concepts.png from two real scans: python docs/concepts.py"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import zarr
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from sklearn.datasets import load_iris
from sklearn.naive_bayes import GaussianNB

import edcap_dist as ed

CELLS = 12
DARK, PALE = ["#0072b2", "#d55e00", "#009e73"], ["#b3d5e8", "#f5cfb3", "#b3e2d5", "white"]


def draw(axes, title, model, X, y):
    with TemporaryDirectory() as folder:
        report = ed.scan(model, X, y, cells=CELLS, store=Path(folder, "scan"))
        labels = zarr.open_array(Path(folder, "scan", "labels"), mode="r")[:]
    edges = [np.linspace(axis.low, axis.high, CELLS + 1) for axis in report.grid.axes]
    axes.pcolormesh(*edges, labels.T, cmap=ListedColormap(PALE), vmin=0, vmax=3, edgecolors="#ddd", lw=0.4)
    for i, j in np.unique(report.grid.locate(X), axis=0):
        sides = (each[1] - each[0] for each in edges)
        axes.add_patch(Rectangle((edges[0][i], edges[1][j]), *sides, fill=False, edgecolor="#333", lw=0.9))
    axes.scatter(*X.T, s=7, c=[DARK[label] for label in y])
    axes.set(title=f"{title}: Excess {report.excess:.1f}", xlabel="petal length, cm")


iris = load_iris()
X, y = iris.data[:, 2:], iris.target
model, figure = GaussianNB().fit(X, y), Figure((9, 4.4), layout="constrained")
left, right = figure.subplots(1, 2, sharey=True)
draw(left, "The model", model, X, y)
draw(right, "Behind a guard", ed.Guard(model).fit(X, y), X, y)
left.set_ylabel("petal width, cm")
names = [*(f"region of {name}" for name in iris.target_names), "rejected"]
keys = [
    Patch(facecolor=colour, edgecolor="#ccc", label=name) for colour, name in zip(PALE, names, strict=True)
]
keys.append(Patch(fill=False, edgecolor="#333", label="training cell"))
figure.legend(handles=keys, loc="outside lower center", ncols=5, frameon=False)
figure.savefig(Path(__file__).with_suffix(".png"), dpi=110)
