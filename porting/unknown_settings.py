"""What becomes of recorded settings that may change the model and that nothing here knows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from porting.errors import shortened
from porting.options import Options


@dataclass
class UnknownSettings:
    set_aside: dict[str, str] = field(default_factory=dict)
    """By name, with the reason."""
    problems: list[str] = field(default_factory=list)

    def account_for(self, label: str, unknown: Mapping[str, Any], options: Options) -> None:
        for name, value in unknown.items():
            if name in options.ignore_setting:
                self.set_aside[name] = "--ignore-setting"
            elif options.reference:
                self.set_aside[name] = "unknown, so the reference check decides"
            else:
                self.problems.append(
                    f"{label} records {name} = {shortened(repr(value))}. That may change what the model computes, "
                    "and no map knows it. Give --reference with logits from the code that trained it. "
                    f"If the setting does not change the model, pass --ignore-setting {name}."
                )
