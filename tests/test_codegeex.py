"""The model code that goes into CodeGeeX's output."""

import torch
from support import CASES, Case, load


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
