"""Chooses where the work of one call runs."""

from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import TYPE_CHECKING

from edcap_dist.runtime.cluster import spare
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
        self._may_keep = True

    def executor(self, workload: Workload) -> AbstractContextManager[Executor]:
        if (cluster := self._cluster) is None or self._dry_run:
            return local_executor(workload, cluster.workers if cluster else None)
        self.enter_context(cluster)
        # These import Ray, which work in this process should not wait for.
        from edcap_dist.runtime.cluster.dispatch import RayExecutor
        from edcap_dist.runtime.cluster.pool import ActorPool

        self._may_keep &= workload.compiled and not cluster.can_grow
        if self._pool is None:
            self._pool = spare.take(self._may_keep) or ActorPool(cluster.can_grow)
            self.push(self._put_away)
        self._pool.load(workload, cluster.workers)
        return nullcontext(RayExecutor(self._pool, cluster.start_timeout))

    def _put_away(self, failure: object, *_: object) -> None:
        assert self._pool is not None
        if self._may_keep and failure is None:
            spare.keep(self._pool)
        else:
            self._pool.close()
