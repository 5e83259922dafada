"""Tell whether a run is running, stopped, failed, finished or dead."""

import argparse

from orchestrator.cli.shared import Outcome
from orchestrator.commands.submit.submission import Submission
from orchestrator.data.rows import printable_lines
from orchestrator.report.search import describe_sweep
from orchestrator.report.summary import describe_run, describe_submission
from orchestrator.storage.run import Run
from orchestrator.storage.sweep import Sweep, run_or_sweep


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the folder of a run, or of a sweep; with --address, a job's id")
    parser.add_argument("--address", metavar="URL", help="the cluster that the job was submitted to")


def execute(arguments: argparse.Namespace) -> Outcome:
    return show(opened(arguments.run, arguments.address))


def opened(path: str, address: str | None = None) -> Run | Sweep | Submission:
    if address is not None:
        return Submission(path, address)
    return run_or_sweep(path)


def show(run: Run | Sweep | Submission) -> Outcome:
    if isinstance(run, Submission):
        print(describe_submission(run))
    else:
        print(describe_run(run) if isinstance(run, Run) else printable_lines(describe_sweep(run)))
    return Outcome({"path": run.path, **run.summary})
