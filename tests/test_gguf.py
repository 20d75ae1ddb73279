"""GGUF files: their blocks, parts, settings and tokenizers."""

import shutil

import gguf
import numpy as np
import pytest
import torch
import transformers
from support import (
    CASES,
    Case,
    assert_any_block_equals,
    downloaded,
    one_tensor_for_each_expert,
    read_json,
    refused,
    rewrite_gguf,
    tiny,
)

import porting
from porting.containers.gguf_file import read_gguf
from porting.storage import LocalFile

LLAMA, MIXTRAL = (Case(CASES / f"quant-gguf-{name}") for name in ("llama3-bf16", "mixtral-spm"))
BLOCK_TYPES = [kind for kind in gguf.quants._type_traits if kind.name != "BF16"]
F32 = gguf.GGMLQuantizationType.F32


@pytest.mark.parametrize("kind", BLOCK_TYPES, ids=lambda kind: kind.name)
def test_any_block_equals_the_packages(tmp_path, kind):
    values, size = gguf.GGML_QUANT_SIZES[kind]
    codes = np.random.default_rng(0).integers(0, 256, (2, 5, 3 * size), np.uint8) & 0xBB  # no scale is then NaN
    expected = torch.from_numpy(gguf.dequantize(codes, kind))
    path = rewrite_gguf(MIXTRAL.source, tmp_path / "one.gguf", tensors=lambda held: {"it": (codes, kind)})
    assert expected.shape == (2, 5, 3 * values)
    assert_any_block_equals(read_gguf(LocalFile.at(path)).tensors["it"], expected)


def test_llama_3s_scaling_comes_back_from_its_divisors(out):
    LLAMA.port(out)
    bands = {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    assert read_json(out / "config.json")["rope_scaling"] == {"rope_type": "llama3", **bands}


def with_divisors(path, length, high):
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": high}
    config = transformers.LlamaConfig(
        head_dim=32, max_position_embeddings=131072, rope_parameters=rope | {"original_max_position_embeddings": length}
    )
    divisors = (5e5 ** (-torch.arange(16) / 16) / ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")[0]).numpy()
    return rewrite_gguf(LLAMA.source, path, tensors=lambda held: held | {"rope_freqs.weight": (divisors, F32)})


def test_another_original_context_is_found_and_other_bands_are_refused(tmp_path):
    scaling = porting.inspect(with_divisors(tmp_path / "short.gguf", 3000, 4.0)).config["rope_scaling"].value
    assert (scaling["factor"], scaling["original_max_position_embeddings"]) == (8, 3000)
    assert "rope_freqs" in str(porting.inspect(with_divisors(tmp_path / "wide.gguf", 8192, 32.0)).problems)


@pytest.mark.parametrize(
    ("settings", "word"),
    [
        ({"general.architecture": "gemma2"}, "gemma2"),
        ({"general.type": "adapter"}, "adapter"),
        ({"llama.rope.dimension_count": 4}, "rope.dimension_count"),
        ({"llama.rope.scaling.type": "longrope"}, "longrope"),
        ({"llama.rope.scaling.factor": 2.0}, "on top of rope_freqs"),
        ({"llama.logit_scale": 0.5}, "logit_scale"),
        ({"tokenizer.ggml.pre": "falcon"}, "falcon.*--tokenizer"),
        ({"tokenizer.ggml.pre": None}, "default.*--tokenizer"),
        ({"tokenizer.ggml.model": "bert"}, "bert.*--tokenizer"),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name(tmp_path, out, settings, word):
    with pytest.raises(porting.BadInput, match=word):
        porting.port(rewrite_gguf(LLAMA.source, tmp_path / "odd.gguf", settings), out)


def test_any_part_or_the_folder_stands_for_a_split_file(case, out):
    checkpoint = case("quant-gguf-qwen3-moe-q8")
    first, second = sorted(checkpoint.source.parent.iterdir())
    assert (
        porting.inspect(second).tensors == porting.inspect(first.parent).tensors == porting.inspect(first).tensors != {}
    )
    second.rename(elsewhere := checkpoint.folder / "second.gguf")
    assert second.name in refused(checkpoint, out)
    assert "part 2 of 2" in str(porting.inspect(elsewhere).problems)


def test_a_truncated_file_is_refused(case, out):
    checkpoint = case("quant-gguf-llama3-bf16")
    content = checkpoint.source.read_bytes()
    for length in (30, 3000, len(content) - 40):
        checkpoint.source.write_bytes(content[:length])
        assert "Copy or download it again" in refused(checkpoint, out)


def test_a_tag_chooses_among_several_and_other_files_are_not_the_models(tmp_path, out):
    folder = tmp_path / "downloads"
    tiny("Qwen2ForCausalLM", eos_token_id=5).save_pretrained(folder)
    shutil.copy(MIXTRAL.source, folder)
    assert porting.inspect(folder).architecture == "Qwen2ForCausalLM"
    (folder / "model.safetensors").unlink()
    shutil.copy(LLAMA.source, folder)
    assert "--tag" in str(porting.inspect(folder).problems)
    assert porting.port(folder, out, tag="q4_0").architecture == "MixtralForCausalLM"
    assert read_json(out / "generation_config.json")["eos_token_id"] == 2


def test_the_first_mixtral_files_are_read(tmp_path, out):
    early = rewrite_gguf(MIXTRAL.source, tmp_path / "early.gguf", tensors=one_tensor_for_each_expert)
    porting.port(early, out, dtype="float32", reference=MIXTRAL.source)
    assert MIXTRAL.error(out) <= MIXTRAL.record["atol"]


@pytest.mark.parametrize("name", ["llama3-bf16", "mixtral-spm", "qwen2-q4km"])
def test_the_tokenizer_gives_llama_cpps_ids_and_keeps_its_chat_template(tmp_path, out, name):
    case = Case(CASES / f"quant-gguf-{name}")
    added = {"tokenizer.chat_template": "{{ messages[0].content }}!", "tokenizer.ggml.eot_token_id": 40}
    porting.port(rewrite_gguf(case.source, tmp_path / "chat.gguf", added), out)
    tokenizer, probe = transformers.AutoTokenizer.from_pretrained(out), case.record["tokenizer_probe"]
    assert tokenizer(probe["text"]).input_ids == probe["ids"]
    assert tokenizer.decode(probe["ids"], skip_special_tokens=True) == probe["text"]
    assert tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False) == "Hi!"
    assert 40 in read_json(out / "generation_config.json")["eos_token_id"]
    assert not any("[PAD" in token for token in tokenizer.get_vocab())


@pytest.mark.slow
def test_a_real_vocabulary_splits_text_as_its_own_tokenizer_does():
    from porting.rules import Tokens
    from porting.tokenizer import assemble, gguf_tokenizer, probes

    folder = downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")
    original, spec = transformers.AutoTokenizer.from_pretrained(folder), read_json(folder / "tokenizer.json")
    tokens = original.convert_ids_to_tokens(range(len(original)))
    held = {"ggml.model": "gpt2", "ggml.pre": "smollm", "ggml.tokens": tokens, "ggml.merges": spec["model"]["merges"]}
    held["ggml.token_type"] = [3 if number in original.added_tokens_decoder else 1 for number in range(len(tokens))]
    rebuilt = assemble(gguf_tokenizer("it", held), Tokens())
    assert all(rebuilt.encode(text) == original.encode(text) for text in probes(original.eos_token))
