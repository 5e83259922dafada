"""All that one worker does, from loading the model to saving it."""

import importlib
from collections.abc import Callable
from contextlib import ExitStack, closing

import torch

from orchestrator.data.examples import Examples
from orchestrator.engine.assignment import Assignment
from orchestrator.engine.backends.base import Backend
from orchestrator.engine.backends.plain import PlainBackend
from orchestrator.engine.checkpointing import ShareWriter
from orchestrator.engine.evaluation import Evaluator, evaluating
from orchestrator.engine.kernels import KernelChoice
from orchestrator.engine.loop import Loop, LoopHooks
from orchestrator.engine.memory import MemoryMeter, arrange_heap, memory_cap
from orchestrator.engine.optimizer import FUSED_ADAMW
from orchestrator.engine.ranks import Ranks
from orchestrator.engine.step import TrainStep
from orchestrator.models.loading import ModelLoader
from orchestrator.models.saving import save_model
from orchestrator.models.verifying import verify
from orchestrator.spec.events import Listener, ModelSaved, Notice, Phase, ignore
from orchestrator.spec.job import Job
from orchestrator.spec.plan import Plan
from orchestrator.storage.retry import explaining_storage
from orchestrator.storage.run_folder import RunFolder
from orchestrator.tasks.companions import save_companions, stop_tokens
from orchestrator.tasks.encoders import tokenizer_for
from orchestrator.tasks.end_of_turn import require_learnable_stop
from orchestrator.tasks.objectives import objective_for


def train_worker(
    assignment: Assignment, device: torch.device, emit: Listener, stop_requested: Callable[[], bool] = bool
) -> None:
    """With several workers or a ZeRO stage, torch's process group must exist. The data must be on this node."""
    job, plan, ranks = assignment.job, assignment.plan, Ranks.of_process_group(device)
    tell = emit if ranks.rank == 0 else ignore
    tell(Phase(title="Loading the model"))
    loader, tokenizer, folder = ModelLoader(job, tell), tokenizer_for(job), RunFolder(job.output.path)
    stops = stop_tokens(job, tokenizer, assignment.data.prompt_form)
    if assignment.data.prompt_form == "chat" and not assignment.resume_from:
        require_learnable_stop(job, loader.model, tokenizer)
    import_what_idles(assignment)
    with ExitStack() as stack:
        writer = stack.enter_context(closing(ShareWriter(folder.checkpoints, ranks, emit)))
        arrange_heap(device, plan, is_capped=job.resources.device_memory is not None)
        stack.enter_context(memory_cap(device, job.resources.device_memory))
        meter = MemoryMeter(device)
        backend = stack.enter_context(closing(load_backend(loader, job, plan, ranks, tell)))
        with evaluating(backend.network):
            backend.run(lambda network: verify(network, device, plan.packing))
        train_step = TrainStep(objective_for(job, loader.model.config, plan.packing), backend, plan, ranks)
        evaluator = Evaluator(job, train_step, tokenizer, stops, tell)
        if Loop(assignment, train_step, LoopHooks(tell, stop_requested, writer, meter, evaluator)).run():
            tell(Phase(title="Saving the model"))
            with explaining_storage(folder.model):
                save_model(loader.model, job.model, folder.model, backend.whole, writes=ranks.rank == 0)
                if ranks.rank == 0:
                    save_companions(loader.model, job, tokenizer, assignment.data.prompt_form, folder.model)
            tell(ModelSaved(peak_memory_bytes=ranks.largest(meter.peak_bytes())))


def import_what_idles(assignment: Assignment) -> None:
    if assignment.plan.zero:
        importlib.import_module("orchestrator.engine.backends.zero")  # its code is part of the idle process
    Examples(assignment.data.train.shards)  # so are the threads and imports that Arrow needs to read these


def load_backend(loader: ModelLoader, job: Job, plan: Plan, ranks: Ranks, emit: Listener = ignore) -> Backend:
    backend: Backend
    choice, kernels = KernelChoice(plan, ranks, loader.dtype, emit), []
    if plan.zero:
        from orchestrator.engine.backends import cpu_adam, zero

        is_wanted = plan.offload_optimizer != "none" and plan.kernels != "reference"
        applies = is_wanted and all(ranks.gather_objects(cpu_adam.is_installed()))
        kernels = [cpu_adam.NAME] * (applies and choice.passes(cpu_adam.NAME, cpu_adam.fault_of_cpu_adam))
        backend = zero.ZeroBackend(loader, job, plan, ranks, cpu_adam.DeepSpeedCPUAdam if kernels else FUSED_ADAMW)
    else:
        backend = PlainBackend(loader.load(ranks.device), job.train, ranks)
    if kernels := choice.equip(backend.network) + kernels:
        emit(Notice(message=f"Kernels: {', '.join(kernels)}."))
    backend.network.recompute(plan.recompute)
    return backend
