"""Bit flags for what bounds have proved of a whole box: that it passes the gate, and which scores cannot win."""

from collections.abc import Iterator

import numpy as np

from edcap_dist.engines.codegen.program import Index
from edcap_dist.engines.codegen.vectors import Mask, Operand, Vector
from edcap_dist.engines.compiled.walk import GraphWalk
from edcap_dist.graph import members, nodes

GATE_PASSES = 1.0
# A float32 holds this many bits, with the gate's and one to spare.
_MOST_PARTS = 22
_WORTH_SKIPPING = 100
# Each classifier of a pair has half the bits. Its highest says that the others hold its proved label.
_HALF, _PROVED = 4096.0, 2048.0


def has_parts(graph: nodes.Graph) -> bool:
    """Whether the scores are parts that it would pay to skip. A gate that reads them needs the losers too."""
    if not isinstance(graph.scores, nodes.Concat) or graph.readers[graph.scores]:
        return False
    return sum(members.work(part) > _WORTH_SKIPPING for part in graph.scores.parts) > 1


def gate_goes_first(graph: nodes.Graph) -> bool:
    """Whether the scores are of no use until the gate is known to be open: they cost more, and never reject."""
    if graph.gate is None or graph.scores.width > graph.classes:
        return False
    return members.work(graph.scores) > members.work(graph.gate)


def of_parts(graph: nodes.Graph) -> np.ndarray:
    """The bit of each part of the scores. It is 0, and never set, for a part of several units or past the last bit."""
    single = np.array([part.width == 1 for part in graph.scores.sources]) & has_parts(graph)
    numbers = single.cumsum()
    return np.where(single & (numbers <= _MOST_PARTS), 2.0 ** np.minimum(numbers, _MOST_PARTS), 0)


def of_units(graph: nodes.Graph) -> np.ndarray:
    if not has_parts(graph):
        return np.zeros(graph.scores.width)
    return np.repeat(of_parts(graph), [part.width for part in graph.scores.sources])


def is_unset(flags: Vector, bit: Operand) -> Mask:
    builder = flags.program.builder
    common = builder.and_(flags.whole(), Vector.of(flags.program, bit).whole())
    return Mask(flags.program, builder.icmp_signed("==", common, common.type(None)))


def of_pair(flags: Vector) -> Iterator[tuple[Vector, Vector]]:
    """For each classifier, its own flags and its proved label, or -1. Where that is proved, all else is ruled out."""
    new = (flags * (1 / _HALF)).floor()
    for half in (new.multiply_add(-_HALF, flags), new):
        yield half.minimum(_PROVED - 1), (half - _PROVED).maximum(-1.0)


def for_pair(*classifiers: tuple[Vector, Vector]) -> Vector:
    """Undoes `of_pair`. What does not fit is forgotten, and will be proved again."""
    old, new = (
        label.compare("<", 0.0).choose(
            (flags * (1 / _PROVED)).floor().multiply_add(-_PROVED, flags),
            label.compare("<", _PROVED).choose(label + _PROVED, 0.0),
        )
        for flags, label in classifiers
    )
    return new.multiply_add(_HALF, old)


def may_win(walk: GraphWalk, flags: Vector, position: Index) -> Mask:
    """The lanes in which the part of the scores at this position is not yet ruled out."""
    return is_unset(flags, walk.parameter([of_parts(walk.spec.graph)])(position))
