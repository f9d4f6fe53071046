"""Submits a job to a cluster as a Ray job, follows its log, finds it again, and brings its results back."""

import secrets
import shlex
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from msgspec import structs

from edcap_dist.core.errors import InputError
from edcap_dist.core.options import suggestion
from edcap_dist.job import results
from edcap_dist.job.results import Copy, Results
from edcap_dist.report.progress import say
from edcap_dist.runtime.cluster.submission import RayJob, RayJobs
from edcap_dist.store.locations import is_url, store_path

if TYPE_CHECKING:
    from edcap_dist.job.definition import Job

# Where the head node keeps the output of a job that has no shared storage.
_ON_THE_HEAD = "~/.cache/edcap-dist/jobs"


def is_on_cluster(output: str) -> bool:
    """Whether an output, as the user wrote it, names a place on the cluster. Otherwise it is on this machine."""
    return is_url(output) or output.startswith(("/", "~"))


def submit(job: "Job", file: Path, address: str | None, flags: list[str], copy: Copy | None) -> RayJob:
    """The job's inputs have absolute paths, and `flags` are those of `run`. `copy` takes the place of its output."""
    # These import the classifiers, which the commands that only look at a job do without.
    from edcap_dist.job.bundle import JOB_FILE, LAUNCHER, Bundle
    from edcap_dist.job.definition import checked_recipes

    sources = [entry.file or entry.estimator for entry in job.models.values()]
    sources += [entry.data for entry in job.attacks.values()] + [job.grid, job.outliers, job.gate.baseline]
    for name in filter(is_url, [job.output, job.data, *filter(None, sources)]):
        store_path(name)  # Refuses a URL with credentials before Ray gets it.
    if copy is not None:
        fresh = f"{_ON_THE_HEAD}/{copy.folder.name}-{secrets.token_hex(4)}"
        output = copy.source if copy.source and copy.source.startswith(_ON_THE_HEAD) else fresh
        copy.require_free_for(output)
        # Only the workers write labels, and they cannot reach the head's disk.
        job = structs.replace(job, output=output, scan=structs.replace(job.scan, disk_budget_gb=0))
    bundle = Bundle(checked_recipes(job), file.parent)
    with TemporaryDirectory(prefix="edcap-dist-") as scratch:
        bundle.write(archive := Path(scratch, "job.zip"))
        runtime_env = {"working_dir": str(archive)} | ({"pip": bundle.pip} if bundle.pip else {})
        command = shlex.join(["python", LAUNCHER, "run", JOB_FILE, *flags])
        running = RayJobs(address).submit(file.stem, command, runtime_env, job.output)
    say(f"Submitted job {running.id}, with {', '.join(sorted(bundle.files)) or 'no other files'}.")
    if copy is not None and "--dry-run" not in flags:
        if copy.source is None:
            copy.save(job.output, Results())
        say(
            f"Its results come back to {copy.folder}. They have no labels, which need an output that all nodes share."
        )
    return running


def follow(running: RayJob, fence: str) -> tuple[str, int]:
    """Shows the log until the job ends, and returns its results and its exit code. An interrupt stops the job.

    Ray merges a job's two streams into one log, in which the results lie between two `fence` lines.
    """
    printed, fenced = [], False

    def show(line: str) -> None:
        nonlocal fenced
        if line == fence:
            fenced = not fenced
        elif fenced:
            printed.append(line)
        else:
            say(line.expandtabs())

    try:
        running.follow(show)
    except KeyboardInterrupt:
        say(f"Stopping job {running.id}. Submit it again to continue.")
        running.stop()
        raise
    return "\n".join(printed), running.exit_code()


def find(jobs: RayJobs, subject: str) -> RayJob:
    """The job with this id, or the latest with this name, file, output or copy of its output. Running ones go first."""
    listed, keys = jobs.listed(), {subject, subject.rstrip("/")}
    if subject.endswith(".toml"):
        keys.add(Path(subject).stem)
    elif not is_url(subject) and (source := Copy(subject).source):
        keys.add(source)
    found = [job for job in listed if keys & {job.id, job.name, job.output.rstrip("/")}]
    if len(running := [job for job in found if not job.has_ended]) > 1:
        raise InputError(
            f"Several such jobs are running. Give one's id: {', '.join(job.id for job in running)}."
        )
    if not found:
        hint = suggestion(subject, [job.id for job in listed[-10:]]) if listed else ""
        raise InputError(
            f"The cluster has no job of edcap-dist by the id, name or output {subject!r}. {hint}"
        )
    return (running or found)[-1]


def results_of(job: RayJob) -> Results:
    reader = job.jobs.submit(
        "edcap-dist-fetch", shlex.join(["python", "-m", results.__name__, job.output]), {}
    )
    try:
        reader.wait()
        reader.exit_code()
        return Results.from_log(reader.log())
    finally:
        reader.discard()
