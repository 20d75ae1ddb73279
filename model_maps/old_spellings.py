"""Keys without which transformers 4 would silently take its own defaults."""

from collections.abc import Mapping
from typing import Any

from porting.rules import OldSpelling


def neox_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    rope = config["rope_parameters"]
    return {"rotary_emb_base": rope["rope_theta"], "rotary_pct": rope["partial_rotary_factor"]}


NEOX = OldSpelling("gpt_neox.*", neox_keys)
