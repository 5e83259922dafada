"""Stores what a run is, before its first attempt."""

import hashlib
import json

from orchestrator.data.resolved import ResolvedJob
from orchestrator.models.loading import weightless_model
from orchestrator.runtime.disk_space import require_room
from orchestrator.runtime.identity import identify, refuse_other_job
from orchestrator.runtime.inheritance import how_start_was_trained
from orchestrator.runtime.inputs import Inputs
from orchestrator.runtime.request import Request
from orchestrator.runtime.resolve import noting
from orchestrator.spec.errors import JobError
from orchestrator.spec.events import Listener, Notice, ignore
from orchestrator.spec.job import Job
from orchestrator.spec.secrets import Secrets
from orchestrator.storage.run_folder import RunFolder, Summary
from orchestrator.tasks.findings import findings_of
from orchestrator.tasks.prepare import Prepared


def open_run(resolved: ResolvedJob, prepared: Prepared, request: Request, emit: Listener) -> Summary:
    """Stores what the run is, once it is known to be the folder's own. Gives what is known of it so far."""
    job, folder, origin = resolved.job, request.folder, request.origin
    identity = identify(job, resolved.encoded, origin)
    summary = Summary(status="stopped")
    steps = job.train.total_steps(len(resolved.sizes))
    if origin and origin.step >= steps:
        raise JobError(
            f"--from: {origin.run} is at step {origin.step}, and this job ends at step {steps}. "
            "Steps count on from there, so raise train.steps or train.epochs."
        )
    if origin and not folder.has_trained():
        _refuse_added_rows(job, RunFolder(origin.run))
    if folder.has_trained():
        refuse_other_job(job, folder, identity)
        summary = folder.summary()
        for name in folder.changed_code(job):
            emit(Notice(message=f"{name} has changed since the run began. It goes on with the new code.", warning=True))
        stored = folder.identity()
        if stored and stored.eval_data != identity.eval_data:
            _mark_earlier_evaluations(summary, stored.eval_data, identity.eval_data, emit)
    findings = findings_of(job, prepared)
    model = weightless_model(job, noting(findings.notices, ignore))  # the workers show these when they load it
    _warn_of_other_form(job, identity.prompt_form, noting(findings.notices, emit))
    require_room(job, model, folder, emit)
    summary.findings = Secrets(job.resources.env).hidden_in_fields(findings).model_dump(exclude={"shown_examples"})
    if folder.has_trained():
        summary.write(folder.summary_file)  # with its marks, which a later start could no longer tell are due
    identity.write(folder.identity_file)
    folder.write_job(job)
    Inputs(folder).keep(prepared)
    if origin and not folder.has_trained():
        folder.write_metrics(line for line in RunFolder(origin.run).metrics() if line["step"] <= origin.step)
    return summary


def _refuse_added_rows(job: Job, origin: RunFolder) -> None:
    """Whether the model needs more rows is known only once the data is encoded."""
    if job.model.config.get("vocab_size") != origin.job().model.config.get("vocab_size"):
        key = "adapter.path" if job.adapter else "model.path"
        raise JobError(
            f"--from: this data has tokens past the embeddings, and {origin.location} has no rows for them. "
            f"To start from its weights and add those rows, set {key} to {origin.model} instead."
        )


def _warn_of_other_form(job: Job, form: str, emit: Listener) -> None:
    start = how_start_was_trained(job)
    wording = {"plain": "bare", "chat": "as chats", "alpaca": "in Alpaca's wording"}
    if start and start.prompt_form not in ("plain", form) and "chat_template" in job.task.data_keys:
        message = (
            f"The run that this one starts from had its prompts {wording[start.prompt_form]}, and this one has them "
            f"{wording[form]}. To keep that form, give the rows the same layout and template."
        )
        emit(Notice(message=message, warning=True))


def _mark_earlier_evaluations(summary: Summary, old: dict[str, str], new: dict[str, str], emit: Listener) -> None:
    """They are kept, with their best checkpoint, but cannot be compared with those to come."""
    old_data, new_data = (
        hashlib.sha256(json.dumps(sets, sort_keys=True).encode()).hexdigest()[:8] for sets in (old, new)
    )
    summary.evaluations = [evaluation.after_change(old_data, new_data) for evaluation in summary.evaluations]
    if summary.eval_before:
        summary.eval_before = summary.eval_before.after_change(old_data, new_data)
    if old:
        message = "The evaluation data has changed. Earlier scores and their best checkpoint are kept, and marked."
        emit(Notice(message=message, warning=True))
