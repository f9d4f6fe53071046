"""Every use of Ray's private parts, which may move in any version.

A private cluster and Ray Train cannot do without theirs, and are refused before anything starts if one has moved.
Everything else carries on without. Ray is imported on use, since it reads the environment then.
"""

import operator
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from importlib import import_module
from pkgutil import resolve_name
from typing import Any
from unittest import mock

from edcap_dist.core.errors import RunError

NEWEST_TESTED = "2.61"
_MOVED = (ImportError, AttributeError)
_POLL_SECONDS, _ABORT_SECONDS = 0.1, 30


@contextmanager
def needed_for(purpose: str, otherwise: str) -> Iterator[None]:
    """Turns the lack of a private part into an error that names the way out."""
    import ray

    try:
        yield
    except _MOVED as error:
        raise RunError(
            f"Ray {ray.__version__} has changed a part that {purpose} relies on ({error}). "
            f"Run `pip install 'ray=={NEWEST_TESTED}.*'`, or {otherwise}."
        ) from None


@contextmanager
def kept_private() -> Iterator[int]:
    """Keeps a Ray that starts meanwhile on loopback and silent. Gives the cores that Ray finds."""
    with needed_for("a private cluster", "start a cluster yourself and give its address"):
        from ray._private import node, ray_constants, services, utils

        # A name that is still there, but no longer used, would be patched in vain.
        _require_use(services.get_node_ip_address, "ENABLE_RAY_CLUSTER", "node_ip_address_from_perspective")
        _require_use(node.Node.start_head_processes, "start_api_server")
        _require_use(node.Node.start_api_server, "start_api_server")
        _token_reset()
        cores = int(utils.get_num_cpus())
        started: list[Any] = []
        patches = [
            # Read from the environment at import, which may have happened already.
            (ray_constants, "ENABLE_RAY_CLUSTER", False),
            (services, "node_ip_address_from_perspective", lambda *_: "127.0.0.1"),
            # Under `uv run`, Ray would copy the working folder and build an environment in it for the workers.
            (ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
            # None of these has a switch. The API server asks cloud metadata addresses; the others serve only an
            # autoscaler and forwarded logs, and take a second to stop.
            (node.Node, "start_api_server", lambda head, *_, **__: started.append(head)),
            (node.Node, "start_monitor", mock.Mock()),
            (node.Node, "start_log_monitor", mock.Mock()),
            # Ray then starts its agent without the servers and reporters that only a dashboard needs.
            (utils, "get_dashboard_dependency_error", ImportError),
        ]
        for owner, name, _ in patches:
            getattr(owner, name)
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        try:
            yield cores
        finally:
            # `ray.shutdown` does not know a node whose start failed half way.
            for head in started:
                with suppress(*_MOVED):
                    head.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)


def _require_use(function: Callable[..., Any], *names: str) -> None:
    if unused := [name for name in names if name not in function.__code__.co_names]:
        raise AttributeError(f"{function.__name__} does not use {unused[0]}")


def _token_reset() -> Callable[[], None]:
    return resolve_name("ray._raylet:AuthenticationTokenLoader").instance().reset_cache


def forget_token() -> None:
    """Ray keeps the first token that a process reads, though the next cluster has another."""
    with suppress(*_MOVED):
        _token_reset()()


def uses_tokens() -> bool:
    """Ray decides that as it is imported, and its default depends on its version."""
    with suppress(*_MOVED):
        return resolve_name("ray._private.authentication.authentication_utils:is_token_auth_enabled")()
    return True


def canonical_address(address: str) -> str:
    with suppress(*_MOVED):
        return resolve_name("ray._private.services:canonicalize_bootstrap_address")(address) or ""
    return address


def autoscaler_gpus() -> int:
    with suppress(*_MOVED):
        most = resolve_name("ray._private.state:state").get_max_resources_from_cluster_config()
        return int((most or {}).get("GPU", 0))
    return 0


def needed_for_training() -> AbstractContextManager[None]:
    return needed_for("training on a cluster", "train without a cluster")


def is_start_timeout(failure: BaseException) -> bool:
    return type(failure).__name__ == "WorkerGroupStartupTimeoutError"


def fit(
    trainer: Any, poll: Callable[[], None], attempt_seconds: float, node: dict[str, str], has_room: bool
) -> None:
    """`trainer.fit()`, with its controller on this node. Ray's own shows no progress, and exits with 0 on Ctrl-C.

    Most of a fit's fixed cost is processes that import Ray Train, so those that serve nothing here are left out.
    """
    import ray

    with needed_for_training():
        from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
        from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
        from ray.train.v2._internal.constants import get_env_vars_to_propagate
        from ray.train.v2._internal.execution.controller.controller import TrainController
        from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy

        _require_use(type(trainer).fit, "_create_default_callbacks", "_initialize_and_run_controller")
        default_callbacks = trainer._create_default_callbacks
        operator.attrgetter("run", "get_result", "abort")(TrainController)

    # Not as a runtime environment, whose processes each start twice, and never from Ray's idle ones.
    users_variables = get_env_vars_to_propagate()
    variables = {
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": str(_POLL_SECONDS),
        "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": str(attempt_seconds),
        # One more process, whose warnings nothing here reads: checkpoints are saved all along.
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    } | users_variables

    class NoRequests(FixedScalingPolicy):
        """Starts no actor to ask an autoscaler for what is there already."""

        def _nothing(self, *_: Any, **__: Any) -> None: ...

        async def before_controller_shutdown(self) -> None: ...

        after_controller_start = before_controller_abort = _maybe_send_resource_request = _nothing

    class NoBarrier:
        """Our workers never wait for each other."""

        def __init__(self, *_: Any, **__: Any) -> None: ...

    class Controller(TrainController):
        def __init__(self, **arguments: Any) -> None:
            group: Any = import_module("ray.train.v2._internal.execution.worker_group.worker_group")
            group.SynchronizationActor = ray.remote(num_cpus=0)(NoBarrier)
            group.get_env_vars_to_propagate = users_variables.copy
            os.environ.update(variables)
            super().__init__(**arguments)

    def callbacks() -> list[Any]:
        # Without a dashboard the cleaner stalls and prints a traceback; we stop the controller ourselves.
        # The other would start a process, and keep the workers waiting, for data sets that we do not use.
        unwanted = PlacementGroupCleanerCallback, DatasetsCallback
        return [each for each in default_callbacks() if not isinstance(each, unwanted)]

    def run_controller(**arguments: Any) -> Any:
        here = ray.remote(num_cpus=0, label_selector=node)
        if has_room:
            arguments["scaling_policy"] = NoRequests(trainer.scaling_config)
        controller: Any = here(Controller).remote(**arguments)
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
