"""The arguments of Megatron and of the stacks built on it."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import (
    edit_megatron,
    edit_torch,
    in_blocks,
    read_json,
    refused,
    weights,
)

import porting


def edit_swift(checkpoint, **args):
    edit_torch(checkpoint.file("common.pt"), lambda saved: vars(saved["args"]).update(args))


def test_mindspeeds_spelling_of_llama_3s_scaling_gives_megatrons_logits(case, out):
    checkpoint = case("quiet-megatron-swift-rope-scaling")
    spelt = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32.0}
    edit_swift(checkpoint, rope_scaling=None, rope_scaling_type="llama3", rope_scaling_factor=8.0, **spelt)
    checkpoint.port(out)
    assert checkpoint.error(out) < 1e-4


YARN = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 32}
MINDSPEED_YARN = {
    "rope_scaling_type": "yarn",
    "rope_scaling_factor": 3,
    "rope_scaling_original_max_position_embeddings": 32,
}


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({"rope_scaling": {"type": "yarn", "factor": 3.0, "original_max_position_embeddings": 32}}, YARN),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, {"rope_type": "linear", "factor": 2.0}),
        ({"rope_scaling": {"type": "dynamic", "alpha": 8, "factor": 1}}, {"rope_theta": pytest.approx(30000 * 16)}),
        ({"rope_scaling": None, **MINDSPEED_YARN}, YARN | {"attention_factor": pytest.approx(1.10986, abs=1e-5)}),
    ],
)
def test_the_stacks_other_scalings_are_applied(case, out, args, expected):
    checkpoint = case("quiet-megatron-swift-rope-scaling")
    edit_swift(checkpoint, **args)
    assert checkpoint.port(out).check("logits").status == "passed"
    rope = read_json(out / "config.json")["rope_parameters"]
    assert {key: rope[key] for key in expected} == expected


def test_a_scaling_that_cannot_be_expressed_is_refused(case, out):
    checkpoint = case("quiet-megatron-swift-rope-scaling")
    edit_swift(checkpoint, rope_scaling=None, rope_scaling_type="longrope")
    assert "rope_scaling_type" in refused(checkpoint, out)


def test_pais_llama_3_1_is_a_choice(case, out):
    checkpoint = case("megatron-te-names-tp2")
    edit_megatron(checkpoint, patch_tokenizer_type="LLama3Tokenizer", rotary_base=500000, max_position_embeddings=8192)
    assert porting.inspect(checkpoint.source).open == {}
    edit_megatron(checkpoint, max_position_embeddings=131072)
    assert "--set rope_factor=8.0 or --set rope_factor=1.0" in refused(checkpoint, out)
    assert checkpoint.port(out, set={"rope_factor": 1}).config["rope_scaling"].value is None
    (checkpoint.source / "config.json").write_text(json.dumps({"rope_scaling": {"rope_type": "llama3"}}))
    assert checkpoint.port(out, overwrite=True).config["rope_scaling"].value["factor"] == 8


def test_the_theta_of_pais_converters_is_a_choice(case, out):
    checkpoint = case("megatron-te-names-tp2")
    edit_megatron(checkpoint, patch_tokenizer_type="MistralTokenizer", rotary_base=10000, seq_length=1)
    assert "original_rope_theta is open" in refused(checkpoint, out)
    assert checkpoint.port(out, set={"original_rope_theta": 1e6}).config["rope_theta"].value == 1e6


@pytest.mark.parametrize(
    ("args", "length", "origin"),
    [
        ({"max_position_embeddings": 4096, "seq_length": 4096}, 4096, "read"),
        ({"max_position_embeddings": 4096, "seq_length": 4096, "hf_checkpoint": "Qwen3"}, 40960, "assumed"),
        ({"max_position_embeddings": 32768, "seq_length": 4096, "hf_checkpoint": "Qwen3"}, 32768, "read"),
        ({"max_position_embeddings": 10, "seq_length": 10, "patch_tokenizer_type": "Qwen2Tokenizer"}, 40960, "assumed"),
    ],
)
def test_a_recorded_length_that_is_not_the_models_is_not_taken(case, args, length, origin):
    checkpoint = case("megatron-qwen3-tied")
    edit_megatron(checkpoint, **args)
    value = porting.inspect(checkpoint.source).config["max_position_embeddings"]
    assert (value.value, value.origin) == (length, origin)


INTERLEAVED = {"moe_mlp_glu_interleave_size": 4, "moe_grouped_gemm": True, "transformer_impl": "transformer_engine"}


def interleave_experts(checkpoint):
    change = lambda name, value: in_blocks(value, 4) if "experts" in name and "fc1.weight" in name else value  # noqa: E731
    edit_megatron(checkpoint, tensor=change, **INTERLEAVED)


def test_experts_rows_in_blocks_give_megatrons_logits(case, out):
    checkpoint = case("megatron-mixtral-ep2")
    interleave_experts(checkpoint)
    checkpoint.port(out)
    assert checkpoint.error(out) < 1e-4


@pytest.mark.parametrize("rows", ["interleaved", "stacked"])
def test_checkpoint_version_3_1_does_not_tell_whether_the_blocks_were_undone(case, out, rows):
    checkpoint = case("megatron-mixtral-ep2")
    interleave_experts(checkpoint) if rows == "interleaved" else edit_megatron(checkpoint, **INTERLEAVED)
    for file in checkpoint.folder.rglob("model_optim_rng.pt"):
        edit_torch(file, lambda saved: saved.update(checkpoint_version=3.1))
    assert "glu_rows is open" in refused(checkpoint, out)
    assert checkpoint.port(out, reference=checkpoint.reference).config["glu_rows"].value == rows


@pytest.mark.parametrize("kind", ["torch", "torch_dist"])
def test_experts_rows_in_blocks_on_two_tensor_ranks(case, tmp_path, out, kind):
    checkpoint, step, states = case("megatron-mixtral-ep2"), tmp_path / "run", []
    porting.merge(checkpoint.source, tmp_path / "joined")
    edit_torch(checkpoint.file("model_optim_rng.pt"), states.append)
    common = {key: states[0][key] for key in ("args", "checkpoint_version", "iteration")}
    sizes = {"tensor_model_parallel_size": 2, "expert_tensor_parallel_size": 2, "expert_model_parallel_size": 1}
    vars(common["args"]).update(INTERLEAVED | sizes, moe_mlp_glu_interleave_size=2)
    whole, ranks = weights(tmp_path / "joined"), [{}, {}]
    for name, tensor in whole.items():
        pieces = tensor.chunk(2, int("fc2" in name or "linear_proj" in name))
        if "fc1" in name:
            gate, up = (half.chunk(2) for half in tensor.chunk(2))
            pieces = [in_blocks(torch.cat(pair), 2) for pair in zip(gate, up)]
            whole[name] = torch.cat([piece.chunk(2)[half] for half in (0, 1) for piece in pieces])
        for rank, piece in zip(ranks, pieces):
            rank[name] = tensor if tensor.ndim == 1 or "router" in name else piece.clone()
    if kind == "torch":
        for number, rank in enumerate(ranks):
            (step / f"mp_rank_{number:02d}").mkdir(parents=True)
            torch.save(common | {"model": rank}, step / f"mp_rank_{number:02d}/model_optim_rng.pt")
    else:
        dcp.save(whole, checkpoint_id=step, no_dist=True)
        torch.save(common, step / "common.pt")
        (step / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    porting.port(step, out)
    assert checkpoint.error(out) < 1e-4


def test_two_spellings_of_megatrons_epsilon_must_agree(case, out):
    checkpoint = case("megatron-mixtral-ep2")
    edit_megatron(checkpoint, norm_epsilon=1e-5)
    assert "--set rms_norm_eps" in refused(checkpoint, out)
