"""The converters that have no command of their own, each run in its own environment: python peers.py NAME ARGS..."""

import json
import math
import sys
from pathlib import Path

TO_TRANSFORMERS = {
    "tok_embeddings.embedding_weight": "embed_tokens.weight",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "norm_out": "norm",
    **{f"attention.w{part}": f"self_attn.{part}_proj" for part in "qkvo"},
    **{f"feed_forward.w{n}": f"mlp.{part}_proj" for n, part in enumerate(["gate", "down", "up"], 1)},
}
FROM_QWEN = {
    "transformer.h": "model.layers",
    "transformer.wte": "model.embed_tokens",
    "transformer.ln_f": "model.norm",
    "ln_1": "input_layernorm",
    "ln_2": "post_attention_layernorm",
    "attn.c_proj": "self_attn.o_proj",
    **{f"mlp.{theirs}": f"mlp.{part}_proj" for theirs, part in (("w2", "gate"), ("w1", "up"), ("c_proj", "down"))},
}


def _arrays(source, seed=0):
    import numpy as np

    pool = np.random.default_rng(0).standard_normal(1 << 27, dtype=np.float32) * 0.02
    for number, (name, shape) in enumerate(json.loads((source / "shapes.json").read_text()).items()):
        start = number * 1009 + seed * 7 * (len(shape) > 1)
        yield name, pool[start : start + math.prod(shape)].reshape(shape) + (len(shape) == 1)


def make_mindspore(source):
    import mindspore as ms

    tensors = [{"name": name, "data": ms.Tensor(array, dtype=ms.float16)} for name, array in _arrays(source)]
    ms.save_checkpoint(tensors, str(source / "model.ckpt"))


def make_paddle(source):
    import paddle

    for rank in range(4):
        tensors = {name: paddle.to_tensor(array).astype("bfloat16") for name, array in _arrays(source, rank)}
        paddle.save(tensors, str(source / f"model_state.tp{rank:02d}.pdparams"))


def mindspore(source, output):
    import mindspore as ms
    import torch

    state = {}
    for name, parameter in ms.load_checkpoint(str(source / "model.ckpt")).items():
        for theirs, ours in TO_TRANSFORMERS.items():
            name = name.replace(theirs, ours)
        state[name] = torch.from_numpy(parameter.asnumpy())
    output.mkdir()
    torch.save(state, output / "pytorch_model.bin")


