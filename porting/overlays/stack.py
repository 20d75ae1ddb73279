"""All the overlays of one job, and the order in which they apply."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Protocol

from porting.checkpoint import Checkpoint
from porting.overlays.delta import apply_delta, shares_names
from porting.overlays.lora import Adapter, Fit, apply_adapter
from porting.overlays.tower import OpenTower, add_tower


class Translator(Protocol):
    """Brings a base and an overlay to the same names. `port` may convert them for that, and `merge` may not."""

    def for_delta(self, base: Checkpoint, delta: Checkpoint) -> tuple[Checkpoint, Checkpoint]: ...

    def for_adapter(self, base: Checkpoint, adapter: Adapter) -> Fit: ...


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

    def laid_over(self, checkpoint: Checkpoint, translator: Translator) -> Checkpoint:
        if self.own_adapter:
            checkpoint = apply_adapter(Fit(checkpoint), self.own_adapter)
        if delta := self.delta:
            if not shares_names(checkpoint, delta):
                checkpoint, delta = translator.for_delta(checkpoint, delta)
            checkpoint = apply_delta(checkpoint, delta)
        for adapter in self.adapters:
            if checkpoint.dialect and adapter.fits(checkpoint):
                fit = Fit(checkpoint)
            else:
                fit = translator.for_adapter(checkpoint, adapter)
            checkpoint = apply_adapter(fit, adapter)
        if self.tower:
            checkpoint = add_tower(checkpoint, self.tower)
        return checkpoint
