"""The types of gate. Each fits many sets of rows at once, which come in the coordinates of their own frames."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from edcap_dist.classifiers.gates.detectors import fit_detectors
from edcap_dist.classifiers.gates.fitted import Body
from edcap_dist.classifiers.members.plan import ActivationName, Architecture, Member
from edcap_dist.classifiers.training import FitContext, TrainingSettings
from edcap_dist.core.errors import InputError
from edcap_dist.lowering.detectors import detector_labels

GateName = Literal["gaussian", "autoencoder", "svm"]
# How far the first and the last start shake their rows, as a share of the cloud's radius. Less fits finer shapes.
_BLURS = 0.8, 0.1
_STEPS, _LEARNING_RATE = 200, 0.03
# The default number of starts falls from the most to one where the networks would have more inputs than this in all.
_MOST_STARTS, _AFFORDABLE_INPUTS = 4, 1280
# A smaller class cannot show a shape, and its gate stays Gaussian.
FEWEST_ROWS = 8


@dataclass(frozen=True)
class GateType:
    # From the sets of rows and the class that each is of, to a body for each set: one such list for each start.
    fit: Callable[[Sequence[np.ndarray], Sequence[int]], list[list[Body]]]
    folds: int
    sees_rest: bool = True  # the last coordinate of a frame that has a rest


@dataclass(frozen=True)
class Autoencoders:
    """Each learns to reconstruct its rows, and not the negatives that are scattered around them."""

    schedule: TrainingSettings
    context: FitContext
    # The hidden widths for each class, or none for the default.
    layers: Sequence[tuple[int, ...]] = ()
    activation: ActivationName = "tanh"
    starts: int | None = None

    def __call__(self, sets: Sequence[np.ndarray], owners: Sequence[int]) -> list[list[Body]]:
        width = sets[0].shape[1]
        starts = self.starts or int(np.clip(_AFFORDABLE_INPUTS // (len(sets) * width), 1, _MOST_STARTS))
        # Evenly between the ends, so that a lone start is a moderate one.
        blurs = np.geomspace(*_BLURS, 2 * starts + 1)[1::2] if starts < 3 else np.geomspace(*_BLURS, starts)
        usual = (int(np.clip(2 * width, 12, 32)),)
        networks = [
            Architecture(
                "dense", (width,), width, self.layers[owner] if self.layers else usual, self.activation
            )
            for owner in owners
        ]
        members = [
            Member(network, only_class=index, blur=blur)
            for blur in blurs.tolist()
            for index, network in enumerate(networks)
        ]
        inputs, labels = np.vstack(sets, dtype=np.float32), np.arange(len(sets)).repeat([*map(len, sets)])
        training = self.schedule.plan(
            inputs, labels, members, "contrast", self.context.seed, _STEPS, _LEARNING_RATE
        )
        fitted: list[Body] = [*self.context.train(training, self.schedule.device)]
        return [fitted[start : start + len(sets)] for start in range(0, len(fitted), len(sets))]


def check_gate_type(name: str, value: Any) -> None:
    named = isinstance(value, str) and value in get_args(GateName)
    if not named and detector_labels(value) is None:
        choices = ", ".join(map(repr, get_args(GateName)))
        raise InputError(
            f"{name} cannot be {value!r}. Expected {choices} or an outlier detector of scikit-learn or PyOD."
        )
    if not named and not hasattr(value, "decision_function"):
        raise InputError(
            f"{name} needs a decision_function for new rows. LocalOutlierFactor has one with novelty=True."
        )


def gate_type(wanted: Any, autoencoders: Autoencoders) -> GateType:
    if wanted == "gaussian":
        return GateType(lambda sets, _: [[None] * len(sets)], folds=10)
    if wanted == "autoencoder":
        return GateType(autoencoders, folds=4, sees_rest=False)
    templates = _machines() if wanted == "svm" else [wanted]
    seed = autoencoders.context.seed
    return GateType(lambda sets, _: [[*fit_detectors(t, sets, seed)] for t in templates], folds=5)


def _machines() -> list[Any]:
    from sklearn.svm import OneClassSVM

    return [OneClassSVM(gamma=gamma, nu=0.25) for gamma in (0.1, 1.0, 6.0)]
