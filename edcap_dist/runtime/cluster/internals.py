"""Every use of Ray's private parts, which is why its minor version is pinned.

Patching fails if a name has moved, so a private Ray never starts with its defaults. Ray is imported on use,
since it reads the environment then.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest import mock

_POLL_SECONDS, _ABORT_SECONDS = 0.2, 30


@contextmanager
def kept_private() -> Iterator[int]:
    """Keeps a Ray that starts meanwhile on loopback and silent. Gives the cores that Ray finds."""
    from ray._private import node, ray_constants, utils

    with (
        # Read from the environment at import, which may have happened already.
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Under `uv run`, Ray would copy the working folder and build an environment in it for the workers.
        mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        # None of these has a switch. The API server asks cloud metadata addresses; the others serve only an
        # autoscaler and forwarded logs, and take a second to stop.
        mock.patch.object(node.Node, "start_api_server"),
        mock.patch.object(node.Node, "start_monitor"),
        mock.patch.object(node.Node, "start_log_monitor"),
        # Ray then starts its agent without the servers and reporters that only a dashboard needs.
        mock.patch.object(utils, "get_dashboard_dependency_error", return_value=ImportError()),
    ):
        yield int(utils.get_num_cpus())


def forget_token() -> None:
    """Ray keeps the first token that a process reads, though the next cluster has another."""
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    AuthenticationTokenLoader.instance().reset_cache()


def canonical_address(address: str) -> str:
    from ray._private.services import canonicalize_bootstrap_address

    return canonicalize_bootstrap_address(address) or ""


def autoscaler_gpus() -> int:
    from ray._private.state import state

    return int((state.get_max_resources_from_cluster_config() or {}).get("GPU", 0))


def largest_upload() -> int:
    from ray._private.ray_constants import DASHBOARD_CLIENT_MAX_SIZE

    return DASHBOARD_CLIENT_MAX_SIZE


def is_start_timeout(failure: BaseException) -> bool:
    from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError

    return isinstance(failure, WorkerGroupStartupTimeoutError)


def fit(trainer: Any, poll: Callable[[], None], attempt_seconds: float, node: dict[str, str]) -> None:
    """`trainer.fit()`, with its controller on this node. Ray's own shows no progress, and exits with 0 on Ctrl-C."""
    import ray
    from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
    from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
    from ray.train.v2._internal.constants import get_env_vars_to_propagate
    from ray.train.v2._internal.execution.controller.controller import TrainController

    default_callbacks = trainer._create_default_callbacks

    def callbacks() -> list[Any]:
        # Without a dashboard the cleaner stalls and prints a traceback; we stop the controller ourselves.
        # The other would start a process, and keep the workers waiting, for data sets that we do not use.
        unwanted = PlacementGroupCleanerCallback, DatasetsCallback
        return [each for each in default_callbacks() if not isinstance(each, unwanted)]

    def run_controller(**arguments: Any) -> Any:
        environment = {
            "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": str(_POLL_SECONDS),
            "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": str(attempt_seconds),
            # One more process, whose warnings nothing here reads: checkpoints are saved all along.
            "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
            "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0",
        } | get_env_vars_to_propagate()
        here = ray.remote(num_cpus=0, label_selector=node, runtime_env={"env_vars": environment})
        controller: Any = here(TrainController).remote(**arguments)
        try:
            running = controller.run.remote()
            while not ray.wait([running], timeout=_POLL_SECONDS)[0]:
                poll()
            ray.get(running)
            return ray.get(controller.get_result.remote())
        finally:
            with suppress(ray.exceptions.RayError):
                ray.get(controller.abort.remote(), timeout=_ABORT_SECONDS)

    with mock.patch.multiple(
        trainer, _create_default_callbacks=callbacks, _initialize_and_run_controller=run_controller
    ):
        trainer.fit()
