"""What is asked of a model, or of its graph, before a scan relies on it."""

from contextlib import suppress
from typing import Any

import numpy as np

from edcap_dist.core.errors import InputError, RunError
from edcap_dist.graph import nodes, reference, rounding
from edcap_dist.graph.features import Features
from edcap_dist.lowering.labellers import ModelLabeller, call
from edcap_dist.lowering.protocol import NotLowered

# The reference is slow, so a graph with very many units is checked at fewer cells.
_CHECKED_VALUES, _FEWEST_CELLS = 1 << 20, 16
# BLAS rounds a row differently in other batches, which can move a cell that is all but tied.
_CELLS_NEAR_A_TIE, _SCORE_ROUNDING = 2, 1e-4
_MOST_ODD_BATCHES = 64


def check_graph(graph: nodes.Graph, features: Features, own: ModelLabeller, cells: np.ndarray) -> None:
    """The graph must give the model's label at each cell that a kernel would not hand to the model anyway."""
    affordable = max(_FEWEST_CELLS, _CHECKED_VALUES // sum(node.width for node in graph.nodes))
    cells = cells[:: -(-len(cells) // affordable)]
    points = features.at(cells)
    differing = reference.labels(graph, points) != own.label_cells(cells)
    if differing.any():
        for cell in cells[differing][~is_near_a_flip(graph, features, points[differing])]:
            raise NotLowered(f"its graph disagreed with it at the cell {cell.tolist()}")


def steady_labels(own: ModelLabeller, cells: np.ndarray) -> np.ndarray:
    """A black box's labels at these cells, which must depend on nothing but the cell."""
    labels, moved = own.label_cells(cells), 0
    # In order, like the batches of a scan.
    for batch in np.array_split(np.lexsort(cells.T[::-1]), 4):
        moved += int(np.count_nonzero(own.label_cells(cells[batch]) != labels[batch]))
    if (moved and np.any(own.label_cells(cells) != labels)) or _has_noisy_scores(own, cells[:16]):
        raise InputError(
            "The model gives different labels or scores to the same cells when asked twice, so it has no regions."
        )
    if moved > _CELLS_NEAR_A_TIE or any(_moves(own, cells, labels, size) for size in own.odd_batches(cells)):
        raise InputError(
            "The model's label for a cell depends on the other cells in its batch, so it has no regions. "
            "Batch normalisation in training mode does this, and so does code that reads the batch's size."
        )
    return labels


def refuse_hidden_nan(estimator: Any, points: Any) -> None:
    """An estimator's `predict` takes the first NaN for the largest score, and says nothing."""
    for method in ("decision_function", "predict_proba"):
        if hasattr(estimator, method):
            with np.errstate(all="ignore"):
                if np.isnan(call(getattr(estimator, method), points)).any():
                    raise InputError(
                        f"The model's {method} is NaN at some cells, so its labels mean nothing."
                    )
            return


def _moves(own: ModelLabeller, cells: np.ndarray, labels: np.ndarray, size: int) -> bool:
    """Whether the cells get other labels in batches of this size."""
    count, moved = min(_MOST_ODD_BATCHES, -(-len(cells) // size)), set[int]()
    # A model may refuse a size that no scan would give it.
    with suppress(RunError, InputError):
        for batch in np.arange(count * size).reshape(count, size) % len(cells):
            found = own.decoder.decode(call(own.predict, own.feed.at(cells[batch])), size)
            moved.update(batch[found != labels[batch]].tolist())
    return len(moved) > _CELLS_NEAR_A_TIE


def _has_noisy_scores(own: ModelLabeller, cells: np.ndarray) -> bool:
    first, second = (call(own.predict, own.feed.at(cells)) for _ in range(2))
    first, second = (np.asarray(getattr(returned, "scores", returned)) for returned in (first, second))
    if first.dtype.kind != "f":
        return False
    size = abs(first[np.isfinite(first)]).max(initial=0)
    return not np.allclose(first, second, rtol=0, atol=_SCORE_ROUNDING * size)


def is_near_a_flip(graph: nodes.Graph, features: Features, points: np.ndarray) -> np.ndarray:
    """At which points the model's own rounding could change the label."""
    bounds = rounding.model_bounds(graph, *features.hull)
    assert bounds is not None, "lowering lets no such graph through"
    signs = [node.source for node in graph.nodes if isinstance(node, nodes.Step)]
    signs += [] if graph.gate is None else [graph.gate]
    # Each with the place in sorted order where the winners end.
    rankings = [
        (graph.scores, -1),
        *((node.source, -1) for node in graph.nodes if isinstance(node, nodes.Vote)),
    ]
    rankings += [(node.source, node.k) for node in graph.nodes if isinstance(node, nodes.Nearest)]
    values = reference.evaluate(points, *signs, *(node for node, _ in rankings))
    near = np.zeros(len(points), bool)
    for node, value in zip(signs, values, strict=False):
        near |= (abs(value) < 2 * bounds[node].error).any(axis=1)
    for (node, place), value in zip(rankings, values[len(signs) :], strict=True):
        if abs(place) < node.width:
            ordered = np.sort(value, axis=1)
            near |= ordered[:, place] - ordered[:, place - 1] < 4 * bounds[node].error.max()
    return near
