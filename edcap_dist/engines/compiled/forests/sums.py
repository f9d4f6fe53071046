"""A forest's units in a labelling kernel."""

from edcap_dist.engines.compiled.cells import Cells, TabledCells
from edcap_dist.engines.compiled.forests.indexed import fixed_point
from edcap_dist.engines.compiled.forests.walk import emit_walk
from edcap_dist.engines.compiled.near_ties import NearTies
from edcap_dist.engines.compiled.walk import Units, Walk
from edcap_dist.graph.forests import Forest


def emit_forest(walk: Walk[Units], cells: Cells, near_ties: NearTies, node: Forest) -> Units:
    forest = node.counting_inexact() or node
    if node in walk.specification.tabled:
        assert isinstance(cells, TabledCells)
        sums, scale = cells.painted(*walk.operands.painted(forest)), 1 / fixed_point(forest).scale
        units: Units = lambda index: sums(index) * scale  # noqa: E731
    else:
        x, drift = walk.value((node.source,)), walk.parameter([walk.specification.reach(node.source)])
        low = walk.buffered(lambda index: x(index) - drift(index), node.source.width)
        high = walk.buffered(lambda index: x(index) + drift(index), node.source.width)
        walked, doubtful = emit_walk(walk.program, forest, low, high, walk.operands.array)
        near_ties.limit(doubtful.choose(-1.0, 0.0))
        units = walked.__getitem__
    if forest is not node:
        near_ties.exact[node,] = units(node.width)
    return units
