"""DeepSpeed's settings for a plan. Every default that would change memory or the result is set here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from orchestrator.spec.plan import Offload, Plan
from orchestrator.spec.train import TrainSpec

NVME_WEIGHT_BUFFERS = 16


@dataclass(frozen=True)
class Buffers:
    """Sizes in elements. They follow the model: DeepSpeed's own would hold all of a small one, several times."""

    reduce: int
    """Gradients that are reduced in one call."""
    prefetch: int
    """Stage 3: weights that are gathered ahead of their use."""
    persistent: int
    """Stage 3: parameters up to this size stay gathered."""
    sub_group: int
    """Stage 3: the part of a rank's shard that is updated at once."""
    largest: int
    """The largest parameter."""

    @classmethod
    def for_model(cls, skeleton: nn.Module) -> "Buffers":
        sizes = [parameter.numel() for parameter in skeleton.parameters()]
        trainable = sum(parameter.numel() for parameter in skeleton.parameters() if parameter.requires_grad)
        bucket = min(max(sum(sizes) // 32, 1), 50_000_000)
        return cls(
            reduce=min(bucket, trainable),
            prefetch=bucket,
            persistent=min(bucket // 64, 100_000),
            sub_group=bucket,
            largest=max(sizes),
        )


def kept_gathered(sizes: Sequence[int], share: float) -> list[int]:
    """Gives the positions, among weights of these sizes in bytes, of those that stay gathered through a step.

    The largest come first: gathering those for each use takes the most memory beside the weight itself.
    """
    kept = []
    budget = share * sum(sizes)
    for position in sorted(range(len(sizes)), key=lambda position: -sizes[position]):
        budget -= sizes[position]
        if budget < 0:
            break
        kept.append(position)
    return kept


def deepspeed_config(
    train: TrainSpec, plan: Plan, buffers: Buffers, swap_path: str | None, gpu: bool
) -> dict[str, Any]:
    zero: dict[str, Any] = {
        "stage": plan.zero,
        "reduce_bucket_size": buffers.reduce,
        "allgather_bucket_size": 2 * buffers.prefetch,  # it must be even
        "overlap_comm": plan.overlap,
        # By default some MoE blocks are gathered whole. Where their input needs no gradient, they reduce too early.
        "leaf_module": {"classes": []},
    }
    if plan.zero == 3:
        zero |= {
            "stage3_prefetch_bucket_size": buffers.prefetch if plan.prefetch else 0,
            "stage3_max_live_parameters": 2 * buffers.prefetch,
            "stage3_max_reuse_distance": buffers.prefetch,
            "stage3_param_persistence_threshold": buffers.persistent,
            "stage3_model_persistence_threshold": 2 * buffers.prefetch,
            "sub_group_size": buffers.sub_group,
        }
    if plan.offload_optimizer != "none":
        zero["offload_optimizer"] = _offload(plan.offload_optimizer, swap_path, gpu)
    if plan.offload_parameters != "none":
        zero["offload_param"] = _offload(plan.offload_parameters, swap_path, gpu)
    if plan.offload_parameters == "nvme":
        zero["offload_param"] |= {
            "buffer_size": buffers.largest // plan.workers + 2**12,
            "buffer_count": NVME_WEIGHT_BUFFERS,
            "max_in_cpu": 0,
        }
    return {
        "zero_optimization": zero,
        "train_micro_batch_size_per_gpu": 1,  # required, and unused: the loop cuts its own micro-batches
        "managed_gradient_accumulation": False,
        "gradient_clipping": train.max_grad_norm,
        "bf16": {"enabled": train.precision == "bf16", "check_grad_overflow": True},
        "fp16": {"enabled": train.precision == "fp16", "loss_scale": 1},  # the loop sets the scale of each step
        "data_types": {"grad_accum_dtype": "fp32", "keep_in_fp32_modules": []},
        "communication_data_type": "fp32",
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW needs no compiler
    }


def _offload(where: Offload, swap_path: str | None, gpu: bool) -> dict[str, Any]:
    settings: dict[str, Any] = {"device": where, "pin_memory": gpu}
    if where == "nvme":
        settings["nvme_path"] = swap_path
    return settings
