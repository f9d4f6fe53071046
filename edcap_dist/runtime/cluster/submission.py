"""Jobs on a cluster, through Ray's Jobs API, which works across versions of Ray and Python."""

import logging
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ray.exceptions import RayError
from ray.job_submission import JobDetails, JobStatus, JobSubmissionClient

from edcap_dist.core.errors import InputError, RunError
from edcap_dist.runtime.cluster import shipping
from edcap_dist.runtime.cluster.connection import environment

# The keys of a job's metadata. Ray's dashboard shows the first as the job's name.
_NAME, _OUTPUT = "job_name", "edcap_dist_output"
_POLL_SECONDS = 0.3
# Each look fetches the whole log, so a long one is asked for less often.
_PAUSES_A_LOOK, _LONGEST_PAUSE = 10, 10.0
# Ray would kill a job after 3 s, which may be too soon to record its last shards and unlock its store.
_STOP_SECONDS = 30


class RayJobs:
    """The jobs of one cluster."""

    def __init__(self, address: str | None) -> None:
        """Without an address, Ray looks at RAY_API_SERVER_ADDRESS, RAY_ADDRESS and this machine."""
        if address == "local" or "@" in (address or ""):
            raise InputError(
                "--address is that of a running cluster here, such as http://127.0.0.1:8265, with no password "
                "in it. For a private Ray on this machine, use `edcap-dist run --address local`."
            )
        for name in ("ray", "ray.dashboard.modules.dashboard_sdk", "ray.dashboard.modules.job.sdk"):
            logging.getLogger(name).setLevel(logging.WARNING)
        # Ray lets its variables override an address that is given, which could send data to another cluster.
        chosen = {"RAY_API_SERVER_ADDRESS": address} if address else {}
        with _asking("reach the cluster"), environment(chosen):
            self.client = JobSubmissionClient(address)

    def submit(
        self, name: str, command: str, runtime_env: dict[str, Any], output: str | None = None
    ) -> "RayJob":
        """Starts the command, with this package in its environment and none of this process's variables."""
        variables = {"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(_STOP_SECONDS)}}
        stem = re.sub(r"[^A-Za-z0-9]+", "-", name)[:40].strip("-") or "job"
        with _asking("submit the job"):
            identifier = self.client.submit_job(
                # With exec, the exit code and the signal to stop are the command's own, not a shell's.
                entrypoint=f"exec {command}",
                submission_id=f"{stem}-{secrets.token_hex(4)}",
                runtime_env=shipping.with_package(runtime_env | variables),
                metadata={_NAME: name} | ({_OUTPUT: output} if output else {}),
            )
            return RayJob(self, self.client.get_job_info(identifier))

    def listed(self) -> list["RayJob"]:
        """Those that `edcap-dist submit` has started, the oldest first."""
        with _asking("list the cluster's jobs"):
            ours = [each for each in self.client.list_jobs() if _OUTPUT in (each.metadata or {})]
        return [RayJob(self, each) for each in sorted(ours, key=lambda each: each.start_time or 0)]


class RayJob:
    """One job, as it was when last looked at."""

    def __init__(self, jobs: RayJobs, details: JobDetails) -> None:
        self.jobs, self._client, self._details, about = jobs, jobs.client, details, details.metadata or {}
        self.id, self.name, self.output = str(details.submission_id), about[_NAME], about.get(_OUTPUT, "")

    @property
    def has_ended(self) -> bool:
        return self._details.status.is_terminal()

    @property
    def state(self) -> str:
        """Ray's own word: pending, running, stopped, succeeded or failed."""
        return self._details.status.value.lower()

    @property
    def seconds(self) -> float:
        """Since it was submitted, and until it ended."""
        now = 1000 * time.time()
        return max(0, (self._details.end_time or now) - (self._details.start_time or now)) / 1000

    def exit_code(self) -> int:
        """As a shell would give it. Raises KeyboardInterrupt for a job that someone stopped."""
        if self._details.status == JobStatus.STOPPED:
            raise KeyboardInterrupt
        if (code := self._details.driver_exit_code) is not None:
            return code if code >= 0 else 128 - code
        if "runtime_env setup failed" in (message := self._details.message or ""):
            raise shipping.setup_failure(message)
        raise RunError(f"Ray could not run job {self.id} to its end: {message}")

    def log(self) -> str:
        with _asking(f"read the log of job {self.id}"):
            return self._client.get_job_logs(self.id)

    def follow(self, show: Callable[[str], None]) -> None:
        """Shows each line of the log as it comes, until the job ends. Ray's own stream ends four seconds late."""
        shown = 0
        with _asking(f"follow job {self.id}, which may still be running"):
            while True:
                began, self._details = time.monotonic(), self._client.get_job_info(self.id)
                *lines, begun = self._client.get_job_logs(self.id).split("\n")
                if self.has_ended and begun:
                    lines.append(begun)
                for line in lines[shown:]:
                    show(line)
                if self.has_ended:
                    return
                shown = max(shown, len(lines))
                time.sleep(
                    max(_POLL_SECONDS, min(_PAUSES_A_LOOK * (time.monotonic() - began), _LONGEST_PAUSE))
                )

    def wait(self) -> None:
        with _asking(f"wait for job {self.id}"):
            while not self.has_ended:
                time.sleep(_POLL_SECONDS)
                self._details = self._client.get_job_info(self.id)

    def stop(self) -> None:
        """Returns once the job has ended."""
        with _asking(f"stop job {self.id}"):
            self._client.stop_job(self.id)
        self.wait()

    def discard(self) -> None:
        """Takes it off the cluster's list, if that is allowed."""
        with suppress(OSError, RuntimeError):
            if not self.has_ended:
                self.stop()
            self._client.delete_job(self.id)


@contextmanager
def _asking(purpose: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ValueError, RayError) as error:
        raise RunError(f"Could not {purpose}: {error}") from error
