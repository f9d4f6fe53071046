"""Which actors a scan should have on the cluster as it is now, and what each asks of it."""

from dataclasses import dataclass, field, replace

from edcap_dist.cluster.resources import Resources, gpu_share
from edcap_dist.errors import InputError
from edcap_dist.lowering.subject import Subject
from edcap_dist.options import ScanOptions

# A module runs in one thread, so the GPU idles while its labels are compressed; a second actor fills
# that gap. Without labels there is no gap, and sharing only costs.
_MODULES_A_GPU = 2
# These compress labels while the GPU works.
_THREADS_A_GPU = 16


@dataclass(frozen=True)
class Seat:
    """What one actor takes up."""

    threads: int
    concurrency: int  # tasks that it runs at once
    gpu_share: float = 0.0
    avoids: tuple[str, ...] = field(default=(), compare=False)  # nodes whose cores are kept for their GPUs


@dataclass(frozen=True)
class Placement:
    seats: dict[Seat, int]  # how many actors of each kind; shards are sized for the first
    fitting: int  # how many of them the present nodes hold
    spare: Seat | None  # what to ask an autoscaler for, if anything


@dataclass(frozen=True)
class Needs:
    subject: Subject
    options: ScanOptions
    storing: bool
    workers: int | None

    def place(self, resources: Resources) -> Placement:
        device = self.options.device
        if device == "cuda":
            resources.require_gpu()
        if (
            not self.subject.can_use_gpu
            or device == "cpu"
            or (device == "auto" and not resources.expected_gpus)
        ):
            seat, fitting = self._on_cpus(resources)
            if not fitting and not resources.can_grow:
                raise InputError(f"threads is {seat.threads} for each actor, but Ray has fewer cores.")
            return self._alone(seat, fitting, resources)
        seat, fitting = self._on_gpus(resources)
        placement = self._alone(seat, fitting, resources)
        # A black box may round differently on each device, so it never runs on both at once.
        if self.workers or device == "cuda" or (fitting and self.subject.lowered is None):
            return placement
        helper, helpers = self._on_cpus(
            replace(resources, nodes=tuple(n for n in resources.nodes if not n.gpus))
        )
        helper = replace(helper, avoids=tuple(node.id for node in resources.nodes if node.gpus))
        seats = {kind: count for kind, count in ((seat, fitting), (helper, helpers)) if count}
        return Placement(seats or placement.seats, fitting + helpers, placement.spare)

    @property
    def _threaded(self) -> bool:
        return self.subject.labeller.thread_safe or self.subject.lowered is not None

    def _alone(self, seat: Seat, fitting: int, resources: Resources) -> Placement:
        """One kind of actor. Where none fits, one waits, and so shows an autoscaler what is missing."""
        actors = self.workers or max(1, fitting)
        spare = seat if resources.can_grow and not self.workers else None
        return Placement({seat: actors}, min(actors, fitting), spare)

    def _on_cpus(self, resources: Resources) -> tuple[Seat, int]:
        threads = self.options.threads or 1
        return Seat(threads, threads if self._threaded else 1), resources.fitting(threads)

    def _on_gpus(self, resources: Resources) -> tuple[Seat, int]:
        usual = _MODULES_A_GPU if self.storing and not self._threaded else 1
        sharing = resources.workers_a_gpu(self.workers) if self.workers else usual
        hosts = [node for node in resources.nodes if node.gpus]
        cores = min((node.cores // node.gpus for node in hosts), default=1)
        threads = self.options.threads or (
            max(1, min(_THREADS_A_GPU, cores) // sharing) if self._threaded else 1
        )
        fitting = sum(min(node.gpus * sharing, node.cores // threads) for node in hosts)
        return Seat(threads, threads if self._threaded else 1, gpu_share(sharing)), fitting
