"""`export`: a folder that plain transformers or PEFT loads, written one weight at a time."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from typing import TYPE_CHECKING

from orchestrator.commands.trained.model_card import model_card
from orchestrator.commands.trained.weights import Trained
from orchestrator.spec.errors import JobError
from orchestrator.spec.events import Listener, Notice, Phase
from orchestrator.spec.paths import refuse_if_vanishing
from orchestrator.storage.location import Location
from orchestrator.storage.retry import explaining_storage
from orchestrator.storage.run_folder import PARTIAL_FILES, remove_partial_files

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def export(trained: Trained, to: Location, merge: bool, emit: Listener) -> None:
    job = trained.job
    if merge and not job.adapter:
        emit(Notice(message="The run trained all weights, so there is no adapter to merge."))
    refuse_if_vanishing(str(to), "--to")
    if to.is_file() or any(not fnmatch(child.name, PARTIAL_FILES) for child in to.children()):
        raise JobError(f"{to} holds other files. Export to a new or empty folder.")
    remove_partial_files(to)  # of an export that was killed
    from orchestrator.models.adapters import why_plain_peft_fails
    from orchestrator.models.merging import merged_tensors, unmerged
    from orchestrator.models.saving import save_model, save_whole_model
    from orchestrator.tasks.companions import save_companions
    from orchestrator.tasks.encoders import tokenizer_for

    loader = trained.loader(emit)
    is_whole = merge or not job.adapter
    notes = []
    if not is_whole and (reason := why_plain_peft_fails(loader.model)):
        raise JobError(f"plain {reason}. Add --merge.")
    if note := _quantization_note(loader.model, job.train.precision, merge):
        notes.append(note)
        emit(Notice(message=note))
    emit(Phase(title="Writing the model"))
    with explaining_storage(to), _emptied_on_failure(to):
        if is_whole:
            save_whole_model(loader.model, merged_tensors(loader), loader.layout(), to, writes=True)
        else:
            save_model(loader.model, trained.original.model, loader.layout(), to, unmerged(loader), writes=True)
        save_companions(loader.model, job, tokenizer_for(job), trained.prompt_form, to)
        (to / "README.md").write(model_card(trained, loader.model, is_whole, notes))


def _quantization_note(model: "PreTrainedModel", precision: str, merge: bool) -> str | None:
    """Says how the export relates to the quantized weights that the adapter was trained over, if it was."""
    from orchestrator.models.quantization.layers import quantized_weights
    from orchestrator.models.quantize import why_only_a_merge_is_exact

    formats = sorted({weight.format.name for weight in quantized_weights(model).values()})
    if not formats:
        return None
    opening = f"The adapter was trained over weights in {' and '.join(formats)}"
    if merge:
        return (
            f"{opening}, so it is merged into those, dequantized to {precision}, and not into the original ones. "
            "The result gives the run's own predictions, and is no longer quantized."
        )
    if reason := why_only_a_merge_is_exact(model):
        return f"{opening}. {reason}, so only an export with --merge gives the run's own predictions."
    return f"{opening}. It gives the run's own predictions over those, as the code in its model card loads them."


@contextmanager
def _emptied_on_failure(folder: Location) -> Iterator[None]:
    """Half a model would pass for a whole one, and stand in the way of the next try."""
    try:
        yield
    except BaseException:
        with suppress(OSError):
            for child in folder.children():
                child.remove()
        raise
