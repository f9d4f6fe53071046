"""The Reed-Muller aggregation network of Fentham, Parker and Ryan."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import log
from typing import Annotated, ClassVar

import msgspec
import numpy as np
from sklearn.utils.validation import check_is_fitted

from edcap_dist.classifiers.members.codes import LARGEST_M, ReedMuller
from edcap_dist.classifiers.members.plan import LossName, Member
from edcap_dist.classifiers.parameters import Whole
from edcap_dist.classifiers.thresholded import ThresholdedClassifier
from edcap_dist.core.errors import InputError
from edcap_dist.graph import nodes


@dataclass(kw_only=True, eq=False, repr=False)
class RMAggNet(ThresholdedClassifier):
    """Each class has a codeword, and each member learns one bit of it.

    m, r: the code RM(r, m), with 2^m members. By default m is the smallest from 4 that holds the classes.
    correct: how many bits may differ from a class's codeword; by default all that the code corrects.
    tau: a member's bit is 1 where the sigmoid of its output is above this.
    """

    m: Annotated[int, msgspec.Meta(ge=1, le=LARGEST_M)] | None = None
    r: Whole = 1
    correct: Whole | None = None
    tau: Annotated[float, msgspec.Meta(gt=0, lt=1)] = 0.5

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

    def _plan_members(self, seed: int) -> Sequence[Member]:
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
            mismatches.append(
                nodes.Affine(bit, 2 * wanted[None] - 1, -wanted)
            )  # -1 for each class that differs
        return nodes.Sum(tuple(mismatches))

    def _reject_score(self) -> float:
        return -self.corrected_bits - 0.5
