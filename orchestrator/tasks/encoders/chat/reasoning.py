"""Fitting an answer to a prompt that opens, or closes, the model's reasoning for it."""

import re

from orchestrator.data.rows import shown
from orchestrator.tasks.encoders.chat.pieces import PieceError

_END_SEARCHED = 64
_EMPTY_BLOCK = r"(<think>\s*)?</think>|<\|channel>thought\s*<channel\|>|\[THINK\]\s*\[/THINK\]"
_ENDS_OPEN = re.compile(r"<think>\s*\Z")
_ENDS_CLOSED = re.compile(rf"({_EMPTY_BLOCK})\s*\Z")
_BEGINS_OPEN = re.compile(r"\s*<think>\n?")
_BEGINS_EMPTY = re.compile(rf"\s*({_EMPTY_BLOCK})\s*")


def opens_reasoning(prompt: str) -> bool:
    return bool(_at_end(_ENDS_OPEN, prompt))


def closes_reasoning(prompt: str) -> bool:
    return bool(_at_end(_ENDS_CLOSED, prompt))


def answer_after(prompt: str, whole: str, may_close: bool) -> str | None:
    """Returns what the model must write after `prompt` to give the last turn of `whole`, or None if they diverge.

    With `may_close`, an answer without reasoning first closes the block that the prompt has opened.
    """
    if whole.startswith(prompt):
        return whole[len(prompt) :]
    closed = _at_end(_ENDS_CLOSED, prompt)
    prefill = _at_end(_ENDS_OPEN, prompt) or closed
    if not prefill or not whole.startswith(prompt[: prefill.start()]):
        return None
    rest = whole[prefill.start() :]
    if closed:
        empty = _BEGINS_EMPTY.match(rest)
        return rest[empty.end() :] if empty else rest
    if again := _BEGINS_OPEN.match(rest):
        return rest[again.end() :]
    if "</think>" in rest:
        return rest
    if not may_close:
        raise PieceError(
            f"the chat template opens every answer with {shown(prefill[0])}, and this one has no reasoning. Give it "
            "reasoning, or begin it with '<think></think>'.",
            "no reasoning",
        )
    closing = "\n</think>\n\n" if prompt.endswith("\n") else "</think>"
    return closing + rest


def with_reasoning(reasoning: str, prompt: str, answer: str) -> str:
    """Puts back the reasoning that a template has cut out. An answer that has a block of its own stays as it is."""
    if opens_reasoning(prompt) and answer.lstrip().startswith("</think>"):
        return reasoning + answer
    if "</think>" in answer:
        return answer
    opening = "" if opens_reasoning(prompt) else "<think>\n"
    return f"{opening}{reasoning}\n</think>\n\n{answer}"


def _at_end(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    return pattern.search(text, max(0, len(text) - _END_SEARCHED))
