"""The files of a multimodal model's processor. They are copied unread, as loading one needs image libraries."""

from pathlib import Path

from orchestrator.models.config import explained, load_config
from orchestrator.spec.hub import find_file, waits_for_the_hub
from orchestrator.spec.model import ModelSpec

CHAT_TEMPLATE = "chat_template.json"
"""The older form of a processor's template. Where it exists, processors prefer it to the tokenizer's."""
_FILES = (
    CHAT_TEMPLATE,
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)


@waits_for_the_hub
def fetch_processor_files(spec: ModelSpec) -> list[Path]:
    """Returns the local paths of those that the model has."""
    config = load_config(spec)
    if config.get_text_config() is config:
        return []
    with explained("model.path", spec.path):
        found = [find_file(spec.path, name, spec.revision) for name in _FILES]
    return [file for file in found if file]
