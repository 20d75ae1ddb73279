"""What a checkpoint's settings say about its quantisation."""

from collections.abc import Iterable, Sequence
from typing import Any

from porting.rules.files import Config
from porting.storage import Folder, first_with
from porting.storage.text import with_numbers

KEYS = ("quantization_config", "compression_config")
OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
"""Early tools left config.json as it was."""


def _with_method(stated: Any) -> Config | None:
    """Some frameworks write such a key for every model, and name no method in it."""
    if not isinstance(stated, dict):
        return None
    if stated.get("quant_method"):
        return stated
    if stated.get("load_in_4bit") or stated.get("load_in_8bit"):
        return {**stated, "quant_method": "bitsandbytes"}
    return None


def _stated_in(config: Config) -> Config | None:
    own = next(filter(None, (_with_method(config.get(key)) for key in KEYS)), None)
    text_config = config.get("text_config")
    return own or (_stated_in(text_config) if isinstance(text_config, dict) else None)


def stated_quantisation(configs: Iterable[Config], folders: Sequence[Folder]) -> Config:
    """By the first config that speaks of it. The result has `quant_method`, or is empty."""
    if stated := next(filter(None, map(_stated_in, configs)), None):
        return stated
    for name, method in OWN_FILES.items():
        if folder := first_with(folders, name):
            return {"quant_method": method, **with_numbers(folder.settings(name))}
    return {}


def without_quantisation(config: Config) -> Config:
    return {
        key: without_quantisation(value) if isinstance(value, dict) and str(key).endswith("_config") else value
        for key, value in config.items()
        if not (key in KEYS and (not value or _with_method(value)))
    }
