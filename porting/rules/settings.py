"""Accounting for a source's recorded settings: each is applied, known to be harmless, or stops the run.

A trainer records hundreds of settings and gains more with each release, so those that no map lists are judged by name.
"""

import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


LAYOUT_WORDS = words("interleave interleaved interleaving layout transpose transposed permuted concat")
"""These speak of how the values are stored, which matters even where no model is run."""
FACTOR_WORDS = words("scale scales scaled scaling scalar multiplier mult mscale mup softcap softcapping capping clamp")
POSITION_WORDS = words("rope mrope nope rotary theta alibi yarn ntk longrope logn")
ARITHMETIC_WORDS = (
    LAYOUT_WORDS
    | FACTOR_WORDS
    | POSITION_WORDS
    | words("norm norms normalize normalise normalization layernorm rmsnorm rms ln eps epsilon normhead centered")
    | words("attention attn softmax qk qkv kv query window swa sliding sink sinks causal bidirectional mla mamba")
    | words("activation act gelu relu relu2 silu swish glu swiglu geglu sigmoid tanh gate gated gating mlp ffn")
    | words("logit logits cap residual shortcut sandwich shift position positional pos")
    | words("moe router routing routed expert experts topk")
    | words("emb embed embeds embedding embeddings projector tie tied quant quantization")
)
BOOKKEEPING_WORDS = (
    words("loss losses lr grad grads gradient gradients optim optimizer adam muon sgd momentum decay wd warmup")
    | words("dropout drop init initialize initializer seed noise jitter aux prob probs coeff coef upcycling")
    | words("kl reward rewards advantage advantages grpo ppo rollout replay vllm sglang inference generation")
    | words("freeze frozen unfreeze tune tunable trainable train training pretrain finetune distill")
    | words("log logs logging wandb tensorboard swanlab mlflow profile profiler metrics monitor stats debug report")
    | words("trace track smoothing average straggler elastic cluster node nodes worker workers timeout retries")
    | words("data dataset dataloader batch sample samples sampling packing padding eval tokenizer prompt")
    | words("save load ckpt checkpoint checkpointing path dir directory file url port")
    | words("tp dp pp cp distributed comm overlap dispatch dispatcher alltoall alltoallv allgather allreduce scatter")
    | words("async pipeline stage nccl ncclep deepep hybridep ring ulysses")
    | words("kernel kernels fuse fused fusion flash fast backend impl implementation compile cuda graph graphs")
    | words("triton gemm deepgemm compute wgrad eager cpu recompute offload offloading swap stash memory cache buffer")
    | words("dtype precision fp32 fp16 bf16 fp8 fp4 nvfp4 amp")
)
NEUTRAL_AT_ONE = FACTOR_WORDS | words("factor temperature ratio percent pct")


def words_of(name: str) -> set[str]:
    return set(re.split(r"[^a-z0-9]+", name.lower()))


def is_switched_on(name: str, value: Any) -> bool:
    if isinstance(value, str):
        return value.lower() not in ("", "none", "null", "false", "off", "default")
    if type(value) in (int, float) and (value == -1 or (value == 1 and words_of(name) & NEUTRAL_AT_ONE)):
        return False
    return bool(value)


def speaks_of(name: str, topic: frozenset[str]) -> bool:
    """`rope_scale` speaks of the arithmetic. `loss_scale` and `use_rope_kernel` speak of how it was trained or run."""
    parts = words_of(name)
    return bool(parts & topic) and not parts & BOOKKEEPING_WORDS


def unknown_settings(
    settings: Mapping[str, Any], known: Collection[str], topic: frozenset[str] = ARITHMETIC_WORDS
) -> dict[str, Any]:
    """Those that are switched on, speak of the topic, and match none of the `known` names or globs."""
    return {
        name: value
        for name, value in settings.items()
        if isinstance(name, str)
        and speaks_of(name, topic)
        and is_switched_on(name, value)
        and not any(fnmatchcase(name, pattern) for pattern in known)
    }
