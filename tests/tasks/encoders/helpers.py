"""Tokenizers of different kinds, and encoding without files."""

import functools
from itertools import groupby

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from orchestrator.data.rows import Row
from orchestrator.data.tally import Tally
from orchestrator.spec.data import DataSpec
from orchestrator.tasks.encoders.chat import ChatFormat
from orchestrator.tasks.encoders.chat.templates import jinja_text
from orchestrator.tasks.encoders.limits import Limits
from orchestrator.tasks.encoders.supervised import CausalEncoder
from orchestrator.tasks.encoders.tokens import Tokens
from tests.data.helpers import GPT2

NO_LIMITS = Limits(None, None, None)


@functools.cache
def tokenizer_of(name):
    if name == "pieces":
        return _sentence_pieces()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if name == GPT2:
        tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


@functools.cache
def tokens_of(name):
    return Tokens(tokenizer_of(name))


def _sentence_pieces():
    """Like Llama 2's: a start token, ▁ for spaces and before the first word, and bytes for all it does not know."""
    special = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    merges = [("▁", "a"), ("a", "b"), ("▁a", "b"), ("▁", "b")]
    pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges, byte_fallback=True))
    backend.add_special_tokens(special)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def through(encoder, records, tally=None):
    tally = tally or Tally()
    rows = [Row((0, number), {}, 0) for number in range(1, len(records) + 1)]
    batches = encoder.finish([encoder.encode(rows, records, tally)], tally)
    return [example for batch in batches for example in batch.to_pylist()]


def supervised(name, records, template=None, tally=None, kind=CausalEncoder, **data):
    """The examples of pairs or chats. The tokenizer keeps the template until the next call."""
    tokenizer = tokenizer_of(name)
    tokenizer.chat_template = template and jinja_text(template)
    spec = DataSpec(train="unused.jsonl", **{"max_length": 100_000, **data})
    return through(kind(tokens_of(name), NO_LIMITS, ChatFormat(tokenizer), spec), records, tally)


def turns_in(name, examples):
    """For each run of trained tokens: the ids before it, and its text."""
    turns = []
    for example in examples:
        ids, start = example["input_ids"], 0
        for trained, run in groupby(example["trained"]):
            end = start + len(list(run))
            if trained:
                turns.append((ids[:start], tokenizer_of(name).decode(ids[start:end])))
            start = end
    return turns


def answers_in(name, examples):
    return [text for _, text in turns_in(name, examples)]
