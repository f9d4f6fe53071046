"""Starting a private Ray on this machine, or joining a cluster."""

import logging
import os
import re
import secrets
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Self

from edcap_dist.core.errors import InputError, RunError
from edcap_dist.core.options import ClusterOptions, checks_keywords
from edcap_dist.runtime.cluster import internals, metrics, shipping, spare

# By default Ray listens on every interface and reports usage. These keep it on loopback and silent.
_PRIVATE_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "file:///dev/null",
}
_DEFAULTS = ClusterOptions()
# The address of the private Ray, while there is one.
_private_addresses: set[str] = set()
# The runtime environment of the connection that a Cluster has opened, while there is one.
_open_environments: list[dict[str, Any]] = []


class Cluster:
    """The Ray cluster on which a call runs.

    A call that is given a cluster connects for its own duration. Inside `with cluster:` the
    connection stays open, so that several calls pay for one start. A process that is already connected
    to Ray can use only that cluster, as "auto" or by its address.

    Parameters
    ----------
    address : str
        "local" starts a private Ray on this machine. "auto", or a head node's host:port, joins a cluster.
    workers : int, optional
        The number of actors or training workers; by default, as many as the cluster suits.
    start_timeout : float
        The seconds to wait for the first worker before giving up.
    runtime_env : dict, optional
        Ray's runtime environment for the workers: `pip` for libraries that the nodes lack, `py_modules` for your
        own modules, `env_vars` and so on. This package is added to it.

    Examples
    --------
    >>> import edcap_dist as ed
    >>> grid = ed.Grid([(0, 1)] * 2, cells=10)
    >>> report = ed.scan(lambda x: x[:, 0] > 0.3, grid=grid, cluster=ed.Cluster("local", workers=1))
    >>> report.per_class.region_cells.tolist()
    [30, 70]
    """

    @checks_keywords
    def __init__(
        self,
        address: str = "local",
        workers: int | None = None,
        start_timeout: float = _DEFAULTS.start_timeout,
        runtime_env: Mapping[str, Any] | None = None,
    ) -> None:
        if workers is not None and (not isinstance(workers, int) or workers < 1):
            raise InputError(f"workers must be a whole number from 1, not {workers!r}.")
        if not isinstance(runtime_env, Mapping | None):
            raise InputError(
                f"runtime_env must be a dict, such as {{'pip': ['xgboost']}}, not {runtime_env!r}."
            )
        _refuse_url(address)
        self.address = address
        self.workers = workers
        self.start_timeout = start_timeout
        self.runtime_env = dict(runtime_env or {})
        self._entered: list[ExitStack] = []

    def __repr__(self) -> str:
        return f"Cluster({self.address!r}, workers={self.workers})"

    @property
    def can_grow(self) -> bool:
        return self.address != "local"

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            if "ray" in sys.modules and sys.modules["ray"].is_initialized():
                _require_connected_to(self.address)
                if self.runtime_env and self.runtime_env not in _open_environments:
                    raise InputError(
                        "runtime_env is fixed when a process connects to Ray, and this one is connected already. "
                        "Give it to ray.init, or to the Cluster of the outermost `with` block."
                    )
            else:
                if self.address == "auto":
                    _refuse_url(os.environ.get("RAY_ADDRESS", ""))
                stack.enter_context(self._connection())
                _open_environments.append(self.runtime_env)
                stack.callback(_open_environments.clear)
            if not _private_addresses:
                stack.enter_context(metrics.published())
            self._entered.append(stack.pop_all())
        return self

    def __exit__(self, *_: object) -> None:
        self._entered.pop().close()

    def _connection(self) -> AbstractContextManager[None]:
        # A copy, since Ray writes the addresses of its uploads into it.
        runtime_env = dict(self.runtime_env)
        if not self.can_grow:
            return _private(self.workers, runtime_env)
        return _session(
            self.address, runtime_env if shipping.is_submitted() else shipping.with_package(runtime_env)
        )


