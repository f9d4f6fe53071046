"""The norms that a budget is measured in. Changes are `(rows, features)`, in shares of each feature's range."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, TypeVar

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

Changes = TypeVar("Changes", np.ndarray, "Tensor")
_TINY = 1e-30


class Distance(ABC):
    name: str

    @abstractmethod
    def size(self, changes: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def within(self, changes: Changes, epsilon: float) -> Changes:
        """The nearest changes whose size is at most epsilon."""

    @abstractmethod
    def steepest(self, gradients: "Tensor") -> "Tensor":
        """The changes of size 1 that gain most along the gradients."""

    @abstractmethod
    def draw(self, random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        """Changes spread evenly over the ball of size 1."""


class Largest(Distance):
    name = "linf"

    def size(self, changes: np.ndarray) -> np.ndarray:
        return abs(changes).max(axis=1)

    def within(self, changes: Changes, epsilon: float) -> Changes:
        return changes.clip(-epsilon, epsilon)

    def steepest(self, gradients: "Tensor") -> "Tensor":
        return gradients.sign()

    def draw(self, random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return 2 * random.random(shape, np.float32) - 1


class Euclidean(Distance):
    name = "l2"

    def size(self, changes: np.ndarray) -> np.ndarray:
        return lengths(changes)[:, 0]

    def within(self, changes: Changes, epsilon: float) -> Changes:
        return changes * (epsilon / lengths(changes)).clip(max=1)

    def steepest(self, gradients: "Tensor") -> "Tensor":
        # The squares of a saturated model's gradients would underflow.
        scaled = gradients / gradients.abs().amax(1, keepdim=True).clip(min=_TINY)
        return scaled / lengths(scaled)

    def draw(self, random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        directions = random.standard_normal(shape, np.float32)
        return directions / lengths(directions) * random.random((shape[0], 1), np.float32) ** (1 / shape[1])


def lengths(changes: Changes) -> Changes:
    """`(rows, 1)`, and never 0."""
    return ((changes * changes).sum(1)[:, None] ** 0.5).clip(min=_TINY)


DISTANCES = {each.name: each for each in (Largest(), Euclidean())}
