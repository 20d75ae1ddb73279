"""What a reference may know of a checkpoint's settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from porting.rope import in_old_spelling


@dataclass(frozen=True)
class Params:
    recorded: Mapping[str, Any]
    """The source's settings, under its own keys."""
    given: Mapping[str, Any]
    """What the user gave, under transformers' keys, and the answers to the map's choices."""
    vocabulary: Mapping[str, int] = field(default_factory=dict)
    """The tokenizer's, if there is one."""
    as_trained: bool = False
    """True in the pass that measures a map's `trifle`. In the others, the reference follows transformers there."""

    def __getitem__(self, key: str) -> Any:
        return self.recorded[key]

    def get(self, key: str, absent: Any = None) -> Any:
        value = self.recorded.get(key)
        return absent if value is None else value

    def setting(self, given_key: str, *own_keys: str, absent: Any = None) -> Any:
        """What the user gave under transformers' key, or else what the source recorded under its own."""
        values = [self.given.get(given_key), *(self.recorded.get(key) for key in own_keys or [given_key])]
        return next((value for value in values if value is not None), absent)

    def part(self, given_key: str, recorded: Mapping[str, Any]) -> Params:
        """For one part of a composite model, which transformers configures under a key such as `text_config`."""
        given = in_old_spelling(self.given.get(given_key) or {})
        for key, value in self.given.items():
            if key.startswith(f"{given_key}."):
                given[key.removeprefix(f"{given_key}.")] = value
        return replace(self, recorded=recorded, given=given)

    def with_part(self, given_key: str) -> Params:
        """For a map whose own facts have the keys of one part. What is given for the part goes first."""
        return replace(self, given={**self.given, **self.part(given_key, {}).given})
