"""The model code that goes into CodeGeeX's output."""

import argparse

import pytest
import torch
from support import (
    CASES,
    Case,
    edit_json,
    edit_torch,
    load,
    write_codegeex_mindspore,
)

import porting


def assert_generation_agrees(folder):
    model, prompts = load(folder), [[5, 9, 77, 3, 41, 8], [60, 2, 11]]
    expected = []
    for prompt in prompts:
        ids, steps = torch.tensor([prompt]), []
        for _ in range(8):
            with torch.no_grad():
                steps.append(model(ids, use_cache=False).logits[0, -1])
            ids = torch.cat([ids, steps[-1].argmax().view(1, 1)], 1)
        expected.append(torch.stack(steps))
    batch = torch.tensor([[0] * (6 - len(prompt)) + prompt for prompt in prompts])
    for use_cache in (True, False):
        result = model.generate(
            batch, attention_mask=(batch > 0).long(), max_new_tokens=8, do_sample=False, pad_token_id=0,
            use_cache=use_cache, output_logits=True, return_dict_in_generate=True,
        )  # fmt: skip
        torch.testing.assert_close(torch.stack(result.logits, 1), torch.stack(expected), atol=1e-4, rtol=0)


def test_cached_batched_left_padded_generation_equals_the_uncached(out):
    Case(CASES / "codegeex-tp2").port(out)
    assert "porting" not in (out / "modeling_codegeex.py").read_text()
    assert_generation_agrees(out)


def test_an_output_is_verified_with_our_code_and_never_with_the_copy_in_it(tmp_path, out):
    import porting

    Case(CASES / "codegeex-tp2").port(out)
    with (out / "modeling_codegeex.py").open("a") as code:
        code.write(f"\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n")
    assert porting.verify(out).ok and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("container", ["ckpt", "npy"])
def test_codegeex_under_its_mindspore_names(tmp_path, out, container):
    checkpoint = Case(CASES / "codegeex-tp2")
    source = write_codegeex_mindspore(checkpoint, tmp_path, container)
    config = porting.port(source, out, reference=checkpoint.reference).config
    assert [(config[key].value, config[key].origin) for key in ("num_attention_heads", "norm_after_top_layer")] == [
        (6, "tested"),
        (False, "tested"),
    ]
    assert checkpoint.error(out) < 1e-4


def test_codegeex_takes_its_heads_from_args_or_from_the_released_size(case, tmp_path):
    checkpoint = case("codegeex-tp2")
    with pytest.raises(porting.BadInput, match="--set num_attention_heads=6"):
        porting.port(checkpoint.source, tmp_path / "out")
    edit_torch(
        checkpoint.file("mp_rank_00*"), lambda saved: saved.update(args=argparse.Namespace(num_attention_heads=6))
    )
    assert porting.inspect(checkpoint.source).config["num_attention_heads"].value == 6
    released = porting.inspect(CASES / "codegeex-fused-qkv/source", set={"hidden_size": 5120})
    assert released.config["num_attention_heads"].value == 40 and not released.open


@pytest.mark.parametrize(
    ("meaning", "rope"),
    [("base", {"rope_theta": 8e4}), ("positions", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}})],
)
def test_a_reference_settles_chatglms_rope_ratio(case, tmp_path, out, meaning, rope):
    checkpoint = case("codegeex2-chatglm")
    checkpoint.port(tmp_path / "truth", set=rope)
    edit_json(checkpoint.file("config.json"), rope_ratio=8)
    with pytest.raises(porting.BadInput, match="--set rope_ratio_scales="):
        checkpoint.port(out)
    assert checkpoint.port(out, reference=tmp_path / "truth").config["rope_ratio_scales"].value == meaning
