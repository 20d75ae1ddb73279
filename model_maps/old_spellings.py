"""Keys without which transformers 4 would silently take its own defaults."""

from collections.abc import Mapping
from typing import Any

from porting.rules import OldSpelling


def neox_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    rope = config["rope_parameters"]
    return {"rotary_emb_base": rope["rope_theta"], "rotary_pct": rope["partial_rotary_factor"]}


def rope_of(config: Mapping[str, Any], layer_type: str) -> dict[str, Any]:
    return config["rope_parameters"].get(layer_type) or {}


def global_rope_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """Version 4 scales only the layers with full attention."""
    scaling = dict(rope_of(config, "full_attention"))
    theta = scaling.pop("rope_theta", None) or rope_of(config, "sliding_attention").get("rope_theta")
    return {"rope_theta": theta, "rope_scaling": None if scaling.get("rope_type", "default") == "default" else scaling}


def gemma_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    return global_rope_keys(config) | {"rope_local_base_freq": rope_of(config, "sliding_attention").get("rope_theta")}


def modernbert_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    kinds = {"global_rope_theta": "full_attention", "local_rope_theta": "sliding_attention"}
    thetas = {key: rope_of(config, kind)["rope_theta"] for key, kind in kinds.items() if rope_of(config, kind)}
    later_types = [*config["layer_types"][1:], "full_attention"]
    return thetas | {"global_attn_every_n_layers": later_types.index("full_attention") + 1}


def whole_scaling(config: Mapping[str, Any]) -> dict[str, Any]:
    """Version 4 fails where there is none."""
    return {"rope_scaling": config.get("rope_scaling") or {"rope_type": "default"}}


def fuyu_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: config["text_config"][key] for key in ("hidden_size", "vocab_size")}


def t5_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """In version 4, a tied head also means that the decoder's output is scaled."""
    return {} if config.get("scale_decoder_outputs") else {"tie_word_embeddings": False}


def phi_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """Version 4 refuses any other key, and works out the factor from the two lengths."""
    scaling = config.get("rope_scaling")
    if not scaling or scaling.get("rope_type") != "longrope" or scaling.get("attention_factor"):
        return {}
    length = scaling.get("original_max_position_embeddings") or config["original_max_position_embeddings"]
    if scaling.get("factor") not in (None, config["max_position_embeddings"] / length):
        return {}
    factors = {key: scaling[key] for key in ("short_factor", "long_factor")}
    return {"rope_scaling": {"type": "longrope", **factors}, "original_max_position_embeddings": length}


def dbrx_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """Version 4 refuses any other key in these parts."""
    of_attention = ("attn_pdrop", "clip_qkv", "kv_n_heads")
    attention = {key: value for key, value in config["attn_config"].items() if key in of_attention}
    ffn = {key: value for key, value in config["ffn_config"].items() if key.startswith(("ffn_", "moe_"))}
    return {"attn_config": attention | {"rope_theta": config["rope_theta"]}, "ffn_config": ffn}


def granite_hybrid_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    old_names = {"linear_attention": "mamba", "full_attention": "attention"}
    return {"layer_types": [old_names.get(kind, kind) for kind in config["layer_types"]]}


NEOX = OldSpelling("gpt_neox.*", neox_keys)
GEMMA_3 = OldSpelling("gemma3n?_text", gemma_keys)
OLMO_3 = OldSpelling("olmo3", global_rope_keys)
MODERNBERT = OldSpelling("modernbert(-decoder)?", modernbert_keys)
PHI_3 = OldSpelling("phi3|phi4_multimodal", phi_keys)
WHOLE_SCALING = OldSpelling("mllama_text_model|qwen3_vl(_moe)?_text", whole_scaling)
FUYU = OldSpelling("fuyu", fuyu_keys)
T5 = OldSpelling("m?t5|pop2piano", t5_keys)
DBRX = OldSpelling("dbrx", dbrx_keys)
GRANITE_HYBRID = OldSpelling("granitemoehybrid", granite_hybrid_keys)
