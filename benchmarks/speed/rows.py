"""Rows that repeat themselves in the ways that real data does, made from the public data sets."""

import csv
import json
import random
from itertools import pairwise
from pathlib import Path
from typing import Any

Rows = list[dict[str, Any]]

_ROWS = 200
_TOOLS = [
    {"name": "route", "description": "Hand the message to the team for its topic.", "parameters": {"topic": "string"}},
    {"name": "freeze_card", "description": "Block a lost or stolen card at once.", "parameters": {"card": "string"}},
    {"name": "balance", "description": "Look up what is in an account.", "parameters": {"account": "string"}},
]
_SYSTEM = f"You are the first line of a bank's support. Answer with one call of these tools.\n{json.dumps(_TOOLS)}"


def tool_chats(data: Path) -> Rows:
    """BANKING77's messages after one system prompt with a tool list, which makes three quarters of the tokens."""
    with (data / "banking77/train.csv").open(newline="") as file:
        messages = random.Random(0).sample(list(csv.DictReader(file)), _ROWS)
    rows = []
    for message in messages:
        call = json.dumps({"name": "route", "topic": message["category"]})
        turns = {"system": _SYSTEM, "user": message["text"], "assistant": call}
        rows.append({"messages": [{"role": role, "content": content} for role, content in turns.items()]})
    return rows


def preference_pairs(data: Path) -> Rows:
    """A GSM8K question, the start of its solution, and that of another's. Each has half the question's words."""
    problems = _problems(data)
    rows = []
    for problem, other in pairwise(problems):
        words = len(problem["question"].split()) // 2
        chosen, rejected = (" ".join(_prose(it["answer"])[:words]) for it in (problem, other))
        rows.append({"prompt": problem["question"], "chosen": f" {chosen}", "rejected": f" {rejected}"})
    return [row for row in rows if row["chosen"] != row["rejected"]]


def judged_answers(data: Path) -> Rows:
    """One answer of each of those pairs, good and bad in turn. No two rows have the same prompt."""
    return [
        {"prompt": pair["prompt"], "completion": pair["rejected" if number % 2 else "chosen"], "label": not number % 2}
        for number, pair in enumerate(preference_pairs(data))
    ]


def four_choices(data: Path) -> Rows:
    """A GSM8K question, with its result among those of three others."""
    problems, draw = _problems(data), random.Random(0)
    results = [problem["answer"].rpartition("#### ")[2] for problem in problems]
    rows = []
    for problem, result in zip(problems, results, strict=True):
        choices = draw.sample(sorted(set(results) - {result}), 3)
        choices.insert(label := draw.randrange(4), result)
        rows.append({"prompt": f"{problem['question']}\nAnswer:", "choices": choices, "label": label})
    return rows


def _problems(data: Path) -> Rows:
    return [json.loads(line) for line in (data / "gsm8k/train.jsonl").read_text().splitlines()[:_ROWS]]


def _prose(solution: str) -> list[str]:
    """Leaves out the calculator's notes, each of which is one word of many tokens."""
    return [word for word in solution.split() if "<<" not in word]
