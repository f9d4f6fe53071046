import socket
from contextlib import ExitStack
from itertools import product
from unittest import mock

import numpy as np
import psutil
import pytest

import edcap_dist as ed
from edcap_dist.runtime.cluster import connection
from tests.processes import command_line


@pytest.mark.parametrize("url", ["http://127.0.0.1:8265", "ray://127.0.0.1:10001"])
def test_a_url_is_sent_to_submit(url, monkeypatch):
    with pytest.raises(ed.InputError, match="edcap-dist submit"):
        ed.Cluster(url)
    monkeypatch.setenv("RAY_ADDRESS", url)
    with pytest.raises(ed.InputError, match="RAY_ADDRESS"), ed.Cluster("auto"):
        pass


def test_a_folder_too_deep_for_rays_sockets_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path / ("long" * 20)))
    with pytest.raises(ed.RunError, match=r"RAY_TMPDIR.*cannot exceed"), ed.Cluster():
        pass
    assert not [each for each in psutil.Process().children() if "gcs_server" in command_line(each)]


def test_a_start_that_times_out_is_one_line_and_leaves_no_process(monkeypatch):
    def time_out(_):
        assert servers()
        raise Exception("The current node timed out during startup.")

    def servers():
        return [each for each in psutil.Process().children() if "gcs_server" in command_line(each)]

    monkeypatch.setattr("ray._private.node.Node.start_ray_processes", time_out)
    with pytest.raises(ed.RunError, match=r"^Ray did not start in time.*without it\.$"), ed.Cluster():
        pass
    assert not servers()


def test_a_connected_process_runs_only_on_the_cluster_that_was_asked_for():
    X, y = np.random.default_rng(0).random((20, 2)), [0, 1] * 10

    def model(points):
        return (points[:, 0] > 0.5).astype(int)

    calls = [
        lambda cluster: ed.scan(model, X, y, cells=10, cluster=cluster),
        lambda cluster: ed.estimate(model, X, y, cells=1000, samples=2000, cluster=cluster),
        lambda cluster: ed.attack(model, X, y, method="noise", cluster=cluster),
        lambda cluster: ed.MLP(epochs=1).fit(X, y, cluster=cluster),
    ]
    with socket.socket() as closed, ExitStack() as stack:
        closed.bind(("127.0.0.1", 0))
        dead = f"127.0.0.1:{closed.getsockname()[1]}"
        stack.enter_context(ed.Cluster("local", 1))
        import ray

        with ed.Cluster("local"), pytest.raises(ed.InputError, match="`with` block"), ed.Cluster(dead):
            pass
        # The user's own connection, to a Ray that stays on loopback.
        stack.enter_context(mock.patch.object(connection, "_private_addresses", set()))
        address = ray.get_runtime_context().gcs_address
        for call, asked in product(calls, ("local", dead)):
            with pytest.raises(ed.InputError, match=rf"{asked}.*{address}.*'auto'.*ray.shutdown"):
                call(ed.Cluster(asked))
        for name in ("auto", address, f"localhost:{address.rpartition(':')[2]}"):
            with ed.Cluster(name):
                pass
        assert calls[0](ed.Cluster(address, 1)).per_class.region_cells.tolist() == [50, 50]
        assert ray.is_initialized()
