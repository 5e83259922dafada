"""The README of an exported model. It names no local path and quotes no row."""

import re
from pathlib import Path
from typing import Any

from orchestrator.runtime.use.trained import Trained
from orchestrator.spec.yaml_text import dump
from orchestrator.storage.run_folder import Evaluation

_PROMPTING = {
    "plain": "Rows were put into these templates, and prompts should be too:",
    "chat": "Prompt it through the tokenizer's chat template, with `add_generation_prompt=True`.",
    "alpaca": "Prompt it in the wording of Stanford Alpaca.",
}
_TEMPLATE_KEYS = ("text", "prompt", "completion", "choices")


def model_card(trained: Trained, architecture: str, is_whole: bool, notes: list[str]) -> str:
    job = trained.original
    base = Path(job.model.path).name if Path(job.model.path).is_absolute() else job.model.path
    classifies = job.task.type == "classification"
    front = {
        "library_name": "transformers" if is_whole else "peft",
        "pipeline_tag": "text-classification" if classifies else "text-generation",
        **({"base_model": base} if base == job.model.path and job.model.init == "pretrained" else {}),
    }
    settings = job.model_dump(mode="json", include={"task", "model", "adapter", "train"}, exclude_none=True)
    settings["model"] = {key: value for key, value in settings["model"].items() if key != "tokenizer"} | {"path": base}
    settings.get("adapter", {}).pop("path", None)
    keys = job.data.train_sources[0].layout_keys() or job.data.layout_keys()
    templates = {key: keys[key] for key in _TEMPLATE_KEYS if key in keys}
    parts = [
        f"---\n{dump(front)}---",
        "# Fine-tuned model" if is_whole else "# Fine-tuned adapter",
        f"The weights after step {trained.step}.",
        *notes,
        "## Use",
        _fenced(_loading_code(architecture, base if job.model.init == "pretrained" else None, is_whole), "python"),
        *([_PROMPTING[trained.prompt_form]] if templates or trained.prompt_form != "plain" else []),
        *([_fenced(dump(templates), "yaml")] if templates else []),
        *(["## Evaluation", _fenced(dump(scores), "yaml")] if (scores := _scores(trained)) else []),
        "## Training",
        _fenced(dump(settings), "yaml"),
    ]
    return "\n\n".join(parts) + "\n"


def _loading_code(architecture: str, base: str | None, is_whole: bool) -> str:
    kinds = {"ForSequenceClassification": "SequenceClassification", "ForConditionalGeneration": "Seq2SeqLM"}
    auto = "AutoModelFor" + next((kind for end, kind in kinds.items() if architecture.endswith(end)), "CausalLM")
    trust = ", trust_remote_code=True" * architecture.startswith("HGRNBit")  # its code is saved with it
    lines = ["import transformers", "", f"tokenizer = transformers.AutoTokenizer.from_pretrained(folder{trust})"]
    if is_whole:
        return "\n".join([*lines, f"model = transformers.{auto}.from_pretrained(folder{trust})\n"])
    config = ", config=transformers.AutoConfig.from_pretrained(folder)" * auto.endswith("Classification")
    source = repr(base) if base else "folder + '/base'"
    lines.append(f"base = transformers.{auto}.from_pretrained({source}{config}{trust})")
    return "\n".join(["import peft", *lines, "model = peft.PeftModel.from_pretrained(base, folder)\n"])


def _scores(trained: Trained) -> dict[str, Any]:
    summary = trained.folder.summary()
    at_step = (it for it in summary.evaluations if it.step == trained.step and not it.earlier_data)
    evaluations = {"before": summary.eval_before, "after": next(at_step, None)}
    return {when: _figures(it) for when, it in evaluations.items() if it and not it.earlier_data}


def _figures(evaluation: Evaluation) -> dict[str, Any]:
    figures: dict[str, Any] = _rounded(evaluation.numbers())
    if overlap := getattr(evaluation, "overlap", None):
        figures["examples_also_trained_on"] = f"{overlap['trained_on']} of {overlap['examples']}"
        if overlap["scores_without"]:
            figures["without_those"] = _rounded(overlap["scores_without"])
    return figures


def _rounded(scores: dict[str, float | None] | dict[str, float]) -> dict[str, float]:
    return {name: round(value, 4) for name, value in scores.items() if value is not None}


def _fenced(text: str, language: str) -> str:
    """No run of backticks in the user's text can close it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}{fence}"
