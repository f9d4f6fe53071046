"""pyproject.toml declares every third-party package that the code imports."""

import ast
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
USERS_EXTRAS = sorted(PROJECT["optional-dependencies"].keys() - {"test", "bench"})
# The packages that are not named like their modules.
PACKAGES = {
    "arff": "liac-arff",
    "PIL": "pillow",
    "cuda": "cuda-bindings",
    "google": "protobuf",
    "sklearn": "scikit-learn",
}


def imported_packages():
    modules = set()
    for file in (ROOT / "edcap_dist").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                modules |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module)
    tops = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"edcap_dist"}
    return {PACKAGES.get(top, top.replace("_", "-")) for top in tops}


def test_the_declared_packages_are_those_that_are_imported():
    extras = [each for extra in USERS_EXTRAS for each in PROJECT["optional-dependencies"][extra]]
    declared = {re.match(r"[\w-]+", requirement)[0] for requirement in PROJECT["dependencies"] + extras}
    assert imported_packages() == declared


def test_the_cluster_image_installs_what_a_gpu_needs():
    assert "gpu" in USERS_EXTRAS
    assert re.search(r"pip install .*edcap-dist\[gpu\]", (ROOT / "cluster/Dockerfile").read_text())
