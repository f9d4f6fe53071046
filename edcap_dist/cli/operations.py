"""The commands that look after work under way: `status`, `stop` and `fetch`, for a job or for a store."""

import os
import re
from argparse import Namespace
from typing import TYPE_CHECKING, Any

from edcap_dist.core.errors import InputError, RunError
from edcap_dist.core.values import json_lines
from edcap_dist.job.results import Copy, Results
from edcap_dist.report.formatting import literal
from edcap_dist.report.progress import PROGRESS_LINE, duration, say
from edcap_dist.store import outputs
from edcap_dist.store.locations import Location, is_url, lease, store_path

if TYPE_CHECKING:
    from edcap_dist.runtime.cluster.submission import RayJob, RayJobs


def status(arguments: Namespace) -> tuple[str, int]:
    if arguments.subject is None:
        records = [_about(job) for job in _jobs(arguments).listed()]
        lines = [f"{each['job']}  {_state(each)}  {each['output']}" for each in records]
        text = "\n".join(map(literal, lines or ["There are no jobs."]))
        return json_lines(records) if arguments.json else text, 0
    record = _of_store(store) if (store := _store(arguments)) else _of_job(_job(arguments))
    if arguments.json:
        return json_lines([record]), 0
    shown = {key: record.get(key) for key in ("job", "output")} | {"state": _state(record)}
    shown |= {key: record.get(key) for key in ("driver", "progress", "error")}
    pairs = [(key, value) for key, value in shown.items() if value]
    pairs += [("model", f"{each['model']}: {each['summary']}") for each in record.get("models", ())]
    return "\n".join(f"{key:10}{literal(value)}" for key, value in pairs), 0


def stop(arguments: Namespace) -> tuple[str, int]:
    if store := _store(arguments):
        if folder := outputs.held_folder(store):
            say(f"Stopping the run that writes to {store}.")
            lease.stop_holder(folder)
            return "Stopped. Its finished work is kept, and the same command continues it.", 0
        return f"No run is writing to {literal(str(store))}.", 0
    job = _job(arguments)
    if job.has_ended:
        return f"Job {job.id} had already {job.state}.", 0
    job.stop()
    return f"Job {job.id} has {job.state}. Submitting it again continues it.", 0


def fetch(arguments: Namespace) -> tuple[str, int]:
    if store := _store(arguments):
        copy = _copy(arguments, store.name)
        copy.require_free_for(str(store))
        say(copy.save(str(store), Results.of(store)))
        return "", 0
    from edcap_dist.job import remote

    job = _job(arguments)
    copy = _copy(arguments, job.id)
    copy.require_free_for(job.output)
    say(copy.save(job.output, remote.results_of(job)))
    if job.state != "succeeded":
        say(f"Job {job.id} is marked as {job.state}, so these may not be all of its results.")
    return "", 0


def _source(subject: str) -> str | None:
    """The output that was fetched into the subject, which then stands for it."""
    return Copy(subject).source if os.path.isdir(subject) else None


def _copy(arguments: Namespace, name: str) -> Copy:
    return Copy(arguments.output or (arguments.subject if _source(arguments.subject) else name))


def _store(arguments: Namespace) -> Location | None:
    """The subject, if it is a store or an output to look at directly. With an address, the cluster is asked."""
    subject = _source(arguments.subject) or arguments.subject
    if arguments.dashboard is None and (is_url(subject) or os.path.isdir(subject)):
        return store_path(subject)
    return None


def _jobs(arguments: Namespace) -> "RayJobs":
    # Imported here, so that looking at a store does not wait for Ray.
    from edcap_dist.runtime.cluster.submission import RayJobs

    try:
        return RayJobs(arguments.dashboard)
    except RunError as error:
        if arguments.subject is None or arguments.dashboard is not None or _source(arguments.subject):
            raise
        raise RunError(
            f"There is no folder {arguments.subject}, so it was taken for a job. {error}"
        ) from error


def _job(arguments: Namespace) -> "RayJob":
    from edcap_dist.job import remote

    return remote.find(_jobs(arguments), arguments.subject)


def _about(job: "RayJob") -> dict[str, Any]:
    record = {
        "job": job.id,
        "name": job.name,
        "output": job.output,
        "state": job.state,
        "seconds": job.seconds,
    }
    if job.state in ("succeeded", "failed"):
        try:
            return record | {"exit_code": job.exit_code()}
        except RunError as error:
            return record | {"error": str(error)}
    return record


def _of_job(job: "RayJob") -> dict[str, Any]:
    record, log = _about(job), job.log()
    for key, pattern in (("progress", PROGRESS_LINE), ("error", r"(?<=^edcap-dist: ).*")):
        if found := re.findall(pattern, log, re.MULTILINE):
            record[key] = found[-1]
    return record


def _of_store(path: Location) -> dict[str, Any]:
    from edcap_dist.audit.run import stored_reports

    holder = lease.holder_of(folder) if (folder := outputs.held_folder(path)) else None
    try:
        reports, _ = stored_reports(path, verify=False)
    except InputError:
        if holder is None:
            raise
        reports = []  # A job may be training, and have no store yet.
    models = [
        {
            "model": each.name,
            "summary": str(each.progress or "Finished."),
            "progress": each.to_dict().get("progress"),
        }
        for each in reports
    ]
    if holder:
        about = {"state": "running", "driver": holder.name, "progress": holder.progress}
    elif any(each.progress for each in reports):
        about = {"state": "stopped"}
    else:
        # A job has other steps than its scan.
        about = {"state": "finished" if outputs.store_at(path) == path else "not running"}
    return {"output": str(path)} | about | {"models": models}


def _state(record: dict[str, Any]) -> str:
    state, code = record["state"], record.get("exit_code")
    if "seconds" in record:
        state += f" {'for' if state in ('pending', 'running') else 'after'} {duration(record['seconds'])}"
    return state + (", at the gate" if code == 1 else f", with exit code {code}" if code else "")
