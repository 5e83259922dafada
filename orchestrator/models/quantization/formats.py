"""The table of formats that a model may be published in."""

from collections.abc import Callable
from typing import Any

from pydantic import ValidationError
from transformers import PreTrainedConfig

from orchestrator.models.quantization.bitsandbytes import PublishedBitsAndBytes
from orchestrator.models.quantization.compressed_tensors import PublishedInt4
from orchestrator.models.quantization.fp8 import PublishedFP8
from orchestrator.models.quantization.mxfp4 import PublishedMXFP4
from orchestrator.models.quantization.published import PublishedQuantization, unsupported
from orchestrator.spec.errors import JobError

FORMATS: dict[str, Callable[[dict[str, Any], str], PublishedQuantization]] = {
    "bitsandbytes": PublishedBitsAndBytes,
    "compressed-tensors": PublishedInt4,
    "fp8": PublishedFP8,
    "mxfp4": PublishedMXFP4,
}
"""By `quant_method`. Each is built from the `quantization_config` and the version of transformers that wrote it."""


def published_quantization(config: PreTrainedConfig) -> PublishedQuantization | None:
    """Gives how the model's files are quantized, if they are, and refuses formats that cannot be read."""
    settings = getattr(config, "quantization_config", None)
    settings = settings or getattr(config.get_text_config(), "quantization_config", None)
    if not settings:
        return None
    if not isinstance(settings, dict):
        raise _unreadable("quantization_config", "it is no mapping")
    method = _method(settings)
    if method is None:
        raise unsupported("a method that its config does not name, as MLX's do not")
    if method not in FORMATS:
        raise unsupported(repr(method))
    try:
        return FORMATS[method](settings, config.transformers_version or "")
    except ValidationError as error:
        fault = error.errors()[0]
        raise _unreadable(".".join(map(str, ("quantization_config", *fault["loc"]))), fault["msg"]) from None


def remove_quantization(config: PreTrainedConfig) -> None:
    """Makes the config that of the same model with unquantized weights."""
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)


def _method(settings: dict[str, Any]) -> str | None:
    if settings.get("quant_method"):
        return str(settings["quant_method"]).lower()
    if "load_in_4bit" in settings or "load_in_8bit" in settings:  # early releases named no method
        return "bitsandbytes"
    return None


def _unreadable(key: str, reason: str) -> JobError:
    return JobError(
        f"model.path: {key} in its config.json cannot be read ({reason}). "
        "Download the model again, or use the model that it was made from."
    )