def paddle(source, output):
    import numpy as np
    import paddle

    ranks = [paddle.load(str(file), return_numpy=True) for file in sorted(source.glob("*.pdparams"))]
    whole = {}
    for name in list(ranks[0]):
        parts = [rank.pop(name) for rank in ranks]
        if "norm" in name:
            whole[name] = parts[0]
        elif "qkv" in name or "up_gate" in name:
            cuts = [parts[0].shape[1] * share // 6 for share in ((4, 5) if "qkv" in name else (3,))]
            whole[name] = np.concatenate(
                [p for like in zip(*(np.split(part, cuts, 1) for part in parts)) for p in like], 1
            )
        else:
            whole[name] = np.concatenate(parts, int("lm_head" in name))
    paddle.save(whole, str(output / "model_state.pdparams"))


def meta(source, output):
    from transformers.models.llama.convert_llama_weights_to_hf import write_model

    write_model(str(output), str(source), num_shards=2, llama_version="3", vocab_size=32000)


def _distributed(folder):
    import torch
    import torch.distributed.checkpoint as dcp

    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    state = {name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in entries.items()}
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    return state


def _megatrons_mlp(own):
    if "mlp.router.weight" not in own:
        gate, up = own["mlp.linear_fc1.weight"].chunk(2)
        return {"mlp.gate_proj": gate, "mlp.up_proj": up, "mlp.down_proj": own["mlp.linear_fc2.weight"]}
    named = {"block_sparse_moe.gate": own["mlp.router.weight"]}
    for n, (first, second) in enumerate(zip(*(own[f"mlp.experts.experts.linear_fc{k}.weight"] for k in "12"))):
        named |= {f"block_sparse_moe.experts.{n}.w{k}": t for k, t in zip("132", [*first.chunk(2), second])}
    return named


def megatron(source, output):
    import torch
    from safetensors.torch import save_file

    state, args = _distributed(source), torch.load(source / "common.pt", weights_only=False)["args"]
    named = {
        "model.embed_tokens.weight": state["embedding.word_embeddings.weight"],
        "model.norm.weight": state["decoder.final_layernorm.weight"],
        "lm_head.weight": state["output_layer.weight"],
    }
    for n in range(args.num_layers):
        own = {name.removeprefix("decoder.layers."): t[n] for name, t in state.items() if ".layers." in name}
        groups = own["self_attention.linear_qkv.weight"].view(args.num_query_groups, 6, -1, args.hidden_size)
        layer = {f"self_attn.{p}_proj": t.flatten(0, 2) for p, t in zip("qkv", groups.split([4, 1, 1], 1))}
        layer |= _megatrons_mlp(own)
        layer["self_attn.o_proj"] = own["self_attention.linear_proj.weight"]
        layer["input_layernorm"] = own["self_attention.linear_qkv.layer_norm_weight"]
        layer["post_attention_layernorm"] = own["mlp.linear_fc1.layer_norm_weight"]
        named |= {f"model.layers.{n}.{name}.weight": tensor.contiguous() for name, tensor in layer.items()}
    output.mkdir()
    save_file(named, output / "model.safetensors")


def qwen1(source, output):
    from safetensors.torch import load_file, save_file

    state = {}
    for file in sorted(source.glob("*.safetensors")):
        for name, tensor in load_file(file).items():
            for theirs, ours in FROM_QWEN.items():
                name = name.replace(theirs, ours)
            parts = zip("qkv", tensor.chunk(3)) if "c_attn" in name else [("", tensor)]
            state |= {name.replace("attn.c_attn", f"self_attn.{part}_proj"): t for part, t in parts}
    output.mkdir()
    save_file(state, output / "model.safetensors")


def moe(source, output):
    import transformers

    state = {name.removeprefix("model."): t for name, t in _distributed(source / "pytorch_model_fsdp_0").items()}
    config = transformers.AutoConfig.from_pretrained(source)
    model = transformers.Qwen3MoeForCausalLM.from_pretrained(None, config=config, state_dict=state, dtype="bfloat16")
    model._weight_conversions = None  # so that it saves one tensor for each expert, as transformers 4 needs
    model.save_pretrained(output, max_shard_size="5GB")


def lora(source, output):
    import peft
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(source / "base", dtype="bfloat16")
    peft.PeftModel.from_pretrained(base, source / "lora").merge_and_unload().save_pretrained(output)


def fp8(source, output):
    from compressed_tensors.entrypoints.convert import FP8BlockDequantizer, convert_checkpoint

    convert_checkpoint(source, output, FP8BlockDequantizer(targets=["re:.*_proj$"]), device="cpu")


def nf4(source, output):
    import peft
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(source / "base", device_map="cpu").dequantize()
    peft.PeftModel.from_pretrained(base, source / "lora").merge_and_unload().save_pretrained(output)


def gguf(source, output):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(source, gguf_file="model.gguf", dtype="bfloat16")
    model.hf_quantizer = None  # it refuses to save, although the weights are plain by now
    model.save_pretrained(output)


def _megatrons_share(model, rank):
    """Of two tensor ranks. The vocabulary needs no padding."""
    import torch

    def rows(weight):
        return weight.data.chunk(2)[rank]

    def columns(weight):
        return weight.data.chunk(2, 1)[rank].contiguous()

    share = {
        "embedding.word_embeddings": rows(model.model.embed_tokens.weight).clone(),
        "decoder.final_layernorm": model.model.norm.weight.data,
        "output_layer": rows(model.lm_head.weight).clone(),
    }
    groups = model.config.num_key_value_heads // 2
    for n, layer in enumerate(model.model.layers):
        attention, mlp = layer.self_attn, layer.mlp
        qkv = [rows(getattr(attention, f"{part}_proj").weight).unflatten(0, (groups, -1)) for part in "qkv"]
        own = {
            "input_layernorm": layer.input_layernorm.weight.data,
            "self_attention.linear_qkv": torch.cat(qkv, 1).flatten(0, 1),
            "self_attention.linear_proj": columns(attention.o_proj.weight),
            "pre_mlp_layernorm": layer.post_attention_layernorm.weight.data,
            "mlp.linear_fc1": torch.cat([rows(mlp.gate_proj.weight), rows(mlp.up_proj.weight)]),
            "mlp.linear_fc2": columns(mlp.down_proj.weight),
        }
        share |= {f"decoder.layers.{n}.{name}": tensor for name, tensor in own.items()}
    return {f"{name}.weight": tensor for name, tensor in share.items()}


def _save_ranks(source, output, state_of):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="bfloat16")
    for rank in range(2):
        folder = output / f"release/mp_rank_{rank:02d}"
        folder.mkdir(parents=True)
        torch.save({"model": state_of(model, rank)}, folder / "model_optim_rng.pt")


def to_megatron_bare(source, output):
    _save_ranks(source, output, _megatrons_share)


def _megatrons_state(model, rank):
    """As Megatron's own converter does: one process plays each rank in turn, and initialises no weight."""
    import torch
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=2)
    parallel_state.initialize_model_parallel(2, create_gloo_process_groups=False)
    theirs = model.config
    config = TransformerConfig(
        num_layers=theirs.num_hidden_layers,
        hidden_size=theirs.hidden_size,
        ffn_hidden_size=theirs.intermediate_size,
        num_attention_heads=theirs.num_attention_heads,
        num_query_groups=theirs.num_key_value_heads,
        gated_linear_unit=True,
        add_bias_linear=False,
        normalization="RMSNorm",
        params_dtype=torch.bfloat16,
        tensor_model_parallel_size=2,
        use_cpu_initialization=True,
        perform_initialization=False,
    )
    layer = get_gpt_layer_local_spec(normalization="RMSNorm")
    built = GPTModel(config, layer, theirs.vocab_size, theirs.max_position_embeddings, position_embedding_type="none")
    built.bfloat16().load_state_dict(_megatrons_share(model, rank), strict=False)
    state = built.state_dict_for_save_checkpoint()
    torch.distributed.destroy_process_group()
    parallel_state.destroy_model_parallel()
    return state


def to_megatron(source, output):
    _save_ranks(source, output, _megatrons_state)


def to_mindspore(source, output):
    import mindspore as ms
    import transformers

    tensors = []
    for name, tensor in transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float16").state_dict().items():
        name = name.replace("model.norm.", "model.norm_out.")
        for theirs, ours in TO_TRANSFORMERS.items():
            name = name if ours == "norm" else name.replace(ours, theirs)
        tensors.append({"name": name, "data": ms.Tensor(tensor.numpy())})
    output.mkdir()
    ms.save_checkpoint(tensors, str(output / "model.ckpt"))


if __name__ == "__main__":
    globals()[sys.argv[1]](*map(Path, sys.argv[2:]))
