"""Wu, Lin and Weng's class probabilities from those of pairs, as libsvm iterates them.

The numbers may be arrays or traced vectors, so the reference and the kernels take the same steps.
"""

import itertools
from collections.abc import Sequence
from typing import Any

MOST_SWEEPS = 100
Numbers = list[Any]


def tolerance(classes: int) -> float:
    return 0.005 / classes


def matrix(pairs: Sequence[Any], classes: int) -> list[Numbers]:
    """Q, where the probabilities p minimise p'Qp."""
    q: list[Numbers] = [[0.0] * classes for _ in range(classes)]
    for (first, second), wins in zip(itertools.combinations(range(classes), 2), pairs, strict=True):
        loses = 1 - wins
        q[first][first] = loses * loses + q[first][first]
        q[second][second] = wins * wins + q[second][second]
        q[first][second] = q[second][first] = wins * loses * -1
    return q


def slopes(q: list[Numbers], p: Numbers) -> tuple[Numbers, Any]:
    """Qp and p'Qp. The iteration stops where each of the first is within the tolerance of the second."""
    qp = [_dot(row, p) for row in q]
    return qp, _dot(qp, p)


def sweep(q: list[Numbers], p: Numbers, qp: Numbers, pqp: Any) -> Numbers:
    for chosen, row in enumerate(q):
        change = (pqp - qp[chosen]) / row[chosen]
        shrink = 1 / (change + 1)
        pqp = (pqp + change * (change * row[chosen] + qp[chosen] * 2)) * shrink * shrink
        qp = [(slope + change * entry) * shrink for slope, entry in zip(qp, row, strict=True)]
        p = [(share + change if index == chosen else share) * shrink for index, share in enumerate(p)]
    return p


def _dot(first: Numbers, second: Numbers) -> Any:
    head, *rest = (a * b for a, b in zip(first, second, strict=True))
    return sum(rest, head)
