"""Opens runners on Ray."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from edcap_dist.cluster.connection import Cluster
from edcap_dist.cluster.placement import Needs
from edcap_dist.lowering.subject import Subject
from edcap_dist.options import ScanOptions
from edcap_dist.scanning.driver import OpenRunner
from edcap_dist.scanning.local import local_runner
from edcap_dist.scanning.runner import Runner

if TYPE_CHECKING:
    from edcap_dist.cluster.crew import Crew


@contextmanager
def runners(cluster: Cluster | None) -> Iterator[OpenRunner]:
    """For the models of one call, in turn. Ray is joined when the first needs it, and its actors serve them all."""
    if cluster is None:
        yield local_runner
        return
    with ExitStack() as stack:
        crew: Crew | None = None

        @contextmanager
        def ray_runner(subject: Subject, options: ScanOptions, storing: bool) -> Iterator[Runner]:
            nonlocal crew
            stack.enter_context(cluster)
            # These import Ray, which a scan in this process should not wait for.
            from edcap_dist.cluster.crew import Crew
            from edcap_dist.cluster.dispatch import RayRunner

            if crew is None:
                crew = Crew(cluster.can_grow)
                stack.callback(crew.disband)
            crew.take_on(Needs(subject, options, storing, cluster.workers))
            yield RayRunner(crew, cluster.start_timeout)

        yield ray_runner
