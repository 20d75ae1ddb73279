"""Helpers that judge with plain transformers, and writers of checkpoints that share nothing with the product."""

import atexit
import collections
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import porting

ROOT = Path(__file__).parent.parent


def unpacked_cases():
    """Some cases are packed to save space. The processes of one test run share one folder with all of them."""
    if "UNPACKED_CASES" not in os.environ:
        folder = os.environ["UNPACKED_CASES"] = tempfile.mkdtemp(prefix="cases-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        for path in (ROOT / "tests" / "cases").iterdir():
            if path.is_dir():
                shutil.copytree(path, Path(folder, path.name))
            elif path.suffix == ".xz":
                shutil.unpack_archive(path, folder, filter="data")
    return Path(os.environ["UNPACKED_CASES"])


CASES = unpacked_cases()
ALL_CASES = sorted(path.parent.name for path in CASES.glob("*/case.json"))


@dataclass
class Case:
    """A checkpoint that a real framework wrote, with that framework's logits."""

    folder: Path

    @classmethod
    def copied(cls, original, copy):
        return cls(Path(shutil.copytree(original, copy)))

    @property
    def record(self):
        return json.loads((self.folder / "case.json").read_text())

    @property
    def source(self):
        return self.folder / self.record["args"][0]

    @property
    def reference(self):
        return self.folder / "reference.safetensors"

    @property
    def flags(self):
        return [str(self.folder / word) if (self.folder / word).exists() else word for word in self.record["args"][1:]]

    @property
    def options(self):
        from porting.cli.flags import parse_settings

        pairs = zip(self.flags[::2], self.flags[1::2])
        return {f[2:].replace("-", "_"): parse_settings([value]) if f == "--set" else value for f, value in pairs}

    def port(self, output, **options):
        return porting.port(self.source, output, **self.options | options)

    def file(self, pattern):
        return sorted(self.folder.rglob(pattern))[0]

    def error(self, output):
        """The largest difference between the framework's logits and those of the folder in plain transformers."""
        model, inputs = load(output), load_file(self.reference)
        expected = inputs.pop("logits")
        if "image_token_id" in self.record:
            is_image = inputs["input_ids"] == self.record["image_token_id"]
            inputs["input_ids"] = inputs["input_ids"].masked_fill(is_image, model.config.image_token_id)
        with torch.no_grad():
            return (model(**inputs).logits[..., : expected.shape[-1]] - expected).abs().max().item()


def refused(case, out, **options):
    """The message with which a case is refused."""
    with pytest.raises(porting.BadInput) as caught:
        case.port(out, **options)
    assert not out.exists()
    return str(caught.value)


def load(folder):
    name = read_json(Path(folder, "config.json"))["architectures"][0]
    auto = (
        transformers.AutoModelForImageTextToText
        if name.endswith("ConditionalGeneration")
        else transformers.AutoModelForCausalLM
    )
    model, outcome = auto.from_pretrained(
        folder, dtype=torch.float32, trust_remote_code="CodeGeeX" in name, output_loading_info=True
    )
    assert not any(outcome.values())
    if hasattr(model, "set_experts_implementation"):
        model.set_experts_implementation("eager")
    return model.eval()


def weights(folder):
    return {name: t for file in sorted(Path(folder).glob("model*.safetensors")) for name, t in load_file(file).items()}


def same_weights(first, second):
    return first.keys() == second.keys() and all(
        first[name].dtype == second[name].dtype and torch.equal(first[name], second[name]) for name in first
    )


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def read_json(path):
    return json.loads(Path(path).read_text())


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(read_json(path) | changes))


def edit_torch(path, change):
    """For the bundled files and our own, which can be trusted. Classes of absent frameworks become plain objects."""
    import pickle
    import types

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith(("deepspeed", "megatron")):
                return _Foreign
            return super().find_class(module, name)

    module = types.SimpleNamespace(Unpickler=Unpickler, __name__="pickle", load=pickle.load)
    saved = torch.load(path, weights_only=False, pickle_module=module)
    change(saved)
    torch.save(saved, path)


