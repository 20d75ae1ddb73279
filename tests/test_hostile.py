"""Files from strangers: nothing is run, nothing outside is read, and limits hold."""

import json
import os
import pickle
import zipfile

import pytest
import torch
from fuzzing import TARGETS, fuzz
from support import contents, edit_json, edit_torch, read_json, tiny

import porting
from porting.containers import read_file
from porting.storage import LocalFile


class Payload:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.fixture
def source(tmp_path):
    tiny().save_pretrained(tmp_path / "source", max_shard_size="30kB")
    return tmp_path / "source"


@pytest.mark.parametrize("as_zip", [True, False])
def test_objects_in_a_pickle_are_read_as_inert_records(tmp_path, out, as_zip):
    model, mark = tiny(), tmp_path / "ran"
    extras = [Payload(os.mkdir, str(mark)), Payload(eval, f"open({str(mark)!r}, 'w')"), {1, 2}, range(3)]
    torch.save(
        {"state_dict": model.state_dict(), "extras": extras},
        tmp_path / "last.ckpt",
        _use_new_zipfile_serialization=as_zip,
    )
    model.config.save_pretrained(tmp_path)
    assert porting.port(tmp_path / "last.ckpt", out).ok
    assert not mark.exists()


@pytest.mark.parametrize(
    ("name", "pattern"), [("paddle-llama-fortran-arrays", "*.pdparams"), ("fsdp-dcp-nested-moe", ".metadata")]
)
def test_a_bare_pickle_runs_nothing(case, tmp_path, out, name, pattern):
    checkpoint = case(name)
    checkpoint.file(pattern).write_bytes(pickle.dumps({"weight": Payload(os.mkdir, str(tmp_path / "ran"))}))
    with pytest.raises(porting.BadInput):
        checkpoint.port(out)
    assert not (tmp_path / "ran").exists()


