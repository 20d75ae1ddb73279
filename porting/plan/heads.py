"""An adapter that brings a head of its own, and so makes another class of its base."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from porting.checkpoint import Checkpoint, Level
from porting.checkpoint.settings import first_class
from porting.errors import BadInput, some
from porting.modeling import classes
from porting.modeling.config import build_config
from porting.modeling.meta_model import MetaModel
from porting.modeling.relatives import label_count, relatives
from porting.modeling.trained import Trained
from porting.overlays.adapter import HEAD_TASKS, Adapter
from porting.plan.plan import Plan

LABEL_KEYS = ("id2label", "label2id", "num_labels", "problem_type")


def _named_class(adapter: Adapter, model_type: str, given: str = "") -> str | None:
    offered = classes.offered_for(model_type)
    task = HEAD_TASKS.get(adapter.setting("task_type"))
    of_task = [name for name, auto_class in offered.items() if auto_class == f"AutoModelFor{task}"]
    recorded = (adapter.setting("auto_mapping") or {}).get("base_model_class")
    return next((name for name in (given, *of_task, recorded) if name in offered), None)


def task_class(adapter: Adapter, model: MetaModel, given: str) -> str:
    """The class that was trained. `given` is the one that the user named, if any."""
    trained = Trained(model)
    homeless = [name for name in adapter.replacements if trained.name_on_disk(name) not in model.disk]
    if not (homeless or adapter.setting("task_type") in HEAD_TASKS):
        return model.name
    if named := _named_class(adapter, model.module.config.model_type, given):
        return named
    fitting = [relative for relative in relatives(model) if all(map(relative.has_place_for, homeless))]
    known = {*model.disk, *adapter.replacements}
    whole = [other.name for other in fitting if all(name in known or name in other.ties for name in other.disk)]
    if len(whole) > 1:
        ways = " or ".join(f"--set architectures={name}" for name in whole)
        raise BadInput(f"{adapter.label} does not say whose head {some(homeless, 2)} is. Pass {ways}.")
    return whole[0] if whole else model.name


def _built(name: str, config: dict[str, Any]) -> MetaModel:
    architecture = classes.built_in(name)
    assert architecture
    return MetaModel.build(architecture.model_class, build_config(architecture.model_class.config_class, config))


def _without_labels(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in LABEL_KEYS}


def _as_class(name: str, config: Mapping[str, Any], adapter: Adapter) -> dict[str, Any]:
    config = {**config, "architectures": [name]}
    shapes = {trained: tensor.shape for trained, tensor in adapter.replacements.items()}
    labels = label_count(_built(name, config), shapes)
    return _without_labels(config) | {"num_labels": labels} if labels else config


def as_its_own_class(state: Checkpoint, adapter: Adapter) -> Checkpoint:
    """The whole state of a model with an adapter and a new head. Its config is often still that of the base."""
    config = state.settings.config
    has_the_head = adapter.replacements and adapter.replacements.keys() <= state.tensors.keys()
    if not (has_the_head and adapter.setting("task_type") in HEAD_TASKS):
        return state
    name = _named_class(adapter, str(config.get("model_type")))
    if name is None:
        return state
    return replace(
        state, settings=state.settings.with_level(state.settings.config_level, _as_class(name, config, adapter))
    )


def _config_for(name: str, plan: Plan, adapter: Adapter) -> dict[str, Any]:
    of_base = plan.config if name == plan.architecture.name else _without_labels(plan.config)
    config = _as_class(name, {**of_base, **(adapter.config or {})}, adapter)
    if config.get("pad_token_id") is None and plan.files.tokenizer:  # a decoder's classifier finds the last token by it
        config["pad_token_id"] = plan.files.tokenizer.ids.get("pad")
    return config


def with_head(
    converted: Checkpoint, plan: Plan, model: MetaModel, adapter: Adapter
) -> tuple[Checkpoint, MetaModel] | None:
    """The base as a part of the class that was trained. None if that is the base's own, with its own labels."""
    name = task_class(adapter, model, first_class(converted.settings[Level.SET_OPTION].get("architectures")))
    shapes = {trained: tensor.shape for trained, tensor in adapter.replacements.items()}
    if name == model.name and not label_count(model, shapes):
        return None
    config = _config_for(name, plan, adapter)
    task_model = _built(name, config)
    set_aside = {source: tensor for source, tensor in plan.checkpoint.tensors.items() if source in plan.dropped}
    placed = task_model.to_disk(task_model.to_memory(set_aside | converted.tensors))
    kept = {source for tensor in placed.values() for source in tensor.sources}
    dropped = {source: reason for source, reason in plan.dropped.items() if source not in kept}
    dropped |= {
        own: f"the base's own head, where the adapter brings that of {name}" for own in plan.tensors if own not in kept
    }
    base = replace(
        converted,
        tensors={disk_name: tensor.lazy for disk_name, tensor in placed.items()},
        dropped=dropped,
        round_to={
            new: converted.round_to[t.sources[0]] for new, t in placed.items() if t.sources[0] in converted.round_to
        },
        settings=converted.settings.with_level(Level.CONFIG_FILE, config).with_level(Level.CONFIG_OPTION, None),
    )
    return base, task_model
