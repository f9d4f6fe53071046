"""Chooses where the work of one call runs."""

from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import TYPE_CHECKING

from edcap_dist.runtime.cluster.connection import Cluster
from edcap_dist.runtime.executor import Executor, Workload
from edcap_dist.runtime.local import local_executor

if TYPE_CHECKING:
    from edcap_dist.runtime.cluster.pool import ActorPool


class Backend(ExitStack):
    """Gives an executor to each workload in turn. Ray is joined when the first needs it, and its actors serve all."""

    def __init__(self, cluster: Cluster | None) -> None:
        super().__init__()
        self._cluster = cluster
        self._pool: ActorPool | None = None

    def executor(self, workload: Workload) -> AbstractContextManager[Executor]:
        if (cluster := self._cluster) is None:
            return local_executor(workload)
        self.enter_context(cluster)
        # These import Ray, which work in this process should not wait for.
        from edcap_dist.runtime.cluster.dispatch import RayExecutor
        from edcap_dist.runtime.cluster.pool import ActorPool

        if self._pool is None:
            self._pool = ActorPool(cluster.can_grow)
            self.callback(self._pool.close)
        self._pool.load(workload, cluster.workers)
        return nullcontext(RayExecutor(self._pool, cluster.start_timeout))
