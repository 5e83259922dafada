"""The model, under the original's parameter names."""

import math
from typing import Any, ClassVar

import torch
from torch import nn
from torch.nn import functional
from transformers import Cache, DynamicCache, GenerationMixin, PreTrainedModel
from transformers import initialization as init
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

from orchestrator.models.families.hgrn_bit.bit_layers import BitLinear, GatedScan, RMSNorm
from orchestrator.models.families.hgrn_bit.configuration_hgrn_bit import HGRNBitConfig

Tensor = torch.Tensor


class HGRNBitMixer(nn.Module):
    def __init__(self, config: HGRNBitConfig, layer_idx: int) -> None:
        super().__init__()
        self.layer_idx, width = layer_idx, config.hidden_size
        self.i_proj, self.f_proj, self.g_proj, self.o_proj = (BitLinear(width, width) for _ in range(4))
        self.g_norm = RMSNorm(width, config.rms_norm_eps)
        self.scan = GatedScan()

    def forward(
        self, hidden: Tensor, lower_bound: Tensor, mask: Tensor | None, continues: Tensor | None, cache: Cache | None
    ) -> Tensor:
        forget = lower_bound.addcmul(1 - lower_bound, self.f_proj(hidden).float().sigmoid())
        inputs = (1 - forget) * functional.silu(self.i_proj(hidden))
        if mask is not None:
            inputs = inputs * mask[:, -hidden.shape[1] :, None]
        state = None if cache is None else cache.get_recurrent_state(self.layer_idx)
        states = self.scan(forget, inputs, state, continues)
        if cache is not None:
            # The cache counts tokens, and so knows that it has a state, only through its convolution's part.
            cache.update_conv_state(hidden[..., :1].mT, self.layer_idx, conv_kernel_size=1)
            cache.update_recurrent_state(states[:, -1], self.layer_idx)
        return self.o_proj(self.g_norm(self.g_proj(hidden)) * functional.silu(states).to(hidden.dtype))


class HGRNBitMLP(nn.Module):
    def __init__(self, config: HGRNBitConfig) -> None:
        super().__init__()
        self.gate_proj = BitLinear(config.hidden_size, 2 * config.mlp_width)
        self.down_proj = BitLinear(config.mlp_width, config.hidden_size)

    def forward(self, hidden: Tensor) -> Tensor:
        gate, value = self.gate_proj(hidden).chunk(2, dim=-1)
        return self.down_proj(functional.silu(gate) * value)


class HGRNBitBlock(GradientCheckpointingLayer):
    def __init__(self, config: HGRNBitConfig, layer_idx: int) -> None:
        super().__init__()
        self.attn_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.attn = HGRNBitMixer(config, layer_idx)
        self.mlp_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = HGRNBitMLP(config)

    def forward(
        self,
        hidden: Tensor,
        lower_bound: Tensor,
        mask: Tensor | None,
        continues: Tensor | None,
        cache: Cache | None = None,
    ) -> Tensor:
        hidden = hidden + self.attn(self.attn_norm(hidden), lower_bound, mask, continues, cache)
        return hidden + self.mlp(self.mlp_norm(hidden))


class HGRNBitPreTrainedModel(PreTrainedModel):
    config_class = HGRNBitConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules: ClassVar = ["HGRNBitBlock"]

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        spread = self.config.initializer_range
        if isinstance(module, nn.Linear | nn.Embedding):
            init.normal_(module.weight, std=spread)
        elif isinstance(module, RMSNorm):
            init.ones_(module.weight)
        elif isinstance(module, HGRNBitBlock):  # what all blocks add to the residual stream must not grow with depth
            for layer in (module.attn.o_proj, module.mlp.down_proj):
                init.normal_(layer.weight, std=spread / math.sqrt(2 * self.config.num_hidden_layers))
        elif isinstance(module, HGRNBitModel) and self.config.use_lower_bound:
            init.zeros_(module.lower_bounds)


class HGRNBitModel(HGRNBitPreTrainedModel):
    _input_embed_layer = "embeddings"

    def __init__(self, config: HGRNBitConfig) -> None:
        super().__init__(config)
        config.require_implemented()
        self.embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        if config.use_lower_bound:
            self.lower_bounds = nn.Parameter(torch.zeros(config.num_hidden_layers, config.hidden_size))
        self.layers = nn.ModuleList(HGRNBitBlock(config, index) for index in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.gradient_checkpointing = False
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        cache: Cache | None = None,
        use_cache: bool | None = None,
        continues: Tensor | None = None,
        **_: Any,
    ) -> BaseModelOutputWithPast:
        """For packed examples, `continues` is [batch, length], and false at the first token of each."""
        hidden = self.embeddings(input_ids) if inputs_embeds is None else inputs_embeds
        if cache is None and not self.training and (self.config.use_cache if use_cache is None else use_cache):
            cache = DynamicCache(config=self.config)
        for layer, lower_bound in zip(self.layers, self._lower_bounds(hidden), strict=True):
            hidden = layer(hidden, lower_bound, attention_mask, continues, cache=cache)
        return BaseModelOutputWithPast(last_hidden_state=self.norm(hidden), cache=cache)

    def _lower_bounds(self, hidden: Tensor) -> Tensor:
        """Of each layer's forget gate. They rise from 0, so that later layers remember for longer."""
        if not self.config.use_lower_bound:
            return hidden.new_zeros(len(self.layers), 1, dtype=torch.float32)
        shares = self.lower_bounds.float().softmax(dim=0)
        return shares.cumsum(dim=0) - shares[0]


class HGRNBitForCausalLM(HGRNBitPreTrainedModel, GenerationMixin):
    _tied_weights_keys: ClassVar = {"lm_head.weight": "model.embeddings.weight"}

    def __init__(self, config: HGRNBitConfig) -> None:
        super().__init__(config)
        self.model = HGRNBitModel(config)
        self.lm_head = BitLinear(config.hidden_size, config.vocab_size)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        cache: Cache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        continues: Tensor | None = None,
        **options: Any,
    ) -> CausalLMOutputWithPast:
        outputs = self.model(input_ids, attention_mask, inputs_embeds, cache, use_cache, continues)
        logits = self.lm_head(outputs.last_hidden_state[:, -logits_to_keep:])
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **options)
        return CausalLMOutputWithPast(loss=loss, logits=logits, cache=outputs.cache)
