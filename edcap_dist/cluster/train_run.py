"""One Ray Train run. Each rank trains its share of the members, with no process group."""

from collections.abc import Callable
from contextlib import closing, suppress
from math import ceil
from pathlib import Path
from typing import Any

import ray
import ray.train
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.constants import get_env_vars_to_propagate
from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError
from ray.train.v2._internal.execution.controller.controller import TrainController
from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from edcap_dist.cluster.connection import Cluster
from edcap_dist.cluster.remote_keeper import RemoteKeeper
from edcap_dist.cluster.resources import gpu_share, survey, this_node
from edcap_dist.durable import Location
from edcap_dist.errors import EdcapError, RunError
from edcap_dist.members.plan import Device, Training

_RESTARTS = 3
_POLL_SECONDS = 0.2
# The controller cannot be stopped while it waits for resources, so it waits in short attempts.
_ATTEMPT_SECONDS = 5


def run_on_workers(
    training: Training,
    device: Device,
    cluster: Cluster,
    folder: Location,
    scratch: Path,
    report: Callable[[int], None],
) -> None:
    """Leaves every member finished in `folder`."""
    scaling = _scaling(training, device, cluster)
    attempts = max(1, ceil(cluster.start_timeout / _ATTEMPT_SECONDS))
    keeper = RemoteKeeper(folder)

    def poll() -> None:
        # The wait for workers is not reported, or it would count towards the rate and the time left.
        if done := keeper.epochs_done():
            report(done)

    trainer = _Trainer(
        _train_share,
        train_loop_config={
            "training": ray.put(training),
            "keeper": keeper,
            "device": "cuda" if scaling.use_gpu else "cpu",
        },
        scaling_config=scaling,
        run_config=RunConfig(  # type: ignore[arg-type]
            name=folder.name,
            storage_path=str(scratch / "run"),
            failure_config=FailureConfig(max_failures=_RESTARTS, controller_failure_limit=attempts - 1),
        ),
    )
    trainer.poll, trainer.attempt_seconds = poll, cluster.start_timeout / attempts
    try:
        with closing(keeper):
            trainer.fit()
            poll()
    except ray.train.ControllerError as error:
        if not isinstance(error.controller_failure, WorkerGroupStartupTimeoutError):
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
        raise RunError(f"Training lost its connection to Ray: {error}") from error


def _scaling(training: Training, device: Device, cluster: Cluster) -> ScalingConfig:
    """By default a worker for each GPU, on which its members run side by side, or else for each free core."""
    present = survey(cluster.can_grow)
    if device == "cuda":
        present.require_gpu()
    use_gpu = device == "cuda" or (device == "auto" and present.expected_gpus > 0 and training.suits_a_gpu())
    free_cores = int(ray.available_resources().get("CPU", 0))
    workers = min(cluster.workers or (present.gpus if use_gpu else free_cores) or 1, len(training.members))
    resources: dict[str, float] = {"CPU": 1}
    if use_gpu:
        resources["GPU"] = gpu_share(present.workers_a_gpu(workers))
    elif training.suits_a_gpu():
        # Large members use more threads: as many as still let all the workers fit on the nodes.
        shares = range(1, free_cores // workers + 1)
        resources["CPU"] = max((cores for cores in shares if present.fitting(cores) >= workers), default=1)
    return ScalingConfig(num_workers=workers, use_gpu=use_gpu, resources_per_worker=resources)


class _Trainer(DataParallelTrainer):
    """Overrides two private methods, which is why Ray's minor version is pinned."""

    poll: Callable[[], None]
    attempt_seconds: float

    def _create_default_callbacks(self) -> list[Any]:
        # Without a dashboard the cleaner stalls and prints a traceback; we stop the controller ourselves.
        # The other would start a process, and keep the workers waiting, for data sets that we do not use.
        unwanted = PlacementGroupCleanerCallback, DatasetsCallback
        return [each for each in super()._create_default_callbacks() if not isinstance(each, unwanted)]

    def _initialize_and_run_controller(self, **arguments: Any) -> ray.train.Result:
        """Ray's own shows no progress, and makes Ctrl-C exit the process with status 0."""
        environment = {
            "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": str(_POLL_SECONDS),
            "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": str(self.attempt_seconds),
            # One more process, whose warnings nothing here reads: checkpoints are saved all along.
            "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
            "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0",
        } | get_env_vars_to_propagate()
        here = ray.remote(num_cpus=0, label_selector=this_node(), runtime_env={"env_vars": environment})
        controller: Any = here(TrainController).remote(**arguments)
        try:
            running = controller.run.remote()
            while not ray.wait([running], timeout=_POLL_SECONDS)[0]:
                self.poll()
            ray.get(running)
            return ray.get(controller.get_result.remote())
        finally:
            with suppress(ray.exceptions.RayError):
                ray.get(controller.abort.remote(), timeout=6 * _ATTEMPT_SECONDS)


def _train_share(config: dict[str, Any]) -> None:
    from edcap_dist.members.trainer import train_members

    context, training = ray.train.get_context(), ray.get(config["training"])
    share = range(len(training.members))[context.get_world_rank() :: context.get_world_size()]
    try:
        train_members(training, share, config["keeper"], config["device"], resumable=True)
    except EdcapError as error:
        # Bad input or a diverged member would only happen again after a restart.
        config["keeper"].fail(error)
