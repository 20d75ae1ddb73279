"""Fail unless two outputs hold the same tensors: python compare.py JOB OURS THEIRS"""

import pickle
import sys
from pathlib import Path

import torch
from safetensors import safe_open

from porting.containers import read_file
from porting.storage import LocalFile


def readers(folder):
    found = {}
    for path in Path(folder).glob("*.safetensors"):
        file = safe_open(path, "pt")
        found |= {name: lambda file=file, name=name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    for path in Path(folder).glob("*.bin"):
        found |= {name: lambda t=t: t for name, t in torch.load(path, mmap=True).items() if "inv_freq" not in name}
    for path in Path(folder).glob("release/*/*.pt"):
        held = torch.load(path, mmap=True, weights_only=False)["model"]
        found |= {f"{path.parent.name} {name}": lambda t=t: t for name, t in held.items() if t is not None}
    for path in Path(folder).glob("*.ckpt"):
        found |= {name: tensor.read for name, tensor in read_file(LocalFile.at(path)).items()}
    for path in Path(folder).glob("*.pdparams"):
        with path.open("rb") as file:
            arrays = pickle.load(file)
        found |= {name: lambda t=t: t for item in arrays.items() for name, t in unfused(*item).items()}
    return found


def unfused(name, array):
    """The Paddle peer only joins, so its result is brought into transformers' layout here."""
    tensor, name = torch.from_numpy(array).view(torch.bfloat16), name.replace("ernie.", "model.")
    tensor = tensor.T if tensor.ndim == 2 and "embed" not in name else tensor
    if "qkv" in name:
        return {
            name.replace("qkv", p): t for p, t in zip("qkv", tensor.split([len(tensor) * n // 6 for n in (4, 1, 1)]))
        }
    if "up_gate" in name:
        return {name.replace("up_gate", part): t for part, t in zip(("gate", "up"), tensor.chunk(2))}
    return {name: tensor}


job, ours, theirs = sys.argv[1], readers(sys.argv[2]), readers(sys.argv[3])
if job == "qwen1":  # the peer makes a Llama, whose output projections then need biases
    for name in [name for name in theirs if name.endswith("o_proj.bias")]:
        assert not theirs.pop(name)().any(), name
assert ours and ours.keys() == theirs.keys(), sorted(ours.keys() ^ theirs.keys())[:5]
for name in ours:
    mine, other = ours[name](), theirs[name]()
    if job == "lora":  # peft's product may differ in its last bit, and then round the other way
        torch.testing.assert_close(mine, other, rtol=2**-7, atol=1e-4)
    elif job == "nf4":  # the peer rounds the base before it adds
        torch.testing.assert_close(mine, other, rtol=2**-7, atol=2**-8 * 0.06)
    else:
        assert mine.dtype == other.dtype and torch.equal(mine, other), name