class _Foreign:
    def __init__(self, *args):
        self.args = args

    def __reduce__(self):
        return _Foreign, getattr(self, "args", ())


def command(*arguments, env=None, **options):
    line = [sys.executable, "-m", "porting", *map(str, arguments)]
    return subprocess.run(line, env=os.environ | (env or {}), capture_output=True, text=True, timeout=300, **options)


def tiny(name="LlamaForCausalLM", seed=0, **changes):
    """A random model whose every weight matters to its logits."""
    sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**sizes | changes, architectures=[name])).eval()
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.data.normal_(*((0, 0.25) if parameter.ndim > 1 else (1, 0.25)), generator=generator)
    return model


def logits_of(model, vocabulary=90):
    with torch.no_grad():
        return model(torch.arange(3, 27)[None] * 7 % vocabulary).logits


def downloaded(repo):
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repo, allow_patterns=["*.json", "*.safetensors", "*.txt"], ignore_patterns="*/*"))
    except OSError as error:
        pytest.skip(f"{repo} cannot be downloaded: {error}")


META_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attention.wq",
    "self_attn.k_proj": "attention.wk",
    "self_attn.v_proj": "attention.wv",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "model.": "",
}


def under_metas_names(state, head_size, rope_pairs):
    renamed = {}
    for name, tensor in state.items():
        for old, new in META_NAMES.items():
            name = name.replace(old, new)
        if rope_pairs and name.endswith(("wq.weight", "wk.weight")):
            tensor = tensor.view(-1, 2, head_size // 2, tensor.shape[1]).transpose(1, 2).reshape(tensor.shape)
        renamed[name] = tensor
    return renamed


def write_meta(folder, state, config, ranks):
    folder.mkdir(parents=True)
    state = {"lm_head.weight": state["model.embed_tokens.weight"]} | state
    whole = under_metas_names(state, config["hidden_size"] // config["num_attention_heads"], rope_pairs=True)
    for rank in range(ranks):
        part = {
            name: t if t.ndim == 1 else t.chunk(ranks, int(name.endswith(("wo.weight", "w2.weight"))))[rank].clone()
            for name, t in whole.items()
        }
        torch.save(part, folder / f"consolidated.{rank:02d}.pth")
    keys = {"dim": "hidden_size", "n_layers": "num_hidden_layers", "n_heads": "num_attention_heads"}
    keys |= {"n_kv_heads": "num_key_value_heads", "norm_eps": "rms_norm_eps", "rope_theta": "rope_theta"}
    (folder / "params.json").write_text(json.dumps({key: config[theirs] for key, theirs in keys.items()}))
    return folder


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, data):
    return bytes([number << 3 | 2]) + _varint(len(data)) + data


def write_mindspore(path, tensors):
    kinds = {torch.float32: b"Float32", torch.float16: b"Float16", torch.bfloat16: b"BFloat16"}
    with open(path, "wb") as file:
        for name, tensor in tensors.items():
            dims = b"".join(b"\x08" + _varint(size) for size in tensor.shape)
            data = tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes()
            body = dims + _field(2, kinds[tensor.dtype]) + _field(3, data)
            file.write(_field(1, _field(1, name.encode()) + _field(2, body)))


def write_mindformers(folder, state, config, layout):
    """`layout` is "stacked" or "interleaved" for fused files, else "halves" or "pairs". No version is recorded."""
    folder.mkdir(parents=True)
    heads, kv_heads, width = (config[key] for key in ("num_attention_heads", "num_key_value_heads", "hidden_size"))
    named = under_metas_names(state, width // heads, rope_pairs=layout == "pairs")
    for layer in range(config["num_hidden_layers"] * (layout in ("stacked", "interleaved"))):
        at = f"layers.{layer}."
        qkv = [named.pop(f"{at}attention.w{part}.weight") for part in "qkv"]
        mlp = [named.pop(f"{at}feed_forward.w{part}.weight") for part in "13"]
        groups = kv_heads if layout == "interleaved" else 1
        named[at + "attention.w_qkv.weight"] = torch.cat([t.view(groups, -1, width) for t in qkv], 1).view(-1, width)
        named[at + "feed_forward.w_gate_hidden.weight"] = torch.stack(mlp, int(layout == "interleaved")).view(-1, width)
    own = {"tok_embeddings.weight": "model.tok_embeddings.embedding_weight", "norm.weight": "model.norm_out.weight"}
    own["output.weight"] = "lm_head.weight"
    write_mindspore(folder / "model.ckpt", {own.get(name, "model." + name): t for name, t in named.items()})
    (folder / "run.yaml").write_text(
        f"model:\n  model_config:\n    num_layers: {config['num_hidden_layers']}\n    num_heads: {heads}\n"
        f"    n_kv_heads: {kv_heads}\n    theta: {config['rope_theta']}\n    rms_norm_eps: {config['rms_norm_eps']}\n"
        f"    tie_word_embeddings: {config['tie_word_embeddings']}\n"
    )
    return folder


def edit_megatron(checkpoint, rename=str, tensor=lambda name, value: value, **args):
    def change(saved):
        vars(saved["args"]).update(args)
        saved["model"] = {
            rename(name): value if value is None else tensor(name, value) for name, value in saved["model"].items()
        }

    for file in checkpoint.folder.rglob("model_optim_rng.pt"):
        edit_torch(file, change)


def trained(model, folder, **settings):
    import peft

    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **settings))
    for parameter in adapted.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter) * parameter.requires_grad
    adapted.save_pretrained(folder, save_embedding_layers=model.config.vocab_size == 99)
    return adapted.eval()


