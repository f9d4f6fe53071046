"""Takes training workers' checkpoints and progress to an actor on the caller's node.

`ray.train.report` would be a barrier for all ranks, and needs a disk that all nodes share.
"""

from collections.abc import Sequence
from typing import Any

import ray

from edcap_dist.cluster.resources import this_node
from edcap_dist.durable import Location
from edcap_dist.errors import EdcapError
from edcap_dist.members.keeper import Keeper
from edcap_dist.members.plan import Snapshot


class RemoteKeeper:
    def __init__(self, folder: Location) -> None:
        self._actor: Any = ray.remote(num_cpus=0, label_selector=this_node())(_KeeperActor).remote(folder)

    def load(self, index: int) -> Snapshot | None:
        return ray.get(self._actor.load.remote(index))

    def save(self, index: int, snapshot: Snapshot) -> None:
        try:
            ray.get(self._actor.save.remote(index, snapshot))
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None

    def advance(self, indices: Sequence[int], epoch: int) -> None:
        self._actor.advance.remote(indices, epoch)

    def fail(self, error: EdcapError) -> None:
        """Has `epochs_done` raise this."""
        ray.get(self._actor.fail.remote(error))

    def epochs_done(self) -> int:
        done, error = ray.get(self._actor.status.remote())
        if error is not None:
            raise error
        return done

    def close(self) -> None:
        ray.kill(self._actor)


class _KeeperActor(Keeper):
    _error: EdcapError | None = None

    def fail(self, error: EdcapError) -> None:
        self._error = error

    def status(self) -> tuple[int, EdcapError | None]:
        return self.epochs_done(), self._error
