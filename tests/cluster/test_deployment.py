"""The deployment files, as far as they can be checked without a cloud."""

import inspect
import re
import shlex
from pathlib import Path

import botocore.session
import kubernetes_validate
import pytest
import yaml
from botocore.validate import validate_parameters
from ray.autoscaler._private import commands, util
from ray.autoscaler._private.aws import node_provider
from ray.scripts.scripts import start

from edcap_dist.cli.parser import build_parser
from edcap_dist.job.definition import load_job
from edcap_dist.store.locations import store_path

ROOT = Path(__file__).parents[2]
# With Ray's defaults filled in, as `ray up` sees it.
CONFIG = util.prepare_config(yaml.safe_load((ROOT / "ray-config.yaml").read_text()))
JOB_FILE, RAY_JOB = yaml.safe_load_all((ROOT / "cluster/rayjob.yaml").read_text())
CLUSTER = RAY_JOB["spec"]["rayClusterSpec"]


def test_the_config_fits_rays_schema():
    util.validate_config(CONFIG)
    # The schema lets any key pass here.
    readers = inspect.getsource(node_provider) + inspect.getsource(commands)
    assert [key for key in CONFIG["provider"] if f'"{key}"' not in readers] == []
    for line in (CONFIG["head_start_ray_commands"][-1], CONFIG["worker_start_ray_commands"][-1]):
        assert start.make_context("start", shlex.split(line)[2:]).params["object_manager_port"] == 8076


@pytest.mark.parametrize("name", CONFIG["available_node_types"])
def test_each_node_is_a_valid_request_with_its_own_group_and_role(name):
    request = dict(CONFIG["available_node_types"][name]["node_config"], MinCount=1, MaxCount=1)
    [request["SubnetId"]] = request.pop("SubnetIds")
    shape = botocore.session.Session().get_service_model("ec2").operation_model("RunInstances").input_shape
    validate_parameters(request, shape)
    assert request["InstanceType"] in shape.members["InstanceType"].enum
    assert request["SecurityGroupIds"] and request["IamInstanceProfile"]
    assert ("InstanceMarketOptions" in request) == (name != CONFIG["head_node_type"])


def test_none_of_rays_open_defaults_remains():
    assert not re.search(r"0\.0\.0\.0|ray-wheels|pip install", str(CONFIG))
    assert CONFIG["auth_mode"] == CLUSTER["authOptions"]["mode"] == "token"


def test_containers_see_their_own_gpus_and_no_others():
    assert re.search(
        r"^ENV[^#]*\bNVIDIA_VISIBLE_DEVICES=all\b", (ROOT / "cluster/Dockerfile").read_text(), re.MULTILINE
    )
    for group in (CLUSTER["headGroupSpec"], *CLUSTER["workerGroupSpecs"]):
        [container] = group["template"]["spec"]["containers"]
        is_hidden = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"} in container.get("env", [])
        assert is_hidden != ("nvidia.com/gpu" in container["resources"]["limits"])


def test_the_nodes_sign_requests_for_the_clusters_region(bucket, monkeypatch):
    [setting] = re.findall(r"--env (AWS_\S+)", " ".join(CONFIG["docker"]["run_options"]))
    monkeypatch.delenv("AWS_DEFAULT_REGION", raising=False)
    monkeypatch.setenv(*setting.split("="))
    client = store_path(bucket)._request("read", lambda client: client)
    assert client.config["region"] == CONFIG["provider"]["region"]


def test_the_pods_fit_the_kubernetes_schema():
    groups = [CLUSTER["headGroupSpec"], *CLUSTER["workerGroupSpecs"]]
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, **each["template"]} for each in groups
    ]
    for resource in (JOB_FILE, *pods):
        kubernetes_validate.validate(resource, kubernetes_validate.latest_version(), strict=True)


def test_the_ray_job_ends_by_itself_and_resumes_from_outside(tmp_path):
    spec = RAY_JOB["spec"]
    assert spec["shutdownAfterJobFinishes"] and spec["activeDeadlineSeconds"] and spec["backoffLimit"]
    assert (
        CLUSTER["rayVersion"]
        == re.search(r"^ray==(.*)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[1]
    )
    path = Path(build_parser().parse_args(shlex.split(spec["entrypoint"])[1:]).job)
    [mount] = CLUSTER["headGroupSpec"]["template"]["spec"]["containers"][0]["volumeMounts"]
    assert str(path.parent) == mount["mountPath"]
    (tmp_path / path.name).write_text(JOB_FILE["data"][path.name])
    assert load_job(tmp_path / path.name).output.startswith("s3://")


def test_the_image_copies_what_exists_and_what_the_builder_is_sent():
    lines = (ROOT / "cluster/Dockerfile").read_text().splitlines()
    copied = {name for line in lines if line.startswith("COPY") for name in line.split()[1:-1]}
    sent = re.findall(r"^!(.*)", (ROOT / "cluster/Dockerfile.dockerignore").read_text(), re.MULTILINE)
    assert copied == set(sent) and all((ROOT / name).exists() for name in copied)
