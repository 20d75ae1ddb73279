"""A model as an adapter knows it: by its names in memory, perhaps those of its text model alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from transformers.pytorch_utils import Conv1D

from porting.modeling.meta_model import MetaModel
from porting.modeling.symbolic import Symbolic
from porting.tensors import LazyTensor, Shape


@dataclass
class Trained:
    model: MetaModel

    @property
    def ties(self) -> Mapping[str, str]:
        return self.model.ties

    @cached_property
    def _modules(self) -> dict[str, Any]:
        return dict(self.model.module.named_modules(remove_duplicate=False))

    @cached_property
    def _decoder_path(self) -> str:
        decoder = self.model.module.get_decoder()
        return next((path for path, module in self._modules.items() if module is decoder), "")

    def _in_memory(self, name: str) -> str:
        """A multimodal model that is opened for text alone has `model.layers` for `model.language_model.layers`."""
        if name in self.model.memory or name in self._modules:
            return name
        renamed, _ = self.model.memory_name(name)
        inside_decoder = f"{self._decoder_path}.{name.removeprefix('model.')}"
        if renamed not in self.model.memory and (
            inside_decoder in self.model.memory or inside_decoder in self._modules
        ):
            return inside_decoder
        return name

    def name_on_disk(self, trained_name: str) -> str:
        return self.model.disk_name(self._in_memory(trained_name))

    def is_stored_turned(self, name: str) -> bool:
        renamed, _ = self.model.memory_name(name)
        return isinstance(self._modules.get(renamed.rpartition(".")[0]), Conv1D)

    def own_parameters(self, module: str) -> dict[str, Shape]:
        holder = self._modules.get(self._in_memory(module))
        own = holder.named_parameters(recurse=False) if holder is not None else ()
        return {name: tuple(parameter.shape) for name, parameter in own}

    def has_turned_stacks(self, module: str) -> bool:
        return getattr(self._modules[self._in_memory(module)], "is_transposed", False)

    def parts_on_disk(self, trained_name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        parts = self.model.to_disk({self._in_memory(trained_name): Symbolic(tensor)})
        return {name: part.lazy for name, part in parts.items()}
