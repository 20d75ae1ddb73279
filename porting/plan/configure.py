"""The architecture and the config: from a map's tables, or from the config.json of a source that needs no map."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from porting import maps
from porting.checkpoint import LIVE_MODULE, without_wrappers
from porting.errors import BadInput
from porting.findings import Value
from porting.modeling import classes
from porting.modeling.config import ROPE_KEYS, as_json, build_config, known_keys, overridden, unknown_key
from porting.modeling.meta_model import MetaModel
from porting.options import Options
from porting.plan.naming import best_prefix
from porting.plan.result import Plan
from porting.publishable import publishable
from porting.rope import reconciled
from porting.rules import Facts, Unsupported
from porting.rules.settings import FACTOR_WORDS, POSITION_WORDS, unknown_settings
from porting.storage import Folder

TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")


def configure_mapped(plan: Plan, facts: Facts, options: Options, other_keys: set[str]) -> None:
    dialect = plan.checkpoint.dialect
    assert dialect
    problems = {str(Unsupported(key, facts.settings[key])): None for key in dialect.unsupported_settings(facts)}
    values: dict[str, Any] = {}
    for key in ("architecture", *dialect.config):
        try:
            if facts.applies(key):
                values[key] = facts[key]
        except BadInput as error:
            problems |= dict.fromkeys(error.problems)
    plan.values = facts.values
    name = values.pop("architecture", "")
    if name:
        plan.architecture = classes.from_module(dialect.code, name) if dialect.code else classes.built_in(name)
        if plan.architecture is None:
            problems[f"transformers has no model class {name}. Correct the map or the config."] = None
        else:
            known = known_keys(plan.architecture.model_class.config_class, values)
            problems |= {f"The map sets {key}, which {name} does not have.": None for key in values if key not in known}
            problems |= dict.fromkeys(_unknown(plan, known | set(dialect.table) | other_keys))
    if problems:
        raise BadInput(*problems)

    stated = {
        k: v for k, v in facts.given.items() if k not in dialect.facts and k != "architecture" and k not in other_keys
    }
    for key, value in stated.items():
        _note_contradiction(plan, facts, key, value)
    plan.values = facts.values | stated
    # A class's default token ids belong to some other model.
    holder = values.get("text_config", values)
    holder |= {key: None for key in TOKEN_KEYS if key not in holder}
    _build(plan, values, stated, options)


def _unknown(plan: Plan, known: set[str]) -> list[str]:
    return [unknown_key(key, known) for key in plan.checkpoint.given.set if key not in known]


def _note_contradiction(plan: Plan, facts: Facts, key: str, given: Value) -> None:
    entry = facts.table.get(key)
    if given.origin != "given" or entry is None or key == "tie_word_embeddings":
        return
    try:
        own = replace(facts, values={}, open={}).work_out(key)
    except BadInput:
        return
    if own.origin != "assumed" and own.value is not None and own.value != given.value:
        given = replace(given, value=publishable(given.value))
        plan.notes.append(f"{key} is {given.value} from {given.how}, where the source has {own.value}.")


def configure_native(plan: Plan, options: Options, code_folder: Folder | None, other_keys: set[str]) -> None:
    checkpoint = plan.checkpoint
    given = checkpoint.given
    values = reconciled(given.config or checkpoint.config or {}, given.set)
    if checkpoint.raw.framework not in LIVE_MODULE:
        _build_for_listing(plan, given.config, options)
        raise BadInput(
            f"{checkpoint.label}: no map fits this model, and {checkpoint.raw.description} files need one. "
            "Write one (docs/maps.md), or keep its own names with `port-model merge`."
        )
    if not values:
        raise BadInput(
            f"{checkpoint.label}: no config.json lies with it, and the weights do not say which model they are. "
            "Give the config of the model that was trained with --config PATH_OR_REPO."
        )
    origin = Value(None, "given", "--config") if given.config else Value(None, "read", "config.json")
    stated = {key: Value(value, "given", "--set") for key, value in given.set.items() if key not in other_keys}
    plan.values = {key: Value(value, origin.origin, origin.how) for key, value in values.items()} | stated
    chosen = values | {key: given.set[key] for key in ("architectures", "model_type") if key in given.set}
    plan.architecture = _architecture(plan, chosen, options, code_folder)
    known = known_keys(plan.architecture.model_class.config_class, values)
    if problems := _unknown(plan, known | set(values) | other_keys):
        raise BadInput(*problems)
    if "auto_map" in values and not plan.architecture.code:
        # The model ran its own code, which may have read keys that transformers' class of that name ignores.
        unknown = unknown_settings(values, known, FACTOR_WORDS | POSITION_WORDS)
        plan.settings.account_for(f"{checkpoint.label}, which has model code of its own,", unknown, options)
    _build(plan, values, stated, options)


def _build_for_listing(plan: Plan, config: dict[str, Any] | None, options: Options) -> None:
    if config and not plan.checkpoint.raw.took_config:
        plan.architecture = _architecture(plan, config, options, None)
        _build(plan, config, {}, options)


def _shipped_with_a_map(name: str) -> classes.Architecture | None:
    """One of our own outputs is read with our code, not with the copy that lies in it."""
    dialect = next((d for d in maps.installed() if d.code and d.architecture == name), None)
    return classes.from_module(dialect.code, name) if dialect and dialect.code else None


def _architecture(
    plan: Plan, values: Mapping[str, Any], options: Options, code_folder: Folder | None
) -> classes.Architecture:
    named, model_type = values.get("architectures") or [""], str(values.get("model_type"))
    name = str(named[0] if isinstance(named, list) else named)
    if own := _shipped_with_a_map(name):
        return own
    if isinstance(values.get("auto_map"), dict) and options.trust_remote_code and code_folder:
        return classes.from_remote_code(code_folder, values["auto_map"])
    if (found := classes.built_in(name)) and values.get("model_type") in (
        None,
        found.model_class.config_class.model_type,
    ):
        return found
    candidates = [c for c in map(classes.built_in, list(classes.offered_for(model_type))[:6]) if c]
    if not candidates or "auto_map" in values:
        advice = (
            "Its code lies in the source: pass --trust-remote-code if you trust it." if "auto_map" in values else ""
        )
        raise BadInput(
            f"{plan.checkpoint.label}: transformers has no model {name or model_type!r}. "
            + (advice or "Give a transformers --config with a --map, or keep its own names with `port-model merge`.")
        )
    names = [without_wrappers(name) for name in plan.checkpoint.tensors]

    def misfit(candidate: classes.Architecture) -> int:
        target = MetaModel.build(candidate.model_class, build_config(candidate.model_class.config_class, values))
        return len(names) + len(target.disk) - len(target.ties) - 2 * best_prefix(names, target)[1]

    best = min(candidates, key=misfit)
    plan.notes.append(f"The config names no class that transformers has. {best.name} fits the tensors best.")
    return best


def _build(plan: Plan, values: dict[str, Any], stated: Mapping[str, Value], options: Options) -> None:
    assert plan.architecture
    model_class = plan.architecture.model_class
    for key, value in stated.items():
        values = overridden(values, key, value.value, model_class.config_class.attribute_map)
    if values.get("quantization_config"):
        raise BadInput(f"{plan.checkpoint.label}: its config says that it is quantised. Port the unquantised weights.")
    config = build_config(model_class.config_class, values | {"architectures": [plan.architecture.name]})
    rope = getattr(config, "rope_parameters", None)
    for key in ROPE_KEYS[::2]:
        if key in stated and isinstance(rope, dict) and rope.get(key, stated[key].value) != stated[key].value:
            raise BadInput(
                f"{plan.architecture.name} ignores {key} beside its config's other keys. Set rope_parameters."
            )
    plan.config = as_json(config) | ({"auto_map": dict(plan.architecture.auto_map)} if plan.architecture.code else {})
    plan.target = MetaModel.build(model_class, config, getattr(torch, options.dtype or "float32"))
