"""The built package, which must work without the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[1]
SCRIPT = """
import edcap_dist as ed
from edcap_dist.files.recipes import build_estimator
from sklearn.datasets import load_iris

X, y = load_iris(return_X_y=True)
model = build_estimator("enae").set_params(member="gaussian").fit(X, y)
ed.scan(model, X, y, cells=5).to_html("audit.html")
print(ed.__file__)
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    [path] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path_factory.mktemp("dist")))
    with zipfile.ZipFile(path) as archive:
        yield archive


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel):
    files = [path for path in (ROOT / "edcap_dist").rglob("*") if path.is_file() and path.suffix != ".pyc"]
    packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert packed == {path.relative_to(ROOT).as_posix() for path in files}
    assert {"edcap_dist/py.typed", "edcap_dist/report/templates/page.html"} <= packed


def test_recipes_and_templates_are_found_outside_the_checkout(wheel, tmp_path):
    wheel.extractall(site := tmp_path / "site")
    environment = os.environ | {"PYTHONPATH": str(site)}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=environment, text=True)
    assert Path(output.strip()).is_relative_to(site) and "Excess" in (tmp_path / "audit.html").read_text()
