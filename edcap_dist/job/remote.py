"""Submits a job to a cluster as a Ray job, with a bundle of the files that it names, and follows its log."""

import ast
import os
import shlex
import zipfile
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import tomli_w
from msgspec import structs

from edcap_dist.core.errors import InputError
from edcap_dist.files.contents import user_path
from edcap_dist.files.foreign.python_models import import_place, source_of
from edcap_dist.files.models import files_of, located
from edcap_dist.job.definition import Job, build_recipes
from edcap_dist.report.progress import say
from edcap_dist.runtime.cluster.submission import LARGEST_UPLOAD, RayJob, exit_code
from edcap_dist.store.locations import is_url, store_path

JOB_FILE = "edcap-job.toml"


def submit(job: Job, folder: Path, address: str | None, flags: list[str]) -> RayJob:
    """`job.output` is as the user wrote it, and the other paths are absolute. `flags` are those of `run`."""
    sources = [entry.file or entry.estimator for entry in job.models.values()]
    sources += [entry.data for entry in job.attacks.values()] + [job.grid, job.outliers, job.gate.baseline]
    for name in filter(is_url, [job.output, job.data, *filter(None, sources)]):
        store_path(name)  # Refuses a URL with credentials before Ray gets it.
    if not is_url(job.output) and not job.output.startswith(("/", "~")):
        raise InputError(
            f"The output {job.output!r} would be lost in the job's temporary folder on the cluster. "
            "Give an s3:// URL, or an absolute path on a disk that all nodes share, in the job file or with -o."
        )
    build_recipes(job)
    cluster = structs.replace(job.cluster, address="auto")
    bundle = Bundle(structs.replace(job, cluster=cluster), folder, LARGEST_UPLOAD)
    with TemporaryDirectory(prefix="edcap-dist-") as scratch:
        bundle.write(archive := Path(scratch, "job.zip"))
        command = ["python", "-m", "edcap_dist", "run", JOB_FILE, *flags]
        running = RayJob(address, archive, shlex.join(command))
    say(f"Submitted job {running.id}, with {', '.join(sorted(bundle.files)) or 'no other files'}.")
    return running


def follow(running: RayJob, fence: str) -> tuple[str, int]:
    """Shows the log until the job ends, and returns its results and its exit code. An interrupt stops the job.

    Ray merges a job's two streams into one log, in which the results lie between two `fence` lines.
    """
    results, fenced = [], False

    def show(line: str) -> None:
        nonlocal fenced
        if line == fence:
            fenced = not fenced
        elif fenced:
            results.append(line)
        else:
            say(line.expandtabs())

    try:
        details = running.follow(show)
    except KeyboardInterrupt:
        say(f"Stopping job {running.id}. Submit it again to continue.")
        running.stop()
        raise
    return "\n".join(results), exit_code(details)


class Bundle:
    """The archive of a job's file and the files that it names.

    Files within the job's folder keep their places. Each other folder that is drawn on gets a number.
    """

    def __init__(self, job: Job, folder: Path, largest: int) -> None:
        """The job's paths are absolute. `largest` is the most bytes that the archive may have."""
        self._largest, self._home = largest, folder.resolve()
        self._places = {self._home: PurePosixPath()}
        self.files: dict[str, Path] = {}
        self._bytes: dict[Path, int] = {}
        self.job = job.with_inputs(self._add, self._add_model)

    def write(self, archive: Path) -> None:
        """The same files give the same bytes, which Ray does not upload twice."""
        with zipfile.ZipFile(archive, "w") as packed:

            def add(name: str, content: str | bytes) -> None:
                packed.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, compresslevel=1)

            add(JOB_FILE, tomli_w.dumps(_without_none(msgspec.to_builtins(self.job))))
            for name, path in sorted(self.files.items()):
                try:
                    add(name, path.read_bytes())
                except OSError as error:
                    raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        self._require_room(archive.stat().st_size)

    def _add(self, name: str | Path, root: Path | None = None) -> str:
        """Returns its name on the cluster. Files with one `root` keep their places within it."""
        path = Path(os.path.abspath(user_path(name)))
        if not path.exists():
            raise InputError(f"There is no {path} to send with the job.")
        root = root or (path if path == self._home else path.parent)
        root = self._home if root.is_relative_to(self._home) else root
        place = self._places.setdefault(root, PurePosixPath("elsewhere", str(len(self._places))))
        for file in filter(Path.is_file, path.rglob("*") if path.is_dir() else [path]):
            self.files[str(place / file.relative_to(root))] = file
            self._bytes[file] = file.stat().st_size
        self._require_room(sum(self._bytes.values()))
        return f"./{place / path.relative_to(root)}"

    def _add_model(self, name: str) -> str:
        name = located(name, Path.cwd())
        if not (files := files_of(name)):
            return name  # A module that the cluster must have installed.
        first, root = files[0], files[0].parent
        if first.suffix == ".py":
            root, module = import_place(first)
            files += _own_sources(module, root)
        for file in files[1:]:
            self._add(file, root)
        return self._add(first, root) + name.removeprefix(str(first))

    def _require_room(self, size: int) -> None:
        if size >= self._largest:
            biggest = max(self._bytes, key=self._bytes.__getitem__)
            raise InputError(
                f"Ray takes at most {self._largest >> 20} MiB with a job, and these files have more; the largest "
                f"is {biggest}. Put it in a bucket, and name it by its s3:// URL."
            )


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
