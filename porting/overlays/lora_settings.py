"""What adapter_config.json says, and whether the adapter's tensors bear it out."""

import math
from collections.abc import Mapping
from typing import Any

import regex

from porting.errors import BadInput, shortened, some
from porting.rules.settings import ARITHMETIC_WORDS, unknown_settings, words

AdapterSettings = Mapping[str, Any]
KNOWN = words("""
    lora_alpha alpha_pattern rank_pattern use_rslora use_dora lora_bias modules_to_save target_modules exclude_modules
    layers_pattern layers_to_transform ensure_weight_tying megatron_config runtime_config qalora_group_size unsloth_*
    eva_config loftq_config corda_config astra_config lora_ga_config
""")
"""The last five serve a way to start, which init_lora_weights names."""
OTHER_METHODS = words("""
    layer_replication alora_invocation_tokens use_qalora use_bdlora arrow_config nvfp4_merge_aware use_mora
    lora_use_mixer do_qat
""")
STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "nora", "mica")
VARIANT_WORDS = ARITHMETIC_WORDS | words("use config lora dora alpha rank layer layers modules")
"""peft names a new variant `use_x` or `x_config`."""


def refuse_other_methods(label: str, settings: AdapterSettings) -> None:
    odd = {key: settings[key] for key in sorted(OTHER_METHODS) if settings.get(key)}
    if settings.get("peft_type", "LORA") not in ("LORA", "TRAINABLE_TOKENS"):
        odd = {"peft_type": settings["peft_type"]}
    if settings.get("init_lora_weights", True) not in STARTS_THAT_KEEP_THE_BASE:
        odd["init_lora_weights"] = settings["init_lora_weights"]
    if switches := some(f"{key}={shortened(value, 40)}" for key, value in odd.items()):
        raise BadInput(
            f"{label}: the adapter uses {switches}, so adding B·A to the base would give a wrong model. "
            "Merge it with the tool that trained it, such as peft's merge_and_unload, then port the result."
        )


def unknown_adapter_settings(settings: AdapterSettings) -> dict[str, Any]:
    return unknown_settings(settings, KNOWN | OTHER_METHODS, VARIANT_WORDS)


def _matches(pattern: str, module: str) -> bool:
    try:
        return bool(regex.fullmatch(pattern, module, timeout=1))
    except (regex.error, TimeoutError) as error:
        raise ValueError(f"the pattern {pattern!r} cannot be matched") from error


def _for_module(settings: AdapterSettings, key: str, patterns: str, module: str) -> Any:
    for pattern, value in (settings.get(patterns) or {}).items():
        if _matches(rf"(.*\.)?({pattern})", module):
            return value
    return settings.get(key)


def scale_of(label: str, settings: AdapterSettings, module: str, rank: int) -> float:
    alpha = _for_module(settings, "lora_alpha", "alpha_pattern", module)
    recorded_rank = _for_module(settings, "r", "rank_pattern", module)
    if recorded_rank not in (None, rank):
        raise contradiction(label, f"it says r = {recorded_rank}, and the tensors of {module} have rank {rank}")
    if not alpha:
        raise BadInput(f"{label}: its lora_alpha is {alpha}, so it would change nothing. Write in the one of the run.")
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def names_module(named: Any, module: str) -> bool:
    """As peft reads target_modules: a regular expression, or a list of the ends of names."""
    if isinstance(named, str):
        return _matches(named, module)
    return any(module == end or module.endswith(f".{end}") for end in named or ())


def contradiction(label: str, how: str) -> BadInput:
    return BadInput(
        f"{label}: the adapter's config contradicts its tensors: {how}. Use the config that was saved with them."
    )
