"""The steps for long sequences are taken only as far as memory demands, and only where they are valid."""

import pytest

from orchestrator import DoesNotFitError, JobError
from orchestrator.planner.hill_climbing import HillClimber
from orchestrator.spec.plan import LongContext
from orchestrator.spec.tuning import PlanTrial
from tests.support.planning import LLAMA_1B, bare_job, gpus, plan_for, problem_of, save_config, sizes_of

LORA = {"adapter": "lora", "train.precision": "bf16", "train.batch_size": 2, "plan.compile": False}


@pytest.fixture(scope="module")
def job_of(tmp_path_factory):
    model = save_config(tmp_path_factory.mktemp("llama"), **LLAMA_1B, max_position_embeddings=2**20)
    return lambda keys={}: bare_job(model, LORA | keys).with_defaults()


@pytest.mark.parametrize(
    ("tokens", "workers", "host_gib", "steps"),
    [
        (32_768, 2, 64, LongContext()),
        (120_000, 1, 64, LongContext(4096)),
        (250_000, 1, 64, LongContext(4096, "cpu")),
        pytest.param(250_000, 1, 12, LongContext(4096, "nvme"), marks=pytest.mark.slow),
        pytest.param(500_000, 2, 64, LongContext(4096, "cpu", 2), marks=pytest.mark.slow),
    ],
)
def test_a_longer_sequence_takes_more_steps(job_of, tokens, workers, host_gib, steps):
    job = job_of({"resources.nvme_path": "/disk"})
    plan = plan_for(job, gpus("RTX4090", workers, host_gib), workers, sizes_of([tokens, tokens // 3])).plan
    assert plan.long_context == steps


def test_a_worker_that_would_be_idle_shares_the_sequence(job_of):
    plan = plan_for(job_of({"train.batch_size": 1}), gpus("H100", 2), 2, sizes_of([32_768])).plan
    assert plan.long_context == LongContext(sequence_parallel=2)


@pytest.mark.slow
def test_recovery_and_tuning_go_on_to_the_next_step_only_after_running_out(job_of):
    problem = problem_of(job_of(), gpus("RTX4090", 1, 64), 1, sizes_of([80_000] * 2))
    climber = HillClimber(problem)
    first = next(climber.worth_measuring())
    climber.trials.append(
        PlanTrial(plan=first, fits=True, predicted_memory_bytes=1, tokens_per_second=1.0, peak_memory_bytes=1)
    )
    assert {plan.long_context for plan in (first, *climber.worth_measuring())} == {LongContext()}

    failed = [first]
    for _ in range(2):
        failed.append(plan_for(job_of(), problem.hardware, 1, problem.sizes, failed).plan)
    assert failed[-1].long_context == LongContext(4096, "cpu")


@pytest.mark.parametrize(
    ("keys", "workers", "words"),
    [
        ({"plan.sequence_parallel": 2}, 3, "2 does not divide the 3 workers"),
        ({"plan.sequence_parallel": 3}, 3, "3 does not divide the 32 attention heads"),
        ({"plan.sequence_parallel": 2, "plan.packing": False}, 2, "plan.packing is false"),
        ({"plan.offload_activations": "nvme"}, 1, "Set resources.nvme_path"),
        ({"plan.offload_activations": "cpu", "plan.recompute": 0}, 1, "plan.recompute is 0"),
        ({"plan.mlp_chunk_tokens": 64, "plan.compile": True}, 1, "compiled layers take none"),
    ],
)
def test_an_invalid_step_is_refused_with_the_reason(job_of, keys, workers, words):
    with pytest.raises(JobError, match=words):
        plan_for(job_of(keys), gpus("RTX4090", workers), workers, sizes_of([100] * 4))


def test_fixed_steps_hold_in_every_candidate_of_a_short_job(job_of):
    fixed = {"plan.mlp_chunk_tokens": 64, "plan.offload_activations": "cpu", "plan.sequence_parallel": 2}
    problem = problem_of(job_of(fixed), gpus("RTX4090", 4), 4, sizes_of([100] * 4))
    assert {(plan.long_context, plan.packing) for plan in problem.candidates} == {(LongContext(64, "cpu", 2), True)}


def test_a_leaner_optimizer_is_suggested_with_its_figures_where_it_would_fit(job_of):
    job = job_of({"adapter": None})
    with pytest.raises(DoesNotFitError, match=r"8-bit AdamW, whose state takes 2\.\d GiB and not 7\.\d GiB"):
        plan_for(job, gpus("T4", 1, 13), 1, sizes_of([256] * 2))
