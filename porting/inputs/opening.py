"""From the options to open inputs."""

from collections.abc import Collection
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from porting import maps
from porting.checkpoint import Checkpoint, Level, Settings
from porting.errors import BadInput, did_you_mean
from porting.files import carried_files, judge_other_weights
from porting.inputs.adapters import given_adapters, lacks_its_base, recorded_base, without_own_adapter
from porting.inputs.bundles import bundle_of
from porting.inputs.companions import is_projector, open_tower
from porting.inputs.locating import locate_base
from porting.inputs.opened import Inputs
from porting.options import Options, PathLike
from porting.overlays.adapter import holds_adapter
from porting.rules.settings import ARITHMETIC_WORDS, LAYOUT_WORDS
from porting.sources import stands_for_folder
from porting.storage import Location, first_with
from porting.storage.text import with_numbers


def open_inputs(
    source: PathLike | Location,
    options: Options,
    names_stay: bool = False,
    reads_values: bool = True,
    of_others: Collection[str] = (),
) -> Inputs:
    """With `names_stay` the tensors will not become a transformers model, so a PEFT model's stay as they are.

    `of_others` has keys of --set and --ignore-setting that another checkpoint of the job knows.
    """
    options.tell("Reading the source")
    inputs = Inputs(options, reads_values)
    location = inputs.locate("source", source)
    given = Settings({Level.CONFIG_OPTION: _given_config(inputs), Level.SET_OPTION: options.set})
    inputs.given_dialect = maps.chosen(options.map) if options.map else None
    # --tag names a step of the run that was trained, and under --lora that run is the last adapter.
    is_source_tagged = not options.lora or _has_steps(location, options.tag)
    inputs.base = inputs.read("source", given, options.tag if is_source_tagged else None)
    inputs.base = _without_foreign_facts(inputs.base, of_others)
    tagged = "source"
    if not names_stay and (bundle_of(inputs, inputs.base) or lacks_its_base(inputs.base)):
        tagged = _put_base_under(inputs, given)
    for adapter in options.lora:
        role = inputs.new_adapter_role()
        inputs.locate(role, adapter)
        if not is_source_tagged:
            tagged = role
    inputs.config_folder = inputs.config_folder or first_with(inputs.base.raw.side_folders, "config.json")
    if not names_stay:
        inputs.base = without_own_adapter(inputs, inputs.base)
    _open_overlays(inputs, tagged)
    latest_first = [folder for raw in reversed(inputs.raw) if not raw.vocabulary for folder in raw.side_folders]
    inputs.side_folders = latest_first + inputs.side_folders
    if not names_stay:
        inputs.overlays.tower = open_tower(inputs)
        inputs.carried = carried_files({role: held.raw for role, held in inputs.checkpoints.items()}, options.drop)
    if options.tokenizer:
        inputs.tokenizer = inputs.locate("tokenizer", options.tokenizer)
    for path in (options.map, options.dataset):
        if path and Path(path).exists():
            inputs.other_paths.append(Path(path).absolute())
    _account_for_settings(inputs, names_stay, of_others)
    other_tensors = _account_for_other_weights(inputs, tagged if options.tag else None)
    _refuse_idle_drops(inputs, other_tensors)
    return inputs


def _without_foreign_facts(checkpoint: Checkpoint, of_others: Collection[str]) -> Checkpoint:
    own = checkpoint.dialect.table if checkpoint.dialect else checkpoint.settings.config
    given = checkpoint.settings[Level.SET_OPTION]
    kept = {key: value for key, value in given.items() if key in own or key not in of_others}
    return replace(checkpoint, settings=checkpoint.settings.with_level(Level.SET_OPTION, kept))


def _put_base_under(inputs: Inputs, given: Settings) -> str:
    """The source is an adapter, so the base that it records becomes the source. Gives the adapter's role."""
    adapter, role = inputs.locations["source"], inputs.new_adapter_role()
    inputs.locations[role] = adapter
    inputs.locations["source"] = locate_base(
        adapter, *recorded_base(inputs, inputs.base), inputs.reads_values, inputs.options.progress
    )
    inputs.base = inputs.read("source", given)
    inputs.notes.append(
        f"{adapter.label} is an adapter. Its base is the one that it records, {inputs.locations['source'].label}."
    )
    return role


def _open_overlays(inputs: Inputs, tagged: str) -> None:
    options, overlays = inputs.options, inputs.overlays
    if options.delta:
        inputs.locate("delta", options.delta)
        delta = inputs.read("delta")
        if is_projector(inputs, delta) or holds_adapter(delta):
            overlays.adapters.extend(given_adapters(inputs, delta))
        else:
            overlays.delta = delta
    for role in inputs.adapter_roles:
        overlays.adapters.extend(given_adapters(inputs, inputs.read(role, tag=options.tag if role == tagged else None)))


def _account_for_settings(inputs: Inputs, names_stay: bool, of_others: Collection[str]) -> None:
    """Where no model is made, only a setting that may change the join matters."""
    recorded = {name for adapter in inputs.overlays.all_adapters for name in adapter.settings or ()}
    for checkpoint in inputs.checkpoints.values():
        recorded |= checkpoint.settings.names
        dialect = checkpoint.dialect
        if dialect is None or (names_stay and len(checkpoint.raw.ranks) == 1):
            continue
        topic = LAYOUT_WORDS if names_stay else ARITHMETIC_WORDS
        unknown = dialect.unknown_settings(checkpoint.settings.own(dialect) or {}, topic)
        inputs.unknown_settings.account_for(checkpoint.label, unknown, inputs.options)
    for name in inputs.options.ignore_setting:
        if name not in recorded and name not in of_others:
            hint = did_you_mean(name, map(str, recorded))
            raise BadInput(f"--ignore-setting {name}: no input records this setting.{hint}")


def _account_for_other_weights(inputs: Inputs, tagged: str | None) -> list[str]:
    """Gives the names of the tensors in them. Whoever names a file has chosen among its neighbours."""
    used, names = inputs.used_files, []
    for role, checkpoint in inputs.checkpoints.items():
        location = inputs.locations[role]
        if stands_for_folder(location.file):
            verdicts = judge_other_weights(
                checkpoint,
                used,
                inputs.options.drop,
                is_adapter=role in inputs.adapter_roles,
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
    return with_numbers(found.folder.settings(name))


def _has_steps(location: Location, tag: str | None) -> bool:
    return tag is not None and any(tag in found[0] for found in location.folder.folders_like(".*"))
