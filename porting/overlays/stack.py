"""All the overlays of one job, and the order in which they apply."""

from dataclasses import dataclass, field, replace
from typing import Protocol

from porting.checkpoint import Checkpoint
from porting.overlays.adapter import Adapter
from porting.overlays.delta import apply_delta, shares_names
from porting.overlays.fit import Fit
from porting.overlays.lora import apply_adapter
from porting.overlays.tower import OpenTower, add_tower


class Translator(Protocol):
    """Brings a base and an overlay to the same names. `port` may convert them for that, and `merge` may not."""

    def for_delta(self, base: Checkpoint, delta: Checkpoint) -> tuple[Checkpoint, Checkpoint]: ...

    def for_adapter(self, base: Checkpoint, adapter: Adapter) -> tuple[Fit, Adapter]: ...


@dataclass
class Overlays:
    own_adapter: Adapter | None = None
    """One that lay inside the source, and so has its names."""
    delta: Checkpoint | None = None
    adapters: list[Adapter] = field(default_factory=list)
    tower: OpenTower | None = None

    @property
    def all_adapters(self) -> list[Adapter]:
        return [self.own_adapter, *self.adapters] if self.own_adapter else self.adapters

    @property
    def change_weights(self) -> bool:
        return bool(self.delta or self.all_adapters)

    def _adapted(self, base: Checkpoint, adapter: Adapter, translator: Translator, has_its_names: bool) -> Checkpoint:
        fit = Fit(base)
        if adapter.needs_model or not has_its_names:
            fit, adapter = translator.for_adapter(base, adapter)
        if self.tower and any(name.startswith(self.tower.declared.prefix) for name in adapter.names()):
            original, _ = self.tower.placed()
            fit = replace(fit, base=replace(fit.base, tensors=original | fit.base.tensors))
        return apply_adapter(fit, adapter)

    def laid_over(self, checkpoint: Checkpoint, translator: Translator) -> Checkpoint:
        if self.own_adapter:
            checkpoint = self._adapted(checkpoint, self.own_adapter, translator, has_its_names=True)
        if delta := self.delta:
            if not shares_names(checkpoint, delta):
                checkpoint, delta = translator.for_delta(checkpoint, delta)
            checkpoint = apply_delta(checkpoint, delta)
        for adapter in self.adapters:
            has_its_names = bool(checkpoint.dialect) and adapter.fits(checkpoint)
            checkpoint = self._adapted(checkpoint, adapter, translator, has_its_names)
        if self.tower:
            checkpoint = add_tower(checkpoint, self.tower)
        return checkpoint
