"""A model's config and tokenizer, with clear errors. No weights are read here."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub.errors import GatedRepoError, HFValidationError, RevisionNotFoundError, StrictDataclassError
from tokenizers import AddedToken
from transformers import CONFIG_MAPPING, AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from orchestrator.models.families.base import Family
from orchestrator.models.families.table import FAMILIES, family_of, family_of_type
from orchestrator.spec.errors import JobError, did_you_mean
from orchestrator.spec.hub import find_file, waits_for_the_hub
from orchestrator.spec.model import ModelSpec

_TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)


@waits_for_the_hub
def load_config(spec: ModelSpec) -> PreTrainedConfig:
    with explained("model.path", spec.path):
        config = _stored_config(spec)
    if spec.init == "random":
        for part in (config, config.get_text_config()):  # it describes the files, of which none is read
            vars(part).pop("quantization_config", None)
        if "vocab_size" not in spec.config:
            _follow_tokenizer(config, spec)
    if derive_sizes := family_of(config).derive_sizes:
        derive_sizes(config, spec.config)
    for key, value in spec.config.items():
        if key == "vocab_size" and type(value) is int:
            _resize_vocabulary(config, value)
        _override(config, key, value)
    if spec.new_tokens and "vocab_size" not in spec.config:
        _resize_vocabulary(config, max(config.get_text_config().vocab_size, _vocabulary_of(spec)[0]))
    return config


def _resize_vocabulary(config: PreTrainedConfig, size: int) -> None:
    """Some configs repeat the size, for the embeddings of each layer or for a decoder's."""
    old_size = getattr(config.get_text_config(), "vocab_size", None)
    for part in (config, config.get_text_config()):
        for key, value in vars(part).items():
            if "vocab_size" in key and value == old_size:
                setattr(part, key, size)


def _stored_config(spec: ModelSpec) -> PreTrainedConfig:
    stored, _ = PreTrainedConfig.get_config_dict(spec.path, revision=spec.revision)
    model_type = stored.get("model_type")
    if native_format := _native_family(stored).native_format:
        return native_format.translate(stored, spec.path)
    if register := family_of_type(model_type).register:
        register()
    elif stored and "auto_map" not in stored and model_type not in CONFIG_MAPPING:
        native = " or ".join(sorted({family.name for family in FAMILIES if family.native_format}))
        problem = f"it names no model_type, and is not {native}'s native config"
        if model_type:
            problem = f"its model_type, {model_type!r}, is unknown"
        raise JobError(
            f"model.path: the config.json of {spec.path} is of no known model: {problem}. Use a model in "
            "transformers' format, or register its class in a file of imports."
        )
    return AutoConfig.from_pretrained(spec.path, revision=spec.revision, trust_remote_code=spec.trust_remote_code)


def _native_family(stored: dict[str, Any]) -> Family:
    """Finds the family in whose native format a stored config is. Any other gets the record of a stock model."""
    for family in FAMILIES:
        if family.native_format and family.native_format.recognizes(stored):
            return family
    return Family()


def _follow_tokenizer(config: PreTrainedConfig, spec: ModelSpec) -> None:
    """Where there is none, as in planning, the config stays as it is."""
    with suppress(JobError):
        size, special = _vocabulary_of(spec)
        text = config.get_text_config()
        text.vocab_size = size
        for key, token in special.items() if spec.tokenizer else ():
            if getattr(text, key, None) is not None:
                setattr(text, key, token)


def _vocabulary_of(spec: ModelSpec) -> tuple[int, dict[str, int | None]]:
    """Gives the tokenizer's size, and the ids of its special tokens by their keys in a config."""
    changed_at = [file.stat().st_mtime_ns for file in Path(spec.tokenizer or spec.path).glob("token*")]
    return _vocabulary(spec.model_dump_json(exclude={"config"}), tuple(changed_at))


