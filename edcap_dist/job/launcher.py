"""Starts a submitted job on the head node, or says in one line what that node lacks.

It travels with the job as a script, and runs on any Python that Ray does. It never exits with Python's own code for
an error, 1, which would read as a failed gate.
"""

from __future__ import annotations

import platform
import runpy
import sys
import traceback
from importlib import metadata

OLDEST_PYTHON, OLDEST_RAY = (3, 11), "2.56"
REQUIREMENTS = "edcap-requirements.txt"
_FAILED = 3


def what_is_lacking(requirements: list[str]) -> str | None:
    if sys.version_info[:2] < OLDEST_PYTHON:
        return (
            f"The cluster has Python {platform.python_version()}, and edcap-dist needs "
            f"{'.'.join(map(str, OLDEST_PYTHON))} or later. Use a cluster with a newer image."
        )
    if _installed("ray") is None:
        return (
            f"The cluster's {sys.executable} has no Ray. Put Ray's own Python first on the head node's PATH."
        )
    if not _is_met(f"ray>={OLDEST_RAY}"):
        return (
            f"The cluster has Ray {_installed('ray')}, and edcap-dist needs {OLDEST_RAY} or later. "
            "Use a cluster with a newer image."
        )
    if unmet := [each for each in requirements if not _is_met(each)]:
        return f"The cluster lacks libraries that edcap-dist needs. Under [cluster] in the job file, add pip = {unmet}"
    return None


def _installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _is_met(text: str) -> bool:
    from packaging.requirements import Requirement  # Ray needs it too.

    requirement = Requirement(text)
    version = _installed(requirement.name)
    return version is not None and requirement.specifier.contains(version, prereleases=True)


def main() -> None:
    try:
        with open(REQUIREMENTS, encoding="utf-8") as file:
            lacking = what_is_lacking(file.read().splitlines())
        if lacking is None:
            runpy.run_module("edcap_dist", run_name="__main__")  # It exits.
        print(f"edcap-dist: {lacking}", file=sys.stderr)
    except Exception:
        traceback.print_exc()
    sys.exit(_FAILED)


if __name__ == "__main__":
    main()
