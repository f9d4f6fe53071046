import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import edcap_dist as ed
from edcap_dist.cluster.placement import Placement, place
from edcap_dist.lowering.subject import prepare
from edcap_dist.options import ScanOptions
from tests import oracles
from tests.scanning.test_resume import EXPECTED, GRID, Stripes, assert_complete, stop_half_way, stripes


def on_actors(act, above=0.5):
    """The stripes model, which also acts when an actor labels cells past this point of the first axis."""
    driver = os.getpid()

    def model(points):
        if os.getpid() != driver and points[:, 0].min() > above:
            act()
        return stripes(points)

    return model


def test_shards_are_spread_over_the_actors(cluster, tmp_path):
    def sign_in():
        (tmp_path / f"{os.getpid()}.pid").touch()
        threading.Event().wait(0.01 if len(list(tmp_path.glob("*.pid"))) > 1 else 0.5)

    report = ed.scan(on_actors(sign_in), grid=GRID, store=tmp_path / "s", cluster=cluster, shard_cells=1000)
    assert_complete(report, tmp_path / "s")
    assert len(list(tmp_path.glob("*.pid"))) == 2


def test_actors_continue_a_scan_begun_in_process(cluster, tmp_path):
    stop_half_way(tmp_path / "s")
    assert_complete(ed.scan(Stripes(), grid=GRID, store=tmp_path / "s", cluster=cluster), tmp_path / "s")


def test_a_killed_actor_is_replaced(cluster, tmp_path):
    def die_once():
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    report = ed.scan(on_actors(die_once), grid=GRID, store=tmp_path / "s", cluster=cluster, shard_cells=4000)
    assert_complete(report, tmp_path / "s")
    assert (tmp_path / "died").exists()


@pytest.mark.parametrize(
    ("act", "message"),
    [(lambda: 1 / 0, "The model raised ZeroDivisionError"), (lambda: os._exit(1), "died 4 times")],
)
def test_a_shard_that_always_fails_stops_the_scan(act, message, cluster):
    with pytest.raises(ed.RunError, match=message):
        ed.scan(on_actors(act, above=0.95), grid=GRID, cluster=cluster, shard_cells=2000)


def test_an_actor_that_sees_another_store_writes_nothing(cluster, tmp_path):
    """A stale token is what an actor on an unshared disk finds."""
    token = tmp_path / "s/records/token"
    model = on_actors(lambda: token.exists() and token.write_text("from another run"), above=0)
    with pytest.raises(ed.RunError, match="storage that all nodes share"):
        ed.scan(model, grid=GRID, store=tmp_path / "s", cluster=cluster)
    assert set(oracles.stored_labels(tmp_path / "s")) == {255}


def test_resources_that_never_come_end_at_the_deadline(cluster):
    with pytest.raises(ed.RunError, match="No Ray actor was ready within 1 s"):
        ed.scan(stripes, grid=GRID, threads=4096, cluster=ed.Cluster("auto", start_timeout=1))


def test_a_model_that_cannot_travel_is_named(cluster):
    lock = threading.Lock()
    with pytest.raises(ed.InputError, match="cannot be sent"):
        ed.scan(lambda x: lock and stripes(x), grid=GRID, cluster=cluster)


@pytest.mark.parametrize(
    ("engine", "storing", "workers", "expected"),
    [
        ("auto", True, None, Placement(actors=2, threads=12, concurrency=12, gpu_share=1)),
        ("auto", True, 6, Placement(actors=6, threads=4, concurrency=4, gpu_share=0.3333)),
        ("black-box", False, None, Placement(actors=2, threads=1, concurrency=1, gpu_share=1)),
        ("black-box", True, None, Placement(actors=4, threads=1, concurrency=1, gpu_share=0.5)),
    ],
)
def test_actors_share_gpus(engine, storing, workers, expected):
    import torch

    options = ScanOptions(engine=engine)
    subject, _ = prepare(torch.nn.Linear(3, 3), GRID, None, None, options)
    assert place(subject, options, storing, workers, {"CPU": 24, "GPU": 2}, can_grow=False) == expected


def test_a_private_cluster_stays_on_loopback(tmp_path):
    namespace = ["unshare", "--map-root-user", "--net"]
    if not (shutil.which("strace") and shutil.which("ip")) or os.system(
        f"{' '.join(namespace)} true 2>/dev/null"
    ):
        pytest.skip("needs strace, ip and a network namespace")
    script = "from tests.cluster.test_scan import *; r = ed.scan(stripes, grid=GRID, cluster=ed.Cluster('local', 1))"
    script += "; print(*r.per_class.region_cells)"
    trace = ["strace", "--seccomp-bpf", "-fqq", "-e", "trace=bind,connect,sendto", "-o", tmp_path / "trace"]
    command = [
        *namespace,
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "sh",
        *trace,
        sys.executable,
        "-c",
        script,
    ]
    output = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2])
    assert list(map(int, output.split())) == np.bincount(EXPECTED).tolist()
    addresses = set(
        re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', (tmp_path / "trace").read_text())
    )
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
