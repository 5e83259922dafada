"""Settling `train.precision: auto`."""

from transformers import PreTrainedConfig

from orchestrator.models.config import load_config
from orchestrator.models.families.table import family_of
from orchestrator.spec.events import Listener, Notice
from orchestrator.spec.hardware import Hardware
from orchestrator.spec.job import Job
from orchestrator.spec.train import Precision


def settle_precision(job: Job, config: PreTrainedConfig, hardware: Hardware, emit: Listener) -> Precision:
    devices = [node.device for node in hardware.nodes]
    configs = [config, load_config(job.teacher)] if job.teacher else [config]
    overflows = next((each.model_type for each in configs if family_of(each).overflows_in_fp16), None)
    asked = job.train.precision
    if asked == "auto":
        if all(device.bf16 for device in devices):
            return "bf16"
        return "fp16" if all(device.fp16 for device in devices) and not overflows else "fp32"
    if asked == "fp16" and overflows:
        message = f"{overflows} models often give NaN in fp16. Prefer train.precision: bf16 or fp32."
        emit(Notice(message=message, warning=True))
    elif asked != "fp32":
        slow = [device.name for device in devices if not getattr(device, asked)]
        if slow:
            emit(Notice(message=f"{slow[0]} may only emulate {asked}, which is slower than fp32.", warning=True))
    return asked
