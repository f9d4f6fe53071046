"""The default local cluster, traced in a network namespace."""

import os
import re
import subprocess
import sys

import pytest

from edcap_dist.job import launcher
from tests.nodes import OLDEST_RAY, ROOT, require_namespaces, require_oldest_ray

SCRIPT = """
import numpy as np, edcap_dist as ed
X, y = np.random.default_rng(0).random((40, 3)), [0, 1] * 20
with ed.Cluster() as cluster:
    model = ed.EnAE(epochs=20).fit(X, y, cluster=cluster)
    report = ed.scan(model, X, y, cells=10, store="s", cluster=cluster)
np.testing.assert_allclose(model.strangeness(X), ed.EnAE(epochs=20).fit(X, y).strangeness(X), rtol=1e-3)
assert report.per_class.equals(ed.scan(model, X, y, cells=10).per_class)
"""
WITH_THE_OLDEST = f"""
import edcap_dist as ed
from edcap_dist.runtime.cluster import internals
with ed.Cluster(workers=1) as cluster:
    import ray
    assert ray.__version__.startswith({launcher.OLDEST_RAY!r}) and internals.uses_tokens()
    report = ed.scan(lambda x: x[:, 0] > 0.3, grid=ed.Grid([(0, 1)], 10), cluster=cluster)
assert report.per_class.region_cells.tolist() == [3, 7]
"""
# Beside loopback there is an address that Ray could take, and no route out.
NETWORK = """
ip link set lo up
ip link add out type veth peer name nowhere
ip address add 10.77.0.1/24 dev out
ip link set out up
exec "$@"
"""


@pytest.mark.parametrize("oldest", [False, True])
def test_training_and_scanning_stay_on_loopback_print_nothing_and_agree_with_this_process(oldest, tmp_path):
    require_namespaces("strace")
    if oldest:
        require_oldest_ray()
    trace = [
        "strace",
        "--seccomp-bpf",
        "-fqq",
        "-e",
        "trace=bind,connect,sendto,sendmsg,sendmmsg",
        "-o",
        "trace",
    ]
    command = [
        "unshare",
        "--map-root-user",
        "--net",
        "sh",
        "-ec",
        NETWORK,
        "sh",
        *trace,
        sys.executable,
        "-c",
        WITH_THE_OLDEST if oldest else SCRIPT,
    ]
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path),
        "PYTHONPATH": f"{OLDEST_RAY}:{ROOT}" if oldest else str(ROOT),
    }
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, "", "")
    assert not (tmp_path / "ray_results").exists() and not (tmp_path / ".ray").exists()
    calls = re.findall(
        r'(\w+)\(\d+, .*?(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', (tmp_path / "trace").read_text()
    )
    assert {"bind", "connect"} <= {call for call, _ in calls}
    assert {address for _, address in calls} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
