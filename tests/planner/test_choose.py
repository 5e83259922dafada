"""The ladder, and the plan that a run takes from it."""

from dataclasses import replace
from itertools import pairwise

import pytest
import transformers

from orchestrator import DoesNotFitError, JobError
from orchestrator.planner.choose import STEP_DOWN, choose_plan
from orchestrator.planner.search import Situation
from orchestrator.spec.hardware import Hardware
from orchestrator.spec.units import GIB
from orchestrator.spec.validity import why_invalid
from tests.support.planning import LLAMA_1B, bare_job, cpus, gpus, save_config, sizes_of

SIZES = sizes_of([1024] * 8)


@pytest.fixture(scope="module")
def job_of(tmp_path_factory):
    folder = save_config(tmp_path_factory.mktemp("llama-1b"), **LLAMA_1B)
    train = {"batch_size": 4, "precision": "bf16"}
    return lambda overrides=None: bare_job(folder, {"train": train} | (overrides or {})).with_defaults()


def test_with_room_to_spare_nothing_is_cut_sharded_or_recomputed(job_of):
    planned = choose_plan(job_of(), gpus("H100"), 1, SIZES)
    words = "no sharding, 1 worker, micro-batches of up to 4 examples and 4,096 tokens, no accumulation"
    assert planned.plan.describe() == words
    assert 14 * 1e9 < planned.predicted_memory_bytes < 40 * GIB


@pytest.mark.parametrize(("workers", "cap"), [(1, 21), (1, 6), (1, 2), (2, 13), (2, 3)])
def test_the_search_finds_the_first_rung_that_fits(job_of, workers, cap):
    situation = Situation(job_of({"resources.device_memory": cap * GIB}), gpus("A100-80GB", workers), workers, SIZES)
    first = next(plan for plan in situation.ladder if situation.fits(plan))
    assert situation.fastest(situation.fits) == first != situation.ladder[0]
    assert situation.forecaster.forecast(first).capped_bytes <= cap * GIB


def test_the_ladder_holds_only_valid_plans_and_uses_nvme_only_if_given(job_of):
    job = job_of()
    ladder = Situation(job, gpus("A10G", 2), 2, SIZES).ladder
    assert {plan.zero for plan in ladder} == {0, 1, 2, 3}
    assert not any(why_invalid(job, plan) or "nvme" in plan.describe() for plan in ladder)
    with_disk = Situation(job_of({"resources.nvme_path": "/scratch"}), gpus("A10G", 2), 2, SIZES).ladder
    assert with_disk[-1].offload_optimizer == "nvme"


@pytest.mark.parametrize(
    "pins",
    [
        {"zero": 2},
        {"offload_parameters": "cpu"},
        {"micro_batch": 3},
        {"micro_batch_tokens": 1500},
        {"recompute": 0.3, "offload_optimizer": "none"},
    ],
    ids=str,
)
def test_pins_hold_on_every_rung(job_of, pins):
    ladder = Situation(job_of({"plan": pins}), gpus("A10G"), 1, SIZES).ladder
    assert ladder
    assert all(plan.model_dump().items() >= pins.items() for plan in ladder)


def test_a_pinned_micro_batch_is_not_undone_by_a_small_token_budget(job_of):
    ladder = Situation(job_of({"plan.micro_batch": 2}), gpus("A10G"), 1, SIZES).ladder
    assert {(plan.micro_batch_tokens, plan.accumulation) for plan in ladder} == {(2048, 2)}


@pytest.mark.parametrize(
    ("pins", "words"),
    [
        ({"micro_batch_tokens": 100}, "longest example has 1024"),
        ({"zero": 2, "offload_optimizer": "cpu"}, "change what is learned"),
        ({"offload_optimizer": "nvme"}, "resources.nvme_path"),
    ],
)
def test_invalid_pins_are_refused(job_of, pins, words):
    with pytest.raises(JobError, match=words):
        choose_plan(job_of({"plan": pins}), gpus("A10G"), 1, SIZES)


def test_the_smallest_worker_decides(job_of):
    mixed = Hardware(nodes=[*gpus("H100").nodes, *gpus("H100 16GB").nodes])
    job = job_of({"train.batch_size": 8})
    on_mixed, on_large = (choose_plan(job, hardware, 2, SIZES) for hardware in (mixed, gpus("H100", 2)))
    assert on_mixed.predicted_memory_bytes < 14 * GIB < on_large.predicted_memory_bytes


def test_offload_must_fit_the_hosts_ram(job_of):
    job = job_of({"resources.device_memory": "6GiB"})
    assert choose_plan(job, gpus("A10G", host_gib=64), 1, SIZES).plan.offload_optimizer == "cpu"
    with pytest.raises(DoesNotFitError, match=r"(?s)RAM on a node.*have 32 GiB of RAM"):
        choose_plan(job, gpus("A10G", host_gib=16), 1, SIZES)
    with pytest.raises(DoesNotFitError, match=r"resources\.host_memory allows 16"):
        choose_plan(job.replace({"resources.host_memory": "16GiB"}), gpus("A10G", host_gib=64), 1, SIZES)


def test_cpu_workers_share_their_nodes_ram(job_of):
    job, sizes = job_of({"train.precision": "fp32"}), sizes_of([32] * 8)
    assert choose_plan(job, cpus(64), 2, sizes).plan.zero == 0
    assert choose_plan(job, cpus(28), 2, sizes).plan.zero > 0


