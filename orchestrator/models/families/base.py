"""The record of a model family. It imports no torch, so a record's functions import what they need when called."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

    from orchestrator.models.kernel_api.kernel import Kernel
    from orchestrator.models.packed import Packed


@dataclass(frozen=True)
class NativeFormat:
    """A checkpoint format of the model's makers, whose config.json is not in transformers' terms."""

    recognizes: Callable[[dict[str, Any]], bool]
    """Says whether a stored config is in this format."""
    translate: Callable[[dict[str, Any], str], "PreTrainedConfig"]
    """Takes the stored config, and the model's path for its errors."""
    tokenizer_advice: str
    """Such checkpoints have no tokenizer. This tells the user which one to name."""


@dataclass(frozen=True)
class Family:
    """How some models differ from a stock transformers model, which the defaults describe."""

    name: str = ""
    """What messages call it."""
    model_types: tuple[str, ...] = ()

    # The config
    native_format: NativeFormat | None = None
    register: Callable[[], None] | None = None
    """Makes the model known to transformers' auto classes, if transformers does not have it."""
    derive_sizes: Callable[["PreTrainedConfig", Mapping[str, Any]], None] | None = None
    """Sets the sizes that follow from the overrides in `model.config`, before those are applied."""
    overflows_in_fp16: bool = False
    """Whether its activations exceed the range of fp16."""
    first_position: int = 0
    """The row of its table of positions that the first token gets."""
    has_positions: bool = True
    """If not, `max_position_embeddings` is only the length that it was trained at."""

    # The model and its weights
    replace_modules: Callable[["PreTrainedModel"], None] | None = None
    """Gives a new skeleton our own modules, which keep transformers' parameters under the same names."""
    stored_names: Mapping[str, str] = field(default_factory=dict)
    """Maps names in published checkpoints to the model's own, where transformers has no rule for them."""
    has_separate_head: Callable[["PreTrainedConfig"], bool] | None = None
    """Says whether the head has its own weights, where transformers marks every such config as tied."""
    save_code: Callable[["PreTrainedConfig", str], None] | None = None
    """Writes the model's code into a folder, from which plain transformers loads it under `trust_remote_code`."""
    no_weight_decay: tuple[str, ...] = ()
    """The last parts of the names of parameters that have the shape of a matrix without being a weight matrix."""

    # Adapters and quantization
    bypassed_layers: tuple[str, ...] = ()
    """Linear layers that transformers' own code does not always call, so that plain PEFT cannot adapt them."""
    unquantized_layers: tuple[str, ...] = ()
    """Linear layers that stay unquantized, since their parent module may read the weight without calling them."""

    # Packing and kernels
    packed_inputs: Callable[["Packed"], dict[str, Any]] | None = None
    """Gives its arguments for a packed row, besides the tokens, if they are not those of an attention model."""
    packing_tolerance: float = 1e-3
    """The relative error that the self-check allows a packed token, in fp32."""
    compiles: bool = False
    """Whether its layers are tested under `torch.compile`, so that the planner may choose that unasked."""
    rms_norms: tuple[str, ...] = ()
    """The names of its classes that compute what `LlamaRMSNorm` does. They get the RMSNorm kernels."""
    zero_centered_norms: tuple[str, ...] = ()
    """Likewise for `Gemma2RMSNorm`, which multiplies by one plus its weight."""
    swiglu_mlps: tuple[str, ...] = ()
    """Likewise for `LlamaMLP` and the SwiGLU kernel."""
    rotary_attentions: tuple[str, ...] = ()
    """Likewise for `LlamaAttention` and the RoPE kernel."""
    kernels: Callable[[], Sequence["Kernel"]] | None = None
    """Gives the kernels for its own modules, which join the kernel table."""
