"""CodeGeeX-13B for transformers 4.57 and 5: a GPT whose last block takes its queries from the position alone."""

from typing import Any

import torch
from torch import nn
from transformers import DynamicCache, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

# transformers renamed past_key_values to cache during its fifth release. Both are taken.
CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"


class CodeGeeXConfig(PretrainedConfig):
    """`num_hidden_layers` counts the top query layer, since that has a cache of its own."""

    model_type = "codegeex"
    keys_to_ignore_at_inference = [CACHE]

    def __init__(
        self,
        vocab_size: int = 52224,
        hidden_size: int = 5120,
        num_hidden_layers: int = 40,
        num_attention_heads: int = 40,
        max_position_embeddings: int = 2048,
        layer_norm_eps: float = 1e-5,
        norm_after_top_layer: bool = False,
        use_cache: bool = True,
        **kwargs: Any,
    ) -> None:
        if hidden_size % num_attention_heads:
            raise ValueError(f"{num_attention_heads} heads do not divide a hidden size of {hidden_size}")
        self.vocab_size = vocab_size
        self.hidden_size = hidden_size
        self.num_hidden_layers = num_hidden_layers
        self.num_attention_heads = num_attention_heads
        self.max_position_embeddings = max_position_embeddings
        self.layer_norm_eps = layer_norm_eps
        self.norm_after_top_layer = norm_after_top_layer
        self.use_cache = use_cache
        super().__init__(**{"tie_word_embeddings": True, **kwargs})


class CodeGeeXAttention(nn.Module):
    def __init__(self, config: CodeGeeXConfig, index: int) -> None:
        super().__init__()
        self.heads, self.index, width = config.num_attention_heads, index, config.hidden_size
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(width, width) for _ in range(4))

    def forward(self, hidden: torch.Tensor, queries: torch.Tensor, visible: torch.Tensor, cache: Any) -> torch.Tensor:
        projected = self.q_proj(queries), self.k_proj(hidden), self.v_proj(hidden)
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in projected)
        if cache is not None:
            key, value = cache.update(key, value, self.index)
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, attn_mask=visible)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class CodeGeeXMLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up_proj, self.down_proj = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        hidden = self.up_proj(hidden)
        return self.down_proj(hidden * torch.sigmoid(1.702 * hidden))


class CodeGeeXLayer(nn.Module):
    def __init__(self, config: CodeGeeXConfig, index: int) -> None:
        super().__init__()
        self.input_layernorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.self_attn = CodeGeeXAttention(config, index)
        self.post_attention_layernorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.mlp = CodeGeeXMLP(config.hidden_size)

    def forward(
        self, hidden: torch.Tensor, visible: torch.Tensor, cache: Any, queries: torch.Tensor | None = None
    ) -> torch.Tensor:
        normed = self.input_layernorm(hidden)
        hidden = hidden + self.self_attn(normed, normed if queries is None else queries, visible, cache)
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


class CodeGeeXPreTrainedModel(PreTrainedModel):
    config_class = CodeGeeXConfig
    base_model_prefix = "model"
    _no_split_modules = ["CodeGeeXLayer"]
    _skip_keys_device_placement = ["past_key_values", "cache"]
    _supports_sdpa = True


class CodeGeeXModel(CodeGeeXPreTrainedModel):
    def __init__(self, config: CodeGeeXConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.embed_positions = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        self.embed_top_queries = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        self.layers = nn.ModuleList(CodeGeeXLayer(config, index) for index in range(config.num_hidden_layers - 1))
        self.norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.top_query_layer = CodeGeeXLayer(config, config.num_hidden_layers - 1)
        self.post_init()

    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        past_key_values: Any = None,
        inputs_embeds: torch.Tensor | None = None,
        use_cache: bool | None = None,
        cache: Any = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        hidden = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        cache = past_key_values if cache is None else cache
        if cache is None and (self.config.use_cache if use_cache is None else use_cache):
            cache = DynamicCache()
        batch, length = hidden.shape[:2]
        keys = torch.arange(length + (0 if cache is None else cache.get_seq_length()), device=hidden.device)
        real = hidden.new_ones(batch, len(keys), dtype=torch.bool) if attention_mask is None else attention_mask.bool()
        if position_ids is None:
            position_ids = (real.cumsum(-1) - 1).clamp(min=0)[:, -length:]
        position_ids = position_ids.expand(batch, -1)
        queries = keys[-length:, None]
        # A padding token sees itself, so that no row of the softmax is empty.
        visible = ((keys <= queries) & real[:, None, None, :]) | (keys == queries)

        hidden = hidden + self.embed_positions(position_ids)
        for layer in self.layers:
            hidden = layer(hidden, visible, cache)
        norm_last = self.config.norm_after_top_layer
        hidden = hidden if norm_last else self.norm(hidden)
        hidden = self.top_query_layer(hidden, visible, cache, self.embed_top_queries(position_ids))
        hidden = self.norm(hidden) if norm_last else hidden
        return BaseModelOutputWithPast(last_hidden_state=hidden, **{CACHE: cache})


class CodeGeeXForCausalLM(CodeGeeXPreTrainedModel, GenerationMixin):
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: CodeGeeXConfig) -> None:
        super().__init__(config)
        self.model = CodeGeeXModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        past_key_values: Any = None,
        inputs_embeds: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        use_cache: bool | None = None,
        cache: Any = None,
        logits_to_keep: int = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        body = self.model(input_ids, attention_mask, position_ids, past_key_values, inputs_embeds, use_cache, cache)
        logits = self.lm_head(body.last_hidden_state[:, -logits_to_keep:])
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(loss=loss, logits=logits, **{CACHE: body.get(CACHE)})
