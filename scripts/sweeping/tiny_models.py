"""A tiny random model of any class, made by shrinking its default config."""

import inspect
import re
from contextlib import suppress

import torch

MOST_PARAMETERS = 12_000_000
WIDTH = 32
SIZES = {
    r"(\w+_)?vocab_size(_per_layer_input)?": 128,
    r"hidden_size|d_model|n_embd|embed_dim|dim|emb_dim|d_embed|(input_|output_)?embedding_(size|dim)|hidden_dim"
    r"|(out|text|vision|output|decoder|encoder|cross_attention|audio)_hidden_size|projection_dim|word_embed_proj_dim"
    r"|lru_width|attention_hidden_size|(vision_)?output_dim|projector_(in|out)put_dim|pooler_hidden_size": WIDTH,
    r"\w*(intermediate_(size|dim)|ffn_dim|ffn_hidden_size|mlp_dim)\w*|d_ff|dff|n_inner|d_inner|feed_forward_size": 48,
    r"(encoder_|decoder_|num_|n_|num_attention_|swa_num_attention_)(attention_)?heads?": 4,
    r"\w*(key_value|kv)_heads": 2,
    r"(\w+_)?head_dim|d_kv|d_head|kv_channels|head_size|rotary_dim|hidden_size_per_layer_input": 8,
    r"\w*_lora_rank|mamba_d_state|state_size|ssm_state_size|mamba_chunk_size|chunk_size": 8,
    r"(num_|n_|moe_num_|num_local_|n_routed_)experts": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts": 2,
    r"n_group|topk_group|n_groups|mamba_n_groups|first_k_dense_replace": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"(encoder_|decoder_|num_|n_|num_hidden_|num_decoder_|num_encoder_)layers?|depth": 4,
    r"max_position_embeddings|n_positions|n_ctx|max_(source|target)_positions|max_seq_len": 128,
}
ROPE_THETA = 321.0
"""No class has this by default, so a reader that misses the key gives other logits."""


def _size_for(key, value):
    if type(value) is not int:
        return value
    if re.fullmatch(r"\w+_(token_id|token_index|index)", key):
        return value if value < 100 else 100 + value % 27
    return min([value, *(size for pattern, size in SIZES.items() if re.fullmatch(pattern, key))])


def _other_rope(rope):
    if "rope_theta" in rope:
        return rope | {"rope_theta": ROPE_THETA + rope["rope_theta"] % 97}
    return {kind: _other_rope(inner) if isinstance(inner, dict) else inner for kind, inner in rope.items()}


def _shrunk(values, changes):
    shrunk = {
        key: _shrunk(value, changes)
        if key.endswith(("config", "encoder", "decoder")) and isinstance(value, dict)
        else _size_for(key, value)
        for key, value in values.items()
    }
    old_depth, depth = values.get("num_hidden_layers"), shrunk.get("num_hidden_layers")
    for key, value in values.items():
        if isinstance(value, list) and len(value) == old_depth:
            kinds = [item for number, item in enumerate(value) if item not in value[:number]]
            by_layer = (value[: max(0, depth - len(kinds))] + kinds)[:depth]
            shrunk[key] = [_size_for(key, item) for item in by_layer]
        elif key.endswith("token_id") and isinstance(value, list):
            shrunk[key] = [_size_for(key, item) for item in value]
    if isinstance(shrunk.get("rope_parameters"), dict):
        shrunk["rope_parameters"] = _other_rope(shrunk["rope_parameters"])
    for change in changes:
        change(shrunk)
    return {key: value for key, value in shrunk.items() if key not in COMPUTED}


def _as_many_key_heads(values):
    if "num_key_value_heads" in values and "num_attention_heads" in values:
        values["num_key_value_heads"] = values["num_attention_heads"]


def _latent_sizes(values):
    if "qk_head_dim" in values:
        values["qk_head_dim"] = values.get("qk_nope_head_dim", 8) + values.get("qk_rope_head_dim", 8)


