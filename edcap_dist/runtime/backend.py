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

    def __init__(self, cluster: Cluster | None, dry_run: bool = False) -> None:
        """A dry run stays in this process, and forecasts for the cluster's workers if it has a number."""
        super().__init__()
        self._cluster, self._dry_run = cluster, dry_run
        self._pool: ActorPool | None = None

    def executor(self, workload: Workload) -> AbstractContextManager[Executor]:
        if (cluster := self._cluster) is None or self._dry_run:
            return local_executor(workload, cluster.workers if cluster else None)
        self.enter_context(cluster)
        # These import Ray, which work in this process should not wait for.
        from edcap_dist.runtime.cluster.dispatch import RayExecutor
        from edcap_dist.runtime.cluster.pool import ActorPool

        if self._pool is None:
            self._pool = ActorPool(cluster.can_grow)
            self.callback(self._pool.close)
        self._pool.load(workload, cluster.workers)
        return nullcontext(RayExecutor(self._pool, cluster.start_timeout))
