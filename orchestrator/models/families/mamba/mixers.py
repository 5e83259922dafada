"""Mixers with transformers' parameters, which call every projection as a module and start anew at each packed example.

transformers and `mamba-ssm` multiply by some weights directly, past adapters and past ZeRO-3's gathering.
Hidden states are [batch, tokens, hidden size].
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import Cache, PreTrainedModel
from transformers.models.mamba.modeling_mamba import MambaMixer
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer

from orchestrator.models.families.convolution import convolve, without_padding
from orchestrator.models.families.mamba.scans import dual_scan, selective_scan
from orchestrator.models.packed import Packed


class Scanning:
    """A layer with a recurrent state. Its `reference_scan` gives the outputs and the last state."""

    reference_scan: Callable[..., tuple[Tensor, Tensor]]
    layer_idx: int

    def scan(self, *operands: Tensor, packed: Packed | None = None) -> Tensor:
        """Scans from an empty state. A kernel may take this method's place."""
        continues = None if packed is None else packed.continues
        return self.reference_scan(*operands, continues=continues)[0]

    def cached_state(self, cache: Cache | None) -> Tensor | None:
        """Call this before the convolution, which marks the cache as filled."""
        return None if cache is None else cache.get_recurrent_state(self.layer_idx)

    def scan_or_resume(
        self, operands: tuple[Tensor, ...], packed: Packed | None, cache: Cache | None, state: Tensor | None
    ) -> Tensor:
        if cache is None:
            return self.scan(*operands, packed=packed)
        outputs, state = self.reference_scan(*operands, state)
        cache.update_recurrent_state(state, self.layer_idx)
        return outputs


class Mixer(Scanning, MambaMixer):
    reference_scan = staticmethod(selective_scan)

    def forward(
        self, hidden: Tensor, cache: Cache | None = None, attention_mask: Tensor | Packed | None = None, **_: Any
    ) -> Tensor:
        mask, packed = _mask_or_packed(attention_mask)
        state = self.cached_state(cache)
        x, gate = self.in_proj(without_padding(hidden, mask)).chunk(2, dim=-1)
        x = without_padding(self.act(convolve(self.conv1d, x, packed, cache, self.layer_idx)), mask)
        dt, B, C = self.x_proj(x).split([self.time_step_rank, self.ssm_state_size, self.ssm_state_size], dim=-1)
        dt = functional.softplus(self.dt_proj(dt))
        A = -self.A_log.float().exp()
        y = self.scan_or_resume((x, dt, A, B, C), packed, cache, state)
        return self.out_proj(y.addcmul(x, self.D) * functional.silu(gate))


class DualScanning(Scanning):
    """Mamba-2's mixer between its input projection and its norm. Hybrid models use it under the same names."""

    reference_scan = staticmethod(dual_scan)
    conv1d: torch.nn.Conv1d
    act: Callable[[Tensor], Tensor]
    intermediate_size: int
    conv_dim: int
    num_heads: int
    n_groups: int
    ssm_state_size: int
    time_step_limit: tuple[float, float]
    dt_bias: Tensor
    A_log: Tensor
    D: Tensor

    def mix(
        self, projected: Tensor, mask: Tensor | None, packed: Packed | None, cache: Cache | None
    ) -> tuple[Tensor, Tensor]:
        """Gives the scan's outputs and their gate, both [batch, tokens, intermediate size]."""
        state = self.cached_state(cache)
        gate, mixed, dt = projected.split([self.intermediate_size, self.conv_dim, self.num_heads], dim=-1)
        mixed = without_padding(self.act(convolve(self.conv1d, mixed, packed, cache, self.layer_idx)), mask)
        states = self.n_groups * self.ssm_state_size
        x, B, C = mixed.split([self.intermediate_size, states, states], dim=-1)
        x = x.unflatten(-1, (self.num_heads, -1))
        B = B.unflatten(-1, (self.n_groups, -1))
        C = C.unflatten(-1, (self.n_groups, -1))
        dt = functional.softplus(dt.float() + self.dt_bias).clamp(*self.time_step_limit)
        A = -self.A_log.float().exp()
        y = self.scan_or_resume((x, dt, A, B, C), packed, cache, state)
        return y.addcmul(x, self.D[:, None]).flatten(2), gate


class DualMixer(DualScanning, Mamba2Mixer):
    def forward(
        self,
        hidden: Tensor,
        cache: Cache | None = None,
        attention_mask: Tensor | None = None,
        packed: Packed | None = None,
        **_: Any,
    ) -> Tensor:
        y, gate = self.mix(self.in_proj(without_padding(hidden, attention_mask)), attention_mask, packed, cache)
        return self.out_proj(self.norm(y, gate))


def _mask_or_packed(attention_mask: Tensor | Packed | None) -> tuple[Tensor | None, Packed | None]:
    """The layout of a packed row reaches Mamba's mixers in the place of the mask."""
    if isinstance(attention_mask, Packed):
        return None, attention_mask
    return attention_mask, None


_OWN_MIXERS = {MambaMixer: Mixer, Mamba2Mixer: DualMixer}


def replace_mixers(model: PreTrainedModel) -> None:
    """The mixers keep their parameters, under the same names."""
    for module in model.modules():
        if type(module) in _OWN_MIXERS:
            module.__class__ = _OWN_MIXERS[type(module)]
