"""FSDP's layouts that no bundled case has."""

import torch
from safetensors.torch import save_file
from support import (
    load,
    logits_of,
    tiny,
    weights,
)

import porting


def test_compile_and_fsdp_wrappers_are_removed(tmp_path, out):
    model = tiny()
    wrapped = {
        "_orig_mod." + name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."): t
        for name, t in model.state_dict().items()
    }
    model.config.architectures = ["FSDPLlamaForCausalLM"]
    model.config.save_pretrained(tmp_path / "source")
    save_file(wrapped, tmp_path / "source/model.safetensors")
    porting.port(tmp_path / "source", out)
    assert torch.equal(logits_of(load(out)), logits_of(model))


def test_accelerates_folder_is_found_beside_its_optimizer(tmp_path, out):
    import torch.distributed.checkpoint as dcp

    model = tiny(tie_word_embeddings=True)
    dcp.save(
        {"model": model.state_dict(), "step": torch.ones(1)},
        checkpoint_id=tmp_path / "run/pytorch_model_fsdp_0",
        no_dist=True,
    )
    dcp.save(
        {"optimizer": {"state": {"exp_avg": torch.ones(2, 2)}}},
        checkpoint_id=tmp_path / "run/optimizer_0",
        no_dist=True,
    )
    model.config.save_pretrained(tmp_path / "run")
    porting.port(tmp_path / "run", out)
    assert torch.equal(logits_of(load(out)), logits_of(model)) and "lm_head.weight" not in weights(out)


def test_fsdp1s_flat_rank_files_are_refused_plainly(tmp_path):
    torch.save({"_flat_param": torch.ones(4)}, tmp_path / "pytorch_model_fsdp_rank0.bin")
    assert "FSDP1 local state dicts" in porting.inspect(tmp_path).problems[0]
