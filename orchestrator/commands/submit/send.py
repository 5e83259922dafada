"""`submit`: check the job here, and start `orchestrator run` on the cluster."""

import shlex
import tempfile
import uuid
from pathlib import Path
from typing import Any

from orchestrator.commands.submit.bundle import JOB_FILE, Bundle
from orchestrator.commands.submit.submission import ENV_KEY, PATH_KEY, Submission, checked_address, jobs_api
from orchestrator.data.cache import cache_path
from orchestrator.runtime.request import checked_budget
from orchestrator.spec.errors import DataError, JobError
from orchestrator.spec.events import Listener, Notice, Phase
from orchestrator.spec.job import Job
from orchestrator.spec.paths import anchor, is_uri
from orchestrator.spec.secrets import values_of
from orchestrator.spec.validity import why_invalid
from orchestrator.storage.retry import describe
from orchestrator.tasks.prepare import preflight_keys

# Ray kills a job 3 s after telling it to stop, which is no time for a checkpoint.
_TIME_TO_STOP = {"RAY_JOB_STOP_WAIT_TIME_S": "3600"}


def send(job: Job, address: str, from_run: str | None, tune_budget: str | None, emit: Listener) -> Submission:
    address = checked_address(address)
    variables = values_of(job.resources.env)
    command = _command(from_run, tune_budget)
    _check(job)
    bundle = Bundle(job)
    for sentence in bundle.left_behind:
        emit(Notice(message=sentence, warning=True))
    if not is_uri(job.output.path):
        emit(Notice(message=f"The run folder, {job.output.path}, will be on the cluster's own storage."))
    with tempfile.TemporaryDirectory() as scratch, jobs_api(address) as client:
        emit(Phase(title=f"Sending the job with {len(bundle.names)} file(s) of yours"))
        archive = Path(scratch, "job.zip")
        try:
            bundle.write(archive)
        except OSError as error:
            raise DataError(f"cannot pack {error.filename or 'the job'}: {describe(error)}. Check access.") from None
        runtime_env: dict[str, Any] = {"working_dir": str(archive), "env_vars": _TIME_TO_STOP | variables}
        runtime_env["config"] = {"eager_install": False}  # a node gets the files when the run first asks it to
        if job.resources.pip:
            runtime_env["pip"] = job.resources.pip
        name = client.submit_job(
            entrypoint=command,
            submission_id=f"orchestrator-{uuid.uuid4().hex[:8]}",
            runtime_env=runtime_env,
            metadata={PATH_KEY: job.output.path, ENV_KEY: " ".join(variables)},
        )
    return Submission(name, address)


def _command(from_run: str | None, tune_budget: str | None) -> str:
    words = ["python", "-m", "orchestrator", "run", JOB_FILE, "--json"]
    if from_run:
        words.append(f"--from={anchor(from_run, Path.cwd())}")
    if tune_budget is not None:
        checked_budget(tune_budget)
        words += ["--tune", f"--budget={tune_budget}"]
    return f"exec {shlex.join(words)}"  # so that no shell is there to end before the checkpoint does


def _check(job: Job) -> None:
    reason = why_invalid(job, job.plan)
    if reason:
        raise JobError(reason)
    cache_path(job)
    if job.imports and job.resources.pip:  # they may need those packages, so they are only read here
        for code in job.imports:
            _ = code.text
    else:
        preflight_keys(job)