def write_zero(folder, state, stage, world, frozen_lost=()):
    """As releases through 0.5 did: one list of shapes in the optimizer files, and no record of ties."""
    folder.mkdir(parents=True)
    trained = {name: tensor for name, tensor in state.items() if name not in frozen_lost}

    def shares(flat):
        return torch.cat([flat, flat.new_zeros(-len(flat) % world)]).chunk(world)

    for rank in range(world):
        if stage == 3:
            own = {"fp32_flat_groups": [torch.cat([shares(t.flatten())[rank] for t in trained.values()])]}
            torch.save(
                {"module": {name: torch.empty(0) for name in state}},
                folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt",
            )
        else:
            own = {
                "single_partition_of_fp32_groups": [
                    shares(torch.cat([t.flatten() for t in trained.values()]))[rank].clone()
                ]
            }
            torch.save({"module": state}, folder / "mp_rank_00_model_states.pt")
        shapes = collections.OrderedDict((name, t.shape) for name, t in trained.items())
        saved = {"optimizer_state_dict": own | {"zero_stage": stage, "partition_count": world}, "param_shapes": shapes}
        torch.save(saved, folder / f"zero_pp_rank_{rank}_mp_rank_00optim_states.pt")


def write_mindformers_core(checkpoint, tmp_path):
    """The weights of megatron-qwen3-tied, as mindformers trains them."""
    porting.merge(checkpoint.source, tmp_path / "joined")
    held = {
        name: t.view(2, -1, 48).transpose(0, 1).reshape(t.shape) if "fc1" in name else t
        for name, t in weights(tmp_path / "joined").items()
    }
    (tmp_path / "source").mkdir()
    write_mindspore(tmp_path / "source/model.ckpt", held)
    settings = (
        "hidden_size: 48, intermediate_size: 88, num_hidden_layers: 2, num_attention_heads: 4, num_key_value_heads: 2"
    )
    (tmp_path / "source/run.yml").write_text(
        f"model:\n  model_config: {{{settings}, rms_norm_eps: 2e-3, rope_theta: 30000, seq_length: 96}}"
    )
    return tmp_path / "source"


