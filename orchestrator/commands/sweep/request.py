"""A sweep about to be run, after every check that needs neither Ray nor a model."""

import importlib.util
import re
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.commands.sweep.space import MOST_TRIALS, Point, Space, describe_point
from orchestrator.data.cache import cache_path
from orchestrator.runtime.inheritance import with_inherited
from orchestrator.runtime.request import require_surroundings
from orchestrator.spec.errors import DataError, JobError, did_you_mean
from orchestrator.spec.goals import goal_of
from orchestrator.spec.job import Job
from orchestrator.spec.validity import why_invalid
from orchestrator.storage.sweep import SweepFolder
from orchestrator.tasks.prepare import preflight

SEARCHES = ("grid", "random", "optuna")
SET_PREFIX = "eval.sets."


@dataclass(frozen=True)
class Jobs:
    """It makes the job of each trial."""

    base: Job
    working_directory: Path
    """Relative paths in the space start here."""

    def at(self, point: Point, path: str) -> Job:
        with chdir(self.working_directory):
            return self.base.replace({"output.cache": cache_path(self.base), **point, "output.path": path})


@dataclass(frozen=True)
class SweepRequest:
    jobs: Jobs
    space: Space
    metric: str
    higher_is_better: bool
    search: str
    trials: int
    """As many as were asked for, which a small space may not have."""
    points: list[Point]
    """Those of all trials; none for a search that learns from results."""
    checked: list[Job]
    """Between them they have every listed value. The first has the first of each key."""
    asha: bool
    parallel: int | None
    seed: int
    address: str | None
    folder: SweepFolder


def checked_sweep_request(
    job: Job,
    given: Any,
    *,
    metric: str,
    trials: int | None,
    search: str | None,
    scheduler: str | None,
    parallel: int | None,
    seed: int,
    address: str | None,
) -> SweepRequest:
    for name, value, least in (("trials", trials, 1), ("parallel", parallel, 1), ("seed", seed, 0)):
        if value is not None and not (type(value) is int and least <= value < 2**31):
            raise JobError(f"{name} is {value!r}. Give a whole number from {least} up.")
    if scheduler not in (None, "asha"):
        raise JobError(f"there is no scheduler '{scheduler}'. Give 'asha', or none to let every trial finish.")
    metric = "eval." + re.sub("^eval[._/]", "", str(metric))
    require_surroundings(job)
    space = Space.of(given)
    folder = SweepFolder(job.output.path)
    jobs = Jobs(job, Path.cwd())
    if not search:
        search = "grid" if trials is None and space.size < float("inf") else "random"
    points = _points(space, search, trials, seed)
    checked = _checked_jobs(jobs, [*space.landmarks(), *points], asha=bool(scheduler))
    score = "loss" if metric.startswith(SET_PREFIX) else metric.removeprefix("eval.")
    goals = [goal_of(each, score, "metric") for each in checked]  # raises if a trial would have no such score
    _, higher = goals[0]
    if len({repr((each.resources.accelerator, each.resources.env, each.resources.pip)) for each in checked}) > 1:
        raise JobError("the space: all trials share resources.accelerator, env and pip. Set them in the job.")
    folder.refuse_if_foreign()
    count = trials or len(points)
    return SweepRequest(
        jobs, space, metric, higher, search, count, points, checked, bool(scheduler), parallel, seed, address, folder
    )


def _points(space: Space, search: str, trials: int | None, seed: int) -> list[Point]:
    if search not in SEARCHES:
        raise JobError(f"there is no search '{search}'. {did_you_mean(str(search), SEARCHES)}")
    if search == "grid" and space.size == float("inf"):
        raise JobError("a grid search needs a list for every key. List the values, or search at random.")
    if search == "grid" and trials not in (None, space.size):
        raise JobError(f"the grid has {space.size:,} trials, not {trials:,}. Leave trials out, or search at random.")
    if search != "grid" and trials is None:
        raise JobError(f"a {search} search needs a number of trials. Give trials.")
    if (trials or space.size) > MOST_TRIALS:
        raise JobError(f"a sweep may have {MOST_TRIALS:,} trials. Search at random, with fewer.")
    if search == "optuna" and not importlib.util.find_spec("optuna"):
        raise JobError("this search needs Optuna. Install it with: pip install 'finetune-orchestrator[optuna]'")
    if search == "optuna":
        return []
    if search == "random" and trials:
        return space.draws(trials, seed)
    return space.grid()


def _checked_jobs(jobs: Jobs, points: list[Point], asha: bool) -> list[Job]:
    checked = []
    read = set()
    for point in {repr(point): point for point in points}.values():
        try:
            job = with_inherited(jobs.at(point, jobs.base.output.path))
            reason = why_invalid(job, job.plan)
            if reason:
                raise JobError(reason)
            data = repr((job.task, job.data))
            if data not in read:
                read.add(data)
                preflight(job)
        except (JobError, DataError) as error:
            raise type(error)(f"the space, at {describe_point(point)}: {error}") from None
        if job.data.eval is None:
            raise JobError("a sweep compares trials by evaluation, so it needs data.eval. Give a file or a fraction.")
        if asha and not job.output.eval_every:
            raise JobError("ASHA stops trials by their evaluations during training. Set output.eval_every.")
        checked.append(job)
    return checked
