"""DeepSpeed's layouts that no bundled case has."""

import shutil

import pytest
import torch
from support import (
    CASES,
    edit_torch,
    read_json,
    same_weights,
    tiny,
    weights,
    write_zero,
)

import porting


@pytest.mark.parametrize("stage", [2, 3])
def test_more_than_a_hundred_ranks_of_an_old_release_are_ordered_by_number(tmp_path, out, stage):
    model = tiny()
    write_zero(tmp_path / "run/step", model.state_dict(), stage, world=103)
    model.config.save_pretrained(tmp_path / "run")
    porting.port(tmp_path / "run", out)
    assert same_weights(weights(out), model.state_dict())


def test_frozen_weights_that_were_never_saved_are_refused(tmp_path, out):
    model = tiny()
    write_zero(tmp_path / "run", model.state_dict(), 3, world=2, frozen_lost=["model.norm.weight"])
    model.config.save_pretrained(tmp_path / "run")
    for job in (porting.port, porting.merge):
        with pytest.raises(porting.BadInput, match=r"model\.norm\.weight"):
            job(tmp_path / "run", out)


def test_a_tie_that_an_old_release_did_not_record_follows_the_master(case, out):
    checkpoint = case("zero2-universal")
    edit_torch(checkpoint.file("*model_states.pt"), lambda saved: saved.pop("shared_params"))
    checkpoint.port(out)
    assert "lm_head.weight" not in weights(out) and read_json(out / "config.json")["tie_word_embeddings"]
    assert checkpoint.error(out) < 1e-4


def test_stage_0_takes_the_module_and_a_wrappers_prefix_goes(tmp_path, out):
    model, step = tiny(), tmp_path / "last.ckpt/checkpoint"
    step.mkdir(parents=True)
    module = {f"_forward_module.model.{name}": tensor for name, tensor in model.state_dict().items()}
    torch.save({"module": module, "param_shapes": None, "shared_params": None}, step / "mp_rank_00_model_states.pt")
    model.config.save_pretrained(tmp_path / "config")
    porting.port(step.parent, out, config=tmp_path / "config")
    assert same_weights(weights(out), model.state_dict())


def test_latest_decides_unless_a_tag_is_given(case, out):
    checkpoint = case("zero3-gpt2")
    shutil.copytree(CASES / "zero1-frozen/source/global_step1", checkpoint.source / "global_step10")
    checkpoint.port(out)
    assert checkpoint.error(out) < 1e-4
    assert "ZeRO-1" in porting.inspect(checkpoint.source, tag=10).inputs[0].format
    assert "global_step1, global_step10" in porting.inspect(checkpoint.source, tag="best").problems[0]
    assert porting.inspect(checkpoint.source / "global_step1").ok


@pytest.mark.parametrize(
    ("file", "layout"),
    [
        ("mp_rank_01_model_states.pt", "tensor parallelism"),
        ("layer_03-model_00-model_states.pt", "pipeline parallelism"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "DeepSpeed-MoE"),
        ("offloaded_tensors", "NVMe"),
    ],
)
def test_layouts_that_are_not_plain_zero_are_refused_by_name(case, file, layout):
    checkpoint = case("zero1-frozen")
    (checkpoint.source / "global_step1" / file).touch()
    assert layout in porting.inspect(checkpoint.source).problems[0]
