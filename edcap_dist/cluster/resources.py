"""What a cluster has now and what it may get. Scans and training share out its GPUs by the same rules."""

import math
from dataclasses import dataclass

from edcap_dist.errors import InputError

NODE_LABEL = "ray.io/node-id"
# Ray counts a GPU in ten-thousandths.
_GPU_PARTS = 10_000


@dataclass(frozen=True)
class Node:
    id: str
    cores: int
    gpus: int


@dataclass(frozen=True)
class Resources:
    nodes: tuple[Node, ...]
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


def survey(can_grow: bool) -> Resources:
    import ray
    from ray._private.state import state

    alive = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    nodes = tuple(Node(key, int(has.get("CPU", 0)), int(has.get("GPU", 0))) for key, has in alive.items())
    # Ray has no public way to ask this. Its minor version is pinned.
    limits = state.get_max_resources_from_cluster_config() or {}
    return Resources(nodes, can_grow, int(limits.get("GPU", 0)))
