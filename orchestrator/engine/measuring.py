"""A worker that measures one plan after another on a model that it loads once. It saves nothing."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing

import torch

from orchestrator.data.batches import hard_micro_batches, real_tokens, step_batch
from orchestrator.data.examples import Examples
from orchestrator.engine.assignment import Assignment, Order
from orchestrator.engine.compiling import compile_layers
from orchestrator.engine.dry_run import idle_step
from orchestrator.engine.evaluation import evaluating
from orchestrator.engine.memory import MemoryMeter, arrange_heap, memory_cap
from orchestrator.engine.ranks import Ranks
from orchestrator.engine.step import TrainStep
from orchestrator.engine.worker import import_what_idles, load_backend
from orchestrator.models.loading import ModelLoader
from orchestrator.spec.events import Listener, Measured, Progress, ignore
from orchestrator.spec.plan import Plan
from orchestrator.spec.train import TrainSpec
from orchestrator.spec.tuning import Compiled
from orchestrator.tasks.objectives import objective_for

_LOOK_EVERY_SECONDS = 0.05


def measure_plans(assignment: Assignment, device: torch.device, emit: Listener, order: Callable[[], Order]) -> None:
    """The plans that are ordered must have the setup of the assignment's."""
    job, trial, ranks = assignment.job, assignment.trial, Ranks.of_process_group(device)
    assert trial
    loader, examples = ModelLoader(job, ignore), Examples(assignment.data.train.shards)
    eval_sets = [Examples(encoded.shards) for encoded in assignment.data.evals.values()]
    import_what_idles(assignment)
    is_capped = job.resources.device_memory is not None
    arrange_heap(device, assignment.plan, is_capped)
    with memory_cap(device, trial.memory_limit, exact=is_capped):
        meter = MemoryMeter(device)
        with closing(load_backend(loader, job, assignment.plan, ranks)) as backend:
            loading_peak = meter.peak_bytes()
            for plan in _ordered(order):
                backend.network.recompute(plan.recompute)
                arrange_heap(device, plan, is_capped)
                meter.restart()
                train_step = TrainStep(objective_for(job, loader.model.config, plan.packing), backend, plan, ranks)
                if plan.compile and not backend.network.is_compiled:
                    started = time.perf_counter()
                    fault = compile_layers(job, train_step, examples, ignore)
                    if ranks.rank == 0:
                        emit(Compiled(seconds=time.perf_counter() - started, fault=fault))
                _hardest_steps(train_step, examples, job.train.batch_size)
                for eval_set in eval_sets:
                    _hardest_evaluation(train_step, eval_set)
                speed = _tokens_per_second(train_step, examples, job.train, trial.timed_steps)
                peak = ranks.largest(max(loading_peak, meter.peak_bytes()))
                if ranks.rank == 0:
                    emit(Measured(tokens_per_second=speed, peak_memory_bytes=peak))


def _ordered(order: Callable[[], Order]) -> Iterator[Plan]:
    done = None
    while (wanted := order()) is not True:
        if isinstance(wanted, Plan) and wanted != done:
            yield (done := wanted)
        time.sleep(_LOOK_EVERY_SECONDS)


def _hardest_steps(train_step: TrainStep, examples: Examples, batch_size: int) -> None:
    """Only from the second step on does the optimizer's state sit beside the activations."""
    hardest = hard_micro_batches(batch_size, examples.sizes, train_step.plan)
    idle_step(train_step, examples, hardest[:1])
    for indices in hardest:
        idle_step(train_step, examples, [indices] * min(2, train_step.plan.accumulation))


def _hardest_evaluation(train_step: TrainStep, examples: Examples) -> None:
    with evaluating(train_step.backend.network):
        for indices in hard_micro_batches(len(examples), examples.sizes, train_step.plan):
            train_step.loss_sum(train_step.task.collate([examples[index] for index in indices]))


def _tokens_per_second(train_step: TrainStep, examples: Examples, train: TrainSpec, steps: int) -> float:
    """Over the run's own first steps. At rate 0 the weights stay, so every plan does the same work."""
    batches = [step_batch(train, len(examples), step + 1) for step in range(steps)]
    train_step.ranks.largest(0)  # all begin together
    started = time.perf_counter()
    for indices in batches:
        train_step.step(train_step.prepare(indices, examples), 0.0, Progress(), train.seed)
    return sum(real_tokens(indices, examples.sizes) for indices in batches) / (time.perf_counter() - started)
