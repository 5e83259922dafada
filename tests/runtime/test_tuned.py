"""Which runs use a stored plan."""

import math

import pytest

from orchestrator import Plan, Tuning
from orchestrator.cluster.probe import local_hardware
from orchestrator.data.resolved import ResolvedJob
from orchestrator.runtime.autotune.tuned import tokens_of_run, tuned_plan, tuning_file
from orchestrator.spec.events import Notice, Planned, ignore
from orchestrator.spec.tuning import PlanTrial
from orchestrator.tasks.prepare import encode
from tests.support.planning import gpus

PLAN = Plan(micro_batch=2, micro_batch_tokens=177, accumulation=3)


@pytest.fixture
def tuned_job(tiny_job, tmp_path):
    def store(hardware):
        job = tiny_job({"output.cache": str(tmp_path), "train.steps": 1})
        file = tuning_file(ResolvedJob(job.with_defaults(), encode(job, ignore)), hardware, workers=1)
        trial = PlanTrial(plan=PLAN, fits=True, predicted_memory_bytes=1, tokens_per_second=5.0)
        figures = {"valid_plans": 9, "memory_limit_bytes": 1, "model_loads": 1, "seconds": 1.0, "complete": True}
        file.write(Tuning(plan=PLAN, trials=[trial], **figures))
        return job, file

    return store


def told(train, job):
    events = []
    plan = Plan(**train(job, events.append).summary["plan"])
    return plan, " ".join(getattr(it, "message", "") or it.reason for it in events if isinstance(it, Notice | Planned))


def test_a_run_uses_it_whatever_its_rate_and_length_and_says_so(tuned_job, train):
    job, _ = tuned_job(local_hardware())
    plan, words = told(train, job.replace({"train.learning_rate": 1e-4, "train.steps": 2}))
    assert plan == PLAN and "tuned on this hardware" in words


@pytest.mark.parametrize("change", [{"plan.recompute": 1.0}, {"resources.host_memory": "8GiB"}, None])
def test_with_other_pins_limits_or_hardware_it_does_not_and_says_so(tuned_job, train, change):
    job, _ = tuned_job(local_hardware() if change else gpus("T4"))
    plan, words = told(train, job.replace(change or {}))
    assert plan != PLAN and "tuned for other hardware" in words


@pytest.mark.parametrize("change", [{"train.batch_size": 4}, {"adapter": "lora"}, {"data.max_length": 50}])
def test_another_job_does_not_use_it(tuned_job, train, change):
    job, _ = tuned_job(local_hardware())
    assert told(train, job.replace(change))[0] != PLAN


def test_a_damaged_file_is_named_and_passed_over(tuned_job, train):
    job, file = tuned_job(local_hardware())
    file.location.write('{"format": 1, "tun')
    plan, words = told(train, job)
    assert plan != PLAN and f"{file.location} is damaged" in words


def test_only_a_run_that_is_long_enough_takes_a_compiled_winner(tuned_job):
    job, file = tuned_job(local_hardware())
    compiled = PlanTrial(
        plan=PLAN.model_copy(update={"compile": True}),
        fits=True,
        predicted_memory_bytes=1,
        tokens_per_second=10.0,
        compile_seconds=100,
    )
    file.write(file.read().model_copy(update={"trials": [*file.read().trials, compiled]}))
    data = encode(job, ignore)
    tokens_of_a_step = tokens_of_run(ResolvedJob(job.with_defaults(), data))
    steps_that_repay = 1000 / tokens_of_a_step  # 100 s of compiling, and 0.1 s saved on each token
    for steps, compiles in ((math.floor(steps_that_repay), False), (math.ceil(steps_that_repay), True)):
        resolved = ResolvedJob(job.replace({"train.steps": steps}).with_defaults(), data)
        assert tuned_plan(resolved, local_hardware(), 1, ignore).plan.compile == compiles


def test_a_plan_that_was_stored_without_the_keys_of_gathering_means_what_it_did():
    stored = {"workers": 2, "micro_batch": 2, "micro_batch_tokens": 64}
    assert Plan(zero=3, **stored).gathering == (True, True, 0)
    assert Plan(zero=2, **stored).gathering == (False, False, 0)
