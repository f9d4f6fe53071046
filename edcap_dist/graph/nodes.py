"""The nodes. Each maps a point to a vector of `width` numbers, and is equal only to itself."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Generic, Self, TypeVar

import numpy as np

Rule = TypeVar("Rule")


@dataclass(frozen=True, eq=False)
class Node:
    @property
    def sources(self) -> tuple["Node", ...]:
        return ()

    @cached_property
    def width(self) -> int:
        return self.sources[0].width

    def with_sources(self, sources: Sequence["Node"]) -> Self:
        return self

    def parameters(self) -> list[Any]:
        """Every field but the sources."""
        return [getattr(self, each.name) for each in fields(self) if each.name not in ("source", "parts")]


@dataclass(frozen=True, eq=False)
class Unary(Node):
    source: Node

    @property
    def sources(self) -> tuple[Node, ...]:
        return (self.source,)

    def with_sources(self, sources: Sequence[Node]) -> Self:
        return replace(self, source=sources[0])


@dataclass(frozen=True, eq=False)
class Variadic(Node):
    parts: tuple[Node, ...]

    @property
    def sources(self) -> tuple[Node, ...]:
        return self.parts

    def with_sources(self, sources: Sequence[Node]) -> Self:
        return replace(self, parts=tuple(sources))


@dataclass(frozen=True, eq=False)
class Input(Node):
    """The point: see `graph.features`."""

    features: int

    @cached_property
    def width(self) -> int:
        return self.features


@dataclass(frozen=True, eq=False)
class Constant(Node):
    values: np.ndarray  # (width,)

    @cached_property
    def width(self) -> int:
        return len(self.values)


@dataclass(frozen=True, eq=False)
class Slice(Unary):
    start: int
    stop: int

    @cached_property
    def width(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True, eq=False)
class Rescale(Unary):
    """`(source - shift) * scale`. Subtracting first keeps features near 1e9 precise."""

    shift: np.ndarray  # (width,)
    scale: np.ndarray  # (width,)


@dataclass(frozen=True, eq=False)
class Affine(Unary):
    """`source @ weights + bias`."""

    weights: np.ndarray  # (source.width, width)
    bias: np.ndarray  # (width,)

    @cached_property
    def width(self) -> int:
        return len(self.bias)


@dataclass(frozen=True, eq=False)
class Activation(Unary):
    """A row of `graph.activations.ACTIVATIONS`, applied to each unit."""

    function: str
    arguments: tuple[float, ...] = ()


@dataclass(frozen=True, eq=False)
class Decay(Unary):
    """`exp(-rate * source)`, of a source that is never negative. Of `Distances`, it is an RBF kernel."""

    rate: float


@dataclass(frozen=True, eq=False)
class Step(Unary):
    """1 where a unit is above 0, else 0."""


@dataclass(frozen=True, eq=False)
class Vote(Unary):
    """1 for the first largest unit, 0 for the others."""


@dataclass(frozen=True, eq=False)
class Softmax(Unary):
    pass


@dataclass(frozen=True, eq=False)
class Norm(Unary):
    """The Euclidean norm."""

    @cached_property
    def width(self) -> int:
        return 1


@dataclass(frozen=True, eq=False)
class Normalise(Unary):
    """`source / sqrt(sum(source ** 2) + epsilon)`, the heart of a layer norm."""

    epsilon: float


@dataclass(frozen=True, eq=False)
class Distances(Unary):
    """To each point, the sum of `|source - point| ** power`, where the power is 1 or 2."""

    points: np.ndarray  # (width, source.width)
    power: int = 2
    # The model computes |x|^2 - 2 x.p + |p|^2, which rounds worse.
    expanded: bool = False

    @cached_property
    def width(self) -> int:
        return len(self.points)


@dataclass(frozen=True, eq=False)
class Nearest(Unary):
    """For each class, how many of the k nearest points are its own. The source is a `Distances`.

    `by_distance` gives the class's share of the weights 1 / distance instead.
    """

    k: int
    owners: np.ndarray  # (source.width,) the class of each point
    classes: int
    by_distance: bool = False

    @cached_property
    def width(self) -> int:
        return self.classes


@dataclass(frozen=True, eq=False)
class Coupling(Unary):
    """Class probabilities, from the chance that i beats j for the pairs (0, 1), (0, 2), ... (1, 2), ..."""

    classes: int

    @cached_property
    def width(self) -> int:
        return self.classes


@dataclass(frozen=True, eq=False)
class Product(Variadic):
    """Multiplies vectors of one width, unit by unit."""


@dataclass(frozen=True, eq=False)
class Sum(Variadic):
    """Adds vectors of one width. Parts that differ only in their weights compile to one loop."""


@dataclass(frozen=True, eq=False)
class Concat(Variadic):
    """Joins vectors. Neighbours that differ only in their weights compile to one loop."""

    @cached_property
    def width(self) -> int:
        return sum(part.width for part in self.parts)


@dataclass(frozen=True, eq=False)
class Pair(Variadic):
    """Two classifiers as one: 1 for the unit `old label * sizes[1] + new label`, and 0 for the others.

    It is only ever a graph's scores. The parts are each classifier's `Step` of its gate, if any, and then its `Vote`.
    """

    classes: tuple[int, int]
    sizes: tuple[int, int]  # the classes, and one more where the classifier can reject

    @staticmethod
    def of(old: "Graph", new: "Graph", sizes: tuple[int, int]) -> "Pair":
        parts: list[Node] = []
        for graph in (old, new):
            parts += [*map(Step, graph.roots[:-1]), Vote(graph.scores)]
        return Pair(tuple(parts), (old.classes, new.classes), sizes)

    @cached_property
    def width(self) -> int:
        return self.sizes[0] * self.sizes[1]

    @cached_property
    def graphs(self) -> tuple["Graph", ...]:
        return tuple(
            Graph(vote.sources[0], classes, gate[0].sources[0] if gate else None)
            for (*gate, vote), classes in zip(self.halved(self.parts), self.classes, strict=True)
        )

    def halved(self, items: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        """One item for each part, as the old classifier's and the new one's."""
        middle = 1 + isinstance(self.parts[0], Step)
        return items[:middle], items[middle:]


@dataclass(frozen=True, eq=False)
class Graph:
    """A classifier: the label is the index of the first largest score.

    `scores` has a unit for each class, and may have one more, which means "reject". Where the
    one-unit `gate` is above 0 the label is "reject" whatever the scores, so kernels skip them.
    """

    scores: Node
    classes: int
    gate: Node | None = None
    # Whether a model that works in float32 defines the labels, so that any tie within its rounding is its to settle.
    in_float32: bool = False

    @property
    def roots(self) -> tuple[Node, ...]:
        return (self.scores,) if self.gate is None else (self.gate, self.scores)

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(walk(*self.roots))

    @cached_property
    def readers(self) -> Counter[Node]:
        """How many times each node is read."""
        return Counter(source for node in self.nodes for source in node.sources)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the structure and the parameters."""
        position: dict[Node | None, int] = {node: index for index, node in enumerate(self.nodes)}
        digest = hashlib.sha256(repr((self.classes, position.get(self.gate))).encode())
        digest.update(b"float32" * self.in_float32)
        for node in self.nodes:
            digest.update(repr((type(node).__name__, [position[source] for source in node.sources])).encode())
            for value in node.parameters():
                data = value.encode() if isinstance(value, str) else np.asarray(value, "<f8").tobytes()
                digest.update(data)
        return digest.hexdigest()


@dataclass(frozen=True)
class RuleTable(Generic[Rule]):
    """One walk's rule for each kind of node. A subclass of a kind has that kind's rule."""

    rules: Mapping[type[Node], Rule]
    # The kinds that the walk deliberately has no rule for, each with a few words on why.
    lacks: Mapping[type[Node], str] = field(default_factory=dict)

    def __contains__(self, node: Node) -> bool:
        return isinstance(node, tuple(self.rules))

    def __getitem__(self, node: Node) -> Rule:
        for kind in type(node).__mro__:
            if kind in self.rules:
                return self.rules[kind]
        raise TypeError(f"This walk has no rule for {type(node).__name__}")


def walk(*roots: Node) -> Iterator[Node]:
    """Every node that the roots depend on, once, sources first."""
    seen: set[Node] = set()
    pending = [(root, False) for root in reversed(roots)]
    while pending:
        node, sources_done = pending.pop()
        if sources_done:
            yield node
        elif node not in seen:
            seen.add(node)
            pending.append((node, True))
            pending.extend((source, False) for source in reversed(node.sources))
