"""Refuses an adapter that could not learn to end its turns, as the base model was never trained on the token for it."""

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from orchestrator.models.config import load_config
from orchestrator.models.pretrained import PretrainedWeights
from orchestrator.spec.errors import JobError
from orchestrator.spec.job import Job
from orchestrator.tasks.encoders.chat import ChatFormat
from orchestrator.tasks.encoders.tokens import end_tokens

# The distance to the nearest other row of the head, as a share of the row's norm. In SmolLM2-135M it is 0.014 for the
# unused <|im_end|>, 0.14 after instruction tuning, and 0.4 or more for ordinary tokens.
_LEAST_DISTANCE = 0.05
_ROWS_AT_ONCE = 4096


def require_learnable_stop(job: Job, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    """For a job that trains on chats. `model` has its adapter, and need not have weights.

    Pretraining moves the head's rows of all unused tokens alike. While the head is frozen, no hidden state can then
    make one of them much likelier than the others.
    """
    head = model.get_output_embeddings()
    if not job.adapter or job.model.init != "pretrained" or head is None or model.config.is_encoder_decoder:
        return
    if any(parameter.requires_grad for parameter in head.parameters()):
        return
    ends = end_tokens(job.model, load_config(job.model))
    stop = ChatFormat(tokenizer, ends).stop_ids[:1]
    if not stop or stop[0] in ends:
        return
    stored = PretrainedWeights(job.model, model)
    names = [name for name, tensor in model.state_dict(keep_vars=True).items() if tensor is head.weight]
    read = next(filter(None, map(stored.reader, names)), None)
    if read and _has_twin(read(), stop[0]):
        raise JobError(
            f"the chat template closes turns with {tokenizer.convert_ids_to_tokens(stop[0])!r}, which {job.model.path} "
            "was never trained on: its head cannot tell that token from other unused ones. An adapter leaves the head "
            "frozen, so the model would not learn to stop. Start from the instruct model, train all weights, or set "
            "data.chat_template: plain."
        )


def _has_twin(head: torch.Tensor, token: int) -> bool:
    """`head` is [vocabulary, hidden]."""
    row = head[token].float()
    distances = torch.cat([(rows.float() - row).norm(dim=1) for rows in head.split(_ROWS_AT_ONCE)])
    distances[token] = torch.inf
    return bool(distances.min() <= _LEAST_DISTANCE * row.norm())
