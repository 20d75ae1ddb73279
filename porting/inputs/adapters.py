"""Opening a LoRA adapter: one that was given, or one inside the source."""

from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import PureWindowsPath
from typing import Any

from porting.checkpoint import Checkpoint, Level
from porting.errors import BadInput, reading, shortened, some
from porting.inputs.bundles import adapters_in, base_of, bundle_of
from porting.inputs.companions import is_projector
from porting.inputs.locating import REPO_ID
from porting.inputs.opened import Inputs
from porting.overlays.adapter import Adapter, holds_adapter, plain_name, separate
from porting.overlays.lora_settings import refuse_other_methods, unknown_adapter_settings
from porting.rules.names import folded
from porting.sources import read_source
from porting.sources.base import RawCheckpoint, Request, Tensors
from porting.storage import first_with
from porting.storage.text import with_numbers
from porting.tensors import equal, same_but_for_rounding

TRAINED_WHOLE = ("non_lora_trainables.bin", "trainable_params.bin")
"""Where trainers keep the tensors that they trained beside an adapter."""
NOT_OF_THE_MODEL = ("_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache")


def _settings(raw: RawCheckpoint) -> dict[str, Any] | None:
    if raw.adapter:
        return raw.adapter.settings
    for name in ("adapter_config.json", "lora_train_meta.json"):
        if folder := first_with(raw.side_folders, name):
            return with_numbers(folder.settings(name))
    return None


def _separated(checkpoint: Checkpoint, tensors: Tensors) -> tuple[Tensors, Adapter]:
    raw = checkpoint.raw
    if raw.adapter:
        with reading(checkpoint.label, "a LoRA adapter"):
            tensors = raw.adapter.respelt(tensors)
    others, adapter = separate(checkpoint.label, tensors, _settings(raw))
    adapter.origin = checkpoint if raw.adapter else None
    return others, adapter


def _check_settings(inputs: Inputs, adapter: Adapter) -> None:
    if adapter.settings is None and (adapter.parts or adapter.token_rows):
        raise BadInput(f"{adapter.label}: adapter_config.json, which has the LoRA's alpha, is missing. Put it there.")
    refuse_other_methods(adapter.label, adapter.settings or {})
    inputs.unknown_settings.account_for(adapter.label, unknown_adapter_settings(adapter.settings or {}), inputs.options)


def lacks_its_base(checkpoint: Checkpoint) -> bool:
    """A training checkpoint of a PEFT model may hold the base and the adapter together."""
    if not holds_adapter(checkpoint):
        return False
    tensors, adapter = _separated(checkpoint, checkpoint.tensors)
    if not adapter.parts:
        return not any(folded(name) != name for name in tensors)
    holders = {name.rpartition(".")[0] for name in tensors if not name.endswith("bias")}
    return not set(map(plain_name, adapter.parts)) <= holders


def recorded_base(inputs: Inputs, checkpoint: Checkpoint) -> tuple[str, str | None]:
    """Its path or repo id, and its revision."""
    if bundle := bundle_of(inputs, checkpoint):
        return base_of(bundle, checkpoint), None
    settings = _settings(checkpoint.raw) or {}
    return str(settings.get("base_model_name_or_path") or ""), settings.get("revision")


def without_own_adapter(inputs: Inputs, checkpoint: Checkpoint) -> Checkpoint:
    if is_projector(inputs, checkpoint) or lacks_its_base(checkpoint):
        raise BadInput(
            f"{checkpoint.label}: this is no whole model, but a part that was trained over one. "
            "Give that model as the source, and this with --lora."
        )
    if not holds_adapter(checkpoint):
        return checkpoint
    tensors, adapter = _separated(checkpoint, checkpoint.tensors)
    _check_settings(inputs, adapter)
    inputs.overlays.own_adapter = adapter
    return replace(checkpoint, tensors=tensors).recognised()


