"""The fields of the original's config."""

from typing import Any

from transformers import PreTrainedConfig


class HGRNBitConfig(PreTrainedConfig):
    model_type = "hgrn_bit"

    vocab_size: int = 32000
    hidden_size: int = 2048
    num_hidden_layers: int = 24
    hidden_ratio: int | float = 4
    intermediate_size: int | None = None
    use_lower_bound: bool = True
    rms_norm_eps: float = 1e-6
    initializer_range: float = 0.02
    max_position_embeddings: int = 2048
    tie_word_embeddings: bool = False
    use_cache: bool = True
    pad_token_id: int | None = None
    bos_token_id: int | None = 1
    eos_token_id: int | list[int] | None = 2
    # Only these values are implemented.
    hidden_act: str = "swish"
    expand_ratio: int = 1
    use_short_conv: bool = False
    # These choose among the original's kernels, or belong to the short convolution. None changes the result.
    attn_mode: str = "fused_recurrent"
    num_heads: int | None = 1
    fuse_cross_entropy: bool = True
    conv_size: int = 4
    share_conv_kernel: bool = True

    @property
    def mlp_width(self) -> int:
        return self.intermediate_size or -(-int(self.hidden_size * self.hidden_ratio * 2 / 3) // 256) * 256

    @property
    def layer_types(self) -> list[str]:
        """Tells transformers' cache to keep one state for each layer."""
        return ["linear_attention"] * self.num_hidden_layers

    def require_implemented(self) -> None:
        implemented: dict[str, Any] = {"hidden_act": "swish", "expand_ratio": 1, "use_short_conv": False}
        for key, value in implemented.items():
            if getattr(self, key) != value:
                raise ValueError(f"{key} is {getattr(self, key)!r}, and only {value!r} is implemented")
