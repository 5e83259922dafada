"""The commands that start training or look after it: run, tune, sweep, submit, status and stop."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from orchestrator import api
from orchestrator.cli.command import Command, Outcome, add_address_argument, add_job_arguments, load_job
from orchestrator.commands.submit.submission import Submission
from orchestrator.report.search import describe_sweep, describe_tuning
from orchestrator.report.summary import describe_run, describe_submission
from orchestrator.spec.errors import JobError, StoppedError
from orchestrator.spec.tuning import DEFAULT_BUDGET
from orchestrator.spec.yaml_text import parse, read_mapping
from orchestrator.storage.run import Run
from orchestrator.storage.sweep import Sweep, run_or_sweep

_SWEEP_OPTIONS = ("metric", "trials", "search", "scheduler", "parallel", "seed", "address")


class RunCommand(Command):
    """Plan, train, evaluate and save. Run it again to resume."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_job_arguments(parser)
        add_address_argument(parser, fallback="a private Ray")
        parser.add_argument("--no-ray", action="store_true", help="run one worker in this process")
        parser.add_argument("--profile", action="store_true", help="write a torch profiler trace of a few steps")
        _add_start_arguments(parser)

    def execute(self, arguments: Namespace) -> Outcome:
        run = api.run(
            load_job(arguments),
            address=arguments.address,
            ray=not arguments.no_ray,
            from_run=arguments.from_run,
            tune=_tune_option(arguments),
            profile=arguments.profile,
        )
        print(f"\n{describe_run(run, watched=True)}")
        return Outcome({"path": run.path, **run.summary})


class TuneCommand(Command):
    """Measure candidate plans with Ray Tune, and keep the fastest that fits."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_job_arguments(parser)
        add_address_argument(parser, fallback="a private Ray")
        parser.add_argument(
            "--budget", default=DEFAULT_BUDGET, metavar="TIME", help="the time for all trials; default: %(default)s"
        )

    def execute(self, arguments: Namespace) -> Outcome:
        tuning = api.tune(load_job(arguments), address=arguments.address, budget=arguments.budget)
        print(f"\n{describe_tuning(tuning)}")
        return Outcome(tuning.model_dump())


class SweepCommand(Command):
    """Search hyperparameters, such as learning rate and rank, with Ray Tune. Run it again to resume."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_job_arguments(parser)
        add_address_argument(parser, fallback="a private Ray")
        parser.add_argument("--space", required=True, help="a YAML file, or YAML such as '{adapter.rank: [8, 16]}'")
        parser.add_argument("--metric", default="eval.loss", help="eval.SCORE or eval.sets.NAME; default: %(default)s")
        parser.add_argument("--trials", type=int, metavar="N", help="default: the whole grid")
        parser.add_argument("--search", help="grid, random or optuna; default: random if --trials is given")
        parser.add_argument("--scheduler", help="asha stops the worse trials early")
        parser.add_argument("--parallel", type=int, metavar="N", help="at most so many trials at once")
        parser.add_argument("--seed", type=int, default=0, help="the seed of the search; default: %(default)s")

    def execute(self, arguments: Namespace) -> Outcome:
        job = load_job(arguments)
        if arguments.space.lstrip().startswith("{"):
            space = parse(arguments.space, "--space")
        else:
            space = read_mapping(Path(arguments.space), "space")
        sweep = api.sweep(job, space, **{name: getattr(arguments, name) for name in _SWEEP_OPTIONS})
        print()
        return _show_status(sweep)


class SubmitCommand(Command):
    """Send a job, its small files and this package to a Ray cluster, and follow it."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_job_arguments(parser)
        parser.add_argument(
            "--address", metavar="URL", required=True, help="the cluster's dashboard, as in http://127.0.0.1:8265"
        )
        parser.add_argument("--detach", action="store_true", help="return once the cluster has the job")
        _add_start_arguments(parser)

    def execute(self, arguments: Namespace) -> Outcome:
        job = load_job(arguments)
        tune = _tune_option(arguments)
        submission = api.submit(job, arguments.address, detach=True, from_run=arguments.from_run, tune=tune)
        target = shlex.join([submission.id, "--address", submission.address])
        print(f"Submitted as {submission.id}. To look in: orchestrator status {target}", flush=True)
        try:
            if not arguments.detach:
                submission.wait()
        except KeyboardInterrupt:
            message = f"following the log; the job goes on. To stop it: orchestrator stop {target}"
            raise StoppedError(message) from None
        return Outcome(submission.summary)


class StatusCommand(Command):
    """Tell whether a run is running, stopped, failed, finished or dead."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        _add_target_arguments(parser)

    def execute(self, arguments: Namespace) -> Outcome:
        return _show_status(_open_target(arguments))


class StopCommand(Command):
    """Stop a run after a checkpoint, and wait until it has."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        _add_target_arguments(parser)

    def execute(self, arguments: Namespace) -> Outcome:
        target = _open_target(arguments)
        if target.status == "running":
            print("Asking the run to stop after a checkpoint…", flush=True)
        target.stop()
        return _show_status(target)


def _add_start_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--from", dest="from_run", metavar="RUN[@step]", help="train on from another run's checkpoint")
    parser.add_argument("--tune", action="store_true", help="first measure plans, unless that has been done")
    parser.add_argument("--budget", metavar="TIME", help=f"the time for --tune; default: {DEFAULT_BUDGET}")


def _tune_option(arguments: Namespace) -> bool | str:
    """Joins `--tune` and `--budget` into the SDK's `tune`, which is a flag or a budget."""
    if arguments.budget is None:
        return arguments.tune
    if not arguments.tune:
        raise JobError("--budget is the time for tuning. Add --tune, or remove it.")
    return arguments.budget


def _add_target_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the folder of a run, or of a sweep; with --address, a job's id")
    parser.add_argument("--address", metavar="URL", help="the cluster that the job was submitted to")


def _open_target(arguments: Namespace) -> Run | Sweep | Submission:
    if arguments.address is not None:
        return Submission(arguments.run, arguments.address)
    return run_or_sweep(arguments.run)


def _show_status(target: Run | Sweep | Submission) -> Outcome:
    if isinstance(target, Submission):
        print(describe_submission(target))
    elif isinstance(target, Sweep):
        print(describe_sweep(target))
    else:
        print(describe_run(target))
    return Outcome({"path": target.path, **target.summary})
