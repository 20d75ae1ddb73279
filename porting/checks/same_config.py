"""Whether a folder's config makes the same computation as its source's."""

from collections.abc import Mapping
from typing import Any

from porting.checks.parity import Verdict
from porting.forward import Trace
from porting.modeling.meta_model import MetaModel

IDLE_KEYS = ("dtype", "torch_dtype", "transformers_version", "_name_or_path", "architectures", "auto_map")
SETTLED_BY_THE_PLAN = ("bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings")
"""The weights, which are compared under both names of a tie, say the rest."""


def same_computation(source: Mapping[str, Any], loaded: Mapping[str, Any], planned: Mapping[str, Any]) -> bool:
    """`source` and `loaded` are configs as transformers holds them. `planned` has the spellings that we add."""
    for key in {*source, *loaded} - set(IDLE_KEYS):
        ours, theirs = loaded.get(key), source.get(key)
        if isinstance(ours, dict) and isinstance(theirs, dict) and key.endswith("config"):
            is_same = same_computation(theirs, ours, planned.get(key) or {})
        elif key in SETTLED_BY_THE_PLAN or key not in source:
            is_same = ours in (theirs, planned.get(key))
        else:
            is_same = _as_json(ours) == _as_json(theirs)
        if not is_same:
            return False
    return True


def _as_json(value: Any) -> Any:
    """A tuple comes back from a file as a list."""
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    return value


def config_value(config: Any, key: str) -> Any:
    """A key may lead into a part, as `vision_config.image_size` does. The text config needs no mention."""
    part, _, inner_key = key.rpartition(".")
    if part:
        inner = getattr(config, part, None)
        return inner.get(inner_key) if isinstance(inner, dict) else getattr(inner, inner_key, None)
    return getattr(config, key, getattr(config.get_text_config(), key, None))


def compare_expectations(verdict: Verdict, trace: Trace, model: MetaModel) -> None:
    for key, expected in trace.expected_config.items():
        actual = config_value(model.module.config, key)
        if actual != expected:
            verdict.fail(f"{key} is {actual}, where the source has {expected}")
