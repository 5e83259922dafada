"""Seeing at the start whether the run folder's disk has room for the checkpoints and the model."""

import shutil

from transformers import PreTrainedModel

from orchestrator.engine.optimizers.base import update_rule_of
from orchestrator.spec.errors import JobError
from orchestrator.spec.events import Listener, Notice
from orchestrator.spec.job import Job
from orchestrator.spec.units import format_bytes
from orchestrator.storage.run_folder import RunFolder


def require_room(job: Job, model: PreTrainedModel, folder: RunFolder, emit: Listener) -> None:
    """Refuses a run that could not be saved, and warns of one that may miss checkpoints. `model` is weightless."""
    if not folder.location.is_local:
        return
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    saved = trained if job.model.init == "pretrained" else list(model.parameters())
    checkpoint = update_rule_of(job.train.optimizer).checkpoint_bytes(model)
    final = sum(weight.numel() * weight.element_size() for weight in saved)
    free = shutil.disk_usage(folder.location.local_path).free
    stored = len(folder.checkpoints.steps())
    sizes = (
        f"{folder.location} has {format_bytes(free)} free, and a checkpoint takes {format_bytes(checkpoint)} and the "
        f"model {format_bytes(final)}"
    )
    # A run that resumes has an older checkpoint, which may make way for the model.
    least = max(checkpoint, final) if stored else checkpoint + final
    if free < least:
        raise JobError(f"output.path: {sizes}. Free some space, or name a folder on a larger disk.")
    # The best is kept besides the latest, and an old one is deleted only when the new one is whole.
    kept = job.output.keep + bool(job.output.eval_every)
    most = (kept - stored) * checkpoint + max(checkpoint, final)
    if free < most:
        message = (
            f"{sizes}. With output.keep: {job.output.keep} a long run needs {format_bytes(most)}. Free some space, or "
            "lower output.keep."
        )
        emit(Notice(message=message, warning=True))
