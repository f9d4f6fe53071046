"""Opens a runner on Ray."""

from collections.abc import Iterator
from contextlib import contextmanager

from edcap_dist.cluster.connection import Cluster
from edcap_dist.cluster.placement import Needs
from edcap_dist.lowering.subject import Subject
from edcap_dist.options import ScanOptions
from edcap_dist.scanning.runner import Runner


@contextmanager
def ray_runner(cluster: Cluster, subject: Subject, options: ScanOptions, storing: bool) -> Iterator[Runner]:
    with cluster:
        # These import Ray, which a scan in this process should not wait for.
        from edcap_dist.cluster.crew import Crew
        from edcap_dist.cluster.dispatch import RayRunner

        crew = Crew(Needs(subject, options, storing, cluster.workers), cluster.can_grow)
        try:
            yield RayRunner(crew, cluster.start_timeout)
        finally:
            for actor in list(crew.actors):
                crew.dismiss(actor)
