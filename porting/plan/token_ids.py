"""Token ids in the config and the generation config, made to agree with the tokenizer."""

from typing import Any

from porting.findings import Value
from porting.plan.result import Plan

SAMPLING = ("do_sample", "temperature", "top_p", "top_k", "repetition_penalty")


def as_list(ids: Any) -> list[int]:
    return [] if ids is None else ids if isinstance(ids, list) else [ids]


def _one_or_list(ids: list[int]) -> Any:
    ids = list(dict.fromkeys(ids))
    return ids if len(ids) > 1 else next(iter(ids), None)


def set_token_ids(plan: Plan, recorded: dict[str, Any], tokenizer_is_given: bool) -> None:
    """`recorded` is the source's generation config."""
    assert plan.target and plan.architecture
    if not plan.target.model.can_generate():
        return
    config, tokenizer = plan.config.get("text_config", plan.config), plan.tokenizer
    keys = [f"{role}_token_id" for role in ("bos", "eos", "pad", "decoder_start", "forced_bos", "forced_eos")]
    foreign = plan.checkpoint.dialect is not None
    generation = {key: config.get(key) for key in keys} | {
        key: value
        for key, value in recorded.items()
        if value is not None and (key in (*keys, *SAMPLING) or not (foreign or key.startswith(("_", "transformers_"))))
    }
    for role in ("bos", "eos", "pad"):
        key = f"{role}_token_id"
        stated = plan.values.get(key) or plan.values.get(f"text_config.{key}")
        if stated and (stated.how == "--set" or (stated.origin == "given" and stated.value is not None)):
            known = (
                stated.how != "--set" and role == "eos" and set(as_list(stated.value)) <= set(as_list(generation[key]))
            )
            generation[key] = generation[key] if known else stated.value
            continue
        if tokenizer and not plan.config.get("is_encoder_decoder"):
            own = tokenizer.stops if role == "eos" else as_list(tokenizer.ids.get(role))
            belongs = bool(own) and own[0] in as_list(generation[key])
            if tokenizer_is_given and not belongs:
                generation[key] = None
            if config.get(key) is None or (tokenizer_is_given and not set(as_list(config[key])) <= set(own)):
                config[key] = _one_or_list(own)
                plan.values[key] = Value(config[key], "given" if tokenizer_is_given else "read", "the tokenizer")
            generation[key] = _one_or_list(
                [*as_list(generation[key]), *as_list(config[key]), *own][: None if role == "eos" else 1]
            )
        if min(as_list(generation[key]), default=0) < 0:  # early LLaMA configs say -1, which generate refuses
            generation[key] = config[key] = None
    plan.generation = {key: value for key, value in generation.items() if value is not None}
