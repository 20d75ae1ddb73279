"""SmolLM2-135M: the faults, the noise and the evidence of a real, trained model."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import save_file
from support import command, downloaded, read_json, same_weights, weights, write_meta, write_mindformers

import porting

pytestmark = pytest.mark.slow
BASE, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def free_the_disk(tmp_path):
    yield
    shutil.rmtree(tmp_path)


def saved(folder, state, like=BASE):
    shutil.copytree(downloaded(like), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    save_file(state, folder / "model.safetensors")
    return folder


def difference():
    base, tuned = weights(downloaded(BASE)), weights(downloaded(INSTRUCT))
    return {name: tuned[name] - base[name] for name in base}


def test_metas_ranks_go_to_the_hub_and_come_back_bit_for_bit(tmp_path, hub):
    original = downloaded(INSTRUCT)
    source = write_meta(tmp_path / "meta", weights(original), read_json(original / "config.json"), ranks=3)
    env = hub.env(tmp_path / "home", xet=False)
    run = command(
        source, tmp_path / "out", "--tokenizer", original, "--reference", original, "--push-to-hub", "smol", env=env
    )
    assert run.returncode == 0, run.stderr
    assert command("tester/smol", tmp_path / "back", "--no-verify", env=env).returncode == 0
    assert same_weights(weights(tmp_path / "back"), weights(original))
    script = """
