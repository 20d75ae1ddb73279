"""From the options to open inputs."""

from __future__ import annotations

from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from porting import maps
from porting.checkpoint import Given
from porting.errors import BadInput, did_you_mean
from porting.files import carried_files, judge_other_weights
from porting.inputs.adapters import given_adapter, is_projector, without_own_adapter
from porting.inputs.locating import REPO_ID
from porting.inputs.opened import Inputs
from porting.options import Options, PathLike
from porting.overlays.lora import holds_adapter
from porting.overlays.tower import Tower
from porting.rules.settings import ARITHMETIC_WORDS, LAYOUT_WORDS
from porting.sources import SIDE_FILES
from porting.storage import Location, first_with


def open_inputs(source: PathLike, options: Options, names_stay: bool = False, reads_values: bool = True) -> Inputs:
    """With `names_stay` the tensors will not become a transformers model, so a PEFT model's stay as they are."""
    options.tell("Reading the source")
    inputs = Inputs(options, reads_values)
    location, config = inputs.locate("source", source), _given_config(inputs)
    given = Given(config, options.set, maps.chosen(options.map) if options.map else None, options.drop)
    # --tag names a step of the run that was trained, and under --lora that run is the adapter.
    tagged = "lora" if options.lora and not _has_steps(location, options.tag) else "source"
    inputs.base = inputs.read("source", given, options.tag if tagged == "source" else None)
    inputs.config_folder = inputs.config_folder or first_with(inputs.base.raw.side_folders, "config.json")
    if not names_stay:
        inputs.base = without_own_adapter(inputs, inputs.base)
    if options.delta:
        inputs.locate("delta", options.delta)
        delta = inputs.read("delta", Given(drop=options.drop))
        if is_projector(delta) or holds_adapter(delta.tensors):
            inputs.adapters.append(given_adapter(inputs, delta))
        else:
            inputs.delta = delta
    if options.lora:
        inputs.locate("lora", options.lora)
        lora = inputs.read("lora", Given(drop=options.drop), options.tag if tagged == "lora" else None)
        inputs.adapters.append(given_adapter(inputs, lora))
    inputs.side_folders = [
        folder for held in reversed(inputs.raw) for folder in held.side_folders
    ] + inputs.side_folders
    if not names_stay:
        inputs.tower = _tower(inputs, config)
        inputs.carried = carried_files({role: held.raw for role, held in inputs.checkpoints.items()}, options.drop)
    if options.tokenizer:
        inputs.tokenizer = inputs.locate("tokenizer", options.tokenizer)
    inputs.other_paths += [
        Path(path).absolute() for path in (options.map, options.dataset) if path and Path(path).exists()
    ]
    _account_for_settings(inputs, names_stay)
    other_tensors = _account_for_other_weights(inputs, tagged if options.tag else None)
    _refuse_idle_drops(inputs, other_tensors)
    return inputs


def _account_for_settings(inputs: Inputs, names_stay: bool) -> None:
    """Where no model is made, only a setting that may change the join matters."""
    recorded = {
        name for adapter in (inputs.own_adapter, *inputs.adapters) if adapter for name in adapter.settings or ()
    }
    for checkpoint in inputs.checkpoints.values():
        recorded |= {*(checkpoint.config or ()), *(checkpoint.recorded or ()), *(checkpoint.given.config or ())}
        dialect = checkpoint.dialect
        if dialect and not (names_stay and len(checkpoint.raw.ranks) == 1):
            topic = LAYOUT_WORDS if names_stay else ARITHMETIC_WORDS
            unknown = dialect.unknown_settings(checkpoint.settings_for(dialect) or {}, topic)
            inputs.settings.account_for(checkpoint.label, unknown, inputs.options)
    for name in inputs.options.ignore_setting:
        if name not in recorded:
            hint = did_you_mean(name, map(str, recorded))
            raise BadInput(f"--ignore-setting {name}: no input records this setting.{hint}")


def _account_for_other_weights(inputs: Inputs, tagged: str | None) -> list[str]:
    """Gives the names of the tensors in them. Whoever names a file has chosen among its neighbours."""
    used, names = inputs.used_files, []
    for role, checkpoint in inputs.checkpoints.items():
        location = inputs.locations[role]
        if location.file in (None, *SIDE_FILES):
            verdicts = judge_other_weights(
                checkpoint,
                used,
                inputs.options.drop,
                is_adapter=role == "lora",
                step_is_chosen=role == tagged,
                reads_values=inputs.reads_values,
            )
            inputs.left_behind |= verdicts.left_behind
            inputs.problems += verdicts.problems
            names += verdicts.tensor_names
    return names


def _refuse_idle_drops(inputs: Inputs, other_tensors: list[str]) -> None:
    names = [name for held in inputs.raw for rank in held.ranks for name in (*rank.tensors, *held.unsaved)]
    names += [found[0] for held in inputs.raw for folder in held.side_folders for found in folder.files_like(".*")]
    names += other_tensors
    if idle := [glob for glob in inputs.options.drop if not any(fnmatchcase(name, glob) for name in names)]:
        raise BadInput(f"--drop {idle[0]} matches no tensor and no file. Globs match whole names, as in 'v_head.*'.")


def _given_config(inputs: Inputs) -> dict[str, Any] | None:
    if not inputs.options.config:
        return None
    found = inputs.locate("config", inputs.options.config)
    name = found.file or next((name for name in ("config.json", "params.json") if name in found.folder), None)
    if name is None:
        raise BadInput(f"--config {found}: there is no config.json here. Give the file itself.")
    if name == "config.json":  # a model's own folder, whose tokenizer serves if the source has none
        inputs.config_folder, inputs.side_folders = found.folder, [found.folder]
    return found.folder.settings(name)


def _has_steps(location: Location, tag: str | None) -> bool:
    return tag is not None and any(tag in found[0] for found in location.folder.folders_like(".*"))


def _tower(inputs: Inputs, given_config: dict[str, Any] | None) -> Tower | None:
    options = inputs.options
    overlays = [*(adapter.config for adapter in reversed(inputs.adapters)), inputs.delta and inputs.delta.config]
    configs = [config for config in (given_config, *overlays, inputs.base.config) if config]
    llava = next((c for c in configs if "mm_vision_tower" in c and "text_config" not in c), None)
    if llava is None:
        if options.vision_tower:
            raise BadInput("--vision-tower is for LLaVA checkpoints, and no config here has mm_vision_tower.")
        return None
    named = str(llava["mm_vision_tower"])
    if not options.vision_tower and (not REPO_ID.fullmatch(named) or Path(named).exists()):
        raise BadInput(f"The config names the vision tower by a path, {named!r:.120}. Give it with --vision-tower.")
    found = inputs.locate("vision tower", options.vision_tower or named)
    was_trained = llava.get("unfreeze_mm_vision_tower") or "mm_vision_tower" in str(llava.get("mm_tunable_parts"))
    tensors = {} if was_trained else inputs.read("vision tower", Given()).tensors
    folder = found.folder
    if "preprocessor_config.json" not in folder and "processor_config.json" in folder:
        images = folder.settings("processor_config.json").get("image_processor", {})
    else:
        images = folder.settings("preprocessor_config.json")
    return Tower(str(found), folder.settings("config.json"), images, tensors, inputs.reads_values)
