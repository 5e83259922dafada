"""Spaces, and all that is refused before any trial."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ray import tune

import orchestrator
from orchestrator import OrchestratorError
from orchestrator.cli.main import main
from orchestrator.commands.sweep.space import Space
from tests.support.command import job_file

RATE = "train.learning_rate"


@pytest.mark.parametrize(
    ("written", "in_python"),
    [
        ({RATE: {"loguniform": [1e-5, 1e-3]}}, {RATE: tune.loguniform(1e-5, 1e-3)}),
        ({"adapter": {"rank": {"qrandint": [4, 32, 4]}}}, {"adapter.rank": tune.qrandint(4, 32, 4)}),
        ({"train": {"seed": {"choice": [1, 2]}}}, {"train.seed": tune.choice([1, 2])}),
        ({"train.seed": [1, 2, 1]}, {"train.seed": tune.grid_search([1, 2])}),
        ({"train.seed": [0, 1]}, {"train.seed": np.arange(2)}),
        ({"data.train": ["a.csv"]}, {"data.train": Path("a.csv")}),
    ],
)
def test_yaml_and_python_give_the_same_space(written, in_python):
    first, second = Space.of(written), Space.of(in_python)
    assert first.describe() == second.describe()
    assert json.dumps(first.draws(5, seed=0)) == json.dumps(second.draws(5, seed=0))


def test_distributions_that_differ_are_told_apart():
    domains = [tune.uniform(1, 9), tune.loguniform(1, 9), tune.quniform(1, 9, 1), tune.randint(1, 9), tune.randn(1, 9)]
    assert len({Space.of({RATE: domain}).describe()[RATE] for domain in [*domains, tune.randn(2, 9)]}) == 6


@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.integers(1, 30), st.integers(0, 99))
def test_draws_never_repeat_and_a_longer_search_begins_alike(lengths, count, seed):
    space = Space.of({f"model.config.key_{number}": list(range(size)) for number, size in enumerate(lengths)})
    draws = space.draws(count, seed)
    assert len({repr(point) for point in draws}) == len(draws) == min(count, space.size)
    assert all(point in space.grid() for point in draws)
    assert space.draws(count + 3, seed)[:count] == draws


@pytest.mark.parametrize(
    ("space", "options", "expected"),
    [
        ({"train.learning_rat": [1e-3]}, {}, "learning_rate"),
        ({RATE: [1e-3, 1e-4, -1.0], "train.seed": range(99)}, {"trials": 1}, f"{RATE}=-1"),
        ({"adapter.rank": [4, "big"], "adapter.type": "lora"}, {}, "adapter.rank=big"),
        ({"plan.zero": [3, 0], "plan.offload_parameters": ["none", "cpu"]}, {}, "only at ZeRO stage 3"),
        ({"data.train": ["absent.jsonl"]}, {}, "absent.jsonl"),
        ({"adapter.type": "lora", "adapter.targets": [["q_proj"], ["absent"]]}, {}, "'absent' matches no linear"),
        ({"model.path": ["./absent"]}, {}, "absent"),
        ({"train.batch_size": tune.uniform(1, 8)}, {"trials": 2}, "train.batch_size"),
        ({"train.batch_size": tune.randint(0, 800)}, {"trials": 1}, "train.batch_size=0"),
        ({RATE: {"logunifrom": [1e-5, 1e-3]}}, {"trials": 2}, "Did you mean 'loguniform'"),
        ({RATE: {"loguniform": [0, 1e-3]}}, {"trials": 2}, "takes [lower, upper]"),
        ({RATE: {"uniform": [1e-3]}}, {"trials": 2}, "takes [lower, upper]"),
        ({RATE: {"uniform": [1e-3, 1e-5]}}, {"trials": 2}, "Swap them"),
        ({RATE: tune.sample_from(lambda _: 1)}, {"trials": 2}, "drawn by a function"),
        ({RATE: [object()]}, {}, "cannot be recorded"),
        ({RATE: []}, {}, "has no values"),
        ({}, {}, "names no key"),
        ({"output.path": ["a", "b"]}, {}, "cannot be searched"),
        ({RATE: tune.uniform(1e-5, 1e-3)}, {}, "needs a number of trials"),
        ({RATE: tune.uniform(1e-5, 1e-3)}, {"search": "grid"}, "needs a list for every key"),
        ({RATE: [1e-3, 1e-4]}, {"search": "grid", "trials": 1}, "the grid has 2 trials"),
        ({"train.seed": range(200), "train.steps": range(1, 200)}, {}, "10,000 trials"),
        ({RATE: [1e-3]}, {"search": "optna"}, "Did you mean 'optuna'"),
        ({RATE: [1e-3]}, {"metric": "accuracy"}, "no metric 'accuracy'"),
        ({RATE: [1e-3]}, {"scheduler": "asha"}, "Set output.eval_every"),
        ({RATE: [1e-3]}, {"scheduler": "pbt"}, "no scheduler 'pbt'"),
        ({RATE: [1e-3]}, {"trials": 0}, "trials is 0"),
        ({"data.eval": [None]}, {}, "needs data.eval"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_is_written(tiny_job, space, options, expected):
    job = tiny_job()
    with pytest.raises(OrchestratorError) as refusal:
        orchestrator.sweep(job, space, quiet=True, **options)
    assert expected in str(refusal.value) and refusal.value.exit_status == 2
    assert not Path(job.output.path).exists()


def test_a_folder_that_holds_a_run_is_not_swept_over(tiny_job, train):
    train(job := tiny_job({"train.steps": 1}))
    with pytest.raises(OrchestratorError, match="is not a sweep's folder"):
        orchestrator.sweep(job, {RATE: [1e-3]}, quiet=True)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["sweep", "--space", "absent.yaml"], "cannot read the space file"),
        (["sweep", "--space", "{train.seed: [1, no]}"], "train.seed=no"),
        (["tune", "--budget", "10"], "a time such as"),
        (["run", "--budget", "10m"], "Add --tune"),
        (["run", "--tune", "--no-ray"], "tuning needs Ray"),
    ],
)
def test_bad_arguments_are_named(tiny_job, capsys, arguments, expected):
    assert main([*arguments, job_file(tiny_job())]) == 2
    assert expected in capsys.readouterr().err
