"""How many actors a scan gets, and what each asks of the cluster."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from edcap_dist.errors import InputError
from edcap_dist.lowering.subject import Subject
from edcap_dist.options import ScanOptions

# A module runs in one thread, so the GPU idles while its labels are compressed; a second actor fills
# that gap. Without labels there is no gap, and sharing only costs.
_MODULES_A_GPU = 2
# These compress labels while the GPU works.
_THREADS_A_GPU = 16


@dataclass(frozen=True)
class Placement:
    actors: int
    threads: int  # of each actor
    concurrency: int  # shards that each runs at once
    gpu_share: float  # of each actor; 0 on the CPU

    @property
    def gpus(self) -> int:
        return math.ceil(self.actors * self.gpu_share)


def place(
    subject: Subject,
    options: ScanOptions,
    storing: bool,
    workers: int | None,
    resources: Mapping[str, float],
    can_grow: bool,
) -> Placement:
    """`resources` are the cluster's now. One that `can_grow` may yet bring the GPUs that it lacks."""
    cores, gpus = max(1, int(resources.get("CPU", 0))), int(resources.get("GPU", 0))
    if options.device == "cuda" and not gpus and not can_grow:
        raise InputError("device is 'cuda', but Ray finds no GPU on this machine.")
    threaded = subject.labeller.thread_safe or subject.lowered is not None
    if not subject.can_use_gpu or options.device == "cpu" or (options.device == "auto" and not gpus):
        threads = options.threads or 1
        if threads > cores and not can_grow:
            raise InputError(f"threads is {threads} for each actor, but Ray has only {cores} cores.")
        return Placement(workers or max(1, cores // threads), threads, threads if threaded else 1, 0.0)
    actors = workers or max(1, gpus) * (_MODULES_A_GPU if storing and not threaded else 1)
    sharing = math.ceil(actors / gpus) if gpus else 1
    threads = options.threads or max(1, min(_THREADS_A_GPU // sharing, cores // actors) if threaded else 1)
    # Ray counts a GPU in ten-thousandths.
    return Placement(actors, threads, threads if threaded else 1, math.floor(10_000 / sharing) / 10_000)
