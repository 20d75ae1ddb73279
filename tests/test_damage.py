"""Damaged input gets a message that names the file, and never a model."""

import shutil

import pytest
from support import edit_json, edit_torch, read_json, refused, tiny

import porting

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 123\n"
FILES = [
    ("zero3-gpt2", "zero_pp_rank_2_mp_rank_00_optim_states.pt"),
    ("zero3-release-0.14", "zero_pp_rank_1_mp_rank_00_model_states.pt"),
    ("zero1-frozen", "mp_rank_00_model_states.pt"),
    ("zero2-universal", "model.norm.weight/fp32.pt"),
    ("meta-llama2-mp2", "consolidated.01.pth"),
    ("codegeex-tp2", "mp_rank_01_model_states.pt"),
    ("megatron-llama-tp2-pp2", "model_optim_rng.pt"),
    ("megatron-qwen3-moe-dist", "__0_0.distcp"),
    ("megatron-qwen3-moe-dist", "common.pt"),
    ("fsdp-dcp-nested-moe", ".metadata"),
    ("fsdp-verl-fsdp1", "model_world_size_4_rank_3.pt"),
    ("paddle-ernie-moe-tp2-mtp", "model_state.tp01.pdparams"),
    ("paddle-llama-unified-bf16", "model-00001-of-00001.safetensors"),
    ("paddle-llama-unified-bf16", "model.safetensors.index.json"),
    ("mindspore-llama-ranks-dp2-tp2-pp2", "checkpoint_5.ckpt"),
    ("delta-legacy-nonzip", "pytorch_model-00002-of-00002.bin"),
]


@pytest.mark.parametrize("damage", ["truncated", "empty", "missing", "pointer"])
@pytest.mark.parametrize(("name", "pattern"), FILES)
def test_a_damaged_file_is_named(case, out, name, pattern, damage):
    checkpoint = case(name)
    file = checkpoint.file(pattern)
    if damage == "missing" and pattern.endswith(".index.json"):  # a lone shard needs none
        shard = checkpoint.file("model-00001-of-00001.safetensors")
        shard.rename(shard.with_name("model-00001-of-00002.safetensors"))
    content = {"truncated": file.read_bytes()[: file.stat().st_size * 2 // 3], "empty": b"", "pointer": POINTER}
    file.unlink() if damage == "missing" else file.write_bytes(content[damage])
    message = refused(checkpoint, out)
    assert (file.parent.name if (pattern, damage) == ("checkpoint_5.ckpt", "missing") else file.name) in message
    assert {"truncated": "", "empty": "empty", "missing": "issing", "pointer": "LFS pointer"}[damage] in message


@pytest.mark.parametrize(
    ("name", "folder"),
    [
        ("paddle-ernie-moe-tp2-mtp", "pp1"),
        ("mindspore-llama-ranks-dp2-tp2-pp2", "rank_7"),
        ("megatron-mixtral-ep2", "mp_rank_00_001"),
    ],
)
def test_a_lost_last_folder_is_named(case, out, name, folder):
    checkpoint = case(name)
    shutil.rmtree(checkpoint.file(folder))
    assert folder in refused(checkpoint, out)


def test_a_gap_in_the_ranks_is_named(case, out):
    checkpoint = case("meta-replicated-kv-mp4")
    checkpoint.file("consolidated.02.pth").unlink()
    assert "missing: consolidated.02.pth" in refused(checkpoint, out)


def adam_step(saved):
    saved["optimizer_state_dict"]["optimizer_state_dict"]["state"][0]["step"] += 1


def other_masters(saved):
    saved["optimizer_state_dict"]["single_partition_of_fp32_groups"][0].data.neg_()


STRANGERS = {
    "zero step": ("zero3-gpt2", "zero_pp_rank_1_*optim_states.pt", adam_step),
    "zero states": ("zero3-gpt2", "zero_pp_rank_1_*model_states.pt", lambda saved: saved.update(global_steps=7)),
    "zero run": ("zero1-frozen", "bf16_zero_pp_rank_1_*", other_masters),
    "megatron step": ("megatron-llama-tp2-pp2", "mp_rank_01_001/*.pt", lambda saved: saved.update(iteration=7)),
    "meta norm": ("meta-replicated-kv-mp4", "*.02.pth", lambda saved: saved["norm.weight"][-1:].add_(1)),
    "meta kv head": ("meta-replicated-kv-mp4", "*.03.pth", lambda saved: saved["layers.1.attention.wv.weight"].neg_()),
    "codegeex positions": (
        "codegeex-tp2", "mp_rank_01*", lambda saved: saved["module"]["language_model"]["embedding"]["position_embeddings"]["weight"].neg_(),
    ),
}  # fmt: skip


@pytest.mark.parametrize(("name", "pattern", "change"), STRANGERS.values(), ids=STRANGERS)
def test_a_rank_of_another_step_or_run_is_refused(case, out, name, pattern, change):
    checkpoint = case(name)
    edit_torch(checkpoint.file(pattern), change)
    (checkpoint.source / "checklist.chk").unlink(missing_ok=True)
    assert "step" in refused(checkpoint, out) and "one save" in refused(checkpoint, out)


@pytest.fixture
def sharded(tmp_path):
    tiny().save_pretrained(tmp_path / "source", max_shard_size="30kB")
    return tmp_path / "source"


def test_an_index_that_disagrees_with_its_shards_is_refused(sharded, out):
    index = sharded / "model.safetensors.index.json"
    homes = read_json(index)["weight_map"]
    edit_json(index, weight_map=homes | {"model.norm.weight": homes["model.embed_tokens.weight"]})
    with pytest.raises(porting.BadInput, match="disagrees with model.safetensors.index.json about model.norm.weight"):
        porting.port(sharded, out)


def test_files_outside_the_index_are_ignored_but_a_rival_single_file_is_refused(sharded, out):
    (sharded / "model-00009-of-00009.safetensors").write_bytes(b"stale")
    assert porting.port(sharded, out).ok
    shutil.copy(out / "model.safetensors", sharded)
    with pytest.raises(porting.BadInput, match="one is stale"):
        porting.port(sharded, out, overwrite=True)


@pytest.mark.parametrize(
    ("value", "options", "cause"),
    [(float("nan"), {}, "NaN"), (1e6, {"dtype": "float16", "verify": False}, "too large for float16")],
)
def test_a_nan_or_an_overflow_fails(tmp_path, out, value, options, cause):
    model = tiny()
    model.model.embed_tokens.weight.data[-1, -1] = value
    model.save_pretrained(tmp_path / "source")
    with pytest.raises(porting.CheckFailed, match=f"embed_tokens.*{cause}"):
        porting.port(tmp_path / "source", out, **options)
    assert not out.exists()
