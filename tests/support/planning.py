"""Jobs, lengths and machines for the planner, which needs no weights, tokenizer or data."""

import numpy as np
import transformers

from orchestrator import Job
from orchestrator.data.examples import Sizes
from orchestrator.data.resolved import ResolvedJob
from orchestrator.planner.choose import choose_plan
from orchestrator.planner.gpus import find_card
from orchestrator.planner.machines import Machines
from orchestrator.planner.problem import PlanningProblem
from orchestrator.spec.hardware import Device, Hardware, Node
from orchestrator.spec.units import GIB
from tests.support.tiny import CONFIGS

# 1.1 billion parameters.
LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "head_dim": 64,
    "vocab_size": 32000,
}


def save_config(folder, family="llama", **changes):
    transformers.AutoConfig.for_model(family, **{**CONFIGS.get(family, {}), **changes}).save_pretrained(folder)
    return folder


def bare_job(model, overrides=None):
    job = Job(task="sft", model={"path": str(model)}, data={"train": "absent.jsonl"}, output={"path": "unused"})
    return job.replace(overrides or {})


def sizes_of(lengths):
    return Sizes(np.array(lengths), np.zeros(len(lengths), int), np.array(lengths) - 1)


def problem_of(job, hardware, workers, sizes, eval_sizes=()):
    return PlanningProblem(ResolvedJob(job, None, [sizes, *eval_sizes]), hardware, workers)


def plan_for(job, hardware, workers, sizes, failed=(), eval_sizes=()):
    return choose_plan(ResolvedJob(job, None, [sizes, *eval_sizes]), hardware, workers, failed)


def gpus(name, count=1, host_gib=None):
    return Machines.usual(find_card(name)[0], count, host_memory=host_gib and host_gib * GIB).hardware


def cpus(gib=64):
    device = Device(kind="cpu", name="CPU", memory_bytes=gib * GIB)
    return Hardware(nodes=[Node(device=device, slots=2, cpus=2, host_memory_bytes=gib * GIB)])
