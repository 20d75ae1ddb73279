"""Adapters as peft saves them, judged by peft's own unmerged model."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from support import edit_json, logits_of, read_json, tiny, trained, write_meta

import porting

MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def base(name="LlamaForCausalLM", auto="AutoModelForCausalLM", opened_with=None, **sizes):
    tiny(name, **sizes).save_pretrained("base")
    model = getattr(transformers, auto).from_pretrained("base", **opened_with or {})
    model.set_experts_implementation("eager")
    return model


def matches(tuned, folder="out"):
    model_class = getattr(transformers, read_json(f"{folder}/config.json")["architectures"][0])
    model, outcome = model_class.from_pretrained(folder, output_loading_info=True)
    model.set_experts_implementation("eager")
    return not any(outcome.values()) and torch.allclose(logits_of(model), logits_of(tuned), atol=2e-4)


def test_a_run_of_adapters_finds_its_base_from_any_folder(tmp_path, monkeypatch):
    trained(base(), "run/checkpoint-1", target_modules=["k_proj"])
    tuned = trained(base(), "run/checkpoint-2", target_modules=["q_proj"])
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    report = porting.port(tmp_path / "run", "out")
    assert matches(tuned) and [(entry.role, entry.name) for entry in report.inputs] == [
        ("source", "base"),
        ("lora", "run"),
    ]


@pytest.mark.parametrize("recorded", [None, "/data/gone"])
def test_the_advice_for_a_lost_base_gets_there(recorded):
    tuned = trained(base(), "adapter", target_modules=["q_proj"])
    edit_json("adapter/adapter_config.json", base_model_name_or_path=recorded)
    with pytest.raises(porting.BadInput, match="Give the base as the source, and this with --lora"):
        porting.port("adapter", "out")
    porting.port("base", "out", lora="adapter")
    assert matches(tuned)


def test_an_adapter_from_elsewhere_cannot_name_local_files(tmp_path):
    import fsspec

    trained(base(), "adapter", target_modules=["q_proj"])
    edit_json("adapter/adapter_config.json", base_model_name_or_path=str(tmp_path / "base"))
    fsspec.filesystem("memory").put("adapter", f"/{tmp_path.name}", recursive=True)
    with pytest.raises(porting.BadInput, match="is not here"):
        porting.port(f"memory://{tmp_path.name}", "out")


def test_an_adapter_finds_its_base_on_the_hub(run):
    tuned = trained(base(), "adapter", target_modules=["q_proj"])
    assert run("push", "base", "tester/base").returncode == 0
    edit_json("adapter/adapter_config.json", base_model_name_or_path="tester/base")
    assert run("adapter", "out").returncode == 0
    assert matches(tuned) and "base_model: tester/base" in Path("out/README.md").read_text()


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"trainable_token_indices": [5, 94, 96, 97]},
        {"trainable_token_indices": {"embed_tokens": [97, 21], "lm_head": [3, 96]}},
        {"trainable_token_indices": {"lm_head": [3, 96]}},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
    ],
    ids=["tokens", "tokens by layer", "tokens of the head", "whole tables"],
)
def test_new_tokens(tied, settings):
    model = base(tie_word_embeddings=tied)
    model.resize_token_embeddings(99)
    tuned = trained(model, "adapter", target_modules=["q_proj"], **settings)
    assert porting.port("base", "out", lora="adapter").logits_were_compared and matches(tuned)


def test_trained_tokens_keep_a_tie():
    tuned = trained(
        base(tie_word_embeddings=True), "adapter", target_modules=["q_proj"], trainable_token_indices=[21, 4]
    )
    porting.port("adapter", "out")
    assert matches(tuned) and read_json("out/config.json")["tie_word_embeddings"]


HEADS = [
    ("LlamaForCausalLM", "SequenceClassification", "SEQ_CLS", 1),
    ("LlamaForCausalLM", "SequenceClassification", None, 3),
    ("Qwen2ForCausalLM", "TokenClassification", "TOKEN_CLS", 5),
    ("BertForPreTraining", "SequenceClassification", "SEQ_CLS", 3),
    ("RobertaForMaskedLM", "SequenceClassification", "SEQ_CLS", 2),
    ("BertForSequenceClassification", "SequenceClassification", "SEQ_CLS", 7),
]


@pytest.mark.parametrize(("name", "task", "task_type", "labels"), HEADS)
def test_a_task_head_gives_its_class(name, task, task_type, labels):
    model = base(name, f"AutoModelFor{task}", {"num_labels": labels, "ignore_mismatched_sizes": True}, pad_token_id=0)
    saved = {} if task_type else {"modules_to_save": ["score"]}
    tuned = trained(model, "adapter", target_modules=["q_proj", "query"], task_type=task_type, **saved)
    report = porting.port("adapter", "out")
    assert report.architecture.endswith(task) and report.logits_were_compared and matches(tuned)


def test_a_pooler_that_the_base_sets_aside_serves_the_classifier():
    model = base("BertForPreTraining", "AutoModelForSequenceClassification")
    edit_json("base/config.json", architectures=["BertForMaskedLM"])
    tuned = trained(model, "adapter", target_modules=["query"], task_type="SEQ_CLS")
    porting.port("adapter", "out")
    assert matches(tuned)


def test_a_reward_head_on_a_base_that_needs_a_map():
    model = base(auto="AutoModelForSequenceClassification", opened_with={"num_labels": 1})
    write_meta(Path("meta"), tiny().state_dict(), model.config.to_dict() | {"rope_theta": 1e4}, ranks=2)
    tuned = trained(model, "adapter", target_modules=["q_proj"], task_type="SEQ_CLS")
    assert porting.port("meta", "out", lora="adapter").check("base logits").status == "passed" and matches(tuned)


EXPERTS = [
    ("Qwen3MoeForCausalLM", MOE, {"target_modules": "all-linear"}),
    ("Qwen3MoeForCausalLM", MOE | {"moe_intermediate_size": 32}, {"target_modules": ["down_proj"], "use_rslora": True}),
    ("MixtralForCausalLM", {"num_local_experts": 4, "intermediate_size": 16}, {"target_modules": "all-linear"}),
    (
        "Qwen3MoeForCausalLM",
        MOE,
        {"target_modules": [], "target_parameters": ["1.mlp.experts.gate_up_proj", "gate.weight"]},
    ),
    (
        "GptOssForCausalLM",
        {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8, "intermediate_size": 32},
        {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    ),
]


@pytest.mark.parametrize(("name", "sizes", "settings"), EXPERTS)
def test_adapters_on_stacks_of_experts(name, sizes, settings):
    tuned = trained(base(name, **sizes), "adapter", **settings)
    assert porting.port("adapter", "out").logits_were_compared and matches(tuned)


@pytest.mark.parametrize(("name", "sizes", "settings"), EXPERTS[1:2] + EXPERTS[4:])
def test_a_training_state_with_adapted_experts(name, sizes, settings):
    tuned = trained(base(name, **sizes), "run", **settings)
    Path("run/adapter_model.safetensors").unlink()
    shutil.copy("base/config.json", "run")
    torch.save(tuned.state_dict(), "run/last.pt")
    porting.port("run", "out")
    assert matches(tuned)


def test_a_training_state_with_a_reward_head():
    model = base(auto="AutoModelForSequenceClassification", opened_with={"num_labels": 1})
    tuned = trained(model, "run", target_modules=["q_proj"], task_type="SEQ_CLS")
    Path("run/adapter_model.safetensors").unlink()
    shutil.copy("base/config.json", "run")
    torch.save(tuned.state_dict(), "run/last.pt")
    porting.port("run", "out")
    assert matches(tuned)


def test_experts_adapted_one_by_one():
    """As peft saved them under transformers 4."""
    from safetensors.torch import save_file

    model = base("Qwen3MoeForCausalLM", **MOE)
    up, down = torch.randn(24, 4), torch.randn(4, 32)
    model.model.layers[1].mlp.experts.gate_up_proj.data[2, 24:] += 1.5 * up @ down
    peft.LoraConfig(r=4, lora_alpha=6, target_modules=r".*1.mlp.experts.2.up_proj").save_pretrained("adapter")
    module = "base_model.model.model.layers.1.mlp.experts.2.up_proj"
    save_file({f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}, "adapter/adapter_model.safetensors")
    porting.port("base", "out", lora="adapter")
    assert matches(model)


def test_adapters_apply_in_order(cli):
    first = trained(base(), "sft", target_modules=["q_proj"], modules_to_save=["lm_head"])
    second = trained(first.merge_and_unload(), "dpo", target_modules=["q_proj", "lm_head"], use_dora=True)
    assert cli("base", "out", "--lora", "sft", "--lora", "dpo")[0] == 0 and matches(second)
    porting.port("base", "other", lora=["dpo", "sft"])
    assert not matches(second, "other")
    porting.port("sft", "again", lora="dpo")
    assert matches(second, "again")
