"""A Ray cluster of several nodes on this machine. Each node has its own network, mounts and processes.

The namespaces have no route out, and need no privileges. A node ends with its first process, which ends
when its input closes, so none outlives the tests.
"""

import itertools
import json
import os
import re
import secrets
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.processes import command_line, wait_for

ROOT = Path(__file__).parents[1]
HEAD = "10.77.0.1"
ADDRESS, DASHBOARD = f"{HEAD}:6379", f"http://{HEAD}:8265"
METRICS_PORT = 8080
OLDEST_RAY = ROOT / ".venv-oldest-ray"
_NAMESPACES = ["--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
# `ray start --address` refuses the switch that keeps Ray from looking up a route towards the internet.
# The servers that no test uses are left out, since they take seconds to start.
_RAY = """
import sys
from ray._private import node, ray_constants, services, utils
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = lambda *_, address=sys.argv.pop(1): address
node.Node.start_ray_client_server = node.Node.start_log_monitor = lambda *_: None
if "--dashboard-host" not in sys.argv:
    node.Node.start_api_server = lambda *_, **__: None
    utils.get_dashboard_dependency_error = ImportError
else:
    start = services.start_ray_process

    def with_jobs_alone(command, kind, *arguments, **keywords):
        modules = ["--modules-to-load=JobHead,NodeHead"] * (kind == ray_constants.PROCESS_TYPE_DASHBOARD)
        return start(command + modules, kind, *arguments, **keywords)

    services.start_ray_process = with_jobs_alone
main()
"""
_S3 = f"""
import json, time, tests.s3
with tests.s3.serve("{HEAD}", "INFO") as server:
    print(json.dumps([server.environment, server.new_bucket()]), flush=True)
    time.sleep(86400)
"""
_DOWNLOAD = """
import pathlib, sys, boto3
bucket, _, prefix = sys.argv[1].removeprefix("s3://").partition("/")
for each in boto3.resource("s3").Bucket(bucket).objects.filter(Prefix=f"{prefix}/"):
    file = pathlib.Path(sys.argv[2], each.key.removeprefix(f"{prefix}/"))
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(each.get()["Body"].read())
"""


def require_namespaces(*programs):
    if missing := [name for name in ("unshare", "nsenter", "ip", *programs) if not shutil.which(name)]:
        pytest.skip(f"{', '.join(missing)} is not installed")
    script = "ip link add name hub type bridge && ip link add one type veth peer name two"
    tried = subprocess.run(
        ["unshare", "--map-root-user", *_NAMESPACES, "sh", "-c", script], capture_output=True, text=True
    )
    if tried.returncode:
        pytest.skip(f"namespaces are not allowed here: {tried.stderr.strip()}")


def require_oldest_ray():
    if not (OLDEST_RAY / "installed").exists():
        pytest.skip(f"the oldest supported Ray is not installed: make {OLDEST_RAY.name}/installed")


def oldest_environment(folder):
    """The Python of an environment that has the oldest supported Ray and links to our other libraries, but not us."""
    require_oldest_ray()
    venv.create(folder, symlinks=True)
    [libraries] = folder.glob("lib/python*/site-packages")
    ours = [
        each
        for each in Path(sysconfig.get_path("purelib")).iterdir()
        if not re.search(r"edcap|^ray\b", each.name)
    ]
    for each in (*ours, *OLDEST_RAY.glob("ray*")):
        (libraries / each.name).symlink_to(each)
    return str(folder / "bin/python")


@contextmanager
def open_site(folder, jobs=False, s3=False, python=sys.executable):
    """A head and one worker, with one core each. Their `python` may have other libraries than the user's."""
    require_namespaces()
    site = Site(folder, python)
    try:
        served = ["--dashboard-host", HEAD, f"--metrics-export-port={METRICS_PORT}"] if jobs else []
        site.add_node("--head", "--no-monitor", *served, s3=s3)
        site.add_node()
        yield site
    finally:
        for node in site.nodes[::-1]:
            node.kill()


class Command(subprocess.Popen):
    def ending(self):
        output, errors = self.communicate()
        return self.returncode, output, errors


class Node:
    def __init__(self, site, number):
        self.site, self.number, self.ip = site, number, f"10.77.0.{number}"
        self.log, self.meminfo = site.folder / f"node-{number}.log", site.folder / f"meminfo-{number}"
        self._started = []
        self.use_memory(0.1)
        script = f"""
            mount -t tmpfs own {shlex.quote(str(site.unshared))}
            mount --bind {shlex.quote(str(self.meminfo))} /proc/meminfo
            mount -t tmpfs none /sys/fs/cgroup
            mount -t tmpfs own /dev/shm
            ip link set lo up && echo && exec cat
        """
        outer = site.nodes[0].entering("--user") if site.nodes else []
        command = [
            *outer,
            "unshare",
            *([] if outer else ["--map-root-user"]),
            *_NAMESPACES,
            "sh",
            "-ec",
            script,
        ]
        self._started.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert self._started[0].stdout.readline()
        [self._first] = psutil.Process(self._started[0].pid).children()
        if outer:
            link = f"link add to-{number} type veth peer name hub netns {self._first.pid}"
            site.nodes[0].configure(link, f"link set to-{number} master hub up")
        else:
            self.configure("link add name hub type bridge")
        self.configure(f"address add {self.ip}/24 dev hub", "link set hub up")

    def entering(self, *namespaces):
        return ["nsenter", f"--target={self._first.pid}", "--preserve-credentials", *namespaces]

    def processes(self, text):
        """Those of this node with the text in their command lines."""
        ours = [
            each for first in self._started for each in psutil.Process(first.pid).children(recursive=True)
        ]
        return [each for each in ours if text in command_line(each)]

    def seen(self, path):
        """Where this process finds what the node has at the path."""
        return Path(f"/proc/{self._first.pid}/root{path}")

    def configure(self, *lines):
        command = [*self.entering("--user", "--net"), "ip", "-batch", "-"]
        subprocess.run(command, input="\n".join(lines), text=True, check=True)

    def python(self, *arguments, python=None):
        """The command that runs Python on this node."""
        inside = self.entering("--user", "--net", "--mount", "--pid", f"--wdns={self.site.folder}")
        return [*inside, python or self.site.python, *map(str, arguments)]

    def serve(self, *arguments, python=None):
        with self.log.open("a") as log:
            environment = self.site.environment | {"NODE": str(self.number)}
            if (python or self.site.python) != sys.executable:
                del environment["PYTHONPATH"]
            self._started.append(
                subprocess.Popen(
                    self.python(*arguments, python=python), env=environment, stdout=log, stderr=log
                )
            )

    def start_ray(self, *flags):
        common = ["--block", f"--node-ip-address={self.ip}", "--object-store-memory=100000000"]
        self.serve("-c", _RAY, self.ip, "start", *common, *flags)
        self.wait_for_line("--block")

    def wait_for_line(self, text):
        """The first line of the log that has this text."""
        wait_for(lambda: text in self.log.read_text() or self._started[-1].poll() is not None)
        assert self._started[-1].poll() is None, self.log.read_text()
        return next(line for line in self.log.read_text().splitlines() if text in line)

    def use_memory(self, share):
        """Set what the node's memory monitor reads. The file keeps its length, so it is never seen empty."""
        total = 1 << 24
        lines = {"MemTotal": total} | dict.fromkeys(["MemFree", "MemAvailable"], int(total * (1 - share)))
        lines |= dict.fromkeys(
            ["Buffers", "Cached", "Active", "Inactive", "Shmem", "SwapTotal", "SwapFree"], 0
        )
        self.meminfo.touch()
        with self.meminfo.open("r+") as file:
            file.write("".join(f"{name}: {size:12} kB\n" for name, size in lines.items()))

    def kill(self):
        if self in self.site.nodes:
            self.site.nodes.remove(self)
            for process in self._started:
                process.communicate()


class Site:
    """Nodes share `folder`, but each has its own `unshared`, and so has the user."""

    def __init__(self, folder, python):
        self.python = python
        self.folder, self.unshared, self.nodes = folder, folder / "unshared", []
        self._numbers = itertools.count(1)
        self.unshared.mkdir()
        # Without this file, Ray's API server asks cloud metadata addresses.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        self.environment = {
            "HOME": str(folder),
            "PATH": os.pathsep.join([os.path.dirname(python), os.environ["PATH"]]),
            "PYTHONPATH": str(ROOT),
            "RAY_TMPDIR": "/dev/shm",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "file:///dev/null",
            "AWS_EC2_METADATA_DISABLED": "true",
            "RAY_metrics_report_interval_ms": "1000",
            "PIP_NO_INDEX": "1",
            # A lost node is noticed in seconds, not in a minute.
            "RAY_health_check_period_ms": "300",
            "RAY_health_check_timeout_ms": "2000",
            "RAY_health_check_initial_delay_ms": "0",
            "RAY_health_check_failure_threshold": "3",
        }

    def add_node(self, *flags, s3=False):
        """Flags are those of `ray start`. With `s3`, the node also serves `bucket`."""
        node = Node(self, next(self._numbers))
        self.nodes.append(node)
        if s3:
            node.serve("-c", _S3, python=sys.executable)
            variables, self.bucket = json.loads(node.wait_for_line("s3://"))
            self.environment |= variables
        node.start_ray(*([] if "--head" in flags else [f"--address={ADDRESS}"]), "--num-cpus=1", *flags)
        return node

    def uploads(self):
        """The log of the requests that have put something in the bucket."""
        return "\n".join(line for line in self.nodes[0].log.read_text().splitlines() if "PUT /" in line)

    def download(self, url, folder):
        subprocess.run(self.as_user("-c", _DOWNLOAD, url, folder), env=self.environment, check=True)
        return folder

    def as_user(self, *arguments):
        """The command that runs Python on the nodes' network, with none of their disks."""
        return [*self.nodes[0].entering("--user", "--net"), sys.executable, *map(str, arguments)]

    def command(self, *arguments, **variables):
        """An edcap-dist command of the user's, who has the dashboard's address and token, but no S3 keys."""
        environment = {name: value for name, value in self.environment.items() if not name.startswith("AWS_")}
        return Command(
            self.as_user("-m", "edcap_dist", *arguments),
            cwd=self.unshared,
            env=environment | {"RAY_ADDRESS": DASHBOARD} | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def start_scan(self, model, store, **limits):
        """A scan of a held model, driven from the head. It prints its counts. `limits` replace the runner's own."""
        arguments = [
            "-m",
            "tests.faults.held",
            model.folder,
            model.seconds,
            store,
            ADDRESS,
            json.dumps(limits),
        ]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(self.nodes[0].python(*arguments), env=self.environment, text=True, **pipes)
