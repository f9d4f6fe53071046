"""Versions of Ray, Python and libraries that do not suit, and private parts of Ray that have moved. No Ray starts."""

import subprocess
import sys
import tomllib

import pytest
import ray
from ray._private import node, ray_constants, services, state

import edcap_dist as ed
from edcap_dist.job import launcher
from edcap_dist.runtime.cluster import connection, internals, shipping
from tests.nodes import ROOT


@pytest.fixture(autouse=True)
def _nothing_starts(monkeypatch):
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started."))


def test_the_supported_versions_are_the_declared_and_the_pinned_ones():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert f"ray[default,train]>={launcher.OLDEST_RAY}" in project["dependencies"]
    assert project["requires-python"] == ">={}.{}".format(*launcher.OLDEST_PYTHON)
    assert f"\nray=={internals.NEWEST_TESTED}." in (ROOT / "constraints.txt").read_text()


@pytest.mark.parametrize(
    "move",
    [
        lambda patch: patch.delattr(node.Node, "start_api_server"),
        lambda patch: patch.delattr(ray_constants, "ENABLE_RAY_CLUSTER"),
        lambda patch: patch.setattr(node.Node, "start_head_processes", lambda self: self.start_dashboard()),
        lambda patch: patch.setattr(services, "get_node_ip_address", lambda: services.address_by_route()),
    ],
)
def test_a_private_cluster_is_refused_if_ray_might_not_stay_private(move, monkeypatch):
    move(monkeypatch)
    with (
        pytest.raises(ed.RunError, match=r"^Ray \S+ has changed .* private cluster.*pip install"),
        ed.Cluster(),
    ):
        pass


def test_training_is_refused_if_its_hooks_have_moved():
    class Trainer:
        def fit(self):
            pytest.fail("It was fitted.")

    with pytest.raises(ed.RunError, match=r"has changed .* training on a cluster.*without a cluster"):
        internals.fit(Trainer(), print, 1, {}, True)


def test_joining_needs_no_private_part(monkeypatch):
    monkeypatch.delattr(state.GlobalState, "get_max_resources_from_cluster_config")
    monkeypatch.delattr(services, "canonicalize_bootstrap_address")
    monkeypatch.delattr(ray._raylet, "AuthenticationTokenLoader")
    internals.forget_token()
    assert (internals.autoscaler_gpus(), internals.canonical_address("head:1")) == (0, "head:1")


def test_another_python_is_one_line_with_the_remedy():
    with pytest.raises(RuntimeError) as rays:
        ray._private.utils.check_version_info(
            {"ray_version": ray.__version__, "python_version": "3.13.1"}, "here"
        )
    message = str(connection._failure("auto", rays.value))
    assert "Use Python 3.13.1" in message and "\n" not in message


@pytest.mark.parametrize(
    ("setting", "requirements", "message"),
    [
        ("sys.version_info = (3, 10, 4)", "", "needs 3.11 or later"),
        ("m.version = lambda name: '2.55.1'", "", "has Ray 2.55.1, and edcap-dist needs 2.56"),
        ("", "numpy>=2\nnumpy>=99\nabsent", "add pip = ['numpy>=99', 'absent']"),
        ("sys.modules['edcap_dist'] = None", "", "No module named edcap_dist"),
    ],
)
def test_a_head_that_cannot_run_the_job_does_not_exit_as_a_failed_gate(
    setting, requirements, message, tmp_path
):
    (tmp_path / launcher.REQUIREMENTS).write_text(requirements)
    script = f"import runpy, sys, importlib.metadata as m\n{setting}\nrunpy.run_path(sys.argv[1], None, '__main__')"
    run = subprocess.run(
        [sys.executable, "-c", script, launcher.__file__], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 3 and message in run.stderr.splitlines()[-1]


def test_a_runtime_env_that_cannot_hold_is_refused(monkeypatch):
    with pytest.raises(ed.InputError, match="must be a dict"):
        ed.Cluster("auto", runtime_env=["xgboost"])
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    monkeypatch.setattr(connection, "_require_connected_to", lambda address: None)
    with (
        pytest.raises(ed.InputError, match="connected already"),
        ed.Cluster("auto", runtime_env={"pip": ["a"]}),
    ):
        pass


@pytest.mark.parametrize(
    ("module", "remedy"), [("numpy.linalg", "--pip"), ("edcap_dist", "ed.Cluster, which sends")]
)
def test_a_library_that_workers_lack_is_named_with_its_remedy(module, remedy):
    assert remedy in str(shipping.missing_module(ModuleNotFoundError(f"No module named {module!r}")))
