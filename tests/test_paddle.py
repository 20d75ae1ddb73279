"""Paddle's defaults and dtypes."""

import torch
from safetensors.torch import load_file
from support import (
    CASES,
    Case,
    edit_json,
    read_json,
    weights,
)

import porting


def test_no_transformers_default_stands_in_for_paddles(case, out):
    checkpoint = case("paddle-ernie-moe-experts-by-rank")
    edit_json(checkpoint.file("config.json"), rms_norm_eps=None, rope_theta=None, tie_word_embeddings=None)
    checkpoint.port(out)
    config = read_json(out / "config.json")
    assert (config["rms_norm_eps"], config["rope_theta"], config["tie_word_embeddings"]) == (1e-6, 1e4, False)


def test_paddles_bfloat16_is_carried_as_bits(out):
    checkpoint = Case(CASES / "paddle-llama-unified-bf16")
    checkpoint.port(out)
    stored = load_file(checkpoint.file("model-*.safetensors"))["llama.embed_tokens.weight"]
    assert torch.equal(weights(out)["model.embed_tokens.weight"].view(torch.uint16), stored)


def test_a_paddle_model_without_a_map_is_never_taken_as_it_is(case):
    checkpoint = case("paddle-llama-unified-bf16")
    edit_json(checkpoint.file("config.json"), model_type="gemma")
    assert "no map fits" in porting.inspect(checkpoint.source).problems[0]
