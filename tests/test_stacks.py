"""The training stacks: what no case's logits show."""

import shutil

import pytest
import yaml
from support import CASES, Case, edit_json, edit_megatron, read_json, refused

import porting


def edit_yaml(path, section, **changes):
    settings = yaml.safe_load(path.read_text())
    (settings[section] if section else settings).update(changes)
    path.write_text(yaml.safe_dump(settings))


@pytest.mark.parametrize(
    ("name", "file", "section", "setting", "named"),
    [
        ("stack-bridge-llama3-scaled-rope", "run_config.yaml", "model", {"window_size": [8, 0]}, "window_size"),
        (
            "stack-bridge-llama3-scaled-rope",
            "run_config.yaml",
            "model",
            {"_target_": "megatron.bridge.GemmaModelProvider"},
            "Gemma",
        ),
        ("stack-nemo-llama31", "model.yaml", "config", {"_target_": "mine.Llama31Config"}, "mine.Llama31Config"),
        ("stack-litgpt-qwen2-pretrain", "model_config.yaml", None, {"scale_embeddings": True}, "scale_embeddings"),
        ("stack-litgpt-qwen2-pretrain", "model_config.yaml", None, {"mlp_class_name": "GemmaMLP"}, "mlp_class_name"),
    ],
)
def test_what_the_class_cannot_express_is_refused_by_name(case, out, name, file, section, setting, named):
    checkpoint = case(name)
    edit_yaml(checkpoint.file(file), section, **setting)
    assert named in refused(checkpoint, out)


def test_megatron_without_any_settings_takes_a_config(case, tmp_path, out):
    checkpoint = case("stack-bridge-llama3-scaled-rope")
    checkpoint.port(tmp_path / "first")
    checkpoint.file("run_config.yaml").unlink()
    assert "--config" in refused(checkpoint, out)
    assert checkpoint.port(out, config=tmp_path / "first/config.json").check("logits").status == "passed"
    assert checkpoint.error(out) <= checkpoint.record["atol"]


def test_verls_config_beside_the_weights_serves(case, tmp_path, out):
    checkpoint = case("stack-bridge-glm45-moe")
    checkpoint.port(tmp_path / "first")
    step = checkpoint.file("run_config.yaml").parent
    (step / "run_config.yaml").unlink()
    shutil.move(step, tmp_path / "actor/dist_ckpt")
    (tmp_path / "actor/huggingface").mkdir()
    shutil.copy(tmp_path / "first/config.json", tmp_path / "actor/huggingface")
    porting.port(tmp_path / "actor", out, dtype="float32")
    assert checkpoint.error(out) <= checkpoint.record["atol"]


def test_the_epsilon_of_deepseeks_latent_norms_is_measured(case, tmp_path, out):
    checkpoint = case("stack-megatron-deepseek-no-q-rank-tp2-pp2")
    edit_megatron(checkpoint, layernorm_epsilon=1e-5, norm_epsilon=1e-5)
    assert 0 < checkpoint.port(out).check("deviation").measures["max_error"] < 1e-3
    edit_megatron(checkpoint, layernorm_epsilon=1e-3, norm_epsilon=1e-3)
    assert "layernorm_epsilon" in refused(checkpoint, tmp_path / "other")


def test_torchtitans_default_rope_scaling_is_an_open_point(case, out):
    checkpoint = case("stack-titan-llama3-fused")
    checkpoint.port(checkpoint.folder / "first")
    config = checkpoint.folder / "first/config.json"
    theta = read_json(config)["rope_theta"]
    edit_json(config, rope_scaling=None, rope_parameters={"rope_type": "default", "rope_theta": theta})
    with pytest.raises(porting.BadInput, match="--set trained_rope"):
        porting.port(checkpoint.source, out, config=config)
    porting.port(checkpoint.source, out, config=config, set={"trained_rope": "llama3.1"})
    assert read_json(out / "config.json")["rope_scaling"]["factor"] == 8


@pytest.mark.parametrize(
    ("name", "lost"),
    [
        ("stack-neox-pythia-tp2-pp2", "layer_03-model_01-model_states.pt"),
        ("stack-autotp-qwen2-zero1-uneven", "mp_rank_01_model_states.pt"),
    ],
)
def test_a_lost_file_is_named(case, out, name, lost):
    checkpoint = case(name)
    checkpoint.file(lost).unlink()
    assert lost in refused(checkpoint, out)


def test_neox_may_be_given_its_own_output_as_the_config(tmp_path, out):
    checkpoint = Case(CASES / "stack-neox-serial-tp2")
    checkpoint.port(tmp_path / "first")
    checkpoint.port(out, config=tmp_path / "first/config.json")
    assert checkpoint.error(out) <= checkpoint.record["atol"]