def write_codegeex_mindspore(checkpoint, tmp_path, container="ckpt"):
    porting.merge(checkpoint.source, tmp_path / "joined")
    names = {"transformer.layers": "blocks", "transformer.topQueryLayer": "top_query_layer", "transformer.final_": ""}
    names |= {
        "input_layernorm": "layernorm1",
        "post_attention_layernorm": "layernorm2",
        "attention.dense": "attention.projection",
    }
    names |= {"attention.query": "attention.dense1", ".key": ".dense2", ".value": ".dense3", "topQueryEmbedding.": ""}
    names |= {
        "mlp.dense_h_to_4h": "output.mapping",
        "mlp.dense_4h_to_h": "output.projection",
        "embeddings.weight": "embedding.embedding_table",
    }
    held = {}
    for name, tensor in weights(tmp_path / "joined").items():
        for ours, theirs in names.items():
            name = name.replace(ours, theirs)
        name = name.replace("weight", "gamma").replace("bias", "beta") if "norm" in name else name
        held["backbone." + name] = tensor.T if name.endswith(("projection.weight", "mapping.weight")) else tensor
    (source := tmp_path / "source").mkdir()
    for name, tensor in held.items() if container == "npy" else ():
        np.save(source / f"{name}.npy", tensor.numpy())
    if container == "ckpt":
        write_mindspore(source / "code.ckpt", held)
    return source


def without_checklist(checkpoint):
    (checkpoint.source / "checklist.chk").unlink(missing_ok=True)
    return checkpoint


def plan_of(checkpoint):
    from porting.checks.choices import settle
    from porting.inputs import open_inputs
    from porting.options import Options
    from porting.plan import Planner

    return settle(Planner(open_inputs(checkpoint.source, Options(**checkpoint.options))), None)


def in_blocks(fused, block):
    return fused.view(2, -1, block, fused.shape[1]).transpose(0, 1).reshape(fused.shape)


def megatron_shard(name, whole, rank):
    """Of two tensor-parallel ranks."""
    if whole.ndim == 1 or "router" in name:
        return whole
    if "fc1" in name:
        return torch.cat([half.chunk(2)[rank] for half in whole.chunk(2)])
    return whole.chunk(2, 1 if "linear_proj" in name or "fc2" in name else 0)[rank].clone()


def rewrite(folder, change):
    """Change the tensors of a transformers folder of one file."""
    tensors = {name: change(name, tensor).clone().contiguous() for name, tensor in weights(folder).items()}
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})


def assert_any_block_equals(tensor, expected):
    assert tensor.dtype == torch.float32 and torch.equal(tensor.read(), expected)
    chance = random.Random(0)
    for _ in range(150):
        edges = [sorted(chance.sample(range(length + 1), 2)) for length in expected.shape]
        wanted = expected[tuple(slice(*pair) for pair in edges)]
        out = (
            torch.empty(wanted.shape[::-1]).permute(*reversed(range(wanted.ndim)))
            if chance.random() < 0.3
            else torch.empty(wanted.shape)
        )
        tensor.fill(tuple(first for first, _ in edges), out)
        assert torch.equal(out, wanted), edges


def rewrite_gguf(source, path, settings=None, tensors=lambda held: held):
    """With llama.cpp's own writer. A setting of None is removed. `tensors` gets and gives (data, type) by name."""
    import gguf

    reader = gguf.GGUFReader(source)
    fields = {name: field for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    values = {name: field.contents() for name, field in fields.items()} | (settings or {})
    writer = gguf.GGUFWriter(path, values.pop("general.architecture"))
    for name, value in values.items():
        if value is not None:
            writer.add_key_value(
                name, value, *fields[name].types if name in fields else [gguf.GGUFValueType.get_type(value)]
            )
    for name, (data, kind) in tensors({t.name: (np.array(t.data), t.tensor_type) for t in reader.tensors}).items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def one_tensor_for_each_expert(held):
    """As the first Mixtral files have them."""
    stacks = {name: held.pop(name) for name in list(held) if "_exps" in name}
    return held | {
        name.replace("_exps", f".{n}"): (one, kind)
        for name, (data, kind) in stacks.items()
        for n, one in enumerate(data)
    }
