"""Whole runs without Ray, whose events a test can hear."""

from orchestrator import Run
from orchestrator.runtime.context import verb_context
from orchestrator.runtime.request import checked_request
from orchestrator.runtime.run import run_job
from orchestrator.spec.events import ignore


def run_in_process(job, on_event=ignore, from_run=None, launcher=None):
    with verb_context(job.resources.env, job.output.path) as context:
        context.listeners.append(on_event)
        run_job(checked_request(job, None, False, from_run), context, launcher)
    return Run(job.output.path)
