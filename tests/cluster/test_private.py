"""The default local cluster, traced in a network namespace."""

import os
import re
import subprocess
import sys

from tests.nodes import ROOT, require_namespaces

SCRIPT = """
import numpy as np, edcap_dist as ed
X, y = np.random.default_rng(0).random((40, 3)), [0, 1] * 20
with ed.Cluster() as cluster:
    model = ed.EnAE(epochs=20).fit(X, y, cluster=cluster)
    report = ed.scan(model, X, y, cells=10, store="s", cluster=cluster)
np.testing.assert_allclose(model.strangeness(X), ed.EnAE(epochs=20).fit(X, y).strangeness(X), rtol=1e-3)
assert report.per_class.equals(ed.scan(model, X, y, cells=10).per_class)
"""
# Beside loopback there is an address that Ray could take, and no route out.
NETWORK = """
ip link set lo up
ip link add out type veth peer name nowhere
ip address add 10.77.0.1/24 dev out
ip link set out up
exec "$@"
"""


def test_training_and_scanning_stay_on_loopback_print_nothing_and_agree_with_this_process(tmp_path):
    require_namespaces("strace")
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
        SCRIPT,
    ]
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "PYTHONPATH": str(ROOT)}
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, "", "")
    assert not (tmp_path / "ray_results").exists() and not (tmp_path / ".ray").exists()
    calls = re.findall(
        r'(\w+)\(\d+, .*?(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', (tmp_path / "trace").read_text()
    )
    assert {"bind", "connect"} <= {call for call, _ in calls}
    assert {address for _, address in calls} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