def test_model_code_in_a_source_runs_only_when_trusted(source, tmp_path, out):
    (source / "own.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\nfrom transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\nclass Own(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    edit_json(source / "config.json", model_type="own", architectures=["Own"], auto_map=auto_map)
    for job in (lambda: porting.port(source, out), lambda: porting.verify(source)):
        with pytest.raises(porting.BadInput, match="--trust-remote-code"):
            job()
    assert not (tmp_path / "ran").exists()
    assert porting.port(source, out, trust_remote_code=True).check("logits").status == "passed"
    assert (out / "own.py").exists()


def test_a_config_cannot_choose_a_kernel_to_download(source, out):
    keys = ("_attn_implementation", "attn_implementation", "_attn_implementation_internal", "_experts_implementation")
    edit_json(source / "config.json", **dict.fromkeys(keys, "stranger/kernel"))
    assert porting.verify(source).ok and porting.port(source, out).ok
    assert b"stranger" not in contents(out)["config.json"]


@pytest.mark.parametrize("way", ["dots", "absolute", "linked folder", "linked file"])
def test_an_index_cannot_lead_out_of_the_source(source, tmp_path, out, way):
    index = source / "model.safetensors.index.json"
    homes = read_json(index)["weight_map"]
    shard = homes["lm_head.weight"]
    secret = (source / shard).rename(tmp_path / "secret.safetensors")
    (source / "up").symlink_to(tmp_path)
    (source / shard).symlink_to(secret)
    name = {
        "dots": f"../{secret.name}",
        "absolute": str(secret),
        "linked folder": f"up/{secret.name}",
        "linked file": shard,
    }[way]
    edit_json(index, weight_map={key: name if home == shard else home for key, home in homes.items()})
    with pytest.raises(porting.BadInput, match="leads out of this folder"):
        porting.port(source, out)


def test_other_names_in_a_checkpoint_cannot_lead_out_either(case, tmp_path, out):
    distributed, meta, zero = case("fsdp-dcp-nested-moe"), case("meta-llama2-mp2"), case("zero2-universal")
    metadata = distributed.file(".metadata")
    metadata.write_bytes(metadata.read_bytes().replace(b"__0_0.distcp", b"../x0.distcp"))
    (tmp_path / "id_rsa").write_text("private")
    (meta.source / "chat_template.jinja").symlink_to(tmp_path / "id_rsa")
    edit_torch(zero.file("*model_states.pt"), lambda saved: saved["param_shapes"][0].update({"../../x": (1,)}))
    for checkpoint in (distributed, meta, zero):
        with pytest.raises(porting.BadInput, match="leads out of this folder"):
            checkpoint.port(out)


def torch_zip(path, pickled):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a/data.pkl", pickled)
        archive.writestr("a/data/0", bytes(16))
        archive.writestr("a/data/1", b"a neighbour's data" * 10)


@pytest.mark.parametrize(
    ("offset", "shape", "strides"),
    [
        (1, (4,), (1,)),
        (-1, (1,), (1,)),
        (0, (2,), (9,)),
        (3, (2,), (-1,)),
        (0, (2**40,), (0,)),
        (0, (-1,), (1,)),
        (0, (2, 2), (1,)),
    ],
)
def test_a_tensor_cannot_reach_outside_its_storage(tmp_path, offset, shape, strides):
    def piece(value):
        return pickle.dumps(value, 2)[2:-1]

    def pickled(*numbers):
        storage = b"(" + piece("storage") + b"ctorch\nFloatStorage\n" + piece("0") + piece("cpu") + piece(99) + b"tQ"
        return b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\n(" + storage + b"".join(map(piece, numbers)) + b"tR."

    torch_zip(tmp_path / "a.pt", pickled(0, (4,), (1,)))
    assert read_file(LocalFile.at(tmp_path / "a.pt")).shape == (4,)
    torch_zip(tmp_path / "a.pt", pickled(offset, shape, strides))
    with pytest.raises(porting.BadInput, match=r"a\.pt"):
        read_file(LocalFile.at(tmp_path / "a.pt"))


def safetensors(header):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(16)


BOMBS = {
    "header length": ("a.safetensors", (2**31).to_bytes(8, "little") + b"{}"),
    "nested header": ("a.safetensors", safetensors(b'{"a":' + b"[" * 10**6)),
    "many entries": ("a.safetensors", safetensors(b'{"a":[' + b"[]," * 10**7 + b"[]]}")),
    "overlap": (
        "a.safetensors",
        safetensors({name: {"dtype": "F32", "shape": [4], "data_offsets": [0, 16]} for name in "ab"}),
    ),
    "long bytes": ("a.pdparams", b"\x80\x04\x8e" + (2**50).to_bytes(8, "little")),
    "far memo": ("a.pdparams", b"\x80\x04Nr\xff\xff\xff\x7f."),
    "many lists": ("a.pdparams", b"\x80\x04" + b"]" * 10**7),
    "deep tuple key": ("a.pdparams", b"\x80\x04})" + b"\x85" * 10**6 + b"Ns."),
    "doubling tuple key": ("a.pdparams", b"\x80\x04})" + b"q\x00h\x00\x86" * 60 + b"Ns."),
    "doubling dict": ("a.pt", b"\x80\x02}q\x00" + b"0}(K\x01h\x00K\x02h\x00uq\x00" * 30 + b"."),
    "endless dict": ("a.pt", b"\x80\x02}q\x00K\x01h\x00s."),
    "copied dicts": (
        "a.pt",
        b"\x80\x04ccollections\nOrderedDict\nq\x00]("
        + b"".join(b"J" + n.to_bytes(4, "little") + b"N\x86" for n in range(90000))
        + b"e\x85q\x01]"
        + b"h\x00h\x01Ra" * 2000
        + b".",
    ),
    "copied names": (
        "a.pt",
        b"\x80\x04X\xe8\x03\x00\x00" + b"n" * 1000 + b"q\x00]" + b"h\x00h\x00\x93a" * 10**6 + b".",
    ),
    "many objects": ("a.pt", b"\x80\x02ca\nb\nq\x00]" + b"h\x00)Ra" * 3 * 10**6 + b"."),
    "shared list": ("a.pt", b"\x80\x02](" + b"N" * 10**5 + b"eq\x00](" + b"h\x00" * 10**5 + b"e."),
    "many records": ("a.ckpt", b"\n\x06\n\x01a\x12\xff\xff" * 10**6),
}


@pytest.mark.parametrize(("name", "content"), BOMBS.values(), ids=BOMBS)
def test_a_bomb_is_refused(tmp_path, out, name, content):
    torch_zip(tmp_path / name, content) if name == "a.pt" else (tmp_path / name).write_bytes(content)
    with pytest.raises(porting.BadInput, match=name):
        porting.merge(tmp_path / name, out)


@pytest.mark.slow
def test_bombs_are_refused_under_a_cap_on_memory_and_time(tmp_path):
    import subprocess
    import sys

    for number, (name, content) in enumerate(BOMBS.values()):
        torch_zip(tmp_path / f"{number}{name}", content) if name == "a.pt" else (
            tmp_path / f"{number}{name}"
        ).write_bytes(content)
    script = """
import porting, re, resource, sys, time
assert porting.inspect("absent").problems
libraries = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (libraries + 650_000_000,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 36,) * 2)
for path in sys.argv[1:]:
    assert porting.inspect(path).problems
"""
    env = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    assert subprocess.run([sys.executable, "-c", script, *tmp_path.iterdir()], env=env).returncode == 0


def test_absurd_counts_are_refused(case, source, out):
    edit_json(source / "config.json", num_hidden_layers=10**9)
    with pytest.raises(porting.BadInput, match="limit"):
        porting.port(source, out)
    meta = case("meta-tied")
    (meta.source / f"consolidated.{10**12}.pth").touch()
    with pytest.raises(porting.BadInput, match="limit"):
        meta.port(out)


def test_a_yaml_that_doubles_itself_is_refused(case, out):
    checkpoint = case("mindspore-llama-sliced")
    anchors = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
    file = checkpoint.file("*.yaml")
    file.write_text(anchors + file.read_text().replace("extend_method: LLAMA3", "extend_method: *a60"))
    with pytest.raises(porting.BadInput, match="limit"):
        checkpoint.port(out)


def test_names_from_a_file_stay_text_in_the_terminal_and_the_card(cli, tmp_path, out):
    name = "\x1b[2J[red]`|<img src=x>\n# @all"
    model, folder = tiny(), tmp_path / name
    model.config.save_pretrained(folder)
    torch.save(model.state_dict() | {name: torch.ones(2, 2)}, folder / "pytorch_model.bin")
    status, _, said = cli(folder, out)
    assert status == 2 and "\x1b" not in said and "[red]" in said
    status, said, _ = cli(folder, out, "--drop", "*@all")
    assert status == 0 and "\x1b" not in said
    row = next(line for line in (out / "README.md").read_text().splitlines() if "@all" in line)
    assert row.count("`") == 4 and row.count("|") == 4 and "<" not in row


@pytest.mark.parametrize("target", TARGETS)
def test_mutated_files_are_read_or_refused(tmp_path, target):
    assert fuzz(target, tmp_path, range(40)) == []