def test_a_long_evaluation_row_counts(job_of):
    job = job_of({"adapter": "lora", "plan.recompute": 1.0})
    short = sizes_of([64] * 8)
    without, beside = (choose_plan(job, gpus("H100"), 1, short, eval_sizes=sets) for sets in ((), [sizes_of([32768])]))
    assert beside.predicted_memory_bytes > without.predicted_memory_bytes + GIB


def test_sample_answers_count_their_cache(job_of):
    keys = {"adapter": "lora", "data.eval": "absent.jsonl", "model.config": {"num_key_value_heads": 32}}
    prompts = replace(SIZES, weight=SIZES.weight * 0 + 8)
    peaks = []
    for count in (0, 4):
        situation = Situation(job_of(keys | {"output.eval_generate": count}), gpus("H100"), 1, SIZES, [prompts])
        peaks.append(situation.forecaster.forecast(situation.ladder[0]).phases["evaluation"].total)
    cache = 22 * 2 * 4 * 1032 * 2048 * 2  # layers, keys and values, rows, tokens, width, bytes
    assert peaks[1] - peaks[0] == pytest.approx(cache, rel=0.05)


@pytest.mark.parametrize("hardware", [gpus("A100-80GB", 2), cpus()], ids=["gpu", "cpu"])
def test_each_failure_steps_down_by_a_margin_until_the_ladder_ends(job_of, hardware):
    job, failed, needs = job_of({"train.batch_size": 8}), [], []
    with pytest.raises(DoesNotFitError, match="ran out of memory"):
        while len(failed) < 15:
            planned = choose_plan(job, hardware, 2, SIZES, failed)
            assert planned.plan not in failed
            failed.append(planned.plan)
            needs.append(planned.predicted_memory_bytes)
    assert len(needs) >= 3
    assert all(after <= STEP_DOWN * before for before, after in pairwise(needs[:-1]))
    assert needs[-1] < needs[-2]


def test_after_a_failure_on_a_full_host_less_is_offloaded(job_of):
    job = job_of({"train.batch_size": 1})
    situation = Situation(job, gpus("A100-80GB", host_gib=32), 1, SIZES)
    offloading = next(plan for plan in situation.ladder if plan.zero == 3 and plan.offload_optimizer == "cpu")
    assert choose_plan(job, situation.hardware, 1, SIZES, [offloading]).plan.offload_optimizer == "none"


def test_a_refusal_names_a_pin_that_stands_in_the_way(job_of):
    with pytest.raises(DoesNotFitError, match=r"plan\.zero=null"):
        choose_plan(job_of({"plan.zero": 0, "resources.device_memory": "8GiB"}), gpus("H100"), 1, SIZES)


def test_a_model_that_cannot_be_traced_still_gets_a_plan_and_says_so(tmp_path, monkeypatch):
    def needs_values(self, hidden):
        if not hidden.abs().sum().item():
            raise ValueError("all zeros")

    monkeypatch.setattr(transformers.models.llama.modeling_llama.LlamaMLP, "forward", needs_values)
    job = bare_job(save_config(tmp_path), {"train.precision": "fp32"}).with_defaults()
    first = choose_plan(job, cpus(), 1, SIZES)
    assert "cannot be traced (ValueError: all zeros)" in first.reason
    assert first.predicted_memory_bytes is None
    assert choose_plan(job, cpus(), 1, SIZES, [first.plan]).plan != first.plan
    assert choose_plan(job.replace({"resources.device_memory": "1MiB"}), cpus(), 1, SIZES).plan.recompute == 1


def test_small_examples_are_packed_on_a_gpu_only_with_a_kernel_for_that(job_of):
    short, long = sizes_of([10, 20] * 4), sizes_of([100, 200] * 4)
    cases = [("bf16", "A10G", short), ("fp16", "T4", short), ("fp16", "T4", long), ("bf16", "A10G", SIZES)]
    jobs = (
        (job_of({"adapter": "lora", "train.precision": precision}), gpus(card), sizes)
        for precision, card, sizes in cases
    )
    assert [choose_plan(job, card, 1, sizes).plan.packing for job, card, sizes in jobs] == [True, False, True, False]


def test_rows_whose_neighbours_would_rescale_their_positions_run_alone_or_not_at_all(tmp_path):
    def ladder(length, **rope):
        folder = save_config(
            tmp_path / rope["rope_type"], max_position_embeddings=64, rope_parameters=rope | {"factor": 2.0}
        )
        return Situation(
            bare_job(folder, {"train.precision": "fp32"}).with_defaults(), cpus(), 1, sizes_of([length] * 8)
        ).ladder

    longrope = {"rope_type": "longrope", "original_max_position_embeddings": 32}
    longrope |= {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    assert [max(plan.micro_batch for plan in ladder(length, **longrope)) for length in (32, 33)] == [8, 1]
    with pytest.raises(JobError, match="past 64 tokens"):
        ladder(65, rope_type="dynamic")


@pytest.mark.parametrize(
    ("keys", "hardware", "compiles"),
    [
        ({}, gpus("H100"), True),
        ({"train.steps": 100}, gpus("H100"), False),
        ({"plan.compile": False}, gpus("H100"), False),
        ({"plan.zero": 3}, gpus("H100"), False),
        ({}, cpus(), False),
    ],
)
def test_only_a_long_run_on_a_gpu_is_compiled(job_of, keys, hardware, compiles):
    planned = choose_plan(job_of({"train.steps": 10**6} | keys), hardware, 1, SIZES)
    assert planned.plan.compile == compiles and "fastest of all" not in planned.reason
