"""A check that cannot run fails, and one that can raises no false alarm, whatever the calling program is doing."""

import logging
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from support import CASES, Case, same_weights, tiny, weights

import porting


def test_a_model_that_cannot_run_fails_with_the_cause(case, out):
    checkpoint = case("fsdp-dcp-nested-moe")
    with pytest.raises(porting.CheckFailed, match="a forward pass raised RuntimeError: .*out of range"):
        checkpoint.port(out, set={"num_experts_per_tok": 99})
    assert not out.exists()


@pytest.mark.parametrize("name", ["zero3-gpt2", "meta-tied"])
def test_a_broken_kernel_fails_and_is_no_skip(monkeypatch, out, name):
    monkeypatch.setattr("porting.forward.products._product", lambda inputs, block: torch.ops.mkldnn.renamed(inputs))
    with pytest.raises(porting.CheckFailed, match="logits check failed.*renamed"):
        Case(CASES / name).port(out)


def test_a_class_that_needs_inputs_of_its_own_is_compared_by_value(tmp_path, out):
    model = tiny("LxmertModel", l_layers=1, x_layers=1, r_layers=1, num_hidden_layers=None)
    model.save_pretrained(tmp_path / "source")
    report = porting.port(tmp_path / "source", out)
    assert report.check("logits").status == "skipped" and not report.logits_were_compared
    assert report.check("coverage").measures["by_value"] == len(report.tensors)


ENCODER_DECODER = {
    "encoder_layers": 1,
    "decoder_layers": 1,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 8,
    "decoder_ffn_dim": 8,
}


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("Gemma3ForCausalLM", {"hidden_size": 1152, "head_dim": 16}),
        ("M2M100ForConditionalGeneration", ENCODER_DECODER),
        ("XGLMForCausalLM", {"ffn_dim": 8}),
    ],
)
def test_constants_that_a_model_computes_in_its_dtype_raise_no_alarm(tmp_path, out, name, sizes):
    tiny(name, **sizes).save_pretrained(tmp_path / "source")
    report = porting.port(tmp_path / "source", out, dtype="bf16", reference=tmp_path / "source")
    assert report.check("logits").status == report.check("reference").status == "passed"


@pytest.mark.parametrize(
    "mode", [lambda: torch.autocast("cpu", torch.bfloat16), torch.inference_mode], ids=["autocast", "inference"]
)
@pytest.mark.parametrize("name", ["meta-llama2-mp2", "lora-rslora-patterns"])
def test_the_callers_modes_do_not_reach_the_result(monkeypatch, tmp_path, out, mode, name):
    monkeypatch.setattr("porting.forward.chores.BLOCK_VALUES", 500)
    Case(CASES / name).port(tmp_path / "plain")
    with mode():
        assert Case(CASES / name).port(out).logits_were_compared
    assert same_weights(weights(out), weights(tmp_path / "plain"))


def test_calls_from_several_threads_are_right_and_leave_the_process_as_it_was(tmp_path):
    def state():
        return (
            torch.nn.init.kaiming_uniform_,
            torch.get_default_dtype(),
            torch.get_num_threads(),
            ThreadPoolExecutor(1).submit(torch.get_num_threads).result(),
            torch.get_rng_state().tolist(),
            transformers.PreTrainedModel.tie_weights,
            logging.getLogger("transformers").level,
        )

    def port(number):
        checkpoint = Case(CASES / names[number % len(names)])
        checkpoint.port(tmp_path / str(number), dtype="bf16")
        return weights(tmp_path / str(number))

    names = ["zero3-gpt2", "meta-mixtral", "llava-15-lora"]
    alone = [port(number) for number in range(3)]
    interval, threads = sys.getswitchinterval(), torch.get_num_threads()
    sys.setswitchinterval(1e-4)
    torch.set_num_threads(2)
    try:
        before = state()
        with ThreadPoolExecutor(4) as pool:
            together = list(pool.map(port, range(3, 15)))
        assert state() == before
    finally:
        sys.setswitchinterval(interval)
        torch.set_num_threads(threads)
    assert all(same_weights(result, alone[number % 3]) for number, result in enumerate(together))
