"""From records to token arrays, one encoder for each task. Needs no torch."""

from typing import TYPE_CHECKING

from orchestrator.data.encoding import Encoder
from orchestrator.spec.errors import JobError
from orchestrator.spec.job import Job
from orchestrator.tasks.encoders.answers import AnswersEncoder
from orchestrator.tasks.encoders.chat import ChatFormat
from orchestrator.tasks.encoders.chat_rendering import OTHER_TEMPLATE
from orchestrator.tasks.encoders.chat_templates import jinja_text, with_defaults
from orchestrator.tasks.encoders.classification import ClassificationEncoder
from orchestrator.tasks.encoders.custom import CustomEncoder
from orchestrator.tasks.encoders.limits import BLOCK_LENGTH, Limits, length_limit
from orchestrator.tasks.encoders.sft import SupervisedEncoder
from orchestrator.tasks.encoders.sft_causal import CausalEncoder
from orchestrator.tasks.encoders.sft_paired import PairedEncoder
from orchestrator.tasks.encoders.text import TextEncoder
from orchestrator.tasks.encoders.tokens import Tokens, end_tokens, special_tokens_around

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase


def tokenizer_for(job: Job) -> "PreTrainedTokenizerBase":
    """The job's tokenizer, with `data.chat_template` as its template."""
    from orchestrator.models.config import load_tokenizer  # takes seconds, which a bad job is spared

    tokenizer = load_tokenizer(job.model)
    if job.data.chat_template == "model":
        if not tokenizer.chat_template:
            raise JobError(f"data.chat_template is 'model', but {tokenizer.name_or_path} has none. {OTHER_TEMPLATE}")
    elif job.data.chat_template:
        starts_texts = tokenizer.bos_token_id in special_tokens_around(tokenizer)[0]
        tokenizer.chat_template = jinja_text(job.data.chat_template, with_start_token=starts_texts)
    if job.data.chat_template_kwargs:
        if not tokenizer.chat_template:
            raise JobError(f"data.chat_template_kwargs needs a chat template, and the model has none. {OTHER_TEMPLATE}")
        tokenizer.chat_template = with_defaults(tokenizer.chat_template, job.data.chat_template_kwargs)
    return tokenizer


def encoder_for(
    job: Job, tokenizer: "PreTrainedTokenizerBase", config: "PreTrainedConfig", format_1: bool = False
) -> Encoder:
    """With `format_1`, the examples are those that a run of format 1 began with."""
    task, limits = job.task, Limits.of(config)
    limits.require_room_for(tokenizer)
    if task.type == "classification":
        assert task.labels, "they are settled before the data is encoded"
        tokens = Tokens(tokenizer, needs_end=config.is_encoder_decoder)
        return ClassificationEncoder(tokens, limits, job.data, task.labels, closed=config.is_encoder_decoder)
    if task.is_custom:
        return CustomEncoder(job, tokenizer, Tokens(tokenizer, needs_end=False), limits)
    if task.type == "text":
        if config.is_encoder_decoder:
            raise JobError(
                f"{job.model.path} is an encoder-decoder model, which needs a source for each target and cannot "
                "learn plain text. Use task: sft, or a decoder-only model."
            )
        return TextEncoder(Tokens(tokenizer), limits, length_limit(job, config) or BLOCK_LENGTH)
    single = supervised_encoder(job, tokenizer, config, format_1)
    return single if task.type == "sft" else AnswersEncoder(single, task.type)


def supervised_encoder(
    job: Job, tokenizer: "PreTrainedTokenizerBase", config: "PreTrainedConfig", format_1: bool = False
) -> SupervisedEncoder:
    kind = PairedEncoder if config.is_encoder_decoder else CausalEncoder
    chat_format = ChatFormat(tokenizer, end_tokens(job.model, config), closes_turns=not format_1)
    return kind(Tokens(tokenizer), Limits.of(config), chat_format, job.data, keeps_prompts=not format_1)
