"""One Ray Train run. Each rank trains its share of some independent members, with no process group."""

import gc
import logging
import pickle
from collections.abc import Callable
from contextlib import ExitStack, closing
from math import ceil
from pathlib import Path
from typing import Any

import cloudpickle
import ray

from edcap_dist.core import hardware
from edcap_dist.core.errors import EdcapError, InputError, RunError
from edcap_dist.runtime.cluster import internals, metrics, shipping, spare
from edcap_dist.runtime.cluster.connection import Cluster
from edcap_dist.runtime.cluster.placement import cluster_resources, gpu_share, this_node
from edcap_dist.runtime.cluster.proxy import Proxy

with internals.needed_for_training():
    import ray.train
    from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

_RESTARTS = 3
# The controller cannot be stopped while it waits for resources, so it waits in short attempts.
_ATTEMPT_SECONDS = 5


def train_on_workers(
    train: Callable[[range, Any, Any], None],
    members: int,
    device: str,
    scaling: ScalingConfig,
    checkpoints: Proxy,
    cluster: Cluster,
    scratch: Path,
    poll: Callable[[], None],
) -> None:
    """Each worker calls `train` with its members' numbers, the checkpoints and its device."""
    attempts = max(1, ceil(cluster.start_timeout / _ATTEMPT_SECONDS))
    try:
        # Ray's own copy of cloudpickle does not know which of the user's modules travel with their code.
        pickled = ray.put(cloudpickle.dumps(train))
    except Exception as error:
        raise InputError(f"The network cannot be sent to Ray's workers: {error}") from error
    trainer = DataParallelTrainer(
        _train_share,
        train_loop_config={
            "train": pickled,
            "members": members,
            "checkpoints": checkpoints,
            "device": device if scaling.use_gpu else "cpu",
        },
        scaling_config=scaling,
        run_config=RunConfig(  # type: ignore[arg-type]
            name=scratch.name,
            storage_path=str(scratch / "run"),
            failure_config=FailureConfig(max_failures=_RESTARTS, controller_failure_limit=attempts - 1),
        ),
    )

    def look() -> None:
        checkpoints.look()
        poll()

    try:
        with closing(checkpoints), ExitStack() as stack:
            metrics.set_workers(scaling.max_workers)
            stack.callback(metrics.set_workers, 0)
            internals.fit(
                trainer,
                look,
                cluster.start_timeout / attempts,
                this_node(),
                not cluster.can_grow or _has_room(scaling),
            )
            look()
    except ray.train.ControllerError as error:
        if not internals.is_start_timeout(error.controller_failure):
            raise RunError(f"Training workers could not start. {error.controller_failure}") from error
        raise RunError(
            f"{scaling.num_workers} training worker(s) with {scaling.resources_per_worker} each did not start"
            f" within {cluster.start_timeout:g} s. Ask for fewer workers or another device,"
            " or raise start_timeout."
        ) from error
    except ray.train.WorkerGroupError as error:
        cause = str(next(iter(error.worker_failures.values()), error)).strip()
        raise RunError(f"Training workers failed {_RESTARTS + 1} times. The last cause: {cause}") from error
    except ray.exceptions.RayError as error:
        if isinstance(error, ray.exceptions.RuntimeEnvSetupError):
            raise shipping.setup_failure(error) from None
        raise shipping.missing_module(error) or RunError(
            f"Training lost its connection to Ray: {error}"
        ) from error


def scaling_for(members: int, are_large: bool, device: str, cluster: Cluster) -> ScalingConfig:
    """By default a worker for each GPU, on which its members run side by side, or else for each free core."""
    present = cluster_resources(cluster.can_grow)
    if device == "cuda":
        present.require_gpu()
    use_gpu = device == "cuda" or (device == "auto" and present.expected_gpus > 0 and are_large)
    spare.dismiss()
    # Ray takes a moment to count the cores of dismissed actors as free.
    free_cores = int(ray.available_resources().get("CPU", 0)) if cluster.can_grow else present.fitting(1)
    workers = min(cluster.workers or (present.gpus if use_gpu else free_cores) or 1, members)
    resources: dict[str, float] = {"CPU": 1}
    if use_gpu:
        resources["GPU"] = gpu_share(present.workers_a_gpu(workers))
    elif are_large:
        # They use more threads: as many as still let all the workers fit on the nodes.
        shares = range(1, free_cores // workers + 1)
        resources["CPU"] = max((cores for cores in shares if present.fitting(cores) >= workers), default=1)
    return ScalingConfig(num_workers=workers, use_gpu=use_gpu, resources_per_worker=resources)


def _has_room(scaling: ScalingConfig) -> bool:
    needed: Any = scaling.resources_per_worker
    free = ray.available_resources()
    return all(free.get(name, 0) >= scaling.max_workers * amount for name, amount in needed.items())


def _train_share(config: dict[str, Any]) -> None:
    context = ray.train.get_context()
    share = range(config["members"])[context.get_world_rank() :: context.get_world_size()]
    # A worker's log does not reach the user.
    logging.getLogger(hardware.__name__).addFilter(
        lambda record: config["checkpoints"].note(record.getMessage())
    )
    # Collecting garbage would take a fifth of the time in which torch is imported.
    gc.set_threshold(100_000)
    try:
        pickle.loads(ray.get(config["train"]))(share, config["checkpoints"], config["device"])
    except (EdcapError, ModuleNotFoundError) as error:
        # Bad input or a diverged member would only happen again after a restart.
        config["checkpoints"].fail(error)
