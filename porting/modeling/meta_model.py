"""A transformers model on the meta device, and what it expects of a checkpoint."""

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    build_glob_alternation,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from porting.errors import MALFORMED, BadInput, cause_of
from porting.modeling.initialised import Initialised
from porting.modeling.lock import ONE_MODEL_AT_A_TIME
from porting.modeling.saving import conversions_for_saving
from porting.modeling.symbolic import Symbolic
from porting.tensors import Constant, LazyTensor

FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn, torch.tensor, torch.eye)
COMPUTED = re.compile(r"(.*\.)?(rotary_emb\.inv_freq|position_ids|(attn|attention)\.(masked_)?bias)")
LAYER_NUMBER = re.compile(r"\blayers\.(\d+)\.")
FOR_TRAINING_ALONE = re.compile(r"(.*\.)?masked_spec_embed")
"""Speech models mask their input with it while they train. Releases have it or not, whatever their config says."""


class _Uninitialised(TorchFunctionMode):
    """New tensors get `dtype` and no values. torch's own switches for that would reach other threads."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__module__", "") == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        result = function(*args, **kwargs)
        if function in FACTORIES and kwargs.get("dtype") is None and result.dtype == torch.float32:
            return result.to(self._dtype)
        return result


@dataclass(frozen=True)
class Loaded:
    tensors: dict[str, LazyTensor]
    """By their names in memory."""
    origins: Mapping[str, tuple[str, ...]]
    """The names of the tensors that each was made from."""

    def changed(self, tensors: Mapping[str, LazyTensor]) -> Loaded:
        return Loaded({**self.tensors, **tensors}, self.origins)


class MetaModel:
    """Names in memory are those of `state_dict()`. Names on disk are those that transformers 4 and 5 both load."""

    def __init__(self, model: Any, dtype: torch.dtype = torch.float32) -> None:
        self.module, self.dtype = model.eval(), dtype
        self.memory = model.state_dict()
        self._has_buffers = False
        conversions = get_model_conversion_mapping(model)
        self._renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
        self._converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
        # Without this, a model built from a config would be saved under names that only transformers 5 knows.
        model._weight_conversions = conversions_for_saving(model)

    @classmethod
    def build(cls, model_class: Any, config: Any, dtype: torch.dtype = torch.float32) -> MetaModel:
        try:
            with ONE_MODEL_AT_A_TIME:
                with torch.device("meta"), _Uninitialised(dtype):
                    module = model_class._from_config(copy.deepcopy(config), dtype=torch.float32)
                return cls(module, dtype)
        except Exception as error:
            raise BadInput(f"{model_class.__name__} cannot be built from the config: {cause_of(error)}.") from error

    @cached_property
    def disk(self) -> dict[str, LazyTensor]:
        """A placeholder for each tensor, in the order of the modules. It is float32 where the class keeps it so."""
        kept = list(self.module._get_dtype_plan(self.dtype))
        keeps = build_glob_alternation(kept)[0].search if kept else lambda name: False
        placeholders = {
            name: Symbolic(Constant(tuple(tensor.shape), torch.float32 if keeps(name) else tensor.dtype), (name,))
            for name, tensor in self.memory.items()
        }
        place = {name: number for number, name in enumerate(self.memory)}
        in_order = sorted(self.to_disk(placeholders).items(), key=lambda item: place[item[1].sources[0]])
        return {name: symbolic.lazy for name, symbolic in in_order}

    @cached_property
    def ties(self) -> dict[str, str]:
        """Each alias and its owner, by their names on disk."""
        tied = self.module.all_tied_weights_keys.items()
        return {self.disk_name(alias): self.disk_name(owner) for alias, owner in tied if alias in self.memory}

    @cached_property
    def head_and_embedding(self) -> tuple[str, str] | None:
        """The two that transformers 4 ties whenever the config says so, by their names on disk."""
        try:
            ends = (self.module.get_output_embeddings(), self.module.get_input_embeddings())
        except NotImplementedError:
            return None
        paths = {module: path for path, module in self.module.named_modules()}
        head, embedding = (f"{paths.get(end)}.weight" for end in ends)
        if not {head, embedding} <= self.memory.keys() or self.memory[head].shape != self.memory[embedding].shape:
            return None
        return self.disk_name(head), self.disk_name(embedding)

    @property
    def name(self) -> str:
        return type(self.module).__name__

    def ignores(self, name: str) -> bool:
        declared = self.module._keys_to_ignore_on_load_unexpected or ()
        if FOR_TRAINING_ALONE.fullmatch(name) or self._is_of_prediction_layer(name):
            return True
        return any(re.search(pattern, name) for pattern in declared)

    def _is_of_prediction_layer(self, name: str) -> bool:
        """Those follow the model's own layers. A class knows them only by their numbers in its largest release."""
        config, layer = self.module.config.get_text_config(), LAYER_NUMBER.search(name)
        count = getattr(config, "num_nextn_predict_layers", None)
        return bool(layer and isinstance(count, int) and 0 <= int(layer[1]) - config.num_hidden_layers < count)

    def has_place_for(self, name: str) -> bool:
        return name in self.disk or self.memory_name(name)[0] in self.memory

    def may_lack(self, name: str) -> bool:
        """Whether `from_pretrained` gives a tensor its own values, with no harm to what the model computes."""
        declared = self.module._keys_to_ignore_on_load_missing or ()
        renamed, _ = self.memory_name(name)
        return bool(FOR_TRAINING_ALONE.fullmatch(name)) or any(re.search(pattern, renamed) for pattern in declared)

    def computes(self, name: str) -> bool:
        return bool(COMPUTED.fullmatch(name)) or name in self._computed_buffers

    @cached_property
    def _computed_buffers(self) -> set[str]:
        return {name for name, _ in self.module.named_non_persistent_buffers()}

    def memory_name(self, name: str) -> tuple[str, str | None]:
        prefix = self.module.base_model_prefix
        renamed, pattern = rename_source_key(name, self._renamings, self._converters, prefix, self.memory)
        return (name, None) if renamed not in self.memory and name in self.memory else (renamed, pattern)

    def disk_name(self, name: str) -> str:
        """The name on disk of a tensor that keeps its shape there. Other names come back as they are."""
        if name in self.disk:
            return name
        renamed, pattern = self.memory_name(name)
        if pattern or renamed not in self.memory:
            return name
        names = list(self.to_disk({renamed: Symbolic(Constant(tuple(self.memory[renamed].shape), self.dtype))}))
        return names[0] if len(names) == 1 else name

    def to_disk(self, tensors: Mapping[str, Symbolic]) -> dict[str, Symbolic]:
        try:
            return revert_weight_conversion(self.module, dict(tensors))
        except MALFORMED as error:
            raise BadInput(
                f"transformers stores {self.name} in a form that cannot stream ({cause_of(error)}). "
                "Use `port-model merge`, then load and save its result with transformers."
            ) from error

    def to_memory(self, tensors: Mapping[str, LazyTensor]) -> dict[str, Symbolic]:
        """What `from_pretrained` makes of these tensors. Those that it cannot use are left out."""
        loaded: dict[str, Symbolic] = {}
        groups: dict[str, Any] = {}
        converter_for = {pattern: entry for entry in self._converters for pattern in entry.source_patterns}
        for name in sorted(tensors, key=dot_natural_key):
            (renamed, pattern), symbolic = self.memory_name(name), Symbolic(tensors[name], (name,))
            if renamed in self.memory and pattern is None:
                loaded.setdefault(renamed, symbolic)
            elif renamed in self.memory:
                if renamed not in groups:
                    groups[renamed] = copy.deepcopy(converter_for[pattern])
                groups[renamed].add_tensor(renamed, name, pattern, symbolic)
        for renamed, converter in groups.items():
            try:
                made = converter.convert(renamed, model=self.module, config=self.module.config)
            except MALFORMED:
                continue
            loaded |= {name: value[0] if isinstance(value, list) else value for name, value in made.items()}
        return loaded

    def as_loaded(self, tensors: Mapping[str, LazyTensor]) -> Loaded:
        """The tensors as `from_pretrained` would arrange and tie them."""
        named = self.to_memory(tensors)
        for alias, owner in self.module.all_tied_weights_keys.items():
            if held := named.get(owner) or named.get(alias):
                named.setdefault(alias, held)
                named.setdefault(owner, held)
        for name, expected in self.memory.items():
            if name not in named and self.may_lack(name):
                named[name] = Symbolic(Initialised(tuple(expected.shape), expected.dtype, self.module, name))
        in_order = {name: named[name] for name in self.memory if name in named} | named
        return Loaded(
            {name: made.lazy for name, made in in_order.items()},
            {name: made.sources for name, made in in_order.items()},
        )

    def copy(self) -> MetaModel:
        """A pass attaches its weights to the module, so each has one of its own."""
        twin = copy.copy(self)
        with ONE_MODEL_AT_A_TIME:
            twin.module = copy.deepcopy(self.module)
        return twin

    def compute_buffers(self, device: torch.device) -> None:
        """Give values to the buffers that no checkpoint holds, as `from_pretrained` does.

        Call it before any weight is attached, since that initialises the module's weights too. Later calls do nothing.
        """
        if not self._has_buffers:
            self._has_buffers = True
            with ONE_MODEL_AT_A_TIME, torch.no_grad():
                _compute_buffers(self.module, self.module, device)


def _compute_buffers(module: Any, owner: Any, device: torch.device) -> None:
    if isinstance(module, PreTrainedModel):
        owner = module
    buffers = module._buffers
    names = [name for name in module._non_persistent_buffers_set if buffers[name] is not None]
    if names:
        buffers.update({name: torch.zeros_like(buffers[name], device="cpu") for name in names})
        owner._init_weights(module)
        buffers.update({name: buffers[name].to(device) for name in names})
    for child in module.children():
        _compute_buffers(child, owner, device)
