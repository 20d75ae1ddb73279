"""The default check must catch a broken map. Each test breaks one kind of rule or config field."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import CASES, Case, tiny

import porting
from porting import maps
from porting.rules import Alternating, Derived, Fill, Fused, PlusOne, Read, RopePairs, Transposed, zeros


def dialect(name):
    return next(dialect for dialect in maps.installed() if dialect.name == name)


def break_rules(monkeypatch, name, changes):
    """`changes` has, by a part of a rule's source name, the fields to put in."""

    def changed(rule):
        return next(
            (replace(rule, **fields) for part, fields in changes.items() if part in str(rule.source) and rule.target),
            rule,
        )

    rules = list(map(changed, dialect(name).rules))
    assert rules != dialect(name).rules
    monkeypatch.setattr(dialect(name), "rules", rules)


def failure(case, out):
    with pytest.raises(porting.CheckFailed) as caught:
        Case(CASES / case).port(out)
    assert not out.exists()
    assert caught.value.report.check("logits").status == "failed"
    return str(caught.value)


L = "model.layers.{n}."
QKV = lambda facts: (facts["num_attention_heads"], facts["num_key_value_heads"], facts["num_key_value_heads"])  # noqa: E731
BROKEN_RULES = {
    "rope order left out": ("meta-llama3-mp2", "meta", {".wk": {"layout": ()}}, "layer 0, attention. Position 0 is exact"),
    "rope order added": ("mindspore-llama-sliced", "mindformers", {".wq": {"layout": RopePairs()}}, "q, k or RoPE"),
    "norms swapped": (
        "meta-tied", "meta",
        {"attention_norm": {"target": L + "post_attention_layernorm"}, "ffn_norm": {"target": L + "input_layernorm"}},
        "layer 0, attention",
    ),
    "gate and up swapped": (
        "meta-tied", "meta", {".w1": {"target": L + "mlp.up_proj"}, ".w3": {"target": L + "mlp.gate_proj"}}, "layer 0, mlp",
    ),
    "square matrix not transposed": ("paddle-llama-fortran-arrays", "paddlenlp", {"o_proj": {"layout": ()}}, "Position 0 is wrong too"),
    "matrix transposed": ("codegeex-tp2", "codegeex", {"topQueryLayer.attention.dense": {"layout": Transposed()}}, "layer 3, attention"),
    "grouped qkv taken as stacked": ("megatron-llama-tp2-pp2", "megatron", {"query_key_value": {"layout": Fused(QKV)}}, "layer 0, attention"),
    "stacked mlp taken as alternating": ("megatron-mixtral-ep2", "megatron", {"{e}.linear_fc1": {"layout": Alternating()}}, "layer 0, mlp"),
    "alternating mlp taken as stacked": (
        "mindspore-llama-concat-config-json", "mindformers", {"w_gate_hidden": {"layout": Fused((1, 1))}}, "layer 0, mlp",
    ),
    "final norm taken as zero-centred": ("megatron-qwen3-tied", "megatron", {"final_layernorm": {"layout": PlusOne()}}, "final norm or the head"),
    "projector transposed": ("llava-16-anyres", "llava", {"mm_projector.2": {"layout": Transposed()}}, "embedding"),
}  # fmt: skip


@pytest.mark.parametrize(("case", "name", "changes", "diagnosis"), BROKEN_RULES.values(), ids=BROKEN_RULES)
def test_a_broken_rule_is_caught_and_located(monkeypatch, out, case, name, changes, diagnosis):
    break_rules(monkeypatch, name, changes)
    assert diagnosis in failure(case, out)


def test_a_wrong_fill_is_caught(monkeypatch, out):
    monkeypatch.setattr(dialect("llava"), "fills", [Fill("multi_modal_projector.linear_2", zeros, "")])
    assert "embedding" in failure("llava-v1-delta", out)


def test_a_wrong_lora_merge_is_caught(monkeypatch, out):
    fill = porting.tensors.Adapted.fill
    monkeypatch.setattr(porting.tensors.Adapted, "fill", lambda self, *block: fill(replace(self, scale=1), *block))
    assert "adapter unmerged" in failure("lora-rslora-patterns", out)


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_a_fault_of_the_writer_is_caught_under_any_rounding(monkeypatch, out, dtype):
    from porting.writer.filling import BlockReader

    read = BlockReader.__call__

    def one_wrong_value(self, name, *block):
        data = read(self, name, *block)
        if name == "transformer.h.1.ln_2.weight":
            data[:4] = bytes(4)
        return data

    monkeypatch.setattr(BlockReader, "__call__", one_wrong_value)
    with pytest.raises(porting.CheckFailed, match="layer 1, mlp"):
        Case(CASES / "zero3-gpt2").port(out, dtype=dtype)


FACTOR_32 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
BROKEN_FIELDS = [
    ("meta-llama3-mp2", "meta", "rms_norm_eps", Read("eps", absent=1e-5)),
    ("meta-llama3-mp2", "meta", "rope_theta", Read("theta", absent=1e4)),
    ("meta-llama3-mp2", "meta", "hidden_act", "gelu"),
    ("meta-llama31-scaled-rope", "meta", "rope_scaling", None),
    ("meta-llama31-scaled-rope", "meta", "rope_scaling", FACTOR_32 | {"original_max_position_embeddings": 8192}),
    ("meta-mistral", "meta", "sliding_window", None),
    ("meta-mixtral", "meta", "sliding_window", 4096),
    ("meta-mixtral", "meta", "num_experts_per_tok", Derived(1)),
    ("megatron-qwen3-moe-dist", "megatron", "norm_topk_prob", False),
    ("paddle-ernie-moe-tp2-mtp", "ernie", "moe_k", 3),
    ("paddle-ernie-moe-tp2-mtp", "ernie", "rms_norm_eps", 1e-5),
    ("codegeex2-chatglm", "chatglm", "partial_rotary_factor", 1.0),
    ("codegeex-tp2", "codegeex", "layer_norm_eps", 1e-3),
    ("llava-16-anyres", "llava", "vision_feature_layer", -1),
    ("llava-16-anyres", "llava", "projector_hidden_act", "relu"),
]


