"""The Reed-Muller aggregation network of Fentham, Parker and Ryan, and its choice of codewords."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from math import comb, log
from typing import Annotated, ClassVar, Self

import msgspec
import numpy as np
from sklearn.utils.validation import check_is_fitted

from edcap_dist.classifiers.members.plan import LossName, Member
from edcap_dist.classifiers.neural import ThresholdedClassifier
from edcap_dist.classifiers.parameters import OpenShare, Whole
from edcap_dist.core.errors import InputError
from edcap_dist.core.options import checks_constructor
from edcap_dist.graph import nodes

LARGEST_M = 10
_CANDIDATES = 4096
# With more classes than this there is little distance to gain, and the search is slow.
_FEW_CLASSES = 64
_PASSES = 3


@dataclass(frozen=True)
class ReedMuller:
    """RM(r, m): the values of the polynomials of degree up to r at all points with m binary coordinates."""

    r: int
    m: int

    def __post_init__(self) -> None:
        if not 0 <= self.r <= self.m:
            raise InputError(
                f"A Reed-Muller code needs r from 0 to m, and r is {self.r} where m is {self.m}."
            )

    def __str__(self) -> str:
        return f"RM({self.r}, {self.m}) = [{self.length},{self.dimension},{self.distance}]"

    @classmethod
    def holding(cls, classes: int, r: int) -> Self:
        """The shortest code of order r, from 16 bits, with a word for each class."""
        for m in range(max(4, r), LARGEST_M + 1):
            if classes <= cls(r, m).words:
                return cls(r, m)
        raise InputError(f"No code with r={r} and m up to {LARGEST_M} holds {classes} classes.")

    @property
    def length(self) -> int:
        return 1 << self.m

    @property
    def dimension(self) -> int:
        return sum(comb(self.m, degree) for degree in range(self.r + 1))

    @property
    def words(self) -> int:
        return 1 << self.dimension

    @property
    def distance(self) -> int:
        return 1 << (self.m - self.r)

    @property
    def correctable(self) -> int:
        return (self.distance - 1) // 2

    def random_acceptance(self, classes: int, correct: int) -> float:
        """The chance that random bits lie within `correct` bits of one of that many codewords."""
        return classes * sum(comb(self.length, bits) for bits in range(correct + 1)) / (1 << self.length)

    def generator(self) -> np.ndarray:
        """The `(dimension, length)` values of the monomials, by rising degree."""
        coordinates = np.arange(self.length) >> np.arange(self.m)[:, None] & 1
        monomials = (each for degree in range(self.r + 1) for each in combinations(range(self.m), degree))
        return np.array([coordinates[list(each)].prod(axis=0) for each in monomials])

    def choose(self, classes: int, seed: int) -> np.ndarray:
        """`(classes, length)` bits: codewords far apart, with no bit that is the same for all classes."""
        if classes > self.words:
            raise InputError(
                f"{self} has {self.words} codewords, too few for {classes} classes. Raise m or r."
            )
        random, generator = np.random.default_rng(seed), self.generator()
        # The first monomials span the subcode with the largest distance that holds the classes. A word
        # and its complement differ in every bit, so taking them in pairs leaves no bit constant.
        needed = max((classes - 1).bit_length(), min(self.m + 1, self.dimension))
        messages = random.permutation(1 << (needed - 1))[:, None] >> np.arange(needed - 1) & 1
        halves = messages @ generator[1:needed] % 2
        subcode = np.stack([halves, 1 - halves], 1).reshape(-1, self.length)
        others = random.integers(2, size=(_CANDIDATES, self.dimension)).astype(float) @ generator % 2
        chosen = subcode[:classes]
        if classes <= _FEW_CLASSES:
            # One search can end short of the best distance, so the fewer the classes, the more starts.
            starts = [chosen, *(random.choice(others, classes) for _ in range(_FEW_CLASSES // classes - 1))]
            candidates = np.unique(np.vstack([subcode, others]).astype(bool), axis=0)
            chosen = max((_spread(start, candidates) for start in starts), key=_merit)
        # Adding one word to all keeps their distances, and takes them out of the subcode.
        return (random.permutation(chosen) != others[0]).astype(np.uint8)


def _merit(words: np.ndarray) -> tuple[bool, int, int]:
    """No constant bit; then the least distance; then how many different tasks the members get."""
    no_constant_bit = (words.min(axis=0) != words.max(axis=0)).all()
    distance = min(np.count_nonzero(one != other) for one, other in combinations(words, 2))
    return no_constant_bit, int(distance), _tasks(words).max()


def _tasks(words: np.ndarray) -> np.ndarray:
    """A number for each bit, the same for bits that split the classes in the same way."""
    return np.unique(words != words[0], axis=1, return_inverse=True)[1].ravel()


def _spread(start: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Swaps each word in turn for the candidate that goes best with the others."""
    # As signs, the product of two words is their length minus twice their distance.
    words, pool = (each.astype(np.float32) * 2 - 1 for each in (start, np.vstack([start, candidates])))
    for position in list(range(len(words))) * _PASSES:
        others = np.delete(words, position, axis=0)
        best = _least(pool, pool @ np.trunc(others.mean(axis=0)))  # Constant bits.
        best = _least(best, (best @ others.T).max(axis=1))  # The nearest word.
        tasks = _tasks(others)
        by_task = (tasks[:, None] == np.arange(tasks.max() + 1)).astype(np.float32)
        unsplit = np.abs(best * others[0] @ by_task) == by_task.sum(axis=0)
        best = _least(best, unsplit.sum(axis=1))  # Members with the same task.
        words[position] = _least(best, best @ others.sum(axis=0))[0]  # Lopsided tasks.
    return words > 0


