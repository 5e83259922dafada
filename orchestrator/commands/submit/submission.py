"""A job on a cluster, as the SDK shows it."""

import sys
import time
from contextlib import AbstractContextManager
from typing import Any, Literal

from orchestrator.commands.submit.job_log import JobLog
from orchestrator.data.rows import printable_lines
from orchestrator.spec.credentials import refuse_credentials
from orchestrator.spec.errors import JobError, OrchestratorError, RunError, StoppedError
from orchestrator.spec.secrets import Secrets

Status = Literal["pending", "running", "stopped", "failed", "finished"]

# These are keys in the metadata of Ray's job.
PATH_KEY = "orchestrator.path"
ENV_KEY = "orchestrator.env"

_STATUSES: dict[str, Status] = {"SUCCEEDED": "finished", "PENDING": "pending", "RUNNING": "running"}
_LOG_BYTES_A_SECOND = 2**17  # Ray gives the log only as a whole
_SECONDS_WITHOUT_CONTACT = 120


def checked_address(address: str) -> str:
    url = address if "://" in address else f"http://{address}"
    refuse_credentials(url)
    if not url.startswith(("http://", "https://")):
        raise JobError(f"{address} is no address of a Jobs API. Give the dashboard's, as in http://127.0.0.1:8265.")
    return url.rstrip("/")


def jobs_api(address: str) -> AbstractContextManager[Any]:
    from orchestrator.cluster.ray import jobs_api as client  # imports Ray

    return client.jobs_api(address)


class Submission:
    """A submitted job. It asks the cluster anew at each access.

    Args:
        name: The id that `submit` gave, or the job's `output.path` for its latest submission.
    """

    def __init__(self, name: str, address: str) -> None:
        self.address = checked_address(address)
        with jobs_api(self.address) as client:
            ours = [job for job in client.list_jobs() if PATH_KEY in (job.metadata or {})]
        ours.sort(key=lambda job: job.start_time or 0, reverse=True)
        named = [job for job in ours if name.rstrip("/") in (job.submission_id, job.metadata[PATH_KEY])]
        if not named:
            message = f"no job '{name}' was sent to {self.address} by 'orchestrator submit'."
            if ours:
                message += f" The latest are: {', '.join(job.submission_id for job in ours[:5])}."
            raise JobError(message)
        job = named[0]
        self.id: str = job.submission_id
        self.path: str = job.metadata[PATH_KEY]
        self._secrets = Secrets(job.metadata.get(ENV_KEY, "").split())

    def __repr__(self) -> str:
        return f"Submission({self.id!r}, {self.address!r})"

    @property
    def status(self) -> Status:
        return self._look()[0]

    @property
    def log(self) -> str:
        return self._look()[1].text

    @property
    def summary(self) -> dict[str, Any]:
        """`id`, `path`, `status` and `error`; once it has finished, all keys of the run's summary."""
        status, log = self._look()
        error = log.error and str(log.error)
        return {"id": self.id, "path": self.path, **(log.summary or {}), "status": status, "error": error}

    def wait(self, *, quiet: bool = False) -> None:
        """Shows the log until the job ends. Unless it has finished, raises the job's own error."""
        error = self._follow(quiet).error
        if error:
            raise error

    def stop(self) -> None:
        """Asks the run to stop after a checkpoint, and waits until it has."""
        status = self.status
        if status not in ("pending", "running"):
            raise JobError(f"{self.id} is not running; it is {status}.")
        with jobs_api(self.address) as client:
            client.stop_job(self.id)
        self._follow(quiet=True)

    def _follow(self, quiet: bool) -> JobLog:
        from orchestrator.cluster.ray.jobs_api import UnreachableError

        shown = 0
        heard_at = time.monotonic()
        while True:
            try:
                status, log = self._look()
            except UnreachableError as error:
                if time.monotonic() - heard_at > _SECONDS_WITHOUT_CONTACT:
                    raise RunError(f"{error} The job may be going on; its id is {self.id}.") from None
            else:
                if not quiet:
                    print(printable_lines(log.text[shown:]), end="", file=sys.stderr, flush=True)
                shown = len(log.text)
                heard_at = time.monotonic()
                if status not in ("pending", "running"):
                    return log
            time.sleep(1 + shown / _LOG_BYTES_A_SECOND)

    def _look(self) -> tuple[Status, JobLog]:
        with jobs_api(self.address) as client:
            job = client.get_job_info(self.id)  # first, so that the log of a job that has ended is whole
            log = JobLog.of(self._secrets.hidden_in(client.get_job_logs(self.id)))
        if job.status in _STATUSES or log.summary:
            return _STATUSES.get(job.status, "finished"), log
        error = log.error or self._silent_end(job)
        return "stopped" if isinstance(error, StoppedError) else "failed", log._replace(error=error)

    def _silent_end(self, job: Any) -> OrchestratorError:
        if job.status == "STOPPED":
            return StoppedError("on request. Submitted again, the job resumes from its last checkpoint.")
        last_words = self._secrets.hidden_in("\n".join((job.message or "").strip().splitlines()[-5:]))
        if job.error_type == "RUNTIME_ENV_SETUP_FAILURE":
            return JobError(f"the cluster could not set the job up. Check resources.pip. Ray says:\n{last_words}")
        if job.driver_exit_code == 127 or "ModuleNotFoundError" in last_words:
            return JobError(
                "the cluster's 'python' is missing, or lacks a library. Install the dependencies on every node, and "
                f"start Ray with their environment activated. Ray says:\n{last_words}"
            )
        cause = f"with status {job.driver_exit_code}" if job.driver_exit_code else f"({last_words})"
        return RunError(f"the job's process ended {cause}. Submitted again, it resumes from its last checkpoint.")
