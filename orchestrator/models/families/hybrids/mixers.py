"""The hybrids' recurrent and convolutional layers, with a state that starts anew at each packed example.

They keep transformers' parameters, and call every projection as a module, as adapters and ZeRO-3 need. Hidden states
are [batch, tokens, hidden size]. A mask is [batch, tokens so far], and comes only with padding on the left.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import Cache, PreTrainedModel
from transformers.activations import ACT2FN

from orchestrator.models.families.convolution import convolve, without_padding
from orchestrator.models.families.hybrids.delta_rule import gated_delta_rule
from orchestrator.models.families.mamba.mixers import DualScanning, Scanning
from orchestrator.models.kernel_api.kernel import is_of_transformers
from orchestrator.models.packed import Packed


class _HybridMixer:
    """Takes the arguments that the hybrids' decoder layers pass. `self` also has the attributes of the stock class."""

    def forward(
        self: Any,
        hidden_states: Tensor,
        cache: Cache | None = None,
        attention_mask: Tensor | None = None,
        packed: Packed | None = None,
        **_: Any,
    ) -> Tensor:
        hidden = without_padding(hidden_states, attention_mask)
        return self.out_proj(self.mix_tokens(hidden, attention_mask, packed, cache))


class Mamba2Mixer(_HybridMixer, DualScanning):
    def mix_tokens(
        self: Any, hidden: Tensor, mask: Tensor | None, packed: Packed | None, cache: Cache | None
    ) -> Tensor:
        return self.norm(*self.mix(self.in_proj(hidden), mask, packed, cache))


class FalconMixer(_HybridMixer, DualScanning):
    """Falcon-H1 scales what goes into and comes out of the projection, and may have no norm."""

    def mix_tokens(
        self: Any, hidden: Tensor, mask: Tensor | None, packed: Packed | None, cache: Cache | None
    ) -> Tensor:
        projected = self.in_proj(hidden * self.ssm_in_multiplier) * self.mup_vector.to(hidden.dtype)
        y, gate = self.mix(projected, mask, packed, cache)
        if self.mamba_rms_norm:
            return self.norm(y, gate).to(hidden.dtype)
        return y * functional.silu(gate)


class ShortConvolution(_HybridMixer):
    """LFM2's layer is a convolution between two gates."""

    def mix_tokens(
        self: Any, hidden: Tensor, _mask: Tensor | None, packed: Packed | None, cache: Cache | None
    ) -> Tensor:
        input_gate, output_gate, x = self.in_proj(hidden).chunk(3, dim=-1)
        return output_gate * convolve(self.conv, input_gate * x, packed, cache, self.layer_idx)


class GatedDeltaNet(_HybridMixer, Scanning):
    """Qwen3.5's linear attention."""

    reference_scan = staticmethod(gated_delta_rule)

    def mix_tokens(
        self: Any, hidden: Tensor, _mask: Tensor | None, packed: Packed | None, cache: Cache | None
    ) -> Tensor:
        state = self.cached_state(cache)
        mixed, gate, beta, dt = self.project(hidden)
        mixed = ACT2FN[self.activation](convolve(self.conv1d, mixed, packed, cache, self.layer_idx))
        query, key, value = mixed.split([self.key_dim, self.key_dim, self.value_dim], dim=-1)
        query = query.unflatten(-1, (-1, self.head_k_dim))
        key = key.unflatten(-1, (-1, self.head_k_dim))
        value = value.unflatten(-1, (-1, self.head_v_dim))
        log_decay = -self.A_log.float().exp() * functional.softplus(dt.float() + self.dt_bias)
        outputs = self.scan_or_resume((query, key, value, log_decay, beta.sigmoid()), packed, cache, state)
        return self.norm(outputs, gate.reshape(outputs.shape)).flatten(2)

    def project(self: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Gives queries, keys and values side by side, the output gate, and each value head's beta and time step."""
        return self.in_proj_qkv(hidden), self.in_proj_z(hidden), self.in_proj_b(hidden), self.in_proj_a(hidden)


class InterleavedDeltaNet(GatedDeltaNet):
    """Qwen3-Next has the same layer with two projections, whose outputs are ordered head by head."""

    def project(self: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        projected = self.in_proj_qkvz(hidden), self.in_proj_ba(hidden)
        query, key, value, gate, beta, dt = self.fix_query_key_value_ordering(*projected)
        return torch.cat([query.flatten(2), key.flatten(2), value.flatten(2)], dim=-1), gate, beta, dt


# By the name of transformers' class, so that only the model in use is imported.
_OWN_MIXERS: dict[str, type] = {
    "Qwen3_5GatedDeltaNet": GatedDeltaNet,
    "Qwen3_5MoeGatedDeltaNet": GatedDeltaNet,
    "Qwen3NextGatedDeltaNet": InterleavedDeltaNet,
    "GraniteMoeHybridMambaLayer": Mamba2Mixer,
    "BambaMixer": Mamba2Mixer,
    "NemotronHMamba2Mixer": Mamba2Mixer,
    "FalconH1Mixer": FalconMixer,
    "Lfm2ShortConv": ShortConvolution,
    "Lfm2MoeShortConv": ShortConvolution,
}


def replace_mixers(model: PreTrainedModel) -> None:
    for module in model.modules():
        if is_of_transformers(module, _OWN_MIXERS):
            module.__class__ = _with_own_forward(module.__class__)


@cache
def _with_own_forward(stock: type) -> type:
    return type(stock.__name__, (_OWN_MIXERS[stock.__name__], stock), {"__module__": __name__})
