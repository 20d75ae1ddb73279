"""mindformers' Llama class, unfused. Its Qwen2 is the same class with biases."""

from dataclasses import replace
from typing import Any

from model_maps import decoder as to
from model_maps.llama.mindformers import MINDFORMERS
from model_maps.targets.common import LLAMA_LIKE, counts, require_plain_layers, rope_kind, token_ids
from porting.rules import COLUMNS, ROWS, Order, Rule, Target

CUTS = {**dict.fromkeys((to.Q, to.K, to.V, to.GATE, to.UP), ROWS), to.OUT: COLUMNS, to.DOWN: COLUMNS}
"""As the model's `shard` calls ask. The map has none, since strategy files join the ranks that are read."""


def rules(order: Order) -> list[Rule]:
    unfused = [rule for rule in MINDFORMERS.rules if isinstance(rule.target, str)]
    stored = [rule for rule in unfused if rule.target != to.HEAD or not order["tie_word_embeddings"]]
    return [replace(rule, ranks=CUTS.get(str(rule.target), rule.ranks)) for rule in stored]


def rope(order: Order) -> dict[str, Any]:
    scaling = {key: value for key, value in (order["rope_scaling"] or {}).items() if key != "rope_type"}
    match rope_kind(order):
        case "linear":
            return {"extend_method": "PI", "scaling_factor": scaling["factor"]}
        case "llama3":
            return {"extend_method": "LLAMA3", "scaling_factor": scaling}
    return {"extend_method": "None", "scaling_factor": 1.0}


def run(order: Order) -> dict[str, Any]:
    require_plain_layers(order)
    has_biases = bool(order.config.get("attention_bias"))
    model = {
        "type": "LlamaConfig",
        "hidden_size": order["hidden_size"],
        "intermediate_size": order["intermediate_size"],
        "num_layers": order["num_hidden_layers"],
        "num_heads": order["num_attention_heads"],
        "n_kv_heads": order["num_key_value_heads"],
        "vocab_size": order["vocab_size"],
        "rms_norm_eps": order["rms_norm_eps"],
        "theta": float(order["rope_theta"]),
        **rope(order),
        "max_position_embedding": order["max_position_embeddings"],
        "tie_word_embeddings": order["tie_word_embeddings"],
        "qkv_has_bias": has_biases or order.is_a("Qwen2"),
        **({"attn_proj_has_bias": True} if has_biases else {}),
        "qkv_concat": False,
        "param_init_type": order.dtype,
        "compute_dtype": order.dtype,
        **token_ids(order),
    }
    ranks = {
        "data_parallel": 1,
        "model_parallel": order.tensor_ranks,
        "pipeline_stage": order.stages,
        "vocab_emb_dp": True,
    }
    return {"model": {"model_config": model, "arch": {"type": "LlamaForCausalLM"}}, "parallel_config": ranks}


def loading(order: Order, run: Any) -> str:
    files = "--load_checkpoint OUTPUT/model.ckpt"
    if order.tensor_ranks * order.stages > 1:
        files = "--load_checkpoint OUTPUT/checkpoint --src_strategy_path_or_dir OUTPUT/strategy --auto_trans_ckpt True"
    return f"Load it with mindformers, with the sections of OUTPUT/run.yaml in your run file: {files}"


LLAMA = Target(("mindspore",), (*LLAMA_LIKE, "Qwen2ForCausalLM"), rules, run, loading, counts)
