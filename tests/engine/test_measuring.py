"""Plans that are measured one after another in one worker, under a real cap."""

from dataclasses import replace

import pytest

from orchestrator import Plan
from orchestrator.cluster.failures import Cause, Failure
from orchestrator.data.batches import step_batch
from orchestrator.engine.assignment import Signal, TrialRules
from orchestrator.engine.measuring import measure_plans
from orchestrator.spec.units import MIB
from tests.support.ranks import assign, on_ranks
from tests.support.tiny import WIDE, write_rows

ROWS = 40


def plan(rows, recompute=0.0, **sharding):
    return Plan(micro_batch=rows, micro_batch_tokens=2**16, recompute=recompute, accumulation=4 // rows, **sharding)


def measured(device, assignment, plans):
    """What each plan gave, up to the first failure."""
    results = []
    try:
        measure_plans(assignment, device, results.append, lambda: [*plans, Signal.STOP][len(results)])
    except (RuntimeError, MemoryError) as error:
        results.append(Failure.of(error, rank=0))
    return results


@pytest.fixture(scope="module")
def measure(tiny_job, tiny_model, tmp_path_factory):
    """The only long rows come after the steps that are timed."""
    job = tiny_job({"model.path": str(tiny_model(**WIDE)), "adapter": "lora", "train.batch_size": 4, "data.eval": None})
    late = step_batch(job.train, ROWS, step=5)
    rows = [{"question": "a", "answer": "b" * (200 if index in late else 2)} for index in range(ROWS)]
    job = job.replace({"data.train": str(write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", rows))})

    def run(plans, limit, exact=True):
        capped = job.replace({"resources.device_memory": limit} if exact else {})
        assignment = replace(assign(capped), plan=plans[0], trial=TrialRules(limit, timed_steps=2))
        return on_ranks(1, measured, assignment, plans)[0]

    return run


@pytest.mark.parametrize("exact", [True, False], ids=["the job's cap", "the machine's RAM"])
def test_long_rows_that_come_late_fail_the_trial_with_an_error_that_is_caught(measure, exact):
    small, large = measure([plan(1, recompute=1.0), plan(4)], 90 * MIB, exact)
    assert small.tokens_per_second > 0
    assert large.cause == Cause.MEMORY


@pytest.mark.parametrize("sharding", [{}, {"zero": 3}], ids=["plain", "zero3"])
def test_each_trial_starts_clean(measure, sharding):
    """A worker's very first trial is no yardstick: the heap grows once, by about 2 MiB, during its timed steps."""
    plans = [plan(*each, **sharding) for each in ((1, 1.0), (1,), (4,), (4, 1.0), (1,))]
    _, first, large, recomputed, again = (result.peak_memory_bytes for result in measure(plans, 1024 * MIB))
    assert large > 2 * first and recomputed < 0.7 * large
    assert again == pytest.approx(first, rel=0.05)
