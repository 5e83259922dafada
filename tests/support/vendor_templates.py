"""Sample chats, and a judge of how they are encoded with the chat templates in TRL's wheel.

Each template gets a tokenizer of bytes in which its own markers are special tokens, and whose only known end token is
`eos_token`. What is encoded is then judged here, apart from the product's own check: each turn's prompt must have the
tokens that `apply_chat_template` gives, its trained text must hold each piece once, and it must end in a stop token.
"""

import importlib.util
import json
import re
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from orchestrator.data.chats import read_chat
from orchestrator.data.rows import Row, RowError
from orchestrator.data.tally import Tally
from orchestrator.spec.data import DataSpec
from orchestrator.tasks.encoders.chat import ChatFormat
from orchestrator.tasks.encoders.limits import Limits
from orchestrator.tasks.encoders.supervised import CausalEncoder
from orchestrator.tasks.encoders.tokens import Tokens

TRAINS, WITH_SWITCH, NO_PLACE = "yes", "switch", "-"

_MARKER = re.compile(r"<[|｜/]?[A-Za-z][\w▁]*[|｜]?>|\[/?[A-Z_]{3,}\]")
_SWITCH = re.compile(r"chat_template_kwargs to \{(\w+): (true|false)\}")
_TOOL = {
    "name": "tide_table",
    "description": "Gives the tides.",
    "parameters": {
        "type": "object",
        "properties": {"harbour": {"type": "string", "description": "Its name."}, "days": {"type": "integer"}},
        "required": ["harbour"],
    },
}
_ARGUMENTS = '{"harbour": "Tromsø", "days": 317}'
_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "tide_table", "arguments": _ARGUMENTS}}
_QUESTION = {"role": "user", "content": "When is high tide?"}
_ANSWER = {"role": "assistant", "content": "Around noon."}
_REASONING = "The moon is overhead."


class Sample(NamedTuple):
    messages: list[dict[str, Any]]
    learned: list[list[str]]
    """For each of the assistant's turns, the texts that it must hold."""
    tools: list[dict[str, Any]] | None = None


SAMPLES = {
    "plain": Sample(
        [_QUESTION, _ANSWER, {"role": "user", "content": "And low tide?"}, {"role": "assistant", "content": "At six."}],
        [["Around noon."], ["At six."]],
    ),
    "system": Sample([{"role": "system", "content": "You keep a lighthouse."}, _QUESTION, _ANSWER], [["Around noon."]]),
    "reasoning": Sample([_QUESTION, _ANSWER | {"reasoning_content": _REASONING}], [[_REASONING, "Around noon."]]),
    "<think>": Sample(
        [_QUESTION, _ANSWER | {"content": f"<think>\n{_REASONING}\n</think>\n\nAround noon."}],
        [[_REASONING, "Around noon."]],
    ),
    "calls": Sample(
        [
            _QUESTION,
            {"role": "assistant", "content": "", "tool_calls": [_CALL]},
            {"role": "tool", "content": "12:05", "tool_call_id": _CALL["id"], "name": "tide_table"},
            _ANSWER,
        ],
        [["Tromsø", "317"], ["Around noon."]],
    ),
}
SAMPLES["tools"] = SAMPLES["calls"]._replace(tools=[{"type": "function", "function": _TOOL}])


def template_files() -> list[Path]:
    spec = importlib.util.find_spec("trl")
    return sorted(Path(spec.origin).with_name("chat_templates").glob("*.jinja")) if spec and spec.origin else []


def tokenizer_for(template: str) -> PreTrainedTokenizerFast:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<BOS>", "<EOS>", *sorted(set(_MARKER.findall(template)))])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<BOS>", eos_token="<EOS>", chat_template=template
    )


class Trial:
    def __init__(self, file: Path) -> None:
        # The product writes a fixed day where a template asks for today's.
        self.tokenizer = tokenizer_for(re.sub(r"strftime_now\([^)]*\)", "'Monday'", file.read_text("utf-8")))
        self.format = ChatFormat(self.tokenizer)
        spec = DataSpec(train="unused.jsonl")
        self._encoder = CausalEncoder(Tokens(self.tokenizer), Limits(None, None, None), self.format, spec)

    def turns(self, sample: Sample, options: dict[str, bool]) -> list[tuple[list[int], list[int]]]:
        """The tokens before each run of trained tokens, and that run."""
        chat = read_chat(sample.messages, "messages", tools=sample.tools, options=options)
        turns = []
        for example in self._encoder.encode([Row((0, 1), {}, 0)], [chat], Tally()).to_pylist():
            ids, start = example["input_ids"], 0
            for is_trained, run in groupby(example["trained"]):
                end = start + len(list(run))
                if is_trained:
                    turns.append((ids[:start], ids[start:end]))
                start = end
        return turns

    def verdict(self, sample: Sample) -> str:
        """Anything but the three known verdicts is a fault."""
        options = {}
        try:
            turns = self.turns(sample, options)
        except RowError as error:
            if not (switch := _SWITCH.search(error.reason)):
                return f"REFUSED: {error.reason}" if self._can_write(sample) else NO_PLACE
            options = {switch[1]: switch[2] == "true"}
            turns = self.turns(sample, options)
        return self._fault(sample, options, turns) or (WITH_SWITCH if options else TRAINS)

    def _fault(self, sample: Sample, options: dict[str, bool], turns: list[tuple[list[int], list[int]]]) -> str | None:
        indices = [index for index, message in enumerate(sample.messages) if message["role"] == "assistant"]
        if len(turns) != len(indices):
            return "WRONG NUMBER OF TURNS"
        stops = {*self.format.stop_ids, self.tokenizer.eos_token_id}
        for (prompt, answer), index, texts in zip(turns, indices, sample.learned, strict=True):
            given, written = self.tokenizer.decode(prompt), self.tokenizer.decode(answer)
            if given not in self._renderings(sample.messages[:index], sample.tools, True, options):
                return "ANOTHER PROMPT"
            if any(message["content"] not in given for message in sample.messages[:index]):
                return "PROMPT LOST"
            if any(written.count(text) != 1 for text in texts):
                return "ANSWER LOST"
            if answer[-1] not in stops or stops & set(answer[:-1]):
                return "NO STOP AT THE END"
        return None

    def _can_write(self, sample: Sample) -> bool:
        """Whether the template by itself writes all of the chat, as the continuation of its own prompt."""
        wanted = [text for texts in sample.learned for text in texts]
        wanted += [message["content"] for message in sample.messages if message["role"] != "assistant"]
        wanted += [_TOOL["description"]] if sample.tools else []
        prompts = self._renderings(sample.messages[:-1], sample.tools, True, {})
        wholes = self._renderings(sample.messages, sample.tools, False, {})
        complete = [whole for whole in wholes if all(text in whole for text in wanted)]
        return any(whole.startswith(prompt) for whole in complete for prompt in prompts)

    def _renderings(self, messages: list[Any], tools: Any, opening: bool, options: dict[str, bool]) -> list[str]:
        """With arguments as text and as an object, and with content as text and as parts."""
        as_objects = json.loads(json.dumps(messages).replace(json.dumps(_ARGUMENTS), _ARGUMENTS))
        in_parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in as_objects]
        texts = []
        for spelled in (messages, as_objects, in_parts):
            with suppress(Exception):
                texts.append(
                    self.tokenizer.apply_chat_template(
                        spelled, tools=tools, add_generation_prompt=opening, tokenize=False, **options
                    )
                )
        return texts
