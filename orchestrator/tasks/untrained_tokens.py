"""Finds special tokens that the data teaches and that the base model was never trained on, such as a chat template's.

Pretraining moves the head's rows of all unused tokens alike. While such a row is frozen, no hidden state can make its
token much likelier than the other unused ones.
"""

from collections.abc import Iterable

import torch
from transformers import PreTrainedTokenizerBase

from orchestrator.data.columns import listed
from orchestrator.data.examples import Examples
from orchestrator.models.config import load_config
from orchestrator.models.loading import ModelLoader
from orchestrator.models.token_rows import is_row_trained
from orchestrator.spec.errors import JobError
from orchestrator.spec.events import Listener, Notice
from orchestrator.spec.job import Job
from orchestrator.tasks.encoders.chat import ChatFormat
from orchestrator.tasks.encoders.tokens import end_tokens

# The distance to the nearest other row of the head, as a share of the row's norm. In SmolLM2-135M it is 0.014 for the
# unused <|im_end|>, 0.14 after instruction tuning, and 0.4 or more for ordinary tokens.
_LEAST_DISTANCE = 0.05
_ROWS_AT_ONCE = 4096


def require_learnable_stop(job: Job, loader: ModelLoader, tokenizer: PreTrainedTokenizerBase) -> None:
    """Refuses an adapter on chats that could not learn to end its turns."""
    head = loader.model.get_output_embeddings()
    if not job.adapter or head is None or loader.model.config.is_encoder_decoder:
        return
    stop = ChatFormat(tokenizer, end_tokens(job.model, load_config(job.model))).stop_ids[:1]
    if stop and not is_row_trained(head, stop[0]) and _never_trained(job, loader, stop):
        token = tokenizer.convert_ids_to_tokens(stop[0])
        raise JobError(
            f"the chat template closes turns with {token!r}, which {job.model.path} was never trained on: its head "
            "cannot tell that token from other unused ones. An adapter leaves the head frozen, so the model would not "
            f"learn to stop. Train the token's row too, with model.new_tokens: [{token!r}]. Or start from the instruct "
            "model, train all weights, or set data.chat_template: plain."
        )


def warn_of_untrained_tokens(
    job: Job, loader: ModelLoader, tokenizer: PreTrainedTokenizerBase, examples: Examples, emit: Listener
) -> None:
    head = loader.model.get_output_embeddings()
    if head is None:
        return
    special = tokenizer.added_tokens_decoder.keys() - set(loader.new_tokens.ids)
    untrained = _never_trained(job, loader, sorted(special & examples.trained_tokens()))
    if not untrained:
        return
    frozen = [token for token in untrained if not is_row_trained(head, token)]
    names = listed(tokenizer.convert_ids_to_tokens(frozen or untrained))
    remedy = "Their rows train here, but may need many steps."
    if frozen:
        remedy = "An adapter leaves their rows frozen, so it cannot learn to write them. List them in model.new_tokens."
    message = f"The data teaches tokens that {job.model.path} was never trained on: {names}. {remedy}"
    emit(Notice(message=message, warning=True))


def warn_of_unused_tokens(job: Job, tokenizer: PreTrainedTokenizerBase, examples: Examples, emit: Listener) -> None:
    """A new token that no example has stays untrained too, and is likely a slip of the pen."""
    if not job.model.new_tokens:
        return
    used = examples.tokens()
    unused = [token for token in job.model.new_tokens if tokenizer.convert_tokens_to_ids(token) not in used]
    if unused:
        emit(Notice(message=f"model.new_tokens: no training example has {listed(unused)}.", warning=True))


def _never_trained(job: Job, loader: ModelLoader, tokens: Iterable[int]) -> list[int]:
    """Gives those whose row of the stored head has a twin. The model's own end tokens were trained in any case."""
    ends = end_tokens(job.model, load_config(job.model))
    tokens = [token for token in tokens if token not in ends]
    head = loader.stored_head() if tokens else None  # [vocabulary, hidden]
    if head is None:
        return []
    tokens = [token for token in tokens if token < len(head)]
    rows = head[tokens].float()
    distances = torch.cat([torch.cdist(rows, others.float()) for others in head.split(_ROWS_AT_ONCE)], dim=1)
    distances[range(len(tokens)), tokens] = torch.inf
    has_twin = distances.amin(dim=1) <= _LEAST_DISTANCE * rows.norm(dim=1)
    return [token for token, is_twin in zip(tokens, has_twin, strict=True) if is_twin]
