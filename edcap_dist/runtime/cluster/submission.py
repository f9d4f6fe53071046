"""A job on a cluster, through Ray's Jobs API."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ray.exceptions import RayError
from ray.job_submission import JobDetails, JobStatus, JobSubmissionClient

from edcap_dist.core.errors import InputError, RunError
from edcap_dist.runtime.cluster import internals
from edcap_dist.runtime.cluster.connection import environment

LARGEST_UPLOAD = internals.largest_upload()
_POLL_SECONDS = 0.3
# Each look fetches the whole log, so a long one is asked for less often.
_PAUSES_A_LOOK, _LONGEST_PAUSE = 10, 10.0
# Ray would kill a job after 3 s, which may be too soon to record its last shards and unlock its store.
_STOP_SECONDS = 30


class RayJob:
    def __init__(self, address: str | None, archive: Path, command: str) -> None:
        """Starts the command in a folder made from the archive. No part of this environment goes with it.

        Without an address, Ray looks at RAY_API_SERVER_ADDRESS, RAY_ADDRESS and this machine.
        """
        if address == "local" or "@" in (address or ""):
            raise InputError(
                "submit takes the address of a running cluster, such as http://127.0.0.1:8265, with no password "
                "in it. For a private Ray on this machine, use `edcap-dist run --address local`."
            )
        for client in ("dashboard_sdk", "job.sdk"):
            logging.getLogger(f"ray.dashboard.modules.{client}").setLevel(logging.WARNING)
        # Ray lets its variables override an address that is given, which could send data to another cluster.
        chosen = {"RAY_API_SERVER_ADDRESS": address} if address else {}
        with _asking("submit the job"), environment(chosen):
            self._client = JobSubmissionClient(address)
            settings = {
                "working_dir": str(archive),
                "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(_STOP_SECONDS)},
            }
            # With exec, the exit code and the signal to stop are the command's own, not a shell's.
            self.id = self._client.submit_job(entrypoint=f"exec {command}", runtime_env=settings)

    def follow(self, show: Callable[[str], None]) -> JobDetails:
        """Shows each line of the log as it comes, until the job ends. Ray's own stream ends four seconds late."""
        shown = 0
        with _asking(f"follow job {self.id}, which may still be running"):
            while True:
                began, details = time.monotonic(), self._client.get_job_info(self.id)
                *lines, begun = self._client.get_job_logs(self.id).split("\n")
                if (ended := details.status.is_terminal()) and begun:
                    lines.append(begun)
                for line in lines[shown:]:
                    show(line)
                if ended:
                    return details
                shown = max(shown, len(lines))
                time.sleep(
                    max(_POLL_SECONDS, min(_PAUSES_A_LOOK * (time.monotonic() - began), _LONGEST_PAUSE))
                )

    def stop(self) -> None:
        """Returns once the job has ended."""
        with _asking(f"stop job {self.id}"):
            self._client.stop_job(self.id)
            while not self._client.get_job_status(self.id).is_terminal():
                time.sleep(_POLL_SECONDS)


def exit_code(details: JobDetails) -> int:
    """As a shell would give it. Raises KeyboardInterrupt for a job that someone stopped."""
    if details.status == JobStatus.STOPPED:
        raise KeyboardInterrupt
    if (code := details.driver_exit_code) is None:
        raise RunError(f"Ray could not run job {details.submission_id} to its end: {details.message}")
    return code if code >= 0 else 128 - code


@contextmanager
def _asking(purpose: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ValueError, RayError) as error:
        raise RunError(f"Could not {purpose}: {error}") from error
