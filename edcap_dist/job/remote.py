"""Runs a job on a cluster's head node, as a Ray job."""

import shlex
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import structs

from edcap_dist.core.errors import InputError
from edcap_dist.job.bundle import JOB_FILE, Bundle
from edcap_dist.job.definition import Job, build_recipes
from edcap_dist.report.progress import say
from edcap_dist.runtime.cluster.submission import LARGEST_UPLOAD, RayJob, exit_code
from edcap_dist.store.locations import is_url, store_path


def submit(job: Job, folder: Path, address: str | None, flags: list[str]) -> RayJob:
    """`job.output` is as the user wrote it, and the other paths are absolute. `flags` are those of `run`."""
    sources = [entry.file or entry.estimator for entry in job.models.values()]
    sources += [entry.data for entry in job.attacks.values()] + [job.grid, job.gate.baseline]
    for name in filter(is_url, [job.output, job.data, *filter(None, sources)]):
        store_path(name)  # Refuses a URL with credentials before Ray gets it.
    if not is_url(job.output) and not job.output.startswith(("/", "~")):
        raise InputError(
            f"The output {job.output!r} would be lost in the job's temporary folder on the cluster. "
            "Give an s3:// URL, or an absolute path on a disk that all nodes share, in the job file or with -o."
        )
    build_recipes(job)
    bundle = Bundle(
        structs.replace(job, cluster=structs.replace(job.cluster, address="auto")), folder, LARGEST_UPLOAD
    )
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
