"""`check`: what a job would learn from, found by encoding its data exactly as a run does."""

from orchestrator.spec.errors import JobError
from orchestrator.spec.events import Event, Listener, Notice
from orchestrator.spec.findings import Findings
from orchestrator.spec.job import Job
from orchestrator.tasks.findings import findings_of
from orchestrator.tasks.prepare import preflight, prepare_for_training, with_keys_from_data


def check(job: Job, emit: Listener, examples: int = 3) -> Findings:
    """`emit` hears of progress; notices go into the findings. `examples` are shown, of each source."""
    if examples < 0:
        raise JobError(f"cannot show {examples} examples. Give 0 or more.")
    notices: list[Notice] = []

    def listen(event: Event) -> None:
        if isinstance(event, Notice):
            notices.append(event)
        else:
            emit(event)

    preflight(job)
    job, prepared = prepare_for_training(with_keys_from_data(job, listen), listen)
    if job.adapter and (job.adapter.path or job.adapter.also_train or job.model.new_tokens):
        from orchestrator.models.loading import weightless_model

        weightless_model(job.replace({"train.precision": "fp32"}), listen)
    return findings_of(job, prepared, examples).model_copy(update={"notices": notices})
