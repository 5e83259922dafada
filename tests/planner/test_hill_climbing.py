"""The order of `tune`'s trials, with made-up results."""

import pytest

from orchestrator.planner.hill_climbing import HEADROOM, REACH, HillClimber
from orchestrator.spec.tuning import PlanTrial
from orchestrator.spec.units import GIB
from tests.support.planning import LLAMA_1B, bare_job, gpus, problem_of, save_config, sizes_of

SIZES = sizes_of([512, 100, 300, 200] * 8)


@pytest.fixture(scope="module")
def candidates(tmp_path_factory):
    folder = save_config(tmp_path_factory.mktemp("llama-1b"), **LLAMA_1B)
    keys = {"train": {"batch_size": 16, "precision": "bf16"}, "adapter": "lora", "resources.device_memory": "8GiB"}

    def make(overrides=None, workers=1):
        job = bare_job(folder, keys | (overrides or {})).with_defaults()
        return HillClimber(problem_of(job, gpus("A100-40GB", workers), workers, SIZES))

    return make


def search(candidates, speed, true_share=1.0):
    """`true_share` is what plans really need, as a share of what is predicted."""
    while plan := next(candidates.worth_measuring(), None):
        predicted = candidates.predicted_bytes(plan)
        fits = predicted * true_share <= candidates.memory_limit
        speed_if_fitting = speed(plan) if fits else None
        trial = PlanTrial(plan=plan, fits=fits, predicted_memory_bytes=predicted, tokens_per_second=speed_if_fitting)
        candidates.trials.append(trial)
    return candidates


def peaking_at(tokens):
    def speed(plan):
        distance = max(plan.micro_batch_tokens / tokens, tokens / plan.micro_batch_tokens)
        return 1 / distance / (1 + plan.recompute / 3) / (1 + plan.zero) + plan.micro_batch / 1000

    return speed


@pytest.mark.parametrize("true_share", [0.85, 1.0, 1.6])
@pytest.mark.parametrize("tokens", [512, 1536, 8192])
def test_the_climb_ends_near_the_best_of_all_plans_after_few_trials(candidates, tokens, true_share):
    speed = peaking_at(tokens)
    found = search(candidates(), speed, true_share)
    plans = [plan for plan in found.problem.candidates if not plan.zero]
    fitting = [plan for plan in plans if found.predicted_bytes(plan) * true_share <= found.memory_limit]
    assert found.best.tokens_per_second >= 0.9 * max(map(speed, fitting))
    assert len(found.trials) <= len(found.problem.candidates) / 10


def test_trials_leave_headroom_and_go_just_past_the_predicted_limit(candidates):
    found = search(candidates(), peaking_at(8192))
    assert found.memory_limit == int(8 * GIB * (1 - HEADROOM))
    fills = [trial.predicted_memory_bytes / found.memory_limit for trial in found.trials]
    assert fills[0] <= 1 < max(fills) <= REACH


def test_a_failure_rules_out_every_larger_plan(candidates):
    trials = search(candidates(), peaking_at(8192), true_share=1.6).trials
    assert not trials[0].fits
    for number, failed in enumerate(trials, start=1):
        later = [trial.predicted_memory_bytes for trial in trials[number:]]
        assert failed.fits or all(size < failed.predicted_memory_bytes for size in later)


def test_fixed_settings_hold_and_other_stages_are_tried_where_there_are_none(candidates):
    fixed = search(candidates({"plan": {"zero": 3, "recompute": 0.5}}, workers=2), peaking_at(1024))
    assert {(trial.plan.zero, trial.plan.recompute) for trial in fixed.trials} == {(3, 0.5)}
    assert len({trial.plan.zero for trial in search(candidates(workers=2), peaking_at(1024)).trials}) > 1


def test_nothing_is_tried_where_nothing_is_near_to_fitting(candidates):
    assert not list(candidates({"resources.device_memory": "100MiB"}).worth_measuring())


def test_a_long_job_starts_compiled_as_a_run_would_and_is_held_against_its_uncompiled_twin(candidates):
    found = search(candidates({"train.steps": 10**6}), lambda plan: peaking_at(1024)(plan) * (1 + plan.compile))
    assert found.trials[0].plan.compile and found.best.plan.compile
    assert found.best.plan.model_copy(update={"compile": False}) in [trial.plan for trial in found.trials]


@pytest.mark.parametrize("key", ["packing", "compile"])
@pytest.mark.parametrize("wins", [True, False])
def test_packing_and_compiling_are_kept_only_where_they_are_measured_to_win(candidates, key, wins):
    found = search(candidates(), lambda plan: peaking_at(1024)(plan) * (1 + (getattr(plan, key) == wins)))
    assert {getattr(trial.plan, key) for trial in found.trials} == {True, False}
    assert (getattr(found.best.plan, key), found.best.plan.micro_batch_tokens) == (wins, 1024)


@pytest.mark.parametrize("fixed", [{"packing": False, "compile": True}, {"packing": True, "compile": False}], ids=str)
def test_fixed_packing_and_compiling_hold(candidates, fixed):
    found = search(candidates({"plan": fixed, "train.steps": 10**6}), peaking_at(1024))
    assert all(trial.plan.model_dump().items() >= fixed.items() for trial in found.trials)


def test_a_compiler_that_fails_is_not_tried_again(candidates):
    found = candidates({"train.steps": 10**6})
    found.compiler_works = False
    assert {trial.plan.compile for trial in search(found, peaking_at(1024)).trials} == {False}


@pytest.mark.parametrize("fastest", [(False, False, 0.0), (True, True, 0.5)], ids=str)
def test_the_steps_of_stage_3_are_climbed(candidates, fastest):
    steps = [(False, False, 0.0), (True, False, 0.0), (True, True, 0.0), (True, True, 0.5), (True, True, 1.0)]

    def speed(plan):
        return peaking_at(1024)(plan) / (1 + abs(steps.index(plan.gathering) - steps.index(fastest)))

    fixed = {"zero": 3, "offload_optimizer": "none", "offload_parameters": "none"}
    assert search(candidates({"plan": fixed}, workers=2), speed).best.plan.gathering == fastest
