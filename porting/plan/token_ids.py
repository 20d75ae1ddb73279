"""Token ids in the config and the generation config, made to agree with the tokenizer."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from porting.rules.provenance import Basis, Fact
from porting.tokenizer import OutputTokenizer

ID_KEYS = tuple(f"{role}_token_id" for role in ("bos", "eos", "pad", "decoder_start", "forced_bos", "forced_eos"))
SAMPLING_KEYS = ("do_sample", "temperature", "top_p", "top_k", "repetition_penalty")


def as_list(ids: Any) -> list[int]:
    if ids is None:
        return []
    return ids if isinstance(ids, list) else [ids]


def _as_setting(ids: list[int]) -> Any:
    """None, one id, or a list of several."""
    distinct = list(dict.fromkeys(ids))
    if len(distinct) > 1:
        return distinct
    return distinct[0] if distinct else None


def usable_generation_settings(recorded: Mapping[str, Any], is_from_transformers: bool) -> dict[str, Any]:
    """Another framework's file may have keys that mean something else to transformers."""
    if is_from_transformers:
        keys = [key for key in recorded if not key.startswith(("_", "transformers_"))]
    else:
        keys = [key for key in recorded if key in ID_KEYS + SAMPLING_KEYS]
    return {key: recorded[key] for key in keys if recorded[key] is not None}


@dataclass(frozen=True)
class TokenIds:
    config: dict[str, Any]
    generation: dict[str, Any]
    facts: dict[str, Fact]
    """For the ids that came from the tokenizer."""


@dataclass(frozen=True)
class _Ids:
    """One role's ids, in both files."""

    in_config: list[int]
    in_generation: list[int]


def _with_stated(ids: _Ids, role: str, stated: Fact) -> _Ids:
    """A generation config may add stops to those of a --config, and to nothing else that the user gives."""
    given = as_list(stated.value)
    adds_stops = role == "eos" and stated.basis is Basis.CONFIG_OPTION and set(given) <= set(ids.in_generation)
    return ids if adds_stops else _Ids(ids.in_config, given)


def _with_tokenizer(ids: _Ids, role: str, tokenizer: OutputTokenizer, is_given: bool) -> _Ids:
    """The source's own tokenizer fills gaps. One that is given also replaces ids that are not its own."""
    own = tokenizer.stops if role == "eos" else as_list(tokenizer.ids.get(role))
    in_config, in_generation = ids.in_config, ids.in_generation
    if is_given and not (own and own[0] in in_generation):
        in_generation = []
    if not in_config or (is_given and not set(in_config) <= set(own)):
        in_config = own
    in_generation = in_generation + in_config + own
    return _Ids(in_config, in_generation if role == "eos" else in_generation[:1])


def _is_stated(fact: Fact | None) -> bool:
    if fact is None:
        return False
    return fact.basis is Basis.SET_OPTION or (fact.basis is Basis.CONFIG_OPTION and fact.value is not None)


def agreed_token_ids(
    config: Mapping[str, Any],
    recorded_generation: Mapping[str, Any],
    facts: Mapping[str, Fact],
    tokenizer: OutputTokenizer | None,
    tokenizer_is_given: bool,
) -> TokenIds:
    whole = copy.deepcopy(dict(config))
    text_config = whole.get("text_config") or whole
    generation = {key: text_config.get(key) for key in ID_KEYS} | dict(recorded_generation)
    from_tokenizer = {}
    for role in ("bos", "eos", "pad"):
        key = f"{role}_token_id"
        before = after = _Ids(as_list(text_config.get(key)), as_list(generation[key]))
        stated = facts.get(key) or facts.get(f"text_config.{key}")
        if stated and _is_stated(stated):
            generation[key] = _as_setting(_with_stated(before, role, stated).in_generation)
            continue
        if tokenizer and not whole.get("is_encoder_decoder"):
            after = _with_tokenizer(before, role, tokenizer, tokenizer_is_given)
        if after.in_config != before.in_config:
            text_config[key] = _as_setting(after.in_config)
            basis = Basis.TOKENIZER_OPTION if tokenizer_is_given else Basis.READ
            from_tokenizer[key] = Fact(text_config[key], basis, "the tokenizer")
        generation[key] = _as_setting(after.in_generation)
        if any(number < 0 for number in after.in_generation):  # some early configs say -1, which generate refuses
            generation[key] = None
            text_config[key] = None
    return TokenIds(whole, {key: value for key, value in generation.items() if value is not None}, from_tokenizer)
