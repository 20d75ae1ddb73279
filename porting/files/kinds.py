"""What a file is, by its name."""

import re

WEIGHTS = r".*\.(safetensors|bin|pt|pth|ckpt|pdparams|lora)"
TRAINING_STATE = (
    r"(.*[-_.])?(optim|optimizer|opt|scheduler|scaler|scalar|sampler|dataloader|exp_avg|exp_avg_sq)([-_.].*)?"
    r"|(rng_state|random_states|training_args|trainer_state|master_weights|extra_state|custom_checkpoint).*"
    r"|(recipe_state|dl_state_dict|user_content|ckpt_strategy).*|(latest_)?train_state\..*|.*\.pdopt"
    r"|(meta|step|data|data_\d+)\.pt"
)
OTHER_RUNTIMES = r".*\.(onnx|onnx_data|h5|msgpack|gguf|ggml|ot|tflite|mlmodel|pdiparams|pdmodel)|openvino_.*"
SIDE_FILES = r"(generation_)?config\.json|tokenizer.*|(special_tokens_map|added_tokens|vocab)\.json|merges\.txt"
STEP_FOLDER = r"(?:checkpoint|global_step|step|iter|iteration|epoch|ckpt)[-_]?(\d{1,18})"
REASONS = {
    r"README\.md": "the output has a card of its own",
    r".*\.(py|sh|ipynb|slurm)": "a script",
    r".*\.(log|out|err)|events\.out\..*|(all|train|eval|test)_results\.json|.*log.*\.jsonl?": "a log",
    r"\..*": "a hidden file",
    r"quant(ize)?_config\.json|recipe\.yaml|quant_log\.csv": "it describes a quantisation, and the output has none",
    SIDE_FILES: "the settings or the tokenizer came from another file",
    OTHER_RUNTIMES: "an export for another runtime",
    TRAINING_STATE: "training state",
    rf"{WEIGHTS}|.*\.distcp|.*\.index\.json": "part of another checkpoint; give that as the source to port it",
}


def may_hold_weights(name: str) -> bool:
    return bool(re.fullmatch(WEIGHTS, name)) and not re.fullmatch(f"{TRAINING_STATE}|{OTHER_RUNTIMES}", name)


def reason_to_leave(name: str) -> str:
    reasons = (reason for pattern, reason in REASONS.items() if re.fullmatch(pattern, name))
    return next(reasons, "neither the conversion nor a reader of the model needs it")
