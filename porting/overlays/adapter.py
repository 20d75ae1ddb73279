"""A LoRA adapter in peft's terms: its factors by module, and the tensors that are saved whole beside them."""

import re
from dataclasses import dataclass, field
from typing import Any

from porting.checkpoint import Checkpoint, Naming, without_wrappers
from porting.errors import BadInput, some
from porting.sources.base import Tensors

PEFT_PREFIX = "base_model.model."
PART = re.compile(
    r"(.+)\.(lora_(?:[AB]|embedding_[AB]|magnitude_vector))(?:\.(?!weight$|bias$)([^.]+))?(\.weight|\.bias)?"
)
TOKEN_ROWS = re.compile(r"(.+)\.trainable_tokens_delta(?:\.([^.]+))?")
WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter|modules_to_save(\.[^.]+(?=\.))?)(?=\.|$)")
HEAD_TASKS = {
    "SEQ_CLS": "SequenceClassification",
    "TOKEN_CLS": "TokenClassification",
    "QUESTION_ANS": "QuestionAnswering",
}
"""peft's tasks that put a new head on the base, with transformers' names for them."""


@dataclass
class Adapter:
    label: str
    settings: dict[str, Any] | None = None
    parts: dict[str, Tensors] = field(default_factory=dict)
    """By module: lora_A, lora_B and so on."""
    replacements: Tensors = field(default_factory=dict)
    token_rows: Tensors = field(default_factory=dict)
    """By module: new values for the rows of some tokens."""
    updates: Tensors = field(default_factory=dict)
    """By the base's names: what is added to them, for an adapter that had to be brought into those names."""
    config: dict[str, Any] | None = None
    """The whole model's config, if one was saved with the adapter."""
    added_config: dict[str, Any] = field(default_factory=dict)
    """What its trainer adds to the base's config."""
    origin: Checkpoint | None = None
    """Where it was read from, if it has another framework's names."""

    def setting(self, key: str) -> Any:
        return (self.settings or {}).get(key)

    def names(self) -> list[str]:
        return [plain_name(module) + ".weight" for module in self.parts]

    def modules(self) -> list[str]:
        """As the adapter's config names them."""
        return [plain_name(module.split(PEFT_PREFIX, 1)[-1]) for module in self.parts]

    def fits(self, base: Checkpoint) -> bool:
        """Whether it has the names of this base, and they mean the same layouts."""
        has_its_layouts = (
            self.origin.framework == base.framework if self.origin else base.naming is not Naming.FRAMEWORK
        )
        return has_its_layouts and set(self.names()) <= set(base.tensors)

    @property
    def needs_model(self) -> bool:
        """Whether it cannot be merged by names and shapes alone."""
        has_head = self.setting("task_type") in HEAD_TASKS
        return bool(self.token_rows or self.added_config or self.setting("target_parameters") or has_head)


def plain_name(name: str) -> str:
    return WRAPPERS.sub("", name.replace(PEFT_PREFIX, "", 1))


def separate(label: str, tensors: Tensors, settings: dict[str, Any] | None) -> tuple[Tensors, Adapter]:
    """A PEFT model's state as its base's tensors and its adapter."""
    base, adapter, adapter_names = {}, Adapter(label, settings), set()
    for wrapped, tensor in tensors.items():
        name = without_wrappers(wrapped)
        if part := PART.fullmatch(name):
            module, kind, adapter_name, suffix = part.groups()
            key = f"{kind}.bias" if suffix == ".bias" else kind
            adapter.parts.setdefault(module, {})[key] = tensor
            adapter_names.add(adapter_name)
        elif rows := TOKEN_ROWS.fullmatch(name):
            adapter.token_rows[plain_name(rows[1])] = tensor
            adapter_names.add(rows[2])
        elif ".modules_to_save." in name:
            adapter.replacements[plain_name(name)] = tensor
        elif ".original_module." not in name or plain_name(name) not in base:
            base[plain_name(name)] = tensor
    if len(adapter_names) > 1:
        raise BadInput(
            f"{label}: it holds the adapters {some(sorted(map(str, adapter_names)))}. Leave one with --drop."
        )
    return base, adapter


def holds_adapter(checkpoint: Checkpoint) -> bool:
    names = [name for name in checkpoint.tensors if ".lora_" in name or ".trainable_tokens_" in name]
    return bool(checkpoint.raw.adapter) or any(PART.fullmatch(name) or TOKEN_ROWS.fullmatch(name) for name in names)