@cache
def _vocabulary(spec: str, _changed_at: tuple[int, ...]) -> tuple[int, dict[str, int | None]]:
    """A tokenizer takes up to seconds to load, and a config is asked for often."""
    tokenizer = load_tokenizer(ModelSpec.model_validate_json(spec))
    return len(tokenizer), {key: getattr(tokenizer, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}


@waits_for_the_hub
def pinned_revision(spec: ModelSpec) -> str | None:
    """The commit that a hub model's revision names now."""
    if Path(spec.path).is_absolute():
        if spec.revision:
            raise JobError(f"model.revision applies to the hub, and {spec.path} is a folder. Remove it.")
        return None
    with explained("model.path", spec.path):
        if (config := find_file(spec.path, "config.json", spec.revision)) is None:
            raise FileNotFoundError("config.json")
    return config.parent.name


@waits_for_the_hub
def load_tokenizer(spec: ModelSpec) -> PreTrainedTokenizerBase:
    key, path = ("model.tokenizer", spec.tokenizer) if spec.tokenizer else ("model.path", spec.path)
    revision = None if spec.tokenizer else spec.revision
    with explained(key, path):
        for name in _TOKENIZER_FILES:  # while the hub is away, transformers would load a tokenizer without them
            find_file(path, name, revision)
        if not spec.tokenizer:
            _refuse_native_without_tokenizer(spec)
        tokenizer = AutoTokenizer.from_pretrained(path, revision=revision, trust_remote_code=spec.trust_remote_code)
    if spec.init == "random" and tokenizer.eos_token is None:
        tokenizer.eos_token = tokenizer.sep_token  # BERT's kind, whose separator a new model can learn as its end
    # Without tokenizer files, transformers builds one of special tokens alone.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise JobError(f"{key}: {path} has no tokenizer files. Name a tokenizer in model.tokenizer.")
    if spec.new_tokens:
        _add_tokens(tokenizer, spec.new_tokens)
    return tokenizer


def _add_tokens(tokenizer: PreTrainedTokenizerBase, tokens: list[str]) -> None:
    """They are not marked as special, so that decoding keeps them."""
    known = tokenizer.get_vocab()
    added = tokenizer.get_added_vocab()
    for token in tokens:
        if token in known and token not in added:
            raise JobError(
                f"model.new_tokens: {token!r} is an ordinary token of this tokenizer already, and as a new one it "
                f"would be cut out of the words that contain it. Remove it, or give it another spelling, such as "
                f"'<{token}>'."
            )
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in tokens if token not in known])


def _refuse_native_without_tokenizer(spec: ModelSpec) -> None:
    stored, _ = PreTrainedConfig.get_config_dict(spec.path, revision=spec.revision)
    family = _native_family(stored)
    if family.native_format and not find_file(spec.path, "tokenizer.json", spec.revision):
        raise JobError(
            f"{spec.path} is a native {family.name} checkpoint, which has no tokenizer. Name the one that it was "
            f"trained with; {family.native_format.tokenizer_advice}"
        )


def _configs_with_key(config: PreTrainedConfig, key: str) -> list[PreTrainedConfig]:
    """A multimodal model keeps the language model's settings in a config of their own, and may repeat some."""
    candidates = [config]
    if getattr(config, "text_config", None):
        candidates.append(config.text_config)
    return [candidate for candidate in candidates if key in _keys_of(candidate)]


def _keys_of(config: PreTrainedConfig) -> list[str]:
    return [*config.to_dict(), *config.attribute_map]


def _override(config: PreTrainedConfig, key: str, value: Any) -> None:
    if key == "text_config":
        raise JobError(
            "model.config.text_config cannot be replaced. Give the language model's keys right in model.config."
        )
    owners = _configs_with_key(config, key)
    if not owners:
        known = [*_keys_of(config), *_keys_of(config.get_text_config())]
        raise JobError(f"model.config: a {config.model_type} model has no '{key}'. {did_you_mean(key, known)}")
    try:
        for owner in owners:
            setattr(owner, key, value)
    except Exception as error:  # each config class validates in its own way
        raise JobError(f"model.config.{key} cannot be {value!r}: {str(error).splitlines()[-1].strip()}") from None


@contextmanager
def explained(key: str, path: str) -> Iterator[None]:
    """Turns the failures of the hub and of transformers' loaders into one message."""
    if Path(path).is_absolute() and not Path(path).is_dir():
        raise JobError(f"{key}: there is no folder {path}. Check the path, or give a hub id.")
    try:
        yield
    except StrictDataclassError as error:
        raise JobError(
            f"{key}: the config.json of {path} is invalid: {error.__cause__ or error}. Correct it."
        ) from None
    except (OSError, ValueError) as error:
        raise JobError(f"{key}: {_reason(path, error)}") from None


def _reason(path: str, error: BaseException) -> str:
    causes = (error, error.__cause__)
    if any(isinstance(cause, GatedRepoError) for cause in causes):
        return f"{path} is gated. Accept its terms at https://huggingface.co/{path}, then set HF_TOKEN."
    if any(isinstance(cause, RevisionNotFoundError) for cause in causes):
        return f"{path} has no such revision. Check model.revision."
    if "trust_remote_code" in str(error):
        return f"{path} comes with Python code of its own. If you trust it, set model.trust_remote_code: true."
    if "instantiate the backend tokenizer" in str(error):
        return f"{path} has no tokenizer files that can be read. Name a tokenizer in model.tokenizer."
    if isinstance(error, PermissionError):
        return f"{path} cannot be loaded, as access to {error.filename} is denied. Allow it, or set HF_HOME elsewhere."
    if isinstance(error, OSError | HFValidationError) and not Path(path).is_dir():
        return (
            f"'{path}' is neither a folder nor a model that can be reached on the Hugging Face hub. "
            "Check the spelling and the network; for a private model, set HF_TOKEN."
        )
    return f"{path} cannot be loaded: {str(error).splitlines()[0]}"
