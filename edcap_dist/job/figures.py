"""The papers' kinds of figure, as PNG: curves over a threshold, and where probes succeed."""

import io
from collections.abc import Mapping
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.manifold import TSNE

from edcap_dist.attacks.results import SHARES, AttackResult
from edcap_dist.files.tables import Table
from edcap_dist.report.formatting import literal

_PANEL_INCHES, _PIXELS = 3.4, 200
# t-SNE is slow, and more marks than these hide each other.
_MOST_PROBES = 150
# Red is kept for wrong answers.
_CLASS_COLOURS = np.delete(np.array([matplotlib.colors.to_rgb(f"C{each}") for each in range(10)]), 3, axis=0)
_literal_text = matplotlib.rc_context({"text.parse_math": False})


@_literal_text
def threshold_curves(table: pd.DataFrame) -> bytes:
    """A panel for each model and epsilon, with the median over the splits."""
    table = table.dropna(subset="threshold")
    figure, panels = _panels(table["model"].nunique(), table["epsilon"].nunique())
    for panel, ((model, epsilon), lines) in zip(
        panels, table.groupby(["model", "epsilon"], sort=False), strict=True
    ):
        shares = 100 * lines.groupby("threshold")[list(SHARES)].median()
        for name, colour in zip(SHARES, ("C0", "C7", "C3"), strict=True):
            panel.plot(shares.index, shares[name], ".-", color=colour, label=name)
        title = literal(model) + f", epsilon {epsilon:g}" * bool(epsilon)
        panel.set(title=title, xlabel="threshold", ylabel="% of rows", ylim=(-3, 103))
    return _png(figure, panels[0])


@_literal_text
def probe_map(results: Mapping[str, AttackResult], rows: Table) -> bytes:
    """The rows, and the probes that each model gets wrong: over its regions in a plane, and otherwise by t-SNE."""
    first = next(iter(results.values()))
    space, shown = first.search.space, first.rows
    failures = [result.kept for result in results.values()]
    picks = [_thinned(len(each.row)) for each in failures]
    parts = [
        space.points(rows.X.iloc[shown]),
        *(each.points[pick] for each, pick in zip(failures, picks, strict=True)),
    ]
    places, plane = np.vstack(parts), space.free.tolist() == [True, True]
    if not plane:
        init = "pca" if places.shape[1] > 1 else "random"
        embedding = TSNE(perplexity=min(30, len(places) - 1), init=init, max_iter=500, random_state=0)
        places = embedding.fit_transform(space.unit(places))
    own, *probes = np.split(places, np.cumsum([len(part) for part in parts[:-1]]))
    figure, panels = _panels(1, len(results))
    for panel, (name, result), kept, pick, at in zip(
        panels, results.items(), failures, picks, probes, strict=True
    ):
        classes = result.judge.classes
        if plane:
            _regions(panel, result)
        truth = result.judge.truth(None if rows.y is None else rows.y.iloc[shown], len(shown))
        for index, label in enumerate(classes):
            _mark(panel, own[truth == index], f"class {literal(label)}", s=9, color=_colours(index))
        rejected = kept.answer[pick] == len(classes)
        _mark(panel, at[rejected], "probe rejected", s=14, c="black", marker="+", linewidths=0.6)
        _mark(panel, at[~rejected], "probe incorrect", s=14, c="C3", marker="x", linewidths=0.8)
        panel.set(title=literal(name), **({} if plane else {"xticks": [], "yticks": [], "xlabel": "t-SNE"}))
    return _png(figure, panels[0])


def _mark(panel: Axes, places: np.ndarray, label: str, **style: Any) -> None:
    panel.scatter(places[:, 0], places[:, 1], label=label, **style)


def _regions(panel: Axes, result: AttackResult) -> None:
    space = result.search.space
    across, up = np.meshgrid(*np.linspace(space.low, space.high, _PIXELS).T)
    answers = result.judge.answers(np.column_stack([across.ravel(), up.ravel()])).reshape(across.shape)
    image = np.dstack([_colours(answers), 0.25 * (answers < len(result.judge.classes))])
    left, bottom, right, top = *space.low, *space.high
    panel.imshow(image, origin="lower", extent=(left, right, bottom, top), aspect="auto")
    panel.set(xlabel=literal(space.grid.names[0]), ylabel=literal(space.grid.names[1]))


def _colours(classes: np.ndarray | int) -> np.ndarray:
    return _CLASS_COLOURS[classes % len(_CLASS_COLOURS)]


def _thinned(probes: int) -> slice:
    return slice(None, None, max(1, -(-probes // _MOST_PROBES)))


def _panels(rows: int, columns: int) -> tuple[Figure, list[Axes]]:
    figure = Figure((_PANEL_INCHES * columns + 1.6, _PANEL_INCHES * rows * 0.85), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False).flat)


def _png(figure: Figure, legend_of: Axes) -> bytes:
    figure.legend(*legend_of.get_legend_handles_labels(), loc="outside right upper", frameon=False)
    figure.savefig(content := io.BytesIO(), format="png", dpi=110)
    return content.getvalue()
