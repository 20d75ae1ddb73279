"""The relatives of Llama and LLaVA: what no case's logits show."""

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from support import CASES, Case, edit_json, edit_torch, read_json, refused, same_weights, weights, write_zero

import porting


@pytest.mark.parametrize(
    ("name", "file", "setting", "named"),
    [
        ("kin-qwen1", "config.json", {"rotary_pct": 0.5}, "rotary_pct"),
        ("kin-qwen1", "config.json", {"no_bias": False}, "no_bias"),
        ("kin-qwen1", "config.json", {"visual": {"width": 8}}, "visual"),
        ("kin-baichuan2-7b", "config.json", {"max_position_embeddings": None, "model_max_length": 64}, "ALiBi"),
        ("kin-minicpm", "config.json", {"num_experts": 4}, "num_experts"),
        ("kin-llava-onevision", "config.json", {"mm_patch_merge_type": "spatial_unpad_nobase"}, "mm_patch_merge_type"),
        ("kin-llava-onevision", "config.json", {"mm_resampler_type": "perceiver"}, "mm_resampler_type"),
        ("kin-llava-onevision", "config.json", {"architectures": ["LlavaGemmaForCausalLM"]}, "architectures"),
        ("kin-llava-siglip-flat", "config.json", {"mm_patch_merge_type": "spatial_unpad"}, "mm_patch_merge_type"),
        ("kin-llava-siglip-flat", "config.json", {"use_sliding_window": True}, "use_sliding_window"),
        ("kin-mistral-small31", "params.json", {"norm_eps": 1e-6}, "norm_eps"),
        ("kin-llama4-vision-mp2", "params.json", {"lora_args": {"rank": 4}}, "lora_args"),
        ("meta-mistral", "params.json", {"sliding_window": [4, 8]}, "sliding_window"),
    ],
)
def test_what_the_class_cannot_express_is_refused_by_name(case, out, name, file, setting, named):
    checkpoint = case(name)
    edit_json(checkpoint.source / file, **setting)
    assert named in refused(checkpoint, out)


@pytest.mark.parametrize(
    "name", ["kin-qwen1", "kin-internlm2", "kin-baichuan2-7b", "kin-pixtral", "kin-llama4-vision-mp2"]
)
def test_the_tokenizer_needs_no_remote_code(out, name):
    checkpoint = Case(CASES / name)
    checkpoint.port(out)
    probe = checkpoint.record["tokenizer_probe"]
    assert transformers.AutoTokenizer.from_pretrained(out)(probe["text"]).input_ids == probe["ids"]
    assert list(out.glob("*.py")) == []


def test_ministrals_layers_take_the_windows_in_turn(case, tmp_path, out):
    checkpoint = case("meta-mistral")
    checkpoint.port(tmp_path / "mistral")
    edit_json(checkpoint.source / "params.json", sliding_window=[None, 4])
    assert checkpoint.port(out).check("logits").status == "passed"
    config = read_json(out / "config.json")
    assert (config["architectures"], config["sliding_window"]) == (["MinistralForCausalLM"], 4)
    assert config["layer_types"][:2] == ["full_attention", "sliding_attention"]
    assert same_weights(weights(out), weights(tmp_path / "mistral"))


def test_onevisions_processor_gives_the_sources_pixels(out):
    checkpoint = Case(CASES / "kin-llava-onevision")
    checkpoint.port(out)
    processor = transformers.AutoImageProcessor.from_pretrained(out)
    images = [Image.open(checkpoint.folder / file) for file in checkpoint.record["images"]]
    pixels = processor([[image] for image in images], return_tensors="pt").pixel_values
    torch.testing.assert_close(pixels, load_file(checkpoint.reference)["pixel_values"])


def test_resolutions_may_be_a_range_of_tiles(case, tmp_path, out):
    checkpoint = case("kin-llava-onevision")
    checkpoint.port(tmp_path / "listed")
    edit_json(checkpoint.source / "config.json", image_grid_pinpoints="(1x1),...,(3x3)")
    checkpoint.port(out)
    assert read_json(out / "config.json") == read_json(tmp_path / "listed/config.json")


@pytest.mark.parametrize("name", ["kin-pixtral", "kin-mistral-small31"])
def test_mistrals_processor_has_the_sources_sizes(out, name):
    """transformers' processor needs torchvision, so its files are read here."""
    checkpoint = Case(CASES / name)
    checkpoint.port(out)
    processor, recorded = read_json(out / "processor_config.json"), load_file(checkpoint.reference)
    side = processor["patch_size"] * processor["spatial_merge_size"]
    assert (recorded["image_sizes"][0] // side).prod() == (recorded["input_ids"][0] == 10).sum()
    assert read_json(out / "preprocessor_config.json")["size"] == {"longest_edge": 24}


def xtuners_run(checkpoint):
    """Its tensors and its `meta`, without MMEngine's own objects."""
    from porting.containers import read_file
    from porting.storage import LocalFile

    saved = read_file(LocalFile.at(checkpoint.file("iter_8.pth")))
    meta = {key: saved["meta"][key] for key in ("cfg", "mmengine_version")}
    return {name: tensor.read() for name, tensor in saved["state_dict"].items()}, meta


def test_xtuners_run_may_be_the_source(out):
    checkpoint = Case(CASES / "kin-llava-xtuner-lora")
    porting.port(checkpoint.file("iter_8.pth"), out, vision_tower=checkpoint.folder / "vision", dtype="float32")
    assert checkpoint.error(out) <= checkpoint.record["atol"]


def test_xtuners_run_may_be_a_zero_folder(tmp_path, out):
    checkpoint = Case(CASES / "kin-llava-xtuner-lora")
    state, meta = xtuners_run(checkpoint)
    write_zero(tmp_path / "run", state, stage=2, world=2)
    edit_torch(next((tmp_path / "run").rglob("*model_states.pt")), lambda saved: saved.update(meta=meta))
    checkpoint.port(out, lora=tmp_path / "run")
    assert checkpoint.error(out) <= checkpoint.record["atol"]


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("CLIPVisionModel", "SiglipVisionModel", "is not CLIP"),
        ("freeze_llm=True", "max_position_embeddings=9000", "max_position_embeddings"),
        ("r=2,", "r=3,", "r = 3"),
        ("lora_alpha=3", "lora_alpha=print('ran')", "LoRA"),
    ],
)
def test_xtuners_config_is_read_and_never_run(case, capsys, out, old, new, named):
    checkpoint = case("kin-llava-xtuner-lora")
    state, meta = xtuners_run(checkpoint)
    torch.save(
        {"state_dict": state, "meta": meta | {"cfg": meta["cfg"].replace(old, new)}}, checkpoint.file("iter_8.pth")
    )
    assert named in refused(checkpoint, out)
    assert "ran" not in capsys.readouterr().out


def test_a_lost_rank_of_llama_4_is_named(case, out):
    checkpoint = case("kin-llama4-vision-mp2")
    checkpoint.file("consolidated.01.pth").unlink()
    assert "consolidated.01.pth" in refused(checkpoint, out)
