"""The archive that takes a job to a cluster: its file, the files that it names, and the user's own modules."""

import ast
import hashlib
import os
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from importlib.util import resolve_name
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec
import tomli_w
from msgspec import structs

from edcap_dist.core.errors import InputError
from edcap_dist.files.contents import user_path
from edcap_dist.files.foreign.pickled_modules import own_modules
from edcap_dist.files.foreign.python_models import import_place, source_of
from edcap_dist.files.models import files_of, located
from edcap_dist.job import launcher
from edcap_dist.job.definition import Job
from edcap_dist.runtime.cluster import shipping

JOB_FILE, LAUNCHER = "edcap-job.toml", "edcap-launcher.py"
# Ray's limit.
_LARGEST_UPLOAD = 100 << 20
# Where Ray has unpacked the archive when it runs pip.
_UNPACKED = "${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/"


class Bundle:
    """The archive of a job's file and the files that it names.

    Files within the job's folder keep their places. Each other folder that is drawn on gets a number.
    """

    def __init__(self, job: Job, folder: Path) -> None:
        """The job's paths are absolute."""
        self._home = folder.resolve()
        self._places = {self._home: PurePosixPath()}
        self.files: dict[str, Path] = {}
        self._bytes: dict[Path, int] = {}
        job = job.with_inputs(self._add, self._add_model)
        # The job's driver needs them too, so they are installed before it starts.
        self.pip = self._pip_lines(job.cluster.pip or [])
        self.job = structs.replace(job, cluster=structs.replace(job.cluster, address="auto", pip=None))

    def write(self, archive: Path) -> None:
        """The same files give the same bytes, which Ray does not upload twice."""
        with zipfile.ZipFile(archive, "w") as packed:

            def add(name: str, content: str | bytes) -> None:
                packed.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, compresslevel=1)

            add(JOB_FILE, tomli_w.dumps(_without_none(msgspec.to_builtins(self.job))))
            add(LAUNCHER, Path(launcher.__file__).read_bytes())
            add(launcher.REQUIREMENTS, "\n".join(_own_requirements()))
            for name, path in sorted(self.files.items()):
                try:
                    add(name, path.read_bytes())
                except OSError as error:
                    raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        self._require_room(archive.stat().st_size)

    def _pip_lines(self, requirements: list[str]) -> list[str]:
        """Ray keeps an environment for as long as its lines stay the same, so a comment follows the files' contents."""
        names = [str(PurePosixPath(each)) for each in filter(shipping.is_file, requirements)]
        hashes = [
            hashlib.sha256(self.files[name].read_bytes()).hexdigest() for name in names if name in self.files
        ]
        return shipping.pip_lines(requirements, _UNPACKED) + [f"# {each}" for each in hashes]

    def _add(self, name: str | Path, root: Path | None = None) -> str:
        """Returns its name on the cluster. Files with one `root` keep their places within it."""
        path = Path(os.path.abspath(user_path(name)))
        if not path.exists():
            raise InputError(f"There is no {path} to send with the job.")
        root = root or (path if path == self._home else path.parent)
        root = self._home if root.is_relative_to(self._home) else root
        place = self._places.setdefault(root, PurePosixPath("elsewhere", str(len(self._places))))
        for file in filter(Path.is_file, path.rglob("*") if path.is_dir() else [path]):
            self.files[str(place / file.relative_to(root).as_posix())] = file
            self._bytes[file] = file.stat().st_size
        self._require_room(sum(self._bytes.values()))
        return f"./{place / path.relative_to(root).as_posix()}"

    def _add_model(self, name: str) -> str:
        name = located(name, Path.cwd())
        if not (files := files_of(name)):
            return name  # A module that the cluster must have installed.
        first, root = files[0], files[0].parent
        if first.suffix == ".py":
            root, module = import_place(first)
            files += _own_sources(module, root)
        for module, folder in own_modules(first, self._home).items():
            for file in _own_sources(module, folder):
                self._add(file, folder)
        for file in files[1:]:
            self._add(file, root)
        return self._add(first, root) + name.removeprefix(str(first))

    def _require_room(self, size: int) -> None:
        if size >= _LARGEST_UPLOAD:
            biggest = max(self._bytes, key=self._bytes.__getitem__)
            raise InputError(
                f"Ray takes at most {_LARGEST_UPLOAD >> 20} MiB with a job, and these files have more; the largest "
                f"is {biggest}. Put it in a bucket, and name it by its s3:// URL."
            )


def _own_requirements() -> list[str]:
    """The libraries that this package needs, but for Ray, which is the cluster's own."""
    with suppress(metadata.PackageNotFoundError):
        return [
            each
            for each in metadata.requires("edcap-dist") or ()
            if ";" not in each and not each.startswith("ray")
        ]
    return []


def _own_sources(module: str, folder: Path) -> list[Path]:
    """The files in the folder that importing the module may need, found without running it."""
    found: dict[Path, None] = {}
    names = [module]
    for name in names:
        parent = name.rpartition(".")[0]
        names += [parent] if parent else []
        file = source_of(name, folder)
        # The cluster runs its own copy of this package.
        if file and file not in found and file.is_relative_to(folder) and not name.startswith("edcap_dist"):
            found[file] = None
            names += _imports(file, name if file.stem == "__init__" else parent)
    return list(found)


def _imports(file: Path, package: str) -> Iterator[str]:
    try:
        for node in ast.walk(ast.parse(file.read_bytes(), file)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and (package or not node.level):
                source = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{source}.{alias.name}" for alias in node.names)
    except (OSError, SyntaxError, ValueError, ImportError) as error:
        raise InputError(f"Cannot read {file}: {error}.") from error


def _without_none(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_none(item) for key, item in value.items() if item is not None}
