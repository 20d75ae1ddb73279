"""The original LLaVA, v0 to 1.6, as transformers' Llava or LlavaNext."""

from collections.abc import Mapping
from typing import Any

from porting.rules import Derived, Dialect, Drop, Facts, Fill, Read, Resized, Rule, Tokens, Unsupported, identity, zeros

IMAGE = "<image>"
PROJECTOR = "multi_modal_projector.linear_"
TEXT_KEYS = """
    hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim hidden_act
    max_position_embeddings rms_norm_eps rope_theta rope_scaling attention_bias mlp_bias bos_token_id eos_token_id
    pad_token_id
""".split()  # noqa: SIM905
VISION_KEYS = """
    hidden_size intermediate_size num_hidden_layers num_attention_heads num_channels image_size patch_size hidden_act
    layer_norm_eps
""".split()  # noqa: SIM905
WITH_IMAGE_ROW = Resized(lambda facts: facts["text_config"]["vocab_size"], grow=1)


def is_llavas(config: Mapping[str, Any]) -> bool:
    return "mm_vision_tower" in config and "text_config" not in config


def any_resolution(facts: Facts) -> bool:
    is_any = facts.settings.get("image_aspect_ratio") == "anyres"
    if is_any and facts.settings.get("mm_patch_merge_type") != "spatial_unpad":
        raise Unsupported("mm_patch_merge_type", facts.settings.get("mm_patch_merge_type", "flat"))
    return is_any


def one_layer_projector(facts: Facts) -> bool:
    return facts.settings.get("mm_projector_type") != "mlp2x_gelu"


def no_projector(facts: Facts) -> bool:
    return facts.settings.get("mm_projector_type") == "identity"


def rows(facts: Facts) -> int:
    return facts.shape("model.embed_tokens")[0]


def text_config(facts: Facts) -> dict[str, Any]:
    settings = facts.settings
    text = {"rope_theta": 1e4} | {key: settings[key] for key in TEXT_KEYS if settings.get(key) is not None}
    text |= {"model_type": "llama", "vocab_size": max(rows(facts), facts["image_token_index"] + 1)}
    if settings.get("model_type") == "llava_mistral":
        text |= {"model_type": "mistral", "sliding_window": settings.get("sliding_window", 4096)}
    return text | {"tie_word_embeddings": facts["tie_word_embeddings"]}


def vision_config(facts: Facts) -> dict[str, Any]:
    tower = facts.settings["vision_config"]
    return {"model_type": "clip_vision_model"} | {key: tower[key] for key in VISION_KEYS if key in tower}


def image_features(facts: Facts) -> int:
    positions = facts.shape("{rest}.embeddings.position_embedding.weight")[0]
    return positions - (facts["vision_feature_select_strategy"] == "default")


def processor_files(facts: Facts) -> dict[str, Any]:
    """In the files that transformers 4 and 5 both read."""
    kind = "LlavaNext" if any_resolution(facts) else "Llava"
    images = {key: value for key, value in facts.settings["image_processor"].items() if not key.endswith("_type")}
    images |= {"image_processor_type": f"{kind}ImageProcessor", "processor_class": f"{kind}Processor"}
    images["do_pad"] = facts.settings.get("image_aspect_ratio") in ("pad", "anyres")
    if any_resolution(facts):
        images["image_grid_pinpoints"] = facts["image_grid_pinpoints"]
    processor = {
        "processor_class": f"{kind}Processor",
        "image_token": IMAGE,
        "patch_size": facts.shape("{rest}.patch_embedding.weight")[-1],
        "num_additional_image_tokens": 1,
        "vision_feature_select_strategy": facts["vision_feature_select_strategy"],
    }
    return {"preprocessor_config.json": images, "processor_config.json": processor}


LLAVA = Dialect(
    "llava",
    Drop(("{rest}.rotary_emb.inv_freq", "{rest}.position_ids"), "computed from the config", buffer=True),
    Rule("model.embed_tokens", "language_model.model.embed_tokens", layout=WITH_IMAGE_ROW),
    Rule("model.layers.{rest}", "language_model.model.layers.{rest}"),
    Rule("model.norm", "language_model.model.norm"),
    Rule("lm_head", "language_model.lm_head", layout=WITH_IMAGE_ROW),
    Rule(("model.mm_projector", "model.mm_projector.0"), PROJECTOR + "1"),
    Rule("model.mm_projector.2", PROJECTOR + "2"),
    Fill(PROJECTOR + "1.weight", identity, "the source has no projector", no_projector),
    Fill(PROJECTOR + "1.bias", zeros, "the source has no projector", no_projector),
    Fill(PROJECTOR + "2.weight", identity, "the source's projector has one layer", one_layer_projector),
    Fill(PROJECTOR + "2.bias", zeros, "the source's projector has one layer", one_layer_projector),
    Rule("model.vision_tower.vision_tower.vision_model.{rest}", "vision_tower.vision_model.{rest}"),
    Rule("model.image_newline", "image_newline", when=any_resolution),
    about="LLaVA v0 to 1.6: whole, as a delta, as a LoRA or as a projector",
    recognises=lambda facts: is_llavas(facts.settings),
    architecture=Derived(lambda f: "LlavaNextForConditionalGeneration" if any_resolution(f) else "LlavaForConditionalGeneration"),
    own_config=is_llavas,
    overlay_adds=("model.mm_projector.{rest}", "model.vision_tower.{rest}", "model.image_newline"),
    tokens=lambda facts: Tokens(appended=(IMAGE,), pad_with_unknown=True),
    files=processor_files,
    config={
        "text_config": Derived(text_config, "the flat keys"),
        "vision_config": Derived(vision_config, "the vision tower's config"),
        "image_token_index": Derived(lambda facts: facts.vocabulary.get(IMAGE, rows(facts)), "the new <image> token"),
        "image_seq_length": Derived(image_features, "the vision tower's positions"),
        "projector_hidden_act": Derived(lambda facts: "linear" if one_layer_projector(facts) else "gelu", "mm_projector_type"),
        "vision_feature_layer": Read("mm_vision_select_layer", -1),
        "vision_feature_select_strategy": Read("mm_vision_select_feature", "default", {"patch": "default", "cls_patch": "full"}.__getitem__),
        "image_grid_pinpoints": Read(convert=lambda sizes: [[height, width] for width, height in sizes], when=any_resolution),
        "tie_word_embeddings": Read(absent=False),
    },
    supported={
        "model_type": ("llama", "llava", "llava_llama", "llava_mistral"),
        "mm_projector_type": ("linear", "identity", "mlp1x_gelu", "mlp2x_gelu"),
        "image_aspect_ratio": ("square", "pad", "anyres"),
        "s2": (),
        "mm_resampler_type": (),
    },
    known=" ".join([*TEXT_KEYS, "sliding_window mm_newline_position use_pos_skipping pos_skipping_range s2_scales mm_perceiver_*"]),
    leaves_behind={"mm_projector.bin": "the projector of the first stage, which LLaVA does not load beside a later one"},
)  # fmt: skip
