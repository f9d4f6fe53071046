"""Nearest neighbours. The cells of a vector search one k-d tree together, since they lie close to each other."""

import itertools
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from edcap_dist.engines.codegen.memory import Buffer
from edcap_dist.engines.codegen.program import I64, Index, as_value
from edcap_dist.engines.codegen.vectors import Units, Vector
from edcap_dist.engines.compiled.walk import GraphWalk, LabelWalk, NodeGroup, sources
from edcap_dist.graph import nodes, rounding

_LEAF_POINTS = 32
# Rows that repeat are equally near, so a search keeps more than k, up to this many more.
_MOST_SPARE = 16
_ORDERING_DIGITS = 24


@dataclass(frozen=True)
class _Tree:
    """Node i has the children 2i and 2i + 1, and node 1 is the root. Infinite points fill the leaves evenly."""

    depth: int
    points: np.ndarray  # (leaves, points a leaf, features + 1), with the class last
    hulls: np.ndarray  # (2 * leaves, features, 2)
    split_features: np.ndarray  # (leaves,)
    repeats: int  # the most rows that are equal


@lru_cache(4)
def _tree(node: nodes.Nearest) -> _Tree:
    assert isinstance(node.source, nodes.Distances)
    rows = np.column_stack([node.source.points, node.owners])
    depth = int(np.ceil(np.log2(max(1, len(rows) / _LEAF_POINTS))))
    points = np.pad(rows, ((0, -len(rows) % 2**depth), (0, 0)), constant_values=np.nan)[None]
    hulls, split_features = [np.zeros((1, rows.shape[1] - 1, 2))], [np.zeros(1, int)]
    for level in range(depth + 1):
        low, high = (extreme.reduce(points[..., :-1], axis=1) for extreme in (np.fmin, np.fmax))
        hulls.append(np.stack([low, high], axis=-1))
        if level < depth:
            split_features.append(widest := np.argmax(high - low, axis=1))
            order = points[np.arange(len(points)), :, widest].argpartition(points.shape[1] // 2, axis=1)
            points = np.take_along_axis(points, order[..., None], axis=1)
            points = points.reshape(2 * len(points), -1, rows.shape[1])
    # Counting one projection is much faster than counting rows, and can only overestimate.
    direction = np.random.default_rng(0).random(rows.shape[1] - 1)
    repeats = np.unique((node.source.points * direction).sum(axis=1), return_counts=True)[1].max()
    filled, hull = (np.nan_to_num(array, nan=np.inf) for array in (points, np.concatenate(hulls)))
    return _Tree(depth, filled, hull, np.concatenate(split_features), int(repeats))


def close_together(indices: np.ndarray) -> np.ndarray:
    """An order of the `(n, axes)` cells in which neighbours lie close to each other, and so share a search."""
    columns, keys = np.ascontiguousarray(indices.T), np.zeros(len(indices), np.int64)
    # Morton's: the leading binary digits of each index, interleaved.
    eighths = [(column - column.min()) * 8 // (np.ptp(column) + 1) for column in columns if np.ptp(column)]
    for digit, column in itertools.islice(itertools.product((2, 1, 0), eighths), _ORDERING_DIGITS):
        keys = 2 * keys + (column >> digit & 1)
    return np.argsort(keys, kind="stable")


def emit_nearest(walk: LabelWalk, group: NodeGroup) -> Units:
    """The rule for `Nearest`. It searches for its own distances, so those of its source are never written."""
    node = group[0]
    x = walk.held(walk.source(sources(group)), node.source.source.width)
    tree, margin = _tree(node), float(walk.spec.margin(node.source)[0])
    kept = node.k + 1 + min(tree.repeats, _MOST_SPARE)
    distances, owners = Buffer(walk.program, kept), Buffer(walk.program, kept)
    search = _Search(walk, node, tree, x, margin, kept, distances, owners)
    search.emit()
    votes, slack = search.votes()
    walk.near_ties.limit(slack)
    return votes


@dataclass(frozen=True)
class _Search:
    walk: GraphWalk
    node: nodes.Nearest
    tree: _Tree
    x: Units
    margin: float
    kept: int
    # Of the nearest points so far, in order. Any within the margin of the kth are among them, if there is room.
    distances: Buffer
    owners: Buffer

    def emit(self) -> None:
        walk, program, builder, tree = self.walk, self.walk.program, self.walk.program.builder, self.tree
        arrays = tree.hulls, tree.points, tree.split_features
        hulls, points, split_features = map(walk.operands.array, arrays)
        (leaves, leaf_points, stride), features = tree.points.shape, tree.hulls.shape[1]
        walk.each_unit(self.kept, lambda slot: self._keep(slot, walk.vector(self._far), walk.vector(-1.0)))
        stack, height = program.allocate(I64, tree.depth + 2), program.variable(1)
        builder.store(I64(1), stack)

        with program.loop_while(lambda: height.get() >= 1):
            height.set(top := height.get() + -1)
            here = program.integer(stack, top)

            def gap(feature: Index) -> Vector:
                low, high = (
                    Vector.read(program, hulls, (here * features + feature) * 2 + side) for side in (0, 1)
                )
                return self.x(feature) - self.x(feature).minimum(high).maximum(low)

            with (
                builder.if_then(self._matters(self._length(gap))),
                builder.if_else(here < leaves) as (inner, leaf),
            ):
                with inner:
                    feature = program.integer(split_features, here)
                    border = program.load(hulls, (here * 2 * features + feature) * 2 + 1)
                    above = builder.fcmp_ordered(">", self.x(feature).lane(program.config.lanes // 2), border)
                    side = program.unsigned(above)
                    program.store(as_value(here * 2 + 1 - side), stack, top)
                    program.store(as_value(here * 2 + side), stack, top + 1)
                    height.set(top + 2)
                with leaf, program.loop(leaf_points) as number:
                    first = ((here + -leaves) * leaf_points + number) * stride
                    distance = self._length(lambda f: self.x(f) - Vector.read(program, points, first + f))
                    with builder.if_then(self._matters(distance)):
                        distance = distance.minimum(self._far)
                        self._insert(distance, Vector.read(program, points, first + features))

    def votes(self) -> tuple[Units, Vector]:
        """Points within the margin of the kth may fall either side, which matters only if their classes differ."""
        walk, program, k = self.walk, self.walk.program, self.node.k
        kth, votes = self.distances[k - 1], Buffer(program, self.node.classes)
        distance, kept, margin = self.distances, self.kept, self.margin
        sure = weights = walk.held(lambda i: distance[i].compare("<", kth - margin).choose(1.0, 0.0), kept)
        near = walk.held(lambda i: distance[i].compare("<=", kth + margin).choose(1.0, 0.0), kept)
        if self.node.by_distance:
            weights = walk.held(lambda i: sure(i) * self._weight(distance[i]), k)
        places_left = k - walk.fold(k, 0.0, lambda total, i: total + sure(i))

        def vote(owner: Index, carried: list[Vector]) -> list[Vector]:
            def own(units: Units, slots: int) -> Vector:
                label = Vector.count(program, owner)
                return walk.fold(
                    slots, 0.0, lambda t, i: self.owners[i].compare("==", label).choose(t + units(i), t)
                )

            taken = own(lambda i: near(i) - sure(i), self.kept).minimum(places_left)
            votes[owner] = own(weights, k) + taken * self._weight(kth)
            return [carried[0] - taken, carried[1] + votes[owner]]

        slack, total = program.reduce(self.node.classes, [places_left, walk.vector(0.0)], vote, 8 * self.kept)
        slack = slack - near(self.kept - 1)
        if not self.node.by_distance:
            return votes.__getitem__, slack
        least = 4 * self.margin / rounding.share_error(walk.spec.precision)
        share = total.reciprocal()
        return lambda owner: votes[owner] * share, slack.minimum(self.distances[0] - least)

    @property
    def _far(self) -> float:
        return self.walk.spec.precision.largest

    @property
    def _power(self) -> int:
        return self.node.source.power  # type: ignore[attr-defined]

    def _length(self, differences: Units) -> Vector:
        return self.walk.sum_of_powers(differences, self.tree.hulls.shape[1], self._power)

    def _weight(self, distance: Vector) -> Vector | float:
        if not self.node.by_distance:
            return 1.0
        distance = distance.maximum(1 / self._far)
        return (distance.sqrt() if self._power == 2 else distance).reciprocal()

    def _matters(self, distance: Vector) -> object:
        return distance.compare("<=", self.distances[self.node.k - 1] + self.margin).any()

    def _keep(self, slot: Index, distance: Vector, owner: Vector) -> None:
        self.distances[slot], self.owners[slot] = distance, owner

    def _insert(self, distance: Vector, owner: Vector) -> None:
        def step(slot: Index, carried: list[Vector]) -> list[Vector]:
            (distance, owner), held, holder = carried, self.distances[slot], self.owners[slot]
            nearer = distance.compare("<", held)
            self._keep(slot, distance.minimum(held), nearer.choose(owner, holder))
            return [distance.maximum(held), nearer.choose(holder, owner)]

        self.walk.program.reduce(self.kept, [distance, owner], step, 8)
