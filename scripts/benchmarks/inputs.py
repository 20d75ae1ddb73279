"""Checkpoints of random values, in each format and at any size: python inputs.py KIND FOLDER BILLIONS"""

import base64
import json
import math
import shutil
import struct
import sys
import zipfile
import zlib
from pathlib import Path

import megatron_inputs
import quantised_inputs
import torch
import transformers
from drawing import TOKENIZER, cut, llama, shapes_of, values, write_adapter, write_distributed, write_in_shards


def record_crc(path, member):
    """torch.save wrote none for what was filled in afterwards, and a real run's files have one to verify."""
    with zipfile.ZipFile(path) as archive, path.open("r+b") as file:
        entry = next(entry for entry in archive.infolist() if entry.filename.endswith(member))
        file.seek(entry.header_offset + 26)
        file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
        crc = zlib.crc32(file.read(entry.file_size))
        file.seek(archive.start_dir)
        name_at = file.read().index(entry.filename.encode())
        file.seek(archive.start_dir + name_at - 30)
        file.write(struct.pack("<I", crc))


def zero(folder, billions, stage, world=8):
    """The Adam moments are holes in sparse files: nothing should read them, and they would not fit on the disk."""
    shapes, step = shapes_of(folder, "LlamaForCausalLM", llama(billions)), folder / "global_step1"
    step.mkdir()
    (folder / "latest").write_text(step.name)
    module = {name: torch.empty(0) if stage == 3 else values(name, shape) for name, shape in shapes.items()}
    states = {"module": module, "param_shapes": [shapes], "buffer_names": [], "shared_params": {}, "ds_version": "0"}
    for name in [f"zero_pp_rank_{rank}_" for rank in range(world)] if stage == 3 else [""]:
        torch.save(states, step / f"{name}mp_rank_00_model_states.pt")
    del module, states
    share, shards = sum(map(math.prod, shapes.values())) // world, []
    key = "fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"
    torch.serialization.set_default_mmap_options(1)  # shared, so that what we copy in reaches the file
    for rank in range(world):
        adam = {"state": {0: {"exp_avg": torch.empty(share), "exp_avg_sq": torch.empty(share)}}}
        own = {key: [torch.empty(share)], "zero_stage": stage, "partition_count": world, "optimizer_state_dict": adam}
        path = step / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        with torch.serialization.skip_data():
            torch.save({"optimizer_state_dict": own}, path)
        shards.append(torch.load(path, mmap=True)["optimizer_state_dict"][key][0])
    done = 0
    for name, shape in shapes.items():
        flat = values(name, shape, torch.float32).view(-1)
        for shard, part in zip(shards, flat.chunk(world)) if stage == 3 else ():
            shard[done // world :][: len(part)] = part
        for rank, shard in enumerate(shards) if stage == 2 else ():
            part = flat[max(0, rank * share - done) : max(0, (rank + 1) * share - done)]
            shard[max(0, done - rank * share) :][: len(part)] = part
        done += len(flat)
    for path in step.glob("*optim_states.pt"):
        record_crc(path, "data/0")


def metas_shapes(sizes):
    width, inner, vocabulary = sizes["hidden_size"], sizes["intermediate_size"], sizes["vocab_size"]
    layer = {"attention_norm": [width], "ffn_norm": [width], "feed_forward.w2": [width, inner]}
    layer |= {f"attention.w{part}": [width // (4 if part in "kv" else 1), width] for part in "qkvo"}
    layer |= {f"feed_forward.w{part}": [inner, width] for part in "13"}
    shapes = {f"layers.{n}.{name}": shape for n in range(sizes["num_hidden_layers"]) for name, shape in layer.items()}
    shapes |= {"tok_embeddings": [vocabulary, width], "norm": [width], "output": [vocabulary, width]}
    return {name + ".weight": shape for name, shape in shapes.items()}


def meta(folder, billions, ranks=2, sizes=None):
    sizes = sizes or llama(billions)
    for rank in range(ranks):
        state = {}
        for name, shape in metas_shapes(sizes).items():
            whole, axis = values(name, shape), int(".wo." in name or ".w2." in name)
            state[name] = whole if len(shape) == 1 else whole.chunk(ranks, axis)[rank].clone()
        torch.save(state, folder / f"consolidated.{rank:02d}.pth")
    params = {"dim": sizes["hidden_size"], "n_layers": sizes["num_hidden_layers"], "norm_eps": 1e-5, "rope_theta": 5e5}
    params |= {"n_heads": sizes["num_attention_heads"], "n_kv_heads": sizes["num_key_value_heads"]}
    (folder / "params.json").write_text(json.dumps(params | {"multiple_of": sizes["intermediate_size"]}))


def mindspore(folder, billions):
    """The peer's environment then writes the tensors that shapes.json lists, with the framework itself."""
    sizes = llama(billions)
    own = {"tok_embeddings.weight": "model.tok_embeddings.embedding_weight", "norm.weight": "model.norm_out.weight"}
    shapes = {own.get(name, f"model.{name}"): shape for name, shape in metas_shapes(sizes).items()}
    shapes["lm_head.weight"] = shapes.pop("model.output.weight")
    (folder / "shapes.json").write_text(json.dumps(shapes))
    config = {"num_layers": sizes["num_hidden_layers"], "num_heads": sizes["num_attention_heads"]}
    config["n_kv_heads"] = sizes["num_key_value_heads"]
    (folder / "run.yaml").write_text(json.dumps({"model": {"model_config": config}}))


def paddle(folder, billions):
    sizes = llama(billions) | {"model_type": "ernie4_5", "max_position_embeddings": 2048}
    width, inner = sizes["hidden_size"], sizes["intermediate_size"] // 4
    layer = {"self_attn.qkv_proj": [width, width * 3 // 8], "self_attn.o_proj": [width // 4, width]}
    layer |= {"mlp.up_gate_proj": [width, 2 * inner], "mlp.down_proj": [inner, width]}
    layer |= {"input_layernorm": [width], "post_attention_layernorm": [width]}
    shapes = {f"ernie.layers.{n}.{name}": s for n in range(sizes["num_hidden_layers"]) for name, s in layer.items()}
    shapes |= {"ernie.embed_tokens": [8000, width], "ernie.norm": [width], "lm_head": [width, 8000]}
    (folder / "shapes.json").write_text(json.dumps({name + ".weight": shape for name, shape in shapes.items()}))
    (folder / "config.json").write_text(json.dumps(sizes))


def write_shards(folder, shapes, dtype=torch.bfloat16, salt=""):
    write_in_shards(folder, shapes, lambda name, shape: {name: values(name + salt, shape, dtype)})


def write_folder(folder, sizes, dtype, salt=""):
    shapes = shapes_of(folder, "LlamaForCausalLM", sizes)
    write_shards(folder, shapes, dtype, salt)
    return shapes


def delta(folder, billions):
    for side in ("base", "delta"):
        write_folder(folder / side, llama(billions), torch.float16, salt=side)
        shutil.copy(TOKENIZER, folder / side)


def lora(folder, billions):
    write_adapter(folder / "lora", write_folder(folder / "base", llama(billions), torch.bfloat16))


def to_megatron(folder, billions):
    write_folder(folder, llama(billions), torch.bfloat16)


to_megatron_bare = to_megatron


def to_mindspore(folder, billions):
    write_folder(folder, llama(billions), torch.float16)


def fsdp(folder, billions, name="LlamaForCausalLM", sizes=None):
    shapes = shapes_of(folder, name, sizes or llama(billions))
    write_distributed(folder / "pytorch_model_fsdp_0", {f"model.{n}": cut(s, [8]) for n, s in shapes.items()})


def moe(folder, billions):
    sizes = llama(1) | {"num_experts": 32, "moe_intermediate_size": 768, "num_experts_per_tok": 4}
    fsdp(
        folder, billions, "Qwen3MoeForCausalLM", sizes | {"num_hidden_layers": max(1, round((billions - 0.13) / 0.16))}
    )


def qwen1(folder, billions):
    sizes = llama(billions)
    width, inner, vocabulary = sizes["hidden_size"], sizes["intermediate_size"], sizes["vocab_size"]
    depth = max(1, round((billions * 1e9 - 2 * vocabulary * width) / (4 * width**2 + 3 * width * inner)))
    layer = {"ln_1.weight": [width], "ln_2.weight": [width], "attn.c_proj.weight": [width, width]}
    layer |= {"attn.c_attn.weight": [3 * width, width], "attn.c_attn.bias": [3 * width]}
    layer |= {"mlp.w1.weight": [inner, width], "mlp.w2.weight": [inner, width], "mlp.c_proj.weight": [width, inner]}
    shapes = {"transformer.wte.weight": [vocabulary, width]}
    shapes |= {f"transformer.h.{n}.{name}": shape for n in range(depth) for name, shape in layer.items()}
    write_shards(folder, shapes | {"transformer.ln_f.weight": [width], "lm_head.weight": [vocabulary, width]})
    config = {"architectures": ["QWenLMHeadModel"], "model_type": "qwen", "hidden_size": width, "kv_channels": 128}
    config |= {"intermediate_size": 2 * inner, "num_hidden_layers": depth, "num_attention_heads": width // 128}
    config |= {
        "vocab_size": vocabulary,
        "layer_norm_epsilon": 1e-6,
        "initializer_range": 0.02,
        "tie_word_embeddings": False,
        "seq_length": 8192,
        "max_position_embeddings": 8192,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "qwen.tiktoken").write_text("".join(f"{base64.b64encode(bytes([n])).decode()} {n}\n" for n in range(256)))


qwen1_bare = qwen1


def hollow(folder, billions, sizes=None):
    """A float32 model of zeros in a sparse file, which may be larger than this machine's memory."""
    shapes = shapes_of(folder, "LlamaForCausalLM", sizes or llama(billions))
    with torch.serialization.skip_data():
        torch.save({name: torch.empty(shape) for name, shape in shapes.items()}, folder / "pytorch_model.bin")


def large_vocabulary(folder, millions):
    hollow(folder, 0, llama(0.1) | {"vocab_size": round(millions * 1e6)})


def large_vocabulary_in_ranks(folder, millions):
    """Under a map, so that both sides have a pass and keep their logits."""
    meta(folder, 0, sizes=llama(0.01) | {"vocab_size": round(millions * 1e6)})


def real_shape(folder, _):
    """Qwen3-1.7B's sizes, saved by FSDP, with SmolLM2's tokenizer."""
    sizes = {"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28}
    fsdp(folder, 0, "Qwen3ForCausalLM", sizes | {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128})
    transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M").save_pretrained(folder)


def main(kind, folder, size):
    folder.mkdir(parents=True)
    if kind.startswith("zero"):
        zero(folder, size, stage=int(kind[-1]))
    else:
        (vars(megatron_inputs) | vars(quantised_inputs) | globals())[kind](folder, size)
    if not any((folder / name).exists() for name in ("tokenizer.json", "qwen.tiktoken")):
        shutil.copy(TOKENIZER, folder / "base" if (folder / "base").exists() else folder)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]))
