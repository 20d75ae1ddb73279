"""Opening the companions that a map declares: a tower that a config names, and a projector that was saved alone."""

from pathlib import Path

from porting.checkpoint import Checkpoint, Level
from porting.errors import BadInput, shortened, some
from porting.inputs.locating import REPO_ID
from porting.inputs.opened import Inputs
from porting.overlays.tower import OpenTower
from porting.rules import Projector, Tower, TowerFiles
from porting.rules.files import Config
from porting.rules.names import compiled
from porting.storage import Folder


def is_projector(inputs: Inputs, checkpoint: Checkpoint) -> bool:
    if any(".layers." in name for name in checkpoint.tensors):
        return False
    companions = [companion for dialect in inputs.dialects for companion in dialect.companions]
    patterns = [compiled(companion.names) for companion in companions if isinstance(companion, Projector)]
    return any(pattern.fullmatch(name) for pattern in patterns for name in checkpoint.tensors)


def _configs(inputs: Inputs) -> list[Config]:
    """Those that may describe the result, the strongest first."""
    overlays = inputs.overlays
    configs = [inputs.base.settings[Level.CONFIG_OPTION]]
    configs += [adapter.config or adapter.added_config for adapter in reversed(overlays.adapters)]
    if overlays.delta:
        configs.append(overlays.delta.settings[Level.CONFIG_FILE])
    return [*configs, inputs.base.settings[Level.CONFIG_FILE]]


def _named_tower(inputs: Inputs) -> tuple[Tower, Config] | None:
    declared = [
        (dialect, companion)
        for dialect in inputs.dialects
        for companion in dialect.companions
        if isinstance(companion, Tower)
    ]
    for config in _configs(inputs):
        for dialect, tower in declared:
            if tower.named_by in config and dialect.owns(config):
                return tower, config
    if inputs.options.vision_tower:
        keys = some(sorted({tower.named_by for _, tower in declared}))
        raise BadInput(f"--vision-tower is for a checkpoint that names its tower, and no config here has {keys}.")
    return None


def _image_processor(folder: Folder) -> Config:
    if "preprocessor_config.json" not in folder and "processor_config.json" in folder:
        return folder.settings("processor_config.json").get("image_processor", {})
    return folder.settings("preprocessor_config.json")


def open_tower(inputs: Inputs) -> OpenTower | None:
    named = _named_tower(inputs)
    if named is None:
        return None
    tower, config = named
    given = inputs.options.vision_tower
    recorded = str(config[tower.named_by])
    if not given and (not REPO_ID.fullmatch(recorded) or Path(recorded).exists()):
        raise BadInput(
            f"The config names the vision tower by a path, {shortened(recorded)!r}. Give it with --vision-tower."
        )
    location = inputs.locate("vision tower", given or recorded)
    tensors = {} if tower.was_trained(config) else inputs.read("vision tower").tensors
    files = TowerFiles(str(location), location.folder.settings("config.json"), _image_processor(location.folder))
    return OpenTower(tower, files, tensors, inputs.reads_values)
