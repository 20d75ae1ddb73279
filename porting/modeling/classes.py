"""Choosing the model class, and the Auto class that loads it."""

import importlib
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto import modeling_auto

from porting.errors import BadInput, cause_of
from porting.model_files import code_files
from porting.storage import Folder

USUAL = ("CausalLM", "ImageTextToText", "Seq2SeqLM", "MaskedLM", "SpeechSeq2Seq", "SequenceClassification")


@dataclass(frozen=True)
class Architecture:
    model_class: Any
    auto_class: str
    code: Mapping[str, bytes] = field(default_factory=dict)
    """Python files that go into the output."""
    auto_map: Mapping[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.model_class.__name__


def offered_for(model_type: str) -> dict[str, str]:
    """Each model class of a model type, with its Auto class. The usual ones come first."""
    autos = [f"AutoModelFor{task}" for task in USUAL] + ["AutoModel"]
    autos += [name for name in vars(modeling_auto) if name.startswith("AutoModelFor")]
    offered: dict[str, str] = {}
    for auto in autos:
        mapping = getattr(getattr(modeling_auto, auto), "_model_mapping", None)
        names = getattr(mapping, "_model_mapping", {}).get(model_type, ())
        for name in [names] if isinstance(names, str) else names:
            if auto != "AutoModelForCausalLM" or not name.endswith("ForConditionalGeneration"):
                offered.setdefault(name, auto)
    return offered


def built_in(name: str) -> Architecture | None:
    """FSDP2 puts its own name before the class's in the configs that it saves."""
    found: Any = (
        getattr(transformers, name.removeprefix("FSDP"), None) if re.fullmatch(r"[a-z]?[A-Z]\w+", name) else None
    )
    if not (hasattr(found, "_from_config") and getattr(found, "config_class", None)):
        return None
    auto_class = offered_for(found.config_class.model_type).get(found.__name__)
    if auto_class is None or found.config_class not in getattr(modeling_auto, auto_class)._model_mapping:
        return Architecture(found, found.__name__)
    return Architecture(found, auto_class)


def from_module(module_name: str, name: str) -> Architecture:
    """A map's own model code."""
    module = importlib.import_module(module_name)
    path, model_class = Path(str(module.__file__)), getattr(module, name)
    classes = {"AutoConfig": model_class.config_class.__name__, "AutoModelForCausalLM": name}
    auto_map = {auto: f"{path.stem}.{target}" for auto, target in classes.items()}
    return Architecture(model_class, "AutoModelForCausalLM", {path.name: path.read_bytes()}, auto_map)


def from_remote_code(folder: Folder, auto_map: Mapping[str, Any]) -> Architecture:
    """Runs the Python files of a source. Only --trust-remote-code leads here."""
    auto = next((f"AutoModelFor{task}" for task in USUAL if f"AutoModelFor{task}" in auto_map), "AutoModel")
    references = {key: value.rpartition("--")[2] for key, value in auto_map.items() if isinstance(value, str)}
    code = {name: folder.text(name).encode() for name in code_files(folder, references.values())}
    with tempfile.TemporaryDirectory() as scratch:
        for name, text in code.items():
            Path(scratch, name).write_bytes(text)
        try:
            model_class = get_class_from_dynamic_module(references[auto], scratch)
        except Exception as error:
            raise BadInput(f"{folder}: its model code cannot be loaded ({cause_of(error)}).") from error
    return Architecture(model_class, auto, code, references)
