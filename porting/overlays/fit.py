"""A base that is ready for an adapter, with what is known of the model that was trained."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from porting.checkpoint import Checkpoint
from porting.tensors import LazyTensor, Shape


class TrainedModel(Protocol):
    """Only transformers knows these. An adapter has the model's names in memory, and the base has those on disk."""

    @property
    def ties(self) -> Mapping[str, str]: ...

    def name_on_disk(self, trained_name: str) -> str: ...

    def is_stored_turned(self, name: str) -> bool: ...

    def own_parameters(self, module: str) -> dict[str, Shape]: ...

    def has_turned_stacks(self, module: str) -> bool: ...

    def parts_on_disk(self, trained_name: str, tensor: LazyTensor) -> dict[str, LazyTensor]: ...


@dataclass(frozen=True)
class Fit:
    base: Checkpoint
    model: TrainedModel | None = None
    """None where the adapter has the base's own names."""

    def name_in_base(self, trained_name: str) -> str:
        return self.model.name_on_disk(trained_name) if self.model else trained_name

    def is_stored_turned(self, name: str) -> bool:
        """Whether a matrix lies as [in, out], as in transformers' Conv1D."""
        return self.model is not None and self.model.is_stored_turned(name)
