"""One Ray Train run. Each rank trains its share of some independent members, with no process group."""

import logging
import pickle
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any

import cloudpickle
import ray

from edcap_dist.core import hardware
from edcap_dist.core.errors import EdcapError, InputError, RunError
from edcap_dist.runtime.cluster import internals, metrics, shipping
from edcap_dist.runtime.cluster.connection import Cluster
from edcap_dist.runtime.cluster.placement import cluster_resources, gpu_share, this_node

with internals.needed_for_training():
    import ray.train
    from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

_RESTARTS = 3
# The controller cannot be stopped while it waits for resources, so it waits in short attempts.
_ATTEMPT_SECONDS = 5


class Proxy:
    """An object that lives in an actor on this node, and whose methods any worker can call.

    `ray.train.report` would be a barrier for all ranks, and needs a disk that all nodes share.
    """

    def __init__(self, target: object, unawaited: str) -> None:
        """Calls of the method named `unawaited` return at once."""
        self._actor: Any = ray.remote(num_cpus=0, label_selector=this_node())(_Host).remote(target)
        self._unawaited = unawaited

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith("_"):
            raise AttributeError(method)
        return partial(self._call, method)

    def fail(self, error: Exception) -> None:
        """Has the caller's next look raise this."""
        ray.get(self._actor.fail.remote(error))

    def note(self, text: str) -> None:
        """Has the caller's next look say this."""
        ray.get(self._actor.note.remote(text))

    def look(self) -> None:
        notes, error = ray.get(self._actor.news.remote())
        for note in notes:
            hardware.say_fallback(note)
        if error is not None:
            raise shipping.missing_module(error) or error

    def close(self) -> None:
        ray.kill(self._actor)

    def _call(self, method: str, *arguments: Any) -> Any:
        reply = self._actor.call.remote(method, *arguments)
        try:
            return None if method == self._unawaited else ray.get(reply)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None


class _Host:
    def __init__(self, target: object) -> None:
        self._target = target
        self._error: Exception | None = None
        self._notes: dict[str, bool] = {}  # whether each has been said

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._target, method)(*arguments)

    def fail(self, error: Exception) -> None:
        self._error = error

    def note(self, text: str) -> None:
        self._notes.setdefault(text, False)

    def news(self) -> tuple[list[str], Exception | None]:
        fresh, self._notes = (
            [text for text, said in self._notes.items() if not said],
            dict.fromkeys(self._notes, True),
        )
        return fresh, self._error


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
            internals.fit(trainer, look, cluster.start_timeout / attempts, this_node())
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
    free_cores = int(ray.available_resources().get("CPU", 0))
    workers = min(cluster.workers or (present.gpus if use_gpu else free_cores) or 1, members)
    resources: dict[str, float] = {"CPU": 1}
    if use_gpu:
        resources["GPU"] = gpu_share(present.workers_a_gpu(workers))
    elif are_large:
        # They use more threads: as many as still let all the workers fit on the nodes.
        shares = range(1, free_cores // workers + 1)
        resources["CPU"] = max((cores for cores in shares if present.fitting(cores) >= workers), default=1)
    return ScalingConfig(num_workers=workers, use_gpu=use_gpu, resources_per_worker=resources)


def _train_share(config: dict[str, Any]) -> None:
    context = ray.train.get_context()
    share = range(config["members"])[context.get_world_rank() :: context.get_world_size()]
    # A worker's log does not reach the user.
    logging.getLogger(hardware.__name__).addFilter(
        lambda record: config["checkpoints"].note(record.getMessage())
    )
    try:
        pickle.loads(ray.get(config["train"]))(share, config["checkpoints"], config["device"])
    except (EdcapError, ModuleNotFoundError) as error:
        # Bad input or a diverged member would only happen again after a restart.
        config["checkpoints"].fail(error)
