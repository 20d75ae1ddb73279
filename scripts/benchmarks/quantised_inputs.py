"""Quantised checkpoints of random codes, with scales of a real model's size."""

import json
import math
import zlib
from pathlib import Path

import gguf
import numpy as np
import sentencepiece
import torch
from drawing import TOKENIZER, llama, shapes_of, values, write_adapter, write_in_shards
from safetensors.torch import load_file

SAMPLES = Path(__file__).resolve().parents[2] / "tests/dequantised.safetensors"
BYTES = np.random.default_rng(0).integers(0, 256, 1 << 27, np.uint8)


def _bytes(name, count):
    start = zlib.crc32(name.encode()) % (len(BYTES) - count)
    return BYTES[start : start + count].copy()


def _write_folder(folder, billions, stated, quantise):
    shapes = shapes_of(folder, "LlamaForCausalLM", llama(billions) | {"dtype": "bfloat16"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": stated}))
    write_in_shards(
        folder, shapes, lambda name, shape: quantise(name, shape) if "_proj" in name else {name: values(name, shape)}
    )
    return shapes


def fp8(folder, billions):
    pool = (values("pool", [1 << 26], torch.float32) * 4000).clamp(-448, 448).to(torch.float8_e4m3fn)

    def quantise(name, shape):
        start = zlib.crc32(name.encode()) % (len(pool) - math.prod(shape))
        scales = (1 + torch.rand([-(-length // 128) for length in shape])) / 6000
        return {name: pool[start : start + math.prod(shape)].view(shape).clone(), f"{name}_scale_inv": scales}

    stated = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
    _write_folder(folder, billions, stated, quantise)


def nf4(folder, billions):
    tables = {key.partition(".weight")[2]: t for key, t in load_file(SAMPLES).items() if key.startswith("nf4-double.")}

    def quantise(name, shape):
        count = math.prod(shape)
        state = {"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": list(shape)}
        state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 0.04}
        parts = {key: tables[key].clone() for key in (".quant_map", ".nested_quant_map")}
        parts[""] = torch.from_numpy(_bytes(name, count // 2))[:, None]
        parts[".absmax"] = torch.from_numpy(_bytes(f"{name}.absmax", count // 64))
        parts[".nested_absmax"] = 0.01 + 0.01 * torch.rand(count // 64 // 256)
        parts[".quant_state.bitsandbytes__nf4"] = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
        return {name + ending: part for ending, part in parts.items()}

    stated = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    stated |= {"bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": "bfloat16"}
    write_adapter(folder / "lora", _write_folder(folder / "base", billions, stated, quantise))


def _blocks(name, shape, kind):
    size = gguf.GGML_QUANT_SIZES[kind][1]
    blocks = _bytes(name, math.prod(shape) // 256 * size).reshape(-1, size)
    if kind.name == "Q4_K":
        blocks[:, :4] = np.array([8e-5, 6e-4], np.float16).view(np.uint8)
    else:
        blocks[:, -2:] = np.array([1.5e-5], np.float16).view(np.uint8)
    return blocks.reshape(shape[0], -1)


def _add_tokenizer(writer, count):
    model = sentencepiece.SentencePieceProcessor(str(TOKENIZER))
    own, padding = range(len(model)), range(len(model), count)
    kinds = [2 if model.is_unknown(n) else 3 if model.is_control(n) else 6 if model.is_byte(n) else 1 for n in own]
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*map(model.id_to_piece, own), *(f"[PAD{n}]" for n in padding)])
    writer.add_token_scores([*map(model.get_score, own), *(-1e4 for _ in padding)])
    writer.add_token_types([*kinds, *(5 for _ in padding)])
    writer.add_bos_token_id(model.bos_id())
    writer.add_eos_token_id(model.eos_id())


def q4_k_m(folder, billions):
    """llama.cpp gives Q6_K to the head, and to v and down in half of the layers."""
    sizes = llama(billions)
    writer, depth = gguf.GGUFWriter(folder / "model.gguf", "llama"), sizes["num_hidden_layers"]
    writer.add_block_count(depth)
    writer.add_context_length(2048)
    writer.add_vocab_size(sizes["vocab_size"])
    writer.add_embedding_length(sizes["hidden_size"])
    writer.add_feed_forward_length(sizes["intermediate_size"])
    writer.add_head_count(sizes["num_attention_heads"])
    writer.add_head_count_kv(sizes["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(sizes["rms_norm_eps"])
    _add_tokenizer(writer, sizes["vocab_size"])
    names, kinds = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, depth), gguf.GGMLQuantizationType
    for name, shape in shapes_of(None, "LlamaForCausalLM", sizes).items():
        own = names.get_name(name, try_suffixes=(".weight",))
        is_wide = own == "output.weight" or (("attn_v" in own or "ffn_down" in own) and int(own.split(".")[1]) % 2)
        kind = kinds.Q6_K if is_wide else kinds.Q4_K
        if len(shape) == 1:
            writer.add_tensor(own, values(name, shape).float().numpy())
        else:
            writer.add_tensor(own, _blocks(name, shape, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
