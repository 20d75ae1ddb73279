"""Opening everything that the user named. All reading of headers and side files happens here, once."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from porting import maps
from porting.checkpoint import Checkpoint, Given, join_ranks
from porting.errors import BadInput
from porting.folders import Folder, Location, first_with
from porting.hub.download import REPO_ID, locate
from porting.integrity import refuse_doubles, refuse_unfilled_ends
from porting.options import Options, PathLike
from porting.overlays.lora import Adapter, check_settings, holds_adapter, separate
from porting.overlays.tower import Tower
from porting.report import Input
from porting.sources import read_source
from porting.sources.base import Saved

TRAINED_WHOLE = "non_lora_trainables.bin"


@dataclass
class Inputs:
    options: Options
    reads_values: bool
    """False for `inspect`, which looks at names and shapes alone."""
    base: Checkpoint = field(init=False)
    own_adapter: Adapter | None = None
    delta: Checkpoint | None = None
    adapters: list[Adapter] = field(default_factory=list)
    tower: Tower | None = None
    tokenizer: Location | None = None
    config_folder: Folder | None = None
    beside: list[Folder] = field(default_factory=list)
    """Where a tokenizer or a generation config may lie, the most specific first."""
    saved: list[Saved] = field(default_factory=list)
    described: list[Input] = field(default_factory=list)
    paths: list[Path] = field(default_factory=list)
    """All that was named or read, which an output must never replace."""

    def locate(self, role: str, given: PathLike) -> Location:
        options, is_source = self.options, role == "source"
        revision, subfolder = (options.revision, options.subfolder) if is_source else (None, None)
        location = locate(given, revision, subfolder, options.progress)
        self.described.append(Input(role, location.label, "", location.repo, location.revision))
        self.paths.append(location.folder.path / (location.file or ""))
        return location

    def read(self, role: str, location: Location, tag: str | None = None, config: Any = None) -> Saved:
        saved = read_source(location, tag, config, wants_adapter=role == "lora", verify=self.options.verify)
        if self.reads_values:
            refuse_doubles(saved.shares)
            if role != "delta":  # what was not trained has a delta of zeros
                refuse_unfilled_ends(tensor for rank in saved.ranks for tensor in rank.tensors.values())
        self.saved.append(saved)
        self.described[:] = [replace(e, format=saved.description) if e.role == role else e for e in self.described]
        self.paths += [file.path for file in saved.files] + [folder.path for folder in saved.beside]
        return saved

    def overlay(self, role: str, given: PathLike, tag: str | None = None) -> Checkpoint:
        location = self.locate(role, given)
        return join_ranks(str(location), self.read(role, location, tag), Given(drop=self.options.drop))


def open_inputs(source: PathLike, options: Options, names_stay: bool = False, reads_values: bool = True) -> Inputs:
    """With `names_stay` the tensors will not become a transformers model, so a PEFT model's stay as they are."""
    options.tell("Reading the source")
    inputs = Inputs(options, reads_values)
    location, config = inputs.locate("source", source), _given_config(inputs)
    given = Given(config, options.set, maps.chosen(options.map) if options.map else None, options.drop)
    # --tag names a step of the run that was trained, and under --lora that run is the adapter.
    tag_is_adapters = bool(options.lora) and not _has_steps(location, options.tag)
    saved = inputs.read("source", location, None if tag_is_adapters else options.tag, config)
    inputs.config_folder = inputs.config_folder or first_with(saved.beside, "config.json")
    inputs.base = join_ranks(str(location), saved, given)
    if not names_stay:
        inputs.base = _without_adapter(inputs, inputs.base)
    if options.delta:
        delta = inputs.overlay("delta", options.delta)
        if _is_projector(delta) or holds_adapter(delta.tensors):
            inputs.adapters.append(_adapter(delta))
        else:
            inputs.delta = delta
    if options.lora:
        inputs.adapters.append(_adapter(inputs.overlay("lora", options.lora, options.tag if tag_is_adapters else None)))
    inputs.beside = [folder for held in reversed(inputs.saved) for folder in held.beside] + inputs.beside
    if not names_stay:
        inputs.tower = _tower(inputs, config)
    if options.tokenizer:
        inputs.tokenizer = inputs.locate("tokenizer", options.tokenizer)
    inputs.paths += [Path(path) for path in (options.map, options.dataset) if path and Path(path).exists()]
    names = [name for held in inputs.saved for rank in held.ranks for name in (*rank.tensors, *held.hollow)]
    if idle := [glob for glob in options.drop if not any(fnmatchcase(name, glob) for name in names)]:
        raise BadInput(f"--drop {idle[0]} matches no tensor. Globs match whole names, as in 'v_head.*'.")
    return inputs


