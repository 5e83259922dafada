"""Mixers with transformers' parameters, which call every projection as a module.

transformers and `mamba-ssm` multiply by some weights directly, past adapters and past ZeRO-3's gathering.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from transformers import Cache, PreTrainedModel
from transformers.models.mamba.modeling_mamba import MambaMixer
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer

from orchestrator.models.families.mamba.scans import dual_scan, selective_scan
from orchestrator.models.packed import Packed

Tensor = torch.Tensor


class _Scanning:
    reference_scan: Callable[..., tuple[Tensor, Tensor]]
    layer_idx: int
    conv1d: torch.nn.Conv1d
    act: Callable[[Tensor], Tensor]

    def scan(self, *operands: Tensor, **options: Tensor) -> Tensor:
        """The scan from an empty state. A kernel may take its place."""
        return self.reference_scan(*operands, **options)[0]

    def _convolved(self, hidden: Tensor, cache: Cache | None) -> Tensor:
        length, signal = hidden.shape[1], hidden.mT
        if cache is not None:
            signal = cache.update_conv_state(signal, self.layer_idx, conv_kernel_size=self.conv1d.kernel_size[0])
        end = signal.shape[-1]
        return self.act(self.conv1d(signal)[..., end - length : end].mT.contiguous())

    def _scanned(self, cache: Cache | None, state: Tensor | None, *operands: Tensor) -> Tensor:
        if cache is None:
            return self.scan(*operands)
        outputs, state = self.reference_scan(*operands, state)
        cache.update_recurrent_state(state, self.layer_idx)
        return outputs


class Mixer(_Scanning, MambaMixer):
    reference_scan = staticmethod(selective_scan)

    def forward(
        self, hidden: Tensor, cache: Cache | None = None, attention_mask: Tensor | Packed | None = None, **_: Any
    ) -> Tensor:
        if isinstance(attention_mask, Packed):
            inputs, gate = self.in_proj(hidden).chunk(2, dim=-1)
            inputs = self._convolved_apart(inputs, attention_mask)
            outputs = self.scan(*self._operands(inputs), continues=attention_mask.continues)
        else:
            state = None if cache is None else cache.get_recurrent_state(self.layer_idx)
            inputs, gate = self.in_proj(_masked(hidden, attention_mask)).chunk(2, dim=-1)
            inputs = _masked(self._convolved(inputs, cache), attention_mask)
            outputs = self._scanned(cache, state, *self._operands(inputs))
        return self.out_proj(outputs.addcmul(inputs, self.D) * functional.silu(gate))

    def _operands(self, inputs: Tensor) -> tuple[Tensor, ...]:
        step, writes, reads = self.x_proj(inputs).split([self.time_step_rank, *[self.ssm_state_size] * 2], dim=-1)
        return inputs, functional.softplus(self.dt_proj(step)), -self.A_log.float().exp(), writes, reads

    def _convolved_apart(self, hidden: Tensor, packed: Packed) -> Tensor:
        """Zeros before each example keep the convolution from reaching into the one before."""
        (_, length, channels), gap = hidden.shape, self.conv1d.kernel_size[0] - 1
        places = torch.arange(length, device=hidden.device) + gap * (~packed.continues[0]).cumsum(0)
        spread = hidden.new_zeros(length + gap * len(packed.lengths), channels).index_put_((places,), hidden[0])
        return self.act(self.conv1d(spread.T[None]).mT.index_select(1, places))


class DualMixer(_Scanning, Mamba2Mixer):
    reference_scan = staticmethod(dual_scan)

    def forward(
        self, hidden: Tensor, cache: Cache | None = None, attention_mask: Tensor | None = None, **_: Any
    ) -> Tensor:
        state = None if cache is None else cache.get_recurrent_state(self.layer_idx)
        projected = self.in_proj(_masked(hidden, attention_mask))
        gate, mixed, step = projected.split([self.intermediate_size, self.conv_dim, self.num_heads], dim=-1)
        sizes = [self.intermediate_size, *[self.n_groups * self.ssm_state_size] * 2]
        inputs, writes, reads = _masked(self._convolved(mixed, cache), attention_mask).split(sizes, dim=-1)
        inputs = inputs.unflatten(-1, (self.num_heads, -1))
        writes, reads = (it.unflatten(-1, (self.n_groups, -1)) for it in (writes, reads))
        step = functional.softplus(step.float() + self.dt_bias).clamp(*self.time_step_limit)
        outputs = self._scanned(cache, state, inputs, step, -self.A_log.float().exp(), writes, reads)
        return self.out_proj(self.norm(outputs.addcmul(inputs, self.D[:, None]).flatten(2), gate))


def _masked(hidden: Tensor, mask: Tensor | None) -> Tensor:
    return hidden if mask is None else hidden * mask[:, -hidden.shape[1] :, None].to(hidden.dtype)


def replace_mixers(model: PreTrainedModel) -> None:
    """They keep their parameters, under the same names."""
    for module in model.modules():
        if own := {MambaMixer: Mixer, Mamba2Mixer: DualMixer}.get(type(module)):
            module.__class__ = own
