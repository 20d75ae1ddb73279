"""Adapters in a framework's own names, on a base in that framework's format or in transformers'."""

import argparse
import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import edit_json, load, logits_of, tiny

import porting

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.mark.parametrize("name", ["wild-mistral-finetune-lora", "wild-paddle-lora"])
def test_on_a_base_in_transformers_names(case, tmp_path, out, name):
    checkpoint = case(name)
    porting.port(checkpoint.source, tmp_path / "base")
    porting.port(tmp_path / "base", out, **checkpoint.options)
    assert checkpoint.error(out) <= checkpoint.record["atol"]


@pytest.mark.parametrize("converted", [False, True])
def test_the_rope_of_the_adapters_run_wins(case, tmp_path, out, converted):
    checkpoint = case("wild-mistral-finetune-lora")
    edit_json(checkpoint.source / "params.json", rope_theta=1e4)
    porting.port(checkpoint.source, tmp_path / "base")
    porting.port(tmp_path / "base" if converted else checkpoint.source, out, **checkpoint.options)
    assert checkpoint.error(out) <= checkpoint.record["atol"]


@pytest.mark.parametrize("switch", ["pissa", "loraga", "use_mora"])
def test_paddles_other_methods_are_refused(case, out, switch):
    checkpoint = case("wild-paddle-lora")
    edit_json(checkpoint.file("lora_config.json"), **{switch: True})
    with pytest.raises(porting.BadInput, match="wrong model"):
        checkpoint.port(out)


def test_swifts_adapter_on_two_tensor_ranks(tmp_path, out):
    """Imitated after ms-swift 3.12: each rank's rows of the MLP's `lora_B` lie together, the gate's first."""
    model = tiny()
    model.save_pretrained(tmp_path / "base")
    qkv, fc1, down = torch.randn(2, 64, 4), torch.randn(2, 96, 4), 0.1 * torch.randn(2, 4, 32)
    for layer, own_qkv, own_fc1, own_down in zip(model.model.layers, qkv, fc1, down):
        q, k, v = (1.5 * own_qkv @ own_down).view(2, 32, 32).split([16, 8, 8], 1)
        gate, up = (1.5 * own_fc1 @ own_down).view(2, 2, 24, 32).unbind(1)
        attention = layer.self_attn
        modules = (attention.q_proj, attention.k_proj, attention.v_proj, layer.mlp.gate_proj, layer.mlp.up_proj)
        for module, update in zip(modules, (q, k, v, gate, up)):
            module.weight.data += update.reshape(-1, 32)
    state = {}
    for module, up in (("self_attention.linear_qkv", qkv), ("mlp.linear_fc1", fc1)):
        state[f"decoder.layers.{module}.lora_A.default.weight"] = down
        state[f"decoder.layers.{module}.lora_B.default.weight"] = up
    step = tmp_path / "run/checkpoint-5/iter_0000005"
    dcp.save(state, checkpoint_id=step, no_dist=True)
    args = argparse.Namespace(
        lora_rank=4, lora_alpha=6, train_type="lora", tensor_model_parallel_size=2, model=str(tmp_path / "base"),
        hf_model_type="llama", rotary_base=1e4, swiglu=True,
    )  # fmt: skip
    torch.save({"args": args, "checkpoint_version": 3.0}, step / "common.pt")
    (step / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))
    (step.parent / "latest_checkpointed_iteration.txt").write_text("5")
    porting.port(tmp_path / "run", out)
    assert torch.allclose(logits_of(load(out)), logits_of(model), atol=2e-4)