def _state_space_heads(values):
    for heads, size, expand in (("mamba_n_heads", "mamba_d_head", "mamba_expand"), ("num_heads", "head_dim", "expand")):
        if {heads, size, expand} <= values.keys():
            values |= {heads: values[expand] * WIDTH // 8, size: 8}
    if values.get("mamba_d_ssm"):
        values["mamba_d_ssm"] = values["mamba_n_heads"] * 8


def _small_images(values):
    if type(values.get("image_size")) is type(values.get("patch_size")) is int:
        values["image_size"] = 4 * values["patch_size"]


def _stages(values):
    """Of a model for images, which narrows stage by stage."""
    for key in (
        "hidden_sizes",
        "embed_dim",
        "hidden_dim",
        "embed_dims",
        "num_heads",
        "num_attention_heads",
        "depths",
        "depth",
    ):
        if isinstance(values.get(key), list | tuple) and all(type(size) is int for size in values[key]):
            size = {"num_heads": 2, "num_attention_heads": 2, "depths": 1, "depth": 1}.get(key, 4 * WIDTH)
            values[key] = [size] * len(values[key])
    if "conv_dim" in values:
        values["conv_dim"] = [WIDTH] * len(values["conv_dim"])


def _rope_sections(values):
    if "rope_theta" in (values.get("rope_parameters") or {}) and values.get("vocab_size"):
        values["head_dim"] = 8
        pairs = int(4 * values["rope_parameters"].get("partial_rotary_factor", 1))
        values["rope_parameters"]["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]


USUAL = (_latent_sizes, _state_space_heads, _small_images, _stages)
OWN_VALUES = {
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4},
        "ffn_config": {"hidden_size": WIDTH, "ffn_hidden_size": 48, "moe_num_experts": 4},
    },
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "esm": {"vocab_size": 128, "pad_token_id": 1, "mask_token_id": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mobilebert": {"intra_bottleneck_size": 16, "true_hidden_size": 16, "embedding_size": 16},
    "deepseek_v2": {"head_dim": 8, "num_key_value_heads": 4, "num_experts_per_tok": 2},
    "wav2vec2-bert": {"vocab_size": 32},
    "wav2vec2-conformer": {"vocab_size": 32},
    "reformer": {"axial_pos_embds": False},
    "swin": {"image_size": 224},
    "swinv2": {"image_size": 224},
    "donut-swin": {"image_size": 224},
    "xmod": {"default_language": "en_XX"},
}
"""For classes whose defaults do not run, or do not shrink by name."""
COMPUTED = ("per_layer_config", "down_ops", "attention_layers", "out_features", "out_indices", "stage_names")


def ways_for(model_class):
    """To try in turn."""
    code = inspect.getsource(inspect.getmodule(model_class))
    usual = (*USUAL, _rope_sections) if "mrope_section" in code else USUAL
    ways = [usual, (*usual, _as_many_key_heads), USUAL]
    has_equal_parts = model_class.__name__.startswith(("Parakeet", "Nemotron3_5"))  # of q, k and v, in their files
    return ways[1:] if has_equal_parts else ways


def tiny_model(model_class, changes):
    config_class = model_class.config_class
    values = _shrunk(config_class().to_dict(), changes)
    values = {key: value for key, value in values.items() if key != "model_type"} | OWN_VALUES.get(
        config_class.model_type, {}
    )
    config = config_class(**values | {"architectures": [model_class.__name__]})
    with torch.device("meta"):
        count = sum(tensor.numel() for tensor in model_class._from_config(config).state_dict().values())
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = model_class._from_config(config, dtype=torch.float32).eval()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter.ndim > 1:  # large enough that a wrong setting shows
            parameter.data.normal_(0, min(0.2, (parameter.numel() / len(parameter)) ** -0.5))
        elif parameter.requires_grad and "A_log" not in name:
            parameter.data += 0.05 * torch.randn_like(parameter)
    with suppress(ValueError):  # it has no experts
        model.set_experts_implementation("eager")
    return model
