"""What `export --to` needs beyond a map: which of its rules to run backwards, and the framework's settings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from porting.rules.files import Config
from porting.rules.rule import Rule


@dataclass(frozen=True)
class Order:
    """What is to be exported."""

    format: str
    architecture: str
    config: Config
    """transformers', with `head_dim`, `rope_theta` and `rope_scaling` always there."""
    dtype: str
    tensor_ranks: int = 1
    stages: int = 1
    expert_ranks: int = 1
    variants: Mapping[str, str] = field(default_factory=dict)

    def __getitem__(self, key: str) -> Any:
        return self.config[key]

    def is_a(self, *families: str) -> bool:
        return self.architecture.removesuffix("ForCausalLM") in families


@dataclass(frozen=True, eq=False)
class Target:
    """Found like a dialect. What it writes is read by the installed map, and must give SOURCE's config again."""

    formats: tuple[str, ...]
    architectures: tuple[str, ...]
    rules: Callable[[Order], Sequence[Rule]]
    """The first that gives a tensor names it. Conditions are not asked."""
    settings: Callable[[Order], dict[str, Any]]
    loading: Callable[[Order, Config], str]
    """From the order and the settings: how the framework loads the folder OUTPUT."""
    divided: Callable[[Order], Mapping[str, int]]
    """The counts that tensor ranks share out equally."""
    spelled: Callable[[str, Order], str] = lambda name, order: name
    """A tensor's name, from the rule's first spelling. Placeholders that the rule's target lacks are still open."""
    padded_vocabulary: Callable[[Order], int] = lambda order: order["vocab_size"]
    variants: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Keys for --set, each with its values. The first is the default."""
    ignores_rope_factor: Callable[[Order], str | None] = lambda order: None
    """What the framework does instead, where it would load the files and silently scale RoPE otherwise."""


@dataclass(frozen=True)
class Twins:
    """Classes that compute the same where their configs agree, so either may be exported as the other."""

    architectures: tuple[str, ...]
