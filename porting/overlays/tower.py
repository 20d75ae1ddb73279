"""A vision tower that a checkpoint names, laid beside the checkpoint's own tensors."""

from dataclasses import dataclass, field, replace

from porting.checkpoint import Checkpoint, Level
from porting.rules import Tower, TowerFiles, Unused
from porting.rules.blame import map_code
from porting.sources.base import Tensors
from porting.tensors import equal, same_but_for_rounding


@dataclass(frozen=True)
class OpenTower:
    declared: Tower
    files: TowerFiles
    tensors: Tensors
    """Empty if the checkpoint says that it trained its own."""
    reads_values: bool = True
    _copies: dict[str, bool] = field(default_factory=dict)

    def placed(self) -> tuple[Tensors, dict[str, str]]:
        """Its tensors under the checkpoint's names, and the reasons for the parts that have no place."""
        tensors = {}
        dropped = {}
        for name, tensor in self.tensors.items():
            with map_code(f"placed the tower's {name}"):
                place = self.declared.place(name, self.files)
            if isinstance(place, Unused):
                dropped[f"the tower's {place.part}"] = place.reason
            else:
                tensors[self.declared.prefix + place] = tensor
        return tensors, dropped

    def has_copy_in(self, own: Tensors) -> bool:
        """Whether all these tensors equal the tower's. Training leaves no other sign in some checkpoints."""
        key = "".join(tensor.digest for tensor in own.values())
        if self.reads_values and key not in self._copies:
            original, _ = self.placed()
            self._copies[key] = all(
                name in original and equal(original[name], tensor, same_but_for_rounding)
                for name, tensor in own.items()
                if tensor.dtype.is_floating_point
            )
        return self._copies.get(key, True)


def add_tower(checkpoint: Checkpoint, tower: OpenTower) -> Checkpoint:
    with map_code("read the tower's settings"):
        added_settings = tower.declared.settings(tower.files)
    prefix = tower.declared.prefix
    original, dropped = tower.placed()
    own = {name: tensor for name, tensor in checkpoint.tensors.items() if name.startswith(prefix)}
    tensors = checkpoint.tensors | original
    if own and original and tower.has_copy_in(own):
        how = "it equals" if tower.reads_values else "it is used instead unless it equals"
        dropped[prefix + "*"] = f"a frozen copy: {how} the tower, but for rounding"
    elif own and original:
        tensors |= own
        dropped["the tower's own tensors"] = "the checkpoint holds a tower that was trained"
    recorded = {**checkpoint.settings[Level.RECORDED], **added_settings}
    return replace(
        checkpoint,
        tensors=tensors,
        dropped={**checkpoint.dropped, **dropped},
        settings=checkpoint.settings.with_level(Level.RECORDED, recorded),
    )