@contextmanager
def _private(workers: int | None, runtime_env: dict[str, Any]) -> Iterator[None]:
    # Workers must import whatever this process can, the user's own model classes included.
    search_path = os.pathsep.join(os.path.abspath(folder) for folder in sys.path)
    # Without a token, Ray would write one into the user's home, and say so.
    token = secrets.token_hex(32)
    variables = {"PYTHONPATH": search_path, "RAY_AUTH_TOKEN": token}
    # Before 2.61, Ray asks for no token unless it is told to before it is imported.
    if "RAY_AUTH_MODE" not in os.environ and ("ray" not in sys.modules or internals.uses_tokens()):
        variables["RAY_AUTH_MODE"] = "token"
    with (
        environment(_PRIVATE_ENVIRONMENT | variables),
        internals.kept_private() as cores,
        _session(
            "local",
            runtime_env,
            num_cpus=max(workers or 0, cores),
            include_dashboard=False,
            object_store_memory=1 << 30,
        ),
    ):
        _private_addresses.add(_connected_address())
        try:
            yield
        finally:
            spare.dismiss()
            _private_addresses.clear()


def _connected_address() -> str:
    return sys.modules["ray"].get_runtime_context().gcs_address


def _require_connected_to(address: str) -> None:
    """A process has one connection to Ray. One that is open is used if it is the one asked for, and left open."""
    from ray.util.client import ray as client

    if client.is_connected():
        raise InputError(
            "This process is connected through Ray Client, which is not supported. Call ray.shutdown()."
        )
    connected = _connected_address()
    is_private = connected in _private_addresses
    if address == "auto" or (
        is_private if address == "local" else _endpoints(address) & _endpoints(connected)
    ):
        return
    leave = "leave the `with` block of the local Cluster" if is_private else "call ray.shutdown()"
    raise InputError(
        f"Cluster({address!r}) was asked for, but this process is already connected to the Ray at {connected},"
        f" and can have only one connection. Use Cluster('auto') to run there, or {leave} first."
    )


def _endpoints(address: str) -> set[object]:
    """The IP addresses and the port that Ray would take it for, since a head node has many names."""
    try:
        host, _, port = internals.canonical_address(address).rpartition(":")
        return {found[4][:2] for found in socket.getaddrinfo(host.strip("[]"), port)}
    except (OSError, ValueError):
        return {address}


@contextmanager
def environment(variables: dict[str, str]) -> Iterator[None]:
    """Afterwards these alone are put back; whatever else the caller sets meanwhile stays."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def _refuse_url(address: str) -> None:
    """Ray would take any URL for its Client's, which cannot tell what the cluster has."""
    if "://" in address:
        raise InputError(
            "A Ray address here, or in RAY_ADDRESS, is the head node's host:port, 'auto' or 'local', and no URL. "
            "From outside a cluster, give its dashboard's URL to `edcap-dist submit`."
        )


@contextmanager
def _session(address: str, runtime_env: dict[str, Any], **settings: Any) -> Iterator[None]:
    import ray

    internals.forget_token()
    before = signal.getsignal(signal.SIGTERM)
    with ExitStack() as stack:
        stack.callback(_on_sigterm, before)
        stack.callback(internals.forget_token)
        stack.callback(ray.shutdown)
        try:
            ray.init(
                address,
                runtime_env=runtime_env or None,
                logging_level=logging.ERROR,
                log_to_driver=False,
                **settings,
            )
        except Exception as error:  # Some of Ray's have no class of their own.
            raise _failure(address, error) from None
        # Ray has taken SIGTERM over, and would abort with a native dump. Where nobody else handles it,
        # it acts as Ctrl-C does, so that the work is wound up.
        _on_sigterm(signal.default_int_handler if before == signal.SIG_DFL else before)
        yield


def _failure(address: str, error: Exception) -> Exception:
    if len(versions := re.findall(r"Ray: (\S+)\s+Python: (\S+)", str(error))) == 2:
        (ray, python), (own_ray, own_python) = versions
        remedy = f"Use Python {python}" if python != own_python else f"Run `pip install ray=={ray}`"
        return RunError(
            f"The cluster has Ray {ray} and Python {python}, and this process Ray {own_ray} and Python {own_python}. "
            f"{remedy}, or send a job with `edcap-dist submit`, which works across versions."
        )
    if any("runtime_env" in frame.filename for frame in traceback.extract_tb(error.__traceback__)):
        return InputError(f"Ray cannot use this runtime_env: {error}")
    if address != "local":
        return RunError(f"Could not join the Ray cluster at {address!r}: {error}")
    if "timed out" in str(error):
        return RunError(
            "Ray did not start in time, as happens on a busy machine. Try again, or run without it."
        )
    return RunError(f"Could not start Ray, whose files go in RAY_TMPDIR or TMPDIR: {error}")


def _on_sigterm(handler: Any) -> None:
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)
