"""Files as people really keep them."""

import os
import resource
import shutil

import pytest
from support import CASES, Case, contents, same_weights, tiny, weights, write_zero

import porting
from porting.options import Options

KINDS = [
    "zero3-gpt2",
    "mindspore-llama-ranks-dp2-tp2-pp2",
    "llava-v1-delta",
    "megatron-qwen3-moe-dist",
    "meta-llama3-mp2",
    "codegeex-tp2",
    "lora-rslora-patterns",
]


@pytest.mark.parametrize("name", KINDS)
def test_odd_paths_links_boms_and_mac_litter_change_nothing(tmp_path, name):
    Case(CASES / name).port(tmp_path / "clean")
    real = Case.copied(CASES / name, tmp_path / "real").folder
    for path in [path for path in real.rglob("*") if path.is_file()]:
        if path.suffix in (".json", ".yaml", ".txt", ".chk") or path.name == "latest":
            path.write_bytes(
                b"\xef\xbb\xbf" * (path.name != "case.json") + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n"
            )
        path.with_name("._" + path.name).write_bytes(b"\x00\x05\x16\x07")
        path.chmod(0o444)
    odd = shutil.copytree(real, tmp_path / "my [模型] run*", copy_function=os.symlink)
    Case(odd).port(out := tmp_path / "新 folder [1]" / "out put")
    ours, clean = contents(out), contents(tmp_path / "clean")
    assert ours == clean


def test_yaml_reads_1e_5_as_a_number(case):
    checkpoint = case("mindspore-llama-sliced")
    file = checkpoint.file("*.yaml")
    file.write_text(file.read_text().replace("0.001", "1e-5").replace("500000.0", "5e5"))
    config = porting.inspect(checkpoint.source).config
    assert (config["rms_norm_eps"].value, config["rope_theta"].value) == (1e-5, 5e5)


@pytest.mark.parametrize(
    ("size", "count"), [("500mb", 5e8), ("2GiB", 2**31), ("1.5 GB", 1.5e9), ("10G", 1e10), (4096, 4096)]
)
def test_sizes_are_read_as_people_write_them(size, count):
    assert Options(max_shard_size=size).shard_bytes == count


def test_more_ranks_than_open_files(tmp_path, out):
    model = tiny()
    write_zero(tmp_path / "run", model.state_dict(), stage=3, world=150)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, limits[1]))
    try:
        porting.merge(tmp_path / "run", out, max_shard_size=1)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert same_weights(weights(out), model.state_dict())


@pytest.mark.parametrize(
    ("name", "level"),
    [
        ("zero3-gpt2", "source/global_step1/zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        ("zero3-gpt2", "."),
        ("meta-llama2-mp2", "source/consolidated.00.pth"),
        ("megatron-llama-tp2-pp2", "source/iter_0000001/mp_rank_00_001"),
        ("paddle-ernie-moe-tp2-mtp", "source/pp1"),
        ("mindspore-llama-ranks-dp2-tp2-pp2", "source/checkpoint"),
        ("mindspore-llama-ranks-dp2-tp2-pp2", "source/checkpoint/rank_3"),
        ("codegeex2-chatglm", "source/pytorch_model-00002-of-00004.bin"),
        ("codegeex2-chatglm", "source/config.json"),
    ],
)
def test_another_level_of_the_same_run_gives_the_same_plan(case, name, level):
    checkpoint = case(name)
    checkpoint.reference.unlink()
    plan = porting.inspect(checkpoint.folder / level)
    assert plan.problems == [] and plan.tensors == porting.inspect(checkpoint.source).tensors