def _given_config(inputs: Inputs) -> dict[str, Any] | None:
    if not inputs.options.config:
        return None
    found = inputs.locate("config", inputs.options.config)
    name = found.file or next((name for name in ("config.json", "params.json") if name in found.folder), None)
    if name is None:
        raise BadInput(f"--config {found}: there is no config.json here. Give the file itself.")
    if name == "config.json":  # a model's own folder, whose tokenizer serves if the source has none
        inputs.config_folder, inputs.beside = found.folder, [found.folder]
    return found.folder.settings(name)


def _has_steps(location: Location, tag: str | None) -> bool:
    return tag is not None and any(tag in found[0] for found in location.folder.folders_like(".*"))


def _is_projector(checkpoint: Checkpoint) -> bool:
    return any(".mm_projector." in name for name in checkpoint.tensors) and not any(
        ".layers." in name for name in checkpoint.tensors
    )


def _adapter_settings(saved: Saved) -> dict[str, Any] | None:
    for name in ("adapter_config.json", "lora_train_meta.json"):
        if folder := first_with(saved.beside, name):
            return folder.settings(name)
    return None


def _without_adapter(inputs: Inputs, checkpoint: Checkpoint) -> Checkpoint:
    """A training checkpoint of a PEFT model holds the base and the adapter together."""
    is_adapter, tensors = holds_adapter(checkpoint.tensors), checkpoint.tensors
    if is_adapter:
        tensors, inputs.own_adapter = separate(checkpoint.label, tensors, _adapter_settings(checkpoint.saved))
    if _is_projector(checkpoint) or (inputs.own_adapter and not set(inputs.own_adapter.names()) <= set(tensors)):
        raise BadInput(
            f"{checkpoint.label}: this is {'a LoRA adapter' if is_adapter else 'a projector'} without its base model. "
            f"Give the base as the source, and this with --lora."
        )
    if not inputs.own_adapter:
        return checkpoint
    check_settings(inputs.own_adapter)
    return replace(checkpoint, tensors=tensors).recognised()


def _adapter(checkpoint: Checkpoint) -> Adapter:
    saved, is_projector = checkpoint.saved, _is_projector(checkpoint)
    trained = {name: tensor for name, tensor in checkpoint.tensors.items() if name not in saved.frozen}
    if folder := first_with(saved.beside, TRAINED_WHOLE):
        trained |= read_source(Location(folder, TRAINED_WHOLE)).ranks[0].tensors
    whole, adapter = separate(checkpoint.label, trained, _adapter_settings(saved))
    adapter.replacements = whole | adapter.replacements
    check_settings(adapter)
    if not (adapter.parts or is_projector):
        raise BadInput(f"{checkpoint.label}: it holds no LoRA tensors. For the difference of two models, use --delta.")
    if checkpoint.config and "mm_vision_tower" in checkpoint.config:
        adapter.config = {key: value for key, value in checkpoint.config.items() if key != "quantization_config"}
    return adapter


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
    tensors = {} if llava.get("unfreeze_mm_vision_tower") else inputs.read("vision tower", found).ranks[0].tensors
    folder = found.folder
    if "preprocessor_config.json" not in folder and "processor_config.json" in folder:
        images = folder.settings("processor_config.json").get("image_processor", {})
    else:
        images = folder.settings("preprocessor_config.json")
    return Tower(str(found), folder.settings("config.json"), images, tensors)
