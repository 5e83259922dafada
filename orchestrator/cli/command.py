"""The base of a command, and the arguments that several commands share."""

import sys
from abc import ABC, abstractmethod
from argparse import ArgumentParser, Namespace
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from rich.console import Console

from orchestrator.spec.job import Job
from orchestrator.spec.overrides import from_arguments


class Outcome(NamedTuple):
    result: dict[str, Any]
    """What `--json` prints."""
    exit_status: int = 0


class Command(ABC):
    """One verb of the command line. A subclass's docstring is its help text."""

    def add_arguments(self, parser: ArgumentParser) -> None:  # noqa: B027
        """Adds the command's own arguments, if it has any. Every command gets `--json` besides."""

    @abstractmethod
    def execute(self, arguments: Namespace) -> Outcome:
        """Runs the command. Under `--json`, whatever it prints is sent to standard error."""


def spinner(title: str) -> AbstractContextManager[object]:
    """Shows a spinner on a terminal, for a command that has no progress to report."""
    if not sys.stderr.isatty():
        return nullcontext()
    return Console(stderr=True).status(title)


def add_job_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB", help="the job file")
    parser.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="such as train.steps=100")


def load_job(arguments: Namespace) -> Job:
    return Job.load(arguments.job, from_arguments(arguments.overrides, Job))


def add_address_argument(parser: ArgumentParser, *, fallback: str) -> None:
    parser.add_argument("--address", help=f"a Ray cluster's host:port; default: the one this runs in, or {fallback}")
