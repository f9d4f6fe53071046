"""Faults of whole nodes, on a cluster in network namespaces. The head has one core, and so has each worker."""

import json
import shutil
import subprocess

import pytest

import edcap_dist as ed
from tests.faults.held import Held, assert_undisturbed
from tests.nodes import ADDRESS, open_site
from tests.processes import wait_for

# What an autoscaler reads.
WAIT_FOR_DEMAND = f"""
import time
from ray._raylet import GcsClient
from ray.autoscaler.v2.sdk import get_cluster_resource_state
client = GcsClient(address="{ADDRESS}")
waiting = []
while sum(each.count for each in waiting) < 2:
    time.sleep(0.1)
    waiting = get_cluster_resource_state(client).pending_resource_requests
print(*(dict(each.request.resources_bundle) for each in waiting for _ in range(each.count)))
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with open_site(tmp_path_factory.mktemp("site")) as site:
        yield site


@pytest.fixture
def model(tmp_path):
    yield (model := Held(tmp_path))
    model.let_go()


def assert_ends_well(scan, store):
    output, errors = scan.communicate()
    assert (scan.returncode, errors) == (0, "")
    assert_undisturbed(json.loads(output.splitlines()[-1]), store)


def test_an_unshared_disk_is_refused_before_any_work(site, model, tmp_path):
    model.let_go()
    scan = site.start_scan(model, site.unshared / "s")
    errors = scan.communicate()[1]
    assert f"On node {site.nodes[1].ip}" in errors and "storage that all nodes share" in errors
    assert not list(site.nodes[0].seen(site.unshared).glob("s/labels/c.*"))
    assert (
        ed.open_scan(shutil.copytree(site.nodes[0].seen(site.unshared / "s"), tmp_path / "s")).scanned_cells
        == 0
    )
    assert not list(site.nodes[1].seen(site.unshared).iterdir())


def test_an_actor_that_runs_out_of_memory_is_replaced(site, model, tmp_path):
    worker = site.nodes[1]
    scan = site.start_scan(model, tmp_path / "s")
    wait_for(lambda: len(model.actors()) == 2, scan)
    victim = model.actors()[1][1]
    worker.use_memory(0.99)
    wait_for(lambda: not worker.seen(f"/proc/{victim}").exists(), scan)
    worker.use_memory(0.1)
    wait_for(lambda: len(model.actors()) == 3, scan)
    model.let_go()
    assert_ends_well(scan, tmp_path / "s")


def test_nodes_are_asked_for_lost_and_joined_in_one_scan(site, model, tmp_path):
    head, lost = site.nodes
    scan = site.start_scan(model, tmp_path / "s", GROW_AFTER_SECONDS=0)
    wait_for(lambda: len(model.actors()) == 2, scan)
    demand = subprocess.check_output(head.python("-c", WAIT_FOR_DEMAND), env=site.environment, text=True)
    assert demand == "{'CPU': 1.0} {'CPU': 1.0}\n"
    # With its link down first, the node goes without a word.
    lost.configure("link set hub down")
    lost.kill()
    joined = site.add_node()
    wait_for(lambda: joined.number in dict(model.actors()), scan)
    model.let_go()
    assert_ends_well(scan, tmp_path / "s")


def test_cpu_and_gpu_nodes_mix(site):
    """The GPU is only Ray's bookkeeping, so this checks who gets which work and not the kernels."""
    gpu = site.add_node("--num-gpus=1", "--num-cpus=2")
    command = site.nodes[0].python("-m", "tests.faults.mixed", ADDRESS)
    run = subprocess.run(command, env=site.environment, capture_output=True, text=True)
    assert run.stderr == "The work runs on the CPU, since it failed on the GPU: no kernel image\n"
    description, done, fallen_back = json.loads(run.stdout)
    assert fallen_back == "4 Ray actors on the CPU"
    assert description == "1 Ray actor on 1 GPU, and 2 on the CPU"
    assert sorted(number for number, *_ in done) == list(range(len(done)))
    expected = {(node.number, 1, 2) if node is gpu else (node.number, 0, 1) for node in site.nodes}
    assert {(node, gpus, threads) for _, node, gpus, threads in done} == expected
