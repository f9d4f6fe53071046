import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import edcap_dist as ed
from tests.forced_pruning import force_pruning
from tests.s3 import bucket, s3_server  # noqa: F401
from tests.stores import store  # noqa: F401

# No test may look for instance credentials, whatever it does with a URL.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "expects_kernel_faults: the test plants a fault in a kernel")


@pytest.fixture(autouse=True)
def _no_kernel_faults(request, caplog):
    """A scan gives the right labels even if a kernel is wrong, which would hide that from every test."""
    yield
    if not request.node.get_closest_marker("expects_kernel_faults"):
        assert not [
            record.message for record in caplog.get_records("call") if "failed a check" in record.message
        ]


@pytest.fixture(scope="session")
def shared():
    """The folder of real tables, images and reference models, which is not part of the project."""
    folder = Path(os.environ.get("EDCAP_SHARED_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"the real data sets are not at {folder}; EDCAP_SHARED_DATA names their folder")
    return folder.resolve()


@pytest.fixture(scope="module")
def cluster():
    with ed.Cluster("local", workers=2) as cluster:
        yield cluster


@pytest.fixture
def always_prune(monkeypatch):
    force_pruning(monkeypatch)


@pytest.fixture
def emulator():
    """While the test runs, device="cuda" means a GPU that the CPU emulates."""
    if shutil.which("gcc") is None:
        pytest.skip("the emulated GPU needs gcc")
    # Here, since it imports torch.
    from tests.emulator.machine import emulated_gpu

    with emulated_gpu() as emulator:
        yield emulator