@pytest.mark.parametrize(("case", "name", "key", "value"), BROKEN_FIELDS, ids=lambda value: str(value)[:24])
def test_a_broken_config_field_is_caught(monkeypatch, out, case, name, key, value):
    monkeypatch.setattr(dialect(name), "known", "*")  # or the setting that is no longer read would stop the run
    monkeypatch.setitem(dialect(name).config, key, value)
    failure(case, out)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("intermediate_size", 8),
        ("num_hidden_layers", 1),
        ("num_hidden_layers", 3),
        ("num_key_value_heads", 6),
        ("vocab_size", 8),
    ],
)
def test_a_broken_size_stops_the_plan(monkeypatch, out, key, value):
    monkeypatch.setitem(dialect("meta").config, key, value)
    with pytest.raises(porting.BadInput):
        Case(CASES / "meta-tied").port(out)
    assert not list(out.parent.iterdir())


def test_a_wrong_join_is_caught(monkeypatch, out):
    break_rules(monkeypatch, "megatron", {"dense_h_to_4h": {"ranks": porting.rules.ROWS}})
    assert "layer 0, mlp" in failure("megatron-llama-tp2-pp2", out)


def test_a_delta_that_is_subtracted_is_caught(monkeypatch, out):
    fill = porting.tensors.Sum.fill
    monkeypatch.setattr(porting.tensors.Sum, "fill", lambda self, *block: fill(replace(self, scale=-1), *block))
    assert "delta beside its base" in failure("delta-vicuna-v0-pad", out)


def test_a_failure_shows_a_chart_and_draws_a_plot(monkeypatch, cli, out, tmp_path):
    break_rules(monkeypatch, "meta", {".wk": {"layout": ()}})
    status, stdout, stderr = cli(CASES / "meta-tied/source", out, "--plot", tmp_path / "error.png")
    assert (status, stdout) == (1, "")
    assert "layer 1" in stderr and "########" in stderr
    assert (tmp_path / "error.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("kind", ["bfloat16", "widened", "npz", "padded"])
def test_a_reference_is_judged_by_a_measure_that_suits_it(tmp_path, kind):
    import numpy as np

    model, ids = tiny(), torch.arange(40).view(2, 20)
    model.save_pretrained(tmp_path / "source")
    held = {"input_ids": ids} | ({"attention_mask": (ids % 20 > 3).long()} if kind == "padded" else {})
    with torch.no_grad():
        held["logits"] = (model if kind in ("npz", "padded") else model.bfloat16())(**held).logits
    if kind == "padded":
        held["logits"][:, :4] = 0
    held["logits"] = held["logits"] if kind == "bfloat16" else held["logits"].float()
    reference = tmp_path / ("ref.npz" if kind == "npz" else "ref.safetensors")
    np.savez(reference, **held) if kind == "npz" else save_file(held, reference)
    report = porting.port(tmp_path / "source", tmp_path / "right", reference=reference)
    assert ("mean KL" in report.check("reference").detail) == (kind in ("bfloat16", "widened"))
    with pytest.raises(porting.CheckFailed, match="reference check failed: .*Position 0 is exact"):
        porting.port(tmp_path / "source", tmp_path / "wrong", reference=reference, set={"rope_theta": 50.0})


def test_verify_compares_any_folder_with_its_source(out):
    case = Case(CASES / "megatron-mixtral-ep2")
    case.port(out, dtype="float16", verify=False)
    assert porting.verify(out, case.source).check("logits").status == "passed"
    assert porting.verify(out).check("logits").status == "skipped"
    held = load_file(out / "model.safetensors")
    first, second = (f"model.layers.1.block_sparse_moe.experts.{number}.w2.weight" for number in (0, 3))
    save_file(held | {first: held[second], second: held[first]}, out / "model.safetensors")
    with pytest.raises(porting.CheckFailed, match="layer 1, mlp"):
        porting.verify(out, case.source)
    held[second.replace(".3.", ".33.")] = held.pop(second)
    save_file(held, out / "model.safetensors")
    with pytest.raises(porting.CheckFailed, match=r"needs model.layers.1.block_sparse_moe.experts.3.w2"):
        porting.verify(out)


def test_a_router_on_the_edge_raises_no_false_alarm():
    from porting.checks.parity import Comparison
    from porting.forward import Trace

    def router(*scores):
        def run(batch, tries_idle_weights):
            trace = Trace(routed_layers=1)
            trace.logits = torch.eye(3)[torch.topk(torch.tensor([scores]), 1)[1]]
            return trace

        run.again = run
        return run

    def status(first, second):
        return Comparison("", "").of_runs(router(first, second, 0.2), router(second, first, 0.2), {}).check.status

    assert (status(0.4, 0.4000001), status(0.3, 0.5)) == ("passed", "failed")
