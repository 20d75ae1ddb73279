"""Megatron's distributed checkpoints, of random values."""

import argparse

import torch
from drawing import cut, llama, write_distributed


def megatron(folder, billions, sizes=None, experts=0):
    sizes = sizes or llama(billions)
    depth, width, inner = sizes["num_hidden_layers"], sizes["hidden_size"], sizes["intermediate_size"]
    layers = {
        "self_attention.linear_qkv.layer_norm_weight": cut([depth, width], [depth]),
        "self_attention.linear_qkv.weight": cut([depth, width * 3 // 2, width], [depth, 2]),
        "self_attention.linear_proj.weight": cut([depth, width, width], [depth, 1, 2]),
        "mlp.linear_fc1.layer_norm_weight": cut([depth, width], [depth]),
    }
    if experts:
        layers["mlp.router.weight"] = cut([depth, experts, width], [depth])
        for name, shape in {"fc1": [2 * inner, width], "fc2": [width, inner]}.items():
            layers[f"mlp.experts.experts.linear_{name}.weight"] = cut([depth, experts, *shape], [depth, experts])
    else:
        layers["mlp.linear_fc1.weight"] = cut([depth, 2 * inner, width], [depth, 4])
        layers["mlp.linear_fc2.weight"] = cut([depth, width, inner], [depth, 1, 2])
    chunks = {f"decoder.layers.{name}": chunk for name, chunk in layers.items()}
    chunks |= dict.fromkeys(["embedding.word_embeddings.weight", "output_layer.weight"], cut([32000, width], [2]))
    write_distributed(folder, chunks | {"decoder.final_layernorm.weight": cut([width], [1])})
    args = argparse.Namespace(
        num_layers=depth, hidden_size=width, ffn_hidden_size=inner, num_attention_heads=sizes["num_attention_heads"],
        group_query_attention=True, num_query_groups=sizes["num_key_value_heads"], norm_epsilon=1e-5, swiglu=True,
        max_position_embeddings=2048, position_embedding_type="rope", untie_embeddings_and_output_weights=True,
        num_experts=experts or None, moe_router_topk=2,
    )  # fmt: skip
    torch.save({"args": args, "checkpoint_version": 3.0}, folder / "common.pt")
    (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')


def megatron_moe(folder, billions):
    sizes = llama(1) | {"intermediate_size": 768, "num_hidden_layers": max(1, round((billions - 0.13) / 0.16))}
    megatron(folder, billions, sizes, experts=32)


def deepseek_count(folder, _):
    """DeepSeek-V3's 61 layers and 256 experts, at a tiny width."""
    width, latent, inner, experts, heads = 32, 16, 8, 256, 4
    attention = {
        "linear_q_down_proj.weight": [latent, width], "linear_q_up_proj.layer_norm_weight": [latent],
        "linear_q_up_proj.weight": [heads * 12, latent], "linear_kv_down_proj.weight": [latent + 4, width],
        "linear_kv_up_proj.layer_norm_weight": [latent], "linear_kv_up_proj.weight": [heads * 16, latent],
        "linear_proj.weight": [width, heads * 8],
    }  # fmt: skip
    common = {f"self_attention.{name}": shape for name, shape in attention.items()} | {
        "input_layernorm.weight": [width]
    }
    halves = {"linear_fc1.weight": [2 * inner, width], "linear_fc2.weight": [width, inner]}
    dense = {f"mlp.{name}": shape for name, shape in halves.items()} | {"mlp.linear_fc1.layer_norm_weight": [width]}
    routed = {f"mlp.shared_experts.{name}": shape for name, shape in halves.items()}
    routed |= {"pre_mlp_layernorm.weight": [width], "mlp.router.weight": [experts, width]}
    routed |= {"mlp.router.expert_bias": [experts]}
    chunks = dict.fromkeys(["embedding.word_embeddings.weight", "output_layer.weight"], cut([32000, width], [1]))
    chunks["decoder.final_layernorm.weight"] = cut([width], [1])
    for n in range(61):
        for name, shape in (common | (dense if n < 3 else routed)).items():
            chunks[f"decoder.layers.{n}.{name}"] = cut(shape, [1])
        for name, shape in halves.items() if n >= 3 else ():
            parts = [experts, 2] if "fc1" in name else [experts]
            chunks[f"decoder.layers.{n}.mlp.experts.experts.{name}"] = cut([experts, *shape], parts)
    write_distributed(folder, chunks)
    args = argparse.Namespace(
        num_layers=61, hidden_size=width, ffn_hidden_size=inner, moe_ffn_hidden_size=inner, num_attention_heads=heads,
        multi_latent_attention=True, qk_layernorm=True, q_lora_rank=latent, kv_lora_rank=latent, qk_head_dim=8,
        qk_pos_emb_head_dim=4, v_head_dim=8, norm_epsilon=1e-6, swiglu=True, max_position_embeddings=4096,
        position_embedding_type="rope", untie_embeddings_and_output_weights=True, num_experts=experts,
        moe_layer_freq=[0] * 3 + [1] * 58, moe_router_topk=8, moe_router_num_groups=8, moe_router_group_topk=4,
        moe_router_score_function="sigmoid", moe_router_enable_expert_bias=True, moe_router_topk_scaling_factor=2.5,
        moe_shared_expert_intermediate_size=inner,
    )  # fmt: skip
    torch.save({"args": args, "checkpoint_version": 3.0}, folder / "common.pt")
    (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')


def many_experts(folder, layers):
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 4, "num_key_value_heads": 1}
    megatron(folder, 0, sizes | {"num_hidden_layers": int(layers)}, experts=128)
