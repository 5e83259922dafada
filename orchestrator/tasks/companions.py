"""What goes with the weights in a saved model: the tokenizer, its template, stop tokens and a processor's files."""

import json
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from orchestrator.data.examples import PromptForm
from orchestrator.models.config import load_config
from orchestrator.models.heads import is_classifier
from orchestrator.models.processor_files import CHAT_TEMPLATE, fetch_processor_files
from orchestrator.models.saving import staged_into
from orchestrator.models.weight_files import generation_settings
from orchestrator.spec.job import Job
from orchestrator.spec.trained_adapter import stored_json
from orchestrator.storage.location import Location
from orchestrator.storage.run_folder import TRAINED_WITH_FILE, TrainedWith
from orchestrator.tasks.encoders.chat import ChatFormat
from orchestrator.tasks.encoders.tokens import end_tokens, special_tokens_around


def stop_tokens(job: Job, tokenizer: PreTrainedTokenizerBase, form: PromptForm) -> list[int]:
    """Returns the tokens at which generation stops: the model's own, and those that trained answers end in."""
    own = end_tokens(job.model, load_config(job.model))
    of_template = ChatFormat(tokenizer, own).stop_ids if form == "chat" else []
    inherited = _settings_of_adapter(job).get("eos_token_id")
    if not isinstance(inherited, list):
        inherited = [inherited]
    tokens = (*own, tokenizer.eos_token_id, *of_template, *inherited)
    return list(dict.fromkeys(token for token in tokens if token is not None))


def answer_text(tokenizer: PreTrainedTokenizerBase, tokens: Iterable[int], stops: Collection[int]) -> str:
    """Keeps the special tokens that part reasoning, calls and text, and leaves out those that only frame an answer."""
    framing = {*stops, tokenizer.pad_token_id, *special_tokens_around(tokenizer)[0]}
    return str(tokenizer.decode([int(token) for token in tokens if token not in framing]))


def save_companions(
    model: PreTrainedModel, job: Job, tokenizer: PreTrainedTokenizerBase, form: PromptForm, folder: Location
) -> None:
    with staged_into(folder) as scratch:
        if is_classifier(model):  # so that a padded batch gives what its rows give alone
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(model.config.get_text_config().pad_token_id)
            tokenizer.padding_side = "right"
        else:
            settings = (
                _settings_of_adapter(job) or generation_settings(job.model) or model.generation_config.to_diff_dict()
            )
            settings["eos_token_id"] = stop_tokens(job, tokenizer, form) or None
            settings.pop("_from_model_config", None)  # else the model's config would overrule these
            Path(scratch, "generation_config.json").write_text(json.dumps(settings, indent=2) + "\n")
        tokenizer.save_pretrained(scratch)
        _copy_processor_files(job, tokenizer, scratch)
    TrainedWith.of(job, form).write(folder / TRAINED_WITH_FILE)


def _copy_processor_files(job: Job, tokenizer: PreTrainedTokenizerBase, folder: str) -> None:
    """A processor's own chat template is left out if it would hide another one that the tokenizer has."""
    for file in fetch_processor_files(job.model):
        if file.name != CHAT_TEMPLATE or not tokenizer.chat_template:
            shutil.copyfile(file, Path(folder, file.name))


def _settings_of_adapter(job: Job) -> dict[str, Any]:
    """Gives the generation config that was saved with `adapter.path`, which has the stop tokens that it learned."""
    if job.adapter and job.adapter.path:
        return stored_json(job.adapter.path, "generation_config.json") or {}
    return {}
