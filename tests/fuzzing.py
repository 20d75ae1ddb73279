"""Seeded mutation of real checkpoints. The tests run a few seeds, and scripts/fuzz runs for minutes."""

import io
import random
import shutil
import traceback
import zipfile

from support import CASES

from porting import maps
from porting.errors import PortError
from porting.sources import read_source
from porting.sources.base import Request
from porting.storage import LocalFolder
from porting.tensors import blocks

TARGETS = {
    "torch zip": ("meta-tied", "*.pth"),
    "torch legacy": ("delta-legacy-nonzip", "pytorch_model.bin"),
    "safetensors": ("meta-mistral", "*.safetensors"),
    "paddle": ("paddle-llama-fortran-arrays", "*.pdparams"),
    "paddle protocol 2": ("paddle-llama-protocol2-unpacked", "*.pdparams"),
    "mindspore": ("mindspore-llama-sliced", "*.ckpt"),
    "mindspore strategy": ("mindspore-llama-ranks-dp2-tp2-pp2", "ckpt_strategy_rank_7.ckpt"),
    "dcp": ("megatron-llama-dist-v019", ".metadata"),
    "dtensor": ("fsdp-verl-fsdp1", "model_world_size_4_rank_0.pt"),
    "zero": ("zero2-param-alignment", "*rank_0_*optim_states.pt"),
    "zero states": ("zero3-release-0.14", "*rank_0_*model_states.pt"),
    "gguf": ("quant-gguf-mixtral-spm", "*.gguf"),
    "megatron": ("megatron-mixtral-ep2", "model_optim_rng.pt"),
}
EXTREMES = [b"\x00", b"\xff", b"\x7f", b"\xff\xff\xff\x7f", b"\xff" * 9 + b"\x01", b"N", b"]", b")", b"}", b"\x88"]


def mutated(content, chance):
    data = bytearray(content)
    for _ in range(chance.choice([1, 1, 2, 5])):
        near = min(len(data), chance.choice([60, 600, 6000, len(data)]))
        at = chance.randrange(near) if chance.random() < 0.8 else len(data) - 1 - chance.randrange(near)
        piece = chance.choice([bytes([chance.randrange(256)]), bytes([(data[at] + 1) % 256]), chance.choice(EXTREMES)])
        data[at : at + chance.choice([len(piece)] * 6 + [0, 2, 9])] = piece
    return bytes(data)


def mutated_file(content, chance):
    """A zip's CRC would stop most changes to its pickle, so that is changed and packed again."""
    if not content.startswith(b"PK") or chance.random() < 0.3:
        return mutated(content, chance)
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(packed := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, mutated(old.read(name), chance) if name.endswith("data.pkl") else old.read(name))
    return packed.getvalue()


def fuzz(target, scratch, seeds):
    """The seeds on which reading raised anything but one of our messages."""
    case, pattern = TARGETS[target]
    source = shutil.copytree(CASES / case / "source", scratch / target)
    file = sorted(source.rglob(pattern))[0]
    original, findings = file.read_bytes(), []
    for seed in seeds:
        file.write_bytes(mutated_file(original, random.Random(seed)))
        try:
            for rank in read_source(Request(LocalFolder(source), None, [], dialects=maps.installed())).ranks:
                for tensor in rank.tensors.values():
                    for block in blocks(tensor):
                        tensor.read(*block)
        except PortError:
            pass
        except Exception:
            findings.append((seed, traceback.format_exc(-2)))
    return findings
