"""Each job's command for us, and its peer with the environment that it runs in. {i} is the input and {o} the output."""

from dataclasses import dataclass

PEERS_PYTHON = "python3.11"
"""Several peers need libraries that have no build for a newer one."""
TORCH = "torch==2.13.0"
ENVIRONMENTS = {
    "deepspeed": [TORCH, "deepspeed==0.20.4 safetensors huggingface_hub numpy"],
    "transformers-4.47": [TORCH, "transformers==4.47.1 accelerate==1.2.1"],
    "fastchat": [
        TORCH,
        "transformers==4.31.0 accelerate==0.21.0 sentencepiece protobuf==3.20.3 numpy<2",
        "--no-deps fschat==0.2.36",
    ],
    "mindspore": [TORCH, "mindspore==2.7.2 numpy<2"],
    "mindspore-and-transformers": [TORCH, "mindspore==2.7.2 numpy<2 transformers==5.27.1"],
    "paddle": ["paddlepaddle==3.3.1 numpy<2 setuptools"],
    "transformers-5": [TORCH, "transformers==5.27.1 accelerate==1.16.0 peft==0.22.0 gguf==0.19.0 sentencepiece"],
    "megatron": [
        TORCH,
        "transformers==5.27.1 accelerate==1.16.0 einops psutil six requests",
        "--no-deps megatron-core==0.16.1",
    ],
    "quantisers": [TORCH, "transformers==5.27.1 peft==0.22.0 bitsandbytes==0.51.0 compressed-tensors==0.21.0"],
    "llamafactory": [TORCH, "transformers==5.27.1 fire"],
}
SOURCE_ARCHIVES = {"llamafactory": "llamafactory==0.9.5"}
"""Unpacked into the environment, since the wheel lacks the script."""


@dataclass(frozen=True)
class Job:
    title: str
    ours: str
    environment: str
    peer: str
    framework_writes_input: bool = False
    largest: float = 4
    """In billions of parameters: what the peer can hold in 24 GB."""
    needed_for_each_byte: int = 0
    """Of the output. A job that says it is also run with a small page cache."""
    script: str = ""
    """The peer's {script}, which is looked for in its environment."""


ZERO = "-m deepspeed.utils.zero_to_torch {i} {o} --dtype bf16"
FASTCHAT = "{script} --base-model-path {i}/base --delta-path {i}/delta --target-model-path {o}"
"""As a module it would import a web server first."""
LLAMAFY = "{script} --input_dir {i} --output_dir {o} --save_safetensors"
ACCELERATE = "-m accelerate.commands.merge {i}/pytorch_model_fsdp_0 {o}"
TO_MEGATRON = "export {i} {o} --to megatron --tensor-parallel 2"
JOBS = {
    "zero3": Job("ZeRO-3, 8 ranks, to bf16", "{i} {o} --dtype bf16", "deepspeed", ZERO, needed_for_each_byte=2),
    "zero2": Job("ZeRO-2, 8 ranks, to bf16", "{i} {o} --dtype bf16", "deepspeed", ZERO, largest=2.5),
    "meta": Job("Meta, 2 ranks", "{i} {o}", "transformers-4.47", "{peers} meta {i} {o}", needed_for_each_byte=1),
    "mindspore": Job("MindSpore", "{i} {o}", "mindspore", "{peers} mindspore {i} {o}", True),
    "paddle": Job("Paddle, 4 ranks", "{i} {o}", "paddle", "{peers} paddle {i} {o}", True),
    "delta": Job(
        "Delta", "{i}/base {o} --delta {i}/delta", "fastchat", FASTCHAT, needed_for_each_byte=2, script="apply_delta.py"
    ),
    "megatron": Job("Megatron torch_dist", "{i} {o}", "transformers-5", "{peers} megatron {i} {o}"),
    "megatron_moe": Job("Megatron MoE", "{i} {o}", "transformers-5", "{peers} megatron {i} {o}"),
    "qwen1": Job("Qwen 1", "{i} {o}", "llamafactory", LLAMAFY, script="llamafy_qwen.py"),
    "qwen1_bare": Job("The same, against safetensors alone", "{i} {o}", "transformers-5", "{peers} qwen1 {i} {o}"),
    "fsdp": Job("FSDP, 8 ranks", "{i} {o}", "transformers-5", ACCELERATE, needed_for_each_byte=1),
    "moe": Job("MoE from FSDP", "{i} {o}", "transformers-5", "{peers} moe {i} {o}"),
    "lora": Job("LoRA merge", "{i}/base {o} --lora {i}/lora", "transformers-5", "{peers} lora {i} {o}"),
    "fp8": Job("FP8", "{i} {o}", "quantisers", "{peers} fp8 {i} {o}"),
    "nf4": Job("NF4 with an adapter", "{i}/base {o} --lora {i}/lora", "quantisers", "{peers} nf4 {i} {o}"),
    "q4_k_m": Job("GGUF Q4_K_M", "{i} {o} --dtype bf16", "transformers-5", "{peers} gguf {i} {o}"),
    "to_megatron": Job("Export to Megatron, 2 ranks", TO_MEGATRON, "megatron", "{peers} to_megatron {i} {o}"),
    "to_megatron_bare": Job(
        "The same, against torch alone", TO_MEGATRON, "transformers-5", "{peers} to_megatron_bare {i} {o}"
    ),
    "to_mindspore": Job(
        "Export to MindSpore",
        "export {i} {o} --to mindspore",
        "mindspore-and-transformers",
        "{peers} to_mindspore {i} {o}",
    ),
}
NEWER_THAN_BASELINE = (
    "megatron_moe",
    "qwen1",
    "qwen1_bare",
    "fp8",
    "nf4",
    "q4_k_m",
    "to_megatron",
    "to_megatron_bare",
    "to_mindspore",
)
"""0.1.0 cannot do these."""