def _least(words: np.ndarray, faults: np.ndarray) -> np.ndarray:
    return words[faults == faults.min()]


@checks_constructor
@dataclass(kw_only=True, eq=False, repr=False)
class RMAggNet(ThresholdedClassifier):
    """A Reed-Muller aggregation network. Each class has a codeword, and each member learns one bit of it.

    A row is rejected if the members' bits are far from every codeword.

    Parameters
    ----------
    m, r : int
        The code RM(r, m), with 2^m members. By default r is 1, and m the smallest from 4 that holds the classes.
    correct : int, optional
        How many bits may differ from a codeword; by default all that the code corrects. It needs no refit.
    tau : float, default 0.5
        A member's bit is 1 where the sigmoid of its output is above this.
    reject_label : str, int or float, optional
        What `predict` gives for a rejected row; by default -1, or "rejected" among text.
    network : {"dense", "mnist", "cifar10", "resnet18"}, torch module or function, default "dense"
        Each member copies a module with fresh weights, or calls a function of (input_shape, outputs) for one.
        Modules give logits.
    input_shape : tuple of int, optional
        (channels, height, width), where images come as flat rows.
    augment : bool, default False
        Whether training images are mirrored and turned by up to 10 degrees at random.
    layers, activation, dropout, epochs, batch_size, learning_rate, decay, validation_fraction, device, random_state
        As for `MLP`.

    Attributes
    ----------
    reject_label_ : str, int or float
        What `predict` gives for a rejected row.
    codewords_ : ndarray of shape (classes, members)
    code_ : ReedMuller
    classes_, members_, feature_levels_, n_features_in_, feature_names_in_
        As for `MLP`.

    Examples
    --------
    >>> import edcap_dist as ed
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> model = ed.RMAggNet(m=4, epochs=50).fit(X, y)
    >>> print(model.code_, model.predict(X[[0, 149]]))
    RM(1, 4) = [16,5,8] [0 2]
    """

    m: Annotated[int, msgspec.Meta(ge=1, le=LARGEST_M)] | None = None
    r: Whole = 1
    correct: Whole | None = None
    tau: OpenShare = 0.5

    kind: ClassVar[str] = "rmaggnet"
    fitted_arrays: ClassVar[tuple[str, ...]] = ("codewords_", "order_")
    threshold_name: ClassVar[str] = "correct"
    _loss: ClassVar[LossName] = "bit"

    @property
    def code_(self) -> ReedMuller:
        check_is_fitted(self)
        return ReedMuller(int(self.order_), self.codewords_.shape[1].bit_length() - 1)

    @property
    def corrected_bits(self) -> int:
        return self._corrected(self.code_)

    @property
    def cut(self) -> float:
        """The output at which a member's sigmoid is tau. The sigmoid rises, so outputs can be compared instead."""
        return log(self.tau / (1 - self.tau))

    def random_acceptance(self) -> float:
        """The chance that random bits are given a class, at the current `correct`."""
        return self.code_.random_acceptance(len(self.classes_), self.corrected_bits)

    def check_parameters(self) -> None:
        super().check_parameters()
        if self.m is not None:
            self._corrected(ReedMuller(int(self.r), int(self.m)))

    def _corrected(self, code: ReedMuller) -> int:
        if self.correct is not None and self.correct > code.correctable:
            raise InputError(
                f"correct is {self.correct}, and {code} corrects at most {code.correctable} bit(s)."
            )
        return code.correctable if self.correct is None else int(self.correct)

    def _plan_members(self, seed: int) -> list[Member]:
        classes, r = len(self.classes_), int(self.r)
        code = ReedMuller.holding(classes, r) if self.m is None else ReedMuller(r, int(self.m))
        self._corrected(code)
        self.codewords_, self.order_ = code.choose(classes, seed), np.array(r)
        network = self._network(1)
        return [Member(network, tuple(bits)) for bits in self.codewords_.T.tolist()]

    def _thresholds(self) -> Sequence[float]:
        return range(self.code_.correctable + 1)

    def _class_scores(self, outputs: Sequence[nodes.Node]) -> nodes.Node:
        mismatches = []
        for output, wanted in zip(outputs, self.codewords_.T.astype(np.float64), strict=True):
            bit = nodes.Step(nodes.Affine(output, np.ones((1, 1)), np.array([-self.cut])))
            # -1 for each class whose bit differs
            mismatches.append(nodes.Affine(bit, 2 * wanted[None] - 1, -wanted))
        return nodes.Sum(tuple(mismatches))

    def _reject_score(self) -> float:
        return -self.corrected_bits - 0.5
