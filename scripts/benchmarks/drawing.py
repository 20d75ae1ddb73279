"""The sizes and the random values of the inputs, and the ways in which several of them are written."""

import json
import math
import zlib
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import save_file
from torch.distributed.checkpoint import metadata, planner

from porting.writer.dcp import pickled_metadata

TOKENIZER = Path(__file__).resolve().parents[2] / "tests/cases/meta-llama2-mp2/source/tokenizer.model"
POOL = torch.randn(1 << 27, generator=torch.Generator().manual_seed(0)).mul_(0.02)


def llama(billions):
    width = max(512, round(4 * billions ** (1 / 3)) * 512)
    inner = width * 11 // 4
    layers = max(1, round((billions * 1e9 - 64000 * width) / (2.5 * width**2 + 3 * width * inner)))
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": 32000}
    return sizes | {"num_attention_heads": width // 32, "num_key_value_heads": width // 128, "rms_norm_eps": 1e-5}


def shapes_of(folder, name, sizes):
    model_class = getattr(transformers, name)
    config = model_class.config_class(**sizes, architectures=[name], tie_word_embeddings=False)
    if folder:
        config.save_pretrained(folder)
    with torch.device("meta"):
        return {name: tensor.shape for name, tensor in model_class(config).state_dict().items()}


def values(name, shape, dtype=torch.bfloat16):
    count = math.prod(shape)
    if count >= len(POOL):
        return POOL.to(dtype).repeat(count // len(POOL) + 1)[:count].view(shape)
    start = zlib.crc32(name.encode()) % (len(POOL) - count)
    return (POOL[start : start + count].view(shape) + ("norm" in name or ".ln_" in name)).to(dtype)


def write_in_shards(folder, shapes, tensors_for, count=4):
    """`tensors_for` gives what stands for one weight."""
    homes = {}
    for number in range(count):
        names = [name for place, name in enumerate(shapes) if count * place // len(shapes) == number]
        shard = {key: tensor for name in names for key, tensor in tensors_for(name, shapes[name]).items()}
        home = f"model-{number + 1:05d}-of-{count:05d}.safetensors"
        save_file(shard, folder / home, {"format": "pt"})
        homes |= dict.fromkeys(shard, home)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))


def write_adapter(folder, shapes):
    adapter = {}
    for name, shape in shapes.items():
        for part, size in {"A": (16, shape[-1]), "B": (shape[0], 16)}.items() if "_proj" in name else ():
            key = "base_model.model." + name.replace("weight", f"lora_{part}.weight")
            adapter[key] = values(key, size, torch.float32)
    folder.mkdir()
    save_file(adapter, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 16, "lora_alpha": 32, "target_modules": ".*_proj"}
    (folder / "adapter_config.json").write_text(json.dumps(config))


class Chunked(dcp.DefaultSavePlanner):
    """Writes from one process what many ranks would. `chunks` has each tensor's shape and its chunks' corners."""

    def __init__(self, chunks):
        super().__init__(flatten_state_dict=False)
        self.chunks = chunks

    def create_local_plan(self):
        properties, items = metadata.TensorProperties(torch.bfloat16), []
        for name, (shape, size, corners) in self.chunks.items():
            for corner in map(torch.Size, corners):
                chunk = metadata.ChunkStorageMetadata(corner, torch.Size(size))
                data = planner.TensorWriteData(chunk, properties, torch.Size(shape))
                index = metadata.MetadataIndex(name, corner)
                items.append(planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data))
        return planner.SavePlan(items)

    def create_global_plan(self, plans):
        plans, saved = super().create_global_plan(plans)
        saved.planner_data = {name: ("model", name[6:]) for name in self.chunks if name.startswith("model.")}
        return plans, saved

    def resolve_data(self, item):
        return values(f"{item.index.fqn}{item.index.offset}", item.tensor_data.chunk.sizes)


def cut(shape, counts):
    size = [length // count for length, count in zip(shape, [*counts, 1, 1, 1])]
    corners = [[]]
    for length, step in zip(shape, size):
        corners = [[*corner, at] for corner in corners for at in range(0, length, step)]
    return shape, size, corners


def write_distributed(folder, chunks):
    dcp.save({}, storage_writer=dcp.FileSystemWriter(folder, thread_count=2), planner=Chunked(chunks), no_dist=True)
    for_older_torch = pickled_metadata(dcp.FileSystemReader(folder).read_metadata())  # which the peers have
    (folder / ".metadata").write_bytes(for_older_torch)
