"""The order in which a model uses its tensors, as steps: each layer is one, and so is each tensor between layers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from porting.checkpoint import without_wrappers
from porting.plan.plan import Plan

LAYER = re.compile(r"(.*?\.\d+)\.")


@dataclass(frozen=True)
class Steps:
    names: list[list[str]]
    """The output's tensors in each step."""
    bytes: list[int]
    by_name: Mapping[str, int]
    """For the output's names, and for those of the source and the bases that they are made from."""

    @classmethod
    def of(cls, plan: Plan) -> Steps:
        """A plan has its tensors in the order of the model's modules."""
        names: list[list[str]] = []
        layer = None
        for name in plan.tensors:
            found = LAYER.match(name)
            if not found or found[1] != layer:
                names.append([])
            layer = found[1] if found else None
            names[-1].append(name)
        by_name = {name: step for step, held in enumerate(names) for name in held}
        for made in (plan, *reversed(plan.bases)):
            for name, planned in made.tensors.items():
                for source in planned.sources if name in by_name else ():
                    by_name.setdefault(source, by_name[name])
                    by_name.setdefault(without_wrappers(source).removeprefix(made.prefix), by_name[name])
        return cls(names, [sum(plan.tensors[name].nbytes for name in held) for held in names], by_name)