import transformers
chat = transformers.pipeline("text-generation", "tester/smol")
print(chat([{"role": "user", "content": "What is the capital of France?"}], max_new_tokens=40, do_sample=False)[0]["generated_text"][-1])
"""
    answer = subprocess.run([sys.executable, "-c", script], env=os.environ | env, capture_output=True, text=True)
    assert "Paris" in answer.stdout, answer.stderr[-2000:]


def test_a_delta_on_a_repo_id_gives_the_sum_bit_for_bit(tmp_path, out):
    delta, base = difference(), weights(downloaded(BASE))
    report = porting.port(BASE, out, delta=saved(tmp_path / "delta", delta, like=INSTRUCT))
    assert same_weights(weights(out), {name: (base[name].float() + delta[name].float()).bfloat16() for name in base})
    assert report.check("text").measures["perplexity"] < 2 * report.check("text").measures["base_perplexity"]
    assert f"base_model: {BASE}" in (out / "README.md").read_text()


def test_a_delta_applied_twice_is_caught_without_a_reference(tmp_path, out):
    with pytest.raises(porting.CheckFailed, match="applied twice"):
        porting.port(downloaded(INSTRUCT), out, delta=saved(tmp_path / "delta", difference(), like=INSTRUCT))


def test_a_delta_taken_for_a_model_is_caught_without_a_reference(tmp_path, out):
    source = saved(tmp_path / "delta", difference())
    with pytest.raises(porting.CheckFailed, match="a delta without its base"):
        porting.port(source, out)
    assert porting.port(source, out, allow_untrained=True).resumed_shards == 1


def swapped(state, layers):
    for layer in layers:
        gate, up = (f"model.layers.{layer}.mlp.{part}_proj.weight" for part in ("gate", "up"))
        state[gate], state[up] = state[up], state[gate]
    return state


def in_metas_row_order(state):
    rotated = [name for name in state if "q_proj" in name or "k_proj" in name]
    return state | {name: state[name].view(-1, 2, 32, 576).transpose(1, 2).reshape(-1, 576) for name in rotated}


FAULTS = {
    "eps": (dict, {"rms_norm_eps": 1e-6}, "epsilon"),
    "rope_theta": (dict, {"rope_theta": 1e4}, "q, k or RoPE"),
    "one mlp": (lambda state: swapped(state, [11]), {}, "layer 11, mlp"),
    "every mlp": (lambda state: swapped(state, range(30)), {}, "layer 0, mlp"),
    "row order": (in_metas_row_order, {}, "layer 0, attention. Position 0 is exact"),
    "delta twice": (lambda state: {name: state[name] + 2 * d for name, d in difference().items()}, {}, "embedding"),
    "delta alone": (lambda state: difference(), {}, "embedding"),
}


@pytest.mark.parametrize(("change", "settings", "diagnosis"), FAULTS.values(), ids=FAULTS)
def test_each_known_fault_is_caught_by_the_original(request, tmp_path, out, change, settings, diagnosis):
    source = saved(tmp_path / "source", change(weights(downloaded(BASE))))
    with pytest.raises(porting.CheckFailed) as caught:
        porting.port(source, out, set=settings, reference=downloaded(BASE))
    assert diagnosis in caught.value.report.check("reference").detail
    is_hopeless = request.node.callspec.id in ("every mlp", "delta alone")
    assert (caught.value.report.check("text").status == "failed") == is_hopeless


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("with_lora", [False, True])
def test_rounding_raises_no_false_alarm(tmp_path, out, dtype, with_lora):
    import peft

    options = {"reference": downloaded(BASE)}
    if with_lora:
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_pretrained(downloaded(BASE), dtype=torch.float32)
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"]))
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data.normal_(0, 0.02)
        model.save_pretrained(tmp_path / "lora", save_embedding_layers=False)
        ids = torch.arange(100, 132)[None]
        with torch.no_grad():
            save_file({"input_ids": ids, "logits": model.eval()(ids).logits}, tmp_path / "ref.safetensors")
        options = {"lora": tmp_path / "lora", "reference": tmp_path / "ref.safetensors"}
    report = porting.port(downloaded(BASE), out, dtype=dtype, **options)
    assert all(check.status == "passed" for check in report.checks)
    if with_lora and dtype == "bfloat16":
        assert report.check("rounding").measures["max_error"] > 3 * report.check("logits").measures["limit"]


@pytest.mark.parametrize("layout", ["stacked", "interleaved", "halves", "pairs"])
def test_the_text_tells_mindformers_layouts_apart(tmp_path, out, layout):
    original = downloaded(BASE)
    source = write_mindformers(tmp_path / "source", weights(original), read_json(original / "config.json"), layout)
    report = porting.port(source, out, tokenizer=original)
    assert same_weights(weights(out), weights(original))
    assert any("clear winner" in note for note in report.notes)
    assert report.config["rope_order" if layout in ("halves", "pairs") else "mindformers_version"].origin == "tested"
    assert report.resumed_shards == 0 and porting.verify(out).ok


def test_a_dataset_file_supplies_the_text(tmp_path):
    (tmp_path / "my [text].txt").write_text("﻿One, two, three, four, five.\r\n" * 30)
    check = porting.verify(downloaded(BASE), dataset=tmp_path / "my [text].txt").check("text")
    assert "256 tokens" in check.detail and check.measures["perplexity"] < 3


MAP_WITHOUT_A_REFERENCE = """
from porting.rules import Dialect, RopePairs, Rule, Transposed
Q = "model.layers.{{n}}.self_attn.q_proj"
K = Q.replace("q_proj", "k_proj")
MAP = Dialect("mine", Rule(Q, Q, layout={}), Rule(K, K, layout={}), Rule("model.{{rest}}", "model.{{rest}}"), architecture="LlamaForCausalLM", facts={{"head_dim": 64}})
"""


@pytest.mark.parametrize("layout", ["Transposed()", "RopePairs()", "()"])
def test_the_text_is_judged_strictly_where_it_is_the_only_guard(tmp_path, out, layout):
    (tmp_path / "map.py").write_text(MAP_WITHOUT_A_REFERENCE.format(layout, layout.replace("Transposed", "")))
    if layout == "()":
        assert not porting.port(downloaded(BASE), out, map=tmp_path / "map.py").logits_were_compared
        return
    with pytest.raises(porting.CheckFailed, match="the text is the only guard"):
        porting.port(downloaded(BASE), out, map=tmp_path / "map.py")


def test_a_folder_alone_must_do_far_better_than_chance(tmp_path):
    state = {
        name: t.T.contiguous() if re.search(r"[0-3].self_attn.q_proj", name) else t
        for name, t in weights(downloaded(BASE)).items()
    }
    with pytest.raises(porting.CheckFailed, match="the text is the only guard"):
        porting.verify(saved(tmp_path / "model", state))
