"""Settings in JSON and YAML, within limits."""

import json
import re
from collections.abc import Mapping
from typing import Any

import yaml

from porting import limits


class _Yaml(yaml.SafeLoader):
    """PyYAML follows YAML 1.1, in which `1e-5` is a string."""

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        if len(node.value) > limits.YAML_BYTES // 100:
            raise ValueError("its merge keys multiply beyond the limit")


_Yaml.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def parse_yaml(text: str) -> Any:
    return _bounded(yaml.load(text, _Yaml))


def _bounded(values: Any) -> Any:
    """Anchors let a few lines stand for more values than fit in memory."""
    level, seen = [values], 0
    for _ in range(limits.NESTING):
        nested = [
            value.values() if isinstance(value, dict) else value for value in level if isinstance(value, dict | list)
        ]
        if (seen := seen + sum(map(len, nested))) > limits.YAML_BYTES:
            break
        if not (level := [value for inner in nested for value in inner]):
            return values
    raise ValueError(f"it is over the limit of {limits.NESTING} levels or {limits.YAML_BYTES:,} values")


NUMBER = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d+)?([eE][-+]?\d{1,2})?")
STAYS_TEXT = re.compile(r"(.*_)?(version|name|names|path|dir|type|tag|revision|commit|hash|prefix|token|id2label)")


def with_numbers(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Editors and shell scripts put quotes around numbers, and around true and false."""
    return {key: value if STAYS_TEXT.fullmatch(str(key)) else _unquoted(value) for key, value in settings.items()}


def _unquoted(value: Any) -> Any:
    if isinstance(value, dict):
        return with_numbers(value)
    if isinstance(value, str) and (NUMBER.fullmatch(value) or value.lower() in ("true", "false")):
        return json.loads(value.lower())
    return value
