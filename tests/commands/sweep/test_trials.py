"""The book of a sweep's trials, across restarts, with made-up results."""

import math
from types import SimpleNamespace

import pytest
from ray import tune

from orchestrator import RunError, Sweep
from orchestrator.cluster.ray.tuner import Scored
from orchestrator.commands.sweep.request import checked_sweep_request
from orchestrator.commands.sweep.trials import Trials
from orchestrator.spec.events import ignore
from orchestrator.storage.sweep import Record

RATE = "train.learning_rate"


def started(job, space, **options):
    defaults = {"metric": "eval.loss", "seed": 0} | dict.fromkeys(
        ("trials", "search", "scheduler", "parallel", "address")
    )
    request = checked_sweep_request(job, space, **defaults | options)
    record = request.folder.record() or Record(kind="orchestrator sweep", metric=request.metric, identity={})
    return Trials(request, record, ignore)


def prune(trials, value_of):
    proposal = trials.propose()
    trials.hear(proposal, Scored(percent_done=25, value=value_of(proposal.point)))
    trials.conclude(proposal, lost=False)
    return proposal.point


def test_a_restart_takes_up_unfinished_and_failed_trials_and_asha_remembers_the_others(tiny_job):
    job, space = tiny_job(), {"train.seed": [1, 2, 3, 4]}
    trials = started(job, space)
    prune(trials, lambda _: 2.0)
    trials.conclude(trials.propose(), lost=True)
    trials.propose()
    assert list(Sweep(job.output.path).trials["status"]) == ["pruned", "failed", "unfinished"]
    with pytest.raises(RunError, match="has finished yet"):
        _ = Sweep(job.output.path).best

    trials = started(job, space)
    assert [proposal.point["train.seed"] for proposal in iter(trials.propose, None)] == [2, 3, 4]
    scheduler, newcomer = trials.asha(), SimpleNamespace(trial_id="new")
    scheduler.on_trial_add(None, newcomer)
    assert scheduler.on_trial_result(None, newcomer, {"percent_done": 25, "value": 3.0}) == "STOP"


def test_optuna_learns_from_the_trials_of_an_earlier_start(tiny_job):
    job = tiny_job({"adapter": "lora"})
    space = {RATE: tune.loguniform(1e-7, 1e-1), "adapter.targets": [["q_proj"], ["q_proj", "v_proj"]]}

    def distance(point):
        return abs(math.log10(point[RATE]) + 2)

    trials = started(job, space, search="optuna", trials=25)
    early = [prune(trials, distance) for _ in range(25)]
    trials = started(job, space, search="optuna", trials=35)
    late = [prune(trials, distance) for _ in range(10)]
    assert trials.propose() is None and len({point[RATE] for point in early + late}) == 35
    assert sum(map(distance, late)) < 0.5 * sum(map(distance, early[:10]))