def _trained_beside(inputs: Inputs, raw: RawCheckpoint) -> Tensors:
    tensors: Tensors = {}
    for name in TRAINED_WHOLE:
        folder = first_with(raw.side_folders, name)
        if folder and not any(fnmatchcase(name, glob) for glob in inputs.options.drop):
            tensors |= read_source(Request(folder, name, [])).ranks[0].tensors
    return tensors


def _require_same_base(inputs: Inputs, run: Checkpoint) -> None:
    """A training run may hold its frozen base. That is left out only if it is the source."""
    frozen = {name: tensor for name, tensor in run.tensors.items() if name in run.raw.frozen}
    copies, base = separate(run.label, frozen, None)[0], inputs.base.tensors
    if not (copies and inputs.reads_values):
        return
    different = [
        name for name, copy in copies.items() if name in base and not equal(base[name], copy, same_but_for_rounding)
    ]
    if different or not copies.keys() & base.keys():
        raise BadInput(
            f"{run.label} holds the base that it was trained on, and {inputs.base.label} does not have its "
            f"{some(different or copies, 3)}. Give the run itself as the source. For another base, give --lora an "
            "adapter that was saved alone."
        )
    inputs.notes.append(f"The run's {len(copies)} frozen tensors equal the source's, and were left out.")


def _own_config(inputs: Inputs, checkpoint: Checkpoint) -> dict[str, Any] | None:
    """Training may have changed the model's config, as a longer context does."""
    config, base = dict(checkpoint.settings[Level.CONFIG_FILE]), inputs.base.settings[Level.CONFIG_FILE]
    if "model_type" not in config or config == base or checkpoint.raw.adapter:
        return None
    if checkpoint.dialect and checkpoint.dialect.owns(config):
        return config
    if (base.get("text_config") or {}).get("model_type") == config["model_type"]:
        base = base["text_config"]
    if base.get("model_type", config["model_type"]) != config["model_type"]:
        raise BadInput(
            f"{checkpoint.label}: its config.json is of a {shortened(config['model_type'], 40)} model, and the base "
            f"is a {shortened(base['model_type'], 40)} model. Use the base that was trained."
        )
    if changed := [key for key in config if key not in NOT_OF_THE_MODEL and base.get(key) != config[key]]:
        inputs.notes.append(f"The adapter's own config.json was used. It differs from the base's in {some(changed)}.")
    return config


def _note_other_base(inputs: Inputs, settings: dict[str, Any]) -> None:
    named = str(settings.get("base_model_name_or_path") or "")
    source = inputs.locations["source"]
    last_part = PureWindowsPath(named).name  # the rest of a path is private
    if last_part and source.label not in (named, last_part):
        shown = named if REPO_ID.fullmatch(named) else last_part
        inputs.notes.append(f"The adapter names {shown} as its base, and was applied to {source.label}.")


def given_adapters(inputs: Inputs, checkpoint: Checkpoint) -> list[Adapter]:
    bundle = bundle_of(inputs, checkpoint)
    if bundle is None:
        return [_given_adapter(inputs, checkpoint)]
    adapters = adapters_in(bundle, checkpoint)
    for adapter in adapters:
        _check_settings(inputs, adapter)
    _note_other_base(inputs, {"base_model_name_or_path": base_of(bundle, checkpoint)})
    return adapters


def _given_adapter(inputs: Inputs, checkpoint: Checkpoint) -> Adapter:
    raw = checkpoint.raw
    trained = {name: tensor for name, tensor in checkpoint.tensors.items() if name not in raw.frozen}
    whole, adapter = _separated(checkpoint, trained | _trained_beside(inputs, raw))
    adapter.replacements = whole | adapter.replacements
    _check_settings(inputs, adapter)
    if not (adapter.parts or adapter.token_rows or is_projector(inputs, checkpoint)):
        raise BadInput(f"{checkpoint.label}: it holds no LoRA tensors. For the difference of two models, use --delta.")
    _require_same_base(inputs, checkpoint)
    _note_other_base(inputs, adapter.settings or {})
    adapter.config = _own_config(inputs, checkpoint)
    return adapter
