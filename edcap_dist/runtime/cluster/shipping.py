"""How code reaches a cluster's nodes, through Ray's runtime environments, and what to say when it has not."""

import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from edcap_dist.core.errors import InputError, RunError

PACKAGE = Path(__file__).parents[2]
_PASSWORD = re.compile(r"://[^/\s$]+@")
_MOST_LINES = 3


def with_package(runtime_env: Mapping[str, Any]) -> dict[str, Any]:
    """The environment with this package in it, so that every node runs the same version and need have none."""
    return dict(runtime_env) | {
        "py_modules": [*runtime_env.get("py_modules", ()), str(PACKAGE)],
        "excludes": [*runtime_env.get("excludes", ()), "__pycache__"],
    }


def is_submitted() -> bool:
    """Whether this process is a Ray job's, whose workers get that job's environment."""
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def is_in_job_folder(path: Path) -> bool:
    """Whether the path is where Ray unpacks what is uploaded with a job, which it removes afterwards."""
    return "/runtime_resources/working_dir_files/" in path.as_posix()


def is_file(requirement: str) -> bool:
    """Whether an item of `pip` is the path of a wheel or of a file of requirements."""
    return requirement.endswith((".whl", ".txt")) and "://" not in requirement and requirement[0] != "-"


def pip_lines(requirements: Iterable[str], folder: str = "") -> list[str]:
    """As lines of a file of requirements. The paths of files start from the folder."""
    lines = [
        f"{'-r ' * each.endswith('.txt')}{folder}{each}" if is_file(each) else each for each in requirements
    ]
    if any(map(_PASSWORD.search, lines)):
        raise InputError(
            "A URL in pip holds a password, which Ray would show to all of the cluster's users. "
            "Write ${NAME} in its place, for a variable that the nodes have."
        )
    return lines


def setup_failure(report: object) -> RunError:
    """Ray's report is a long traceback, in which only pip's errors or the last line matter."""
    lines = [line.strip() for line in str(report).splitlines() if line.strip()]
    errors = [line for line in lines if line.startswith("ERROR:")]
    return RunError(
        f"Ray could not build the runtime environment. {' '.join(errors[-_MOST_LINES:] or lines[-1:])}"
    )


def missing_module(failure: object) -> InputError | None:
    """The error to raise if a worker failed for want of a module, which Ray reports in many ways."""
    if not (found := re.search(r"No module named '([\w.]+)'", str(failure))):
        return None
    name, top = found[1], found[1].partition(".")[0]
    file = Path(getattr(sys.modules.get(top), "__file__", None) or sysconfig.get_path("purelib"))
    if top == PACKAGE.name:
        remedy = "Connect with ed.Cluster, which sends it, or give ray.init runtime_env={'py_modules': [edcap_dist]}"
    elif {"site-packages", "dist-packages"} & set(file.parts):
        remedy = (
            "Name its package in pip: under [cluster] in a job file, with --pip, "
            "or as ed.Cluster(address, runtime_env={'pip': [...]})"
        )
    else:
        place = str(file.parent if file.stem == "__init__" else file)
        remedy = (
            f"Send it with ed.Cluster(address, runtime_env={{'py_modules': [{place!r}]}}), "
            "or list it under include in a job file that you submit"
        )
    return InputError(f"Ray's workers cannot import {name}. {remedy}.")
