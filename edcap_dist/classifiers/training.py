"""How networks are trained, and where."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from edcap_dist.classifiers.labels import stratified_holdout
from edcap_dist.classifiers.members.plan import Decay, Device, FittedMember, LossName, Member, Training
from edcap_dist.classifiers.parameters import Count, Positive, ShareBelowOne
from edcap_dist.store.locations import Location

if TYPE_CHECKING:
    from edcap_dist.runtime.cluster.connection import Cluster

_FEWEST_DEFAULT_EPOCHS = 10


@dataclass(frozen=True)
class FitContext:
    """What one call of `fit` was given besides the rows."""

    seed: int
    cluster: "Cluster | None"
    checkpoints: str | Path | Location | None
    progress: Callable[[int, int], object] | None

    def train(self, training: Training, device: Device) -> list[FittedMember]:
        from edcap_dist.classifiers.members.fitting import fit_members

        return fit_members(training, device, self.cluster, self.checkpoints, self.progress)


@dataclass(kw_only=True, eq=False, repr=False)
class TrainingSettings:
    """epochs: by default, as many as give the classifier's usual number of steps.
    batch_size: None takes all rows at once.
    learning_rate: Adam's; by default, one that suits the networks.
    decay: "cosine" lowers the rate to zero over the epochs.
    validation_fraction: the share of rows held out to choose each member's best checkpoint.
    """

    epochs: Count | None = None
    batch_size: Count | None = 64
    learning_rate: Positive | None = None
    decay: Decay = "cosine"
    validation_fraction: ShareBelowOne = 0.0
    device: Device = "auto"

    def plan(
        self,
        inputs: np.ndarray,
        labels: np.ndarray,
        members: Sequence[Member],
        loss: LossName,
        seed: int,
        usual_steps: int,
        usual_rate: float,
    ) -> Training:
        draft = Training(
            inputs=inputs,
            labels=labels,
            held_out=stratified_holdout(labels, self.validation_fraction, seed),
            members=tuple(members),
            loss=loss,
            epochs=1,
            batch_size=1,
            learning_rate=float(self.learning_rate or usual_rate),
            decay=self.decay,
            seed=seed,
        )
        batch_size = min(int(self.batch_size or draft.most_rows), draft.most_rows)
        usual_epochs = max(_FEWEST_DEFAULT_EPOCHS, ceil(usual_steps / ceil(draft.most_rows / batch_size)))
        return replace(draft, epochs=int(self.epochs or usual_epochs), batch_size=batch_size)
