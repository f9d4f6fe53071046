"""What a cluster has, and which actors a workload should have on it."""

import math
import sys
from dataclasses import dataclass, field, replace

from edcap_dist.core.errors import InputError
from edcap_dist.runtime.cluster import internals
from edcap_dist.runtime.executor import Workload

NODE_LABEL = "ray.io/node-id"
# Ray counts a GPU in ten-thousandths.
_GPU_PARTS = 10_000

# A module runs in one thread, so the GPU idles while its labels are compressed; a second actor fills
# that gap. Without labels there is no gap, and sharing only costs.
_MODULES_A_GPU = 2
# These compress labels while the GPU works.
_THREADS_A_GPU = 16


@dataclass(frozen=True)
class ClusterNode:
    id: str
    cores: int
    gpus: int


@dataclass(frozen=True)
class Resources:
    nodes: tuple[ClusterNode, ...]
    can_grow: bool  # any cluster but a private one may yet bring what it lacks
    most_gpus: int = 0  # that its autoscaler may start

    @property
    def gpus(self) -> int:
        return sum(node.gpus for node in self.nodes)

    @property
    def expected_gpus(self) -> int:
        return max(self.gpus, self.most_gpus)

    def require_gpu(self) -> None:
        if not self.gpus and not self.can_grow:
            raise InputError("device is 'cuda', but Ray finds no GPU on this machine.")

    def workers_a_gpu(self, workers: int) -> int:
        """Workers share GPUs only where the cluster cannot give each its own."""
        return math.ceil(workers / self.expected_gpus) if self.expected_gpus else 1

    def fitting(self, cores: int) -> int:
        """How many workers of so many cores the nodes hold."""
        return sum(node.cores // cores for node in self.nodes)


def gpu_share(workers_a_gpu: int) -> float:
    return _GPU_PARTS // workers_a_gpu / _GPU_PARTS


def this_node() -> dict[str, str]:
    """As a label selector."""
    import ray

    return {NODE_LABEL: ray.get_runtime_context().get_node_id()}


def cluster_resources(can_grow: bool) -> Resources:
    import ray

    alive = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    nodes = tuple(
        ClusterNode(key, int(has.get("CPU", 0)), int(has.get("GPU", 0))) for key, has in alive.items()
    )
    return Resources(nodes, can_grow, internals.autoscaler_gpus())


@dataclass(frozen=True)
class Placement:
    """What one actor takes up."""

    threads: int
    concurrency: int  # tasks that it runs at once
    gpu_share: float = 0.0
    avoids: tuple[str, ...] = field(default=(), compare=False)  # nodes whose cores are kept for their GPUs

    @property
    def slots(self) -> int:
        """The tasks that compute at once."""
        return min(self.threads, self.concurrency)


@dataclass(frozen=True)
class Allocation:
    counts: dict[Placement, int]  # how many actors of each kind; shards are sized for the first
    fitting: int  # how many of them the present nodes hold
    spare: Placement | None  # what to ask an autoscaler for, if anything


@dataclass(frozen=True)
class Allocator:
    workload: Workload
    workers: int | None

    def allocate(self, resources: Resources) -> Allocation:
        device = self.workload.device
        if device == "cuda":
            resources.require_gpu()
        if (
            not self.workload.can_use_gpu
            or device == "cpu"
            or (device == "auto" and not resources.expected_gpus)
        ):
            placement, fitting = self._on_cpus(resources)
            if not fitting and not resources.can_grow:
                raise InputError(f"threads is {placement.threads} for each actor, but Ray has fewer cores.")
            return self._alone(placement, fitting, resources)
        placement, fitting = self._on_gpus(resources)
        allocation = self._alone(placement, fitting, resources)
        # A black box may round differently on each device, so it never runs on both at once.
        if self.workers or device == "cuda" or (fitting and not self.workload.compiled):
            return allocation
        helper, helpers = self._on_cpus(
            replace(resources, nodes=tuple(n for n in resources.nodes if not n.gpus))
        )
        helper = replace(helper, avoids=tuple(node.id for node in resources.nodes if node.gpus))
        counts = {kind: count for kind, count in ((placement, fitting), (helper, helpers)) if count}
        return Allocation(counts or allocation.counts, fitting + helpers, allocation.spare)

    def _alone(self, placement: Placement, fitting: int, resources: Resources) -> Allocation:
        """One kind of actor. Where none fits, one waits, and so shows an autoscaler what is missing."""
        actors = self.workers or max(1, fitting)
        spare = placement if resources.can_grow and not self.workers else None
        return Allocation({placement: actors}, min(actors, fitting), spare)

    def _on_cpus(self, resources: Resources) -> tuple[Placement, int]:
        threads = self.workload.threads or 1
        # While one task waits for its labels to be written, another uses the core. Ray then runs them in threads
        # of its own, whose stacks are too small for a kernel on other systems.
        overlaps = self.workload.compiled and self.workload.stores_labels and sys.platform == "linux"
        concurrency = threads + overlaps if self.workload.thread_safe else 1
        return Placement(threads, concurrency), resources.fitting(threads)

    def _on_gpus(self, resources: Resources) -> tuple[Placement, int]:
        usual = _MODULES_A_GPU if self.workload.stores_labels and not self.workload.thread_safe else 1
        sharing = resources.workers_a_gpu(self.workers) if self.workers else usual
        hosts = [node for node in resources.nodes if node.gpus]
        cores = min((node.cores // node.gpus for node in hosts), default=1)
        threads = self.workload.threads or (
            max(1, min(_THREADS_A_GPU, cores) // sharing) if self.workload.thread_safe else 1
        )
        fitting = sum(min(node.gpus * sharing, node.cores // threads) for node in hosts)
        return Placement(threads, threads if self.workload.thread_safe else 1, gpu_share(sharing)), fitting
